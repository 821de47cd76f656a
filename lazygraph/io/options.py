"""The arguments of `load` that decide what it returns, checked once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lazygraph.errors import StructureError, check_choice, check_length
from lazygraph.io.formats import resolve_format
from lazygraph.io.label_choice import LabelChoice
from lazygraph.labels import TARGET, is_intensive, is_per_atom, is_total
from lazygraph.report import Remark, Report
from lazygraph.structures.elements import NUMBERS

TOLERANCE = 1e-3


@dataclass
class Options:
    """The arguments of `load`, which describes them. Their `repr` is part of a store's fingerprint."""

    choice: LabelChoice = field(default_factory=LabelChoice)
    primitive: bool | None = None
    tolerance: float = TOLERANCE
    extensive: Any = None
    disorder: str = "raise"
    errors: str = "raise"
    format: str | None = None
    elements: Any = None
    reader: str = "lazygraph"

    def __post_init__(self) -> None:
        check_choice("disorder", self.disorder, ("raise", "majority", "mix"))
        check_choice("errors", self.errors, ("raise", "skip"))
        check_choice("reader", self.reader, ("lazygraph", "alignn"))
        self.tolerance = float(self.tolerance)
        check_length("tolerance", self.tolerance)
        if self.format is not None:
            self.format = resolve_format(self.format)
        if self.elements is not None:
            self.elements = _atomic_numbers_by_type(self.elements)
        if self.extensive is not None:
            self.extensive = [self.extensive] if isinstance(self.extensive, str) else sorted(self.extensive)
        if self.primitive is not None:
            self.primitive = bool(self.primitive)
        elif self.extensive is not None:
            self.primitive = True
        if self.reader == "alignn" and (self.primitive or self.disorder == "mix"):
            raise ValueError(
                "ALIGNN's reader reduces CIFs and nothing else, and cannot keep mixed sites. "
                'To choose, pass reader="lazygraph".'
            )

    @property
    def reduces(self) -> bool:
        return self.primitive is not False and self.reader != "alignn"

    def grows(self, name: str) -> bool | None:
        """Tell whether a label is proportional to the number of atoms. None means that nobody knows."""
        if self.extensive is not None:
            return name in self.extensive
        source = self.choice.source_of(name)
        # A total stays one under a new name, and a label per atom never becomes one.
        if not is_per_atom(source) and (is_total(source) or is_total(name)):
            return True
        if self.primitive or is_intensive(source) or (name != TARGET and is_intensive(name)):
            return False
        return None

    def skip_or_raise(self, remark: Remark, report: Report, cause: Exception | None = None) -> None:
        """Add `remark` to the skipped structures, or raise it unless `errors` allows skipping."""
        if self.errors == "raise":
            raise StructureError(f'{remark.reason}\nPass errors="skip" to leave it out.') from cause
        report.skipped.append(remark)


def _atomic_numbers_by_type(elements: Any) -> dict[int, int]:
    symbols = elements.replace(",", " ").split() if isinstance(elements, str) else elements
    if isinstance(symbols, Iterable) and not isinstance(symbols, set | frozenset):
        pairs = list(symbols.items() if isinstance(symbols, Mapping) else enumerate(symbols, 1))
        if all(str(kind).isdecimal() and NUMBERS.get(str(symbol)) for kind, symbol in pairs):
            return dict(sorted((int(kind), NUMBERS[str(symbol)]) for kind, symbol in pairs))
    raise ValueError(
        f'elements is {elements!r}, but must name the element of each atom type, as in ["Si", "O"] or '
        '{1: "Si", 2: "O"}.'
    )
