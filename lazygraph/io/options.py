"""The arguments of `load` that decide what it returns, checked once."""

from dataclasses import dataclass, field

from lazygraph.common.arguments import check_choice, check_length
from lazygraph.errors import StructureError
from lazygraph.io.formats import resolve_format
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.report import Remark, Report


@dataclass
class Options:
    """Its `repr` is part of a store's fingerprint."""

    primitive: bool = True
    tolerance: float = 1e-3
    extensive: tuple[str, ...] | None = None
    disorder: str = "raise"
    errors: str = "raise"
    format: str | None = None
    choice: LabelChoice = field(default_factory=LabelChoice)

    def __post_init__(self) -> None:
        check_choice("disorder", self.disorder, ("raise", "majority", "mix"))
        check_choice("errors", self.errors, ("raise", "skip"))
        check_length("tolerance", self.tolerance)
        if self.format is not None:
            self.format = resolve_format(self.format)

    def is_extensive(self, name: str) -> bool:
        return self.choice.is_total_energy(name) if self.extensive is None else name in self.extensive

    def skip_or_raise(self, remark: Remark, report: Report, cause: Exception | None = None) -> None:
        if self.errors == "raise":
            raise StructureError(f'{remark.reason}\nPass errors="skip" to leave it out.') from cause
        report.skipped.append(remark)
