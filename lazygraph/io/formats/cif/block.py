"""The syntax of a CIF, its data blocks, and the sites that a block lists. gemmi does the parsing."""

import re
from functools import lru_cache
from itertools import compress
from math import isfinite
from typing import Any, NamedTuple

import gemmi
import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import MINUS_SIGNS, excerpt
from lazygraph.structures.elements import NUMBERS
from lazygraph.structures.frames import Floats
from lazygraph.structures.ragged import Integers

# Loops of reflections, bonds and the like can be far larger than the structure.
_READ = re.compile(r"_(?:atom_site(?![._]aniso)|symmetry|space_group|cell|chemical_formula)", re.IGNORECASE)
_TEXT_FIELD = re.compile(r"^;(.*?)^;", re.MULTILINE | re.DOTALL)
_COMMENT = re.compile(r"(?<!\S)#.*")
_HEAD = re.compile(r"(^[ \t]*data_.*|(?<!\S)loop_(?:\s+_\S+)+|(?<!\S)_\S+)", re.MULTILINE | re.IGNORECASE)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_ROW_OF_COORDINATES = re.compile(r"\n.*?(?:[ \t]-?[\d.][\d.()]*){3}")

_NULL = {"?", "."}

_LAST_IN_CRYSTALS = NUMBERS["Bk"]
# The Pauling File writes a shared site as "0.7Mo + 0.3W", and others as Mo0.7W0.3.
_SHARE_FIRST = re.compile(r"(?:^|\+)\s*(?P<share>\d*\.\d+)\s*(?P<name>[A-Z][A-Za-z]*)")
_SHARE_LAST = re.compile(r"(?P<name>[A-Z][a-z]?)(?P<share>0?\.\d+)(?=\s*[A-Z]|$)")
_UNCERTAINTY = re.compile(r"(?<=\d)\(\d+\)")
_NO_SHARES = re.compile(r"[A-Z][a-z]?\s*[/,+]\s*[A-Z]")


def parse_document(text: str) -> Any:
    """Return gemmi's document, also for a CIF that breaks the syntax where no atom depends on it."""
    # gemmi's checks are off, as they refuse a repeated name even in a part that is never read.
    try:
        return gemmi.cif.read_string(text, check_level=0)
    except (RuntimeError, ValueError):
        try:
            return gemmi.cif.read_string(_repair(text), check_level=0)
        except (RuntimeError, ValueError) as error:
            cause = re.sub(r"^(?:string|data):(\d+)\S*", r"line \1:", str(error))
            raise StructureError(f"this is not valid CIF, or is cut short ({cause}). Correct it.") from error


def _repair(text: str) -> str:
    """Leave out the items that are never read and quote the rest, keeping each on its line.

    pymatgen's parser takes such files too, but keeps only the first word of `P 21/c`.
    """
    # gemmi takes other characters only between quotes. No element or number has them.
    text = _NOT_ASCII.sub(lambda found: " " if found[0].isspace() else "~", text.translate(MINUS_SIGNS))
    flat = _TEXT_FIELD.sub(lambda field: _keeping_lines(gemmi.cif.quote(_one_line(field[1])), field[0]), text)
    title, *parts = _HEAD.split(_COMMENT.sub("", flat))
    if not parts or "\n;" in flat:
        return text
    items = list(zip(parts[::2], parts[1::2], strict=True))
    repaired = [_keeping_lines(_repair_item(head, body), head + body) for head, body in items]
    # The last item may be broken because the file is cut short.
    if not (text.endswith("\n") and items[-1][1].strip()):
        repaired[-1] = "".join(items[-1])
    return _keeping_lines("", title) + "".join(repaired)


def _repair_item(head: str, body: str) -> str:
    first, *others = head.split()
    if first.lower() == "loop_":
        return head + body if _READ.match(others[0]) else ""
    if _ROW_OF_COORDINATES.search(body) and "'" not in body:  # Atoms that have lost their loop.
        return head + body
    if not first.startswith("_"):
        return "_".join([first, *others])
    if not _READ.match(first):
        return ""
    value = _one_line(body)
    quoted = re.fullmatch(r"""(['"])(.*)\1[,;.]?""", value)
    if quoted:
        value = quoted[2]
    return f"{first} {value if value in ('', '?', '.') else gemmi.cif.quote(value)}"


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _keeping_lines(new: str, old: str) -> str:
    """Pad `new` to as many lines as `old`, so that errors still name the right line."""
    return new + " " + "\n" * (old.count("\n") - new.count("\n"))


class CifBlock:
    """Values by tag, in lower case and with _ for the dot of newer files: `_cell_length_a`."""

    def __init__(self, block: Any) -> None:
        self._columns: dict[str, list[str]] = {}
        self._blank: set[str] = set()
        for item in block:
            pair = item.pair
            if pair:
                self._add(pair[0], [pair[1]])
            elif item.loop and _READ.match(item.loop.tags[0]):
                tags, values = item.loop.tags, item.loop.values
                for index, tag in enumerate(tags):
                    self._add(tag, values[index :: len(tags)])

    def _add(self, tag: str, values: list[str]) -> None:
        tag = tag.lower().replace(".", "_")
        if _NULL.issuperset(values):
            self._blank.add(tag)
            return
        if self._columns.setdefault(tag, values) != values and tag.endswith(("_fract_x", "_length_a")):
            raise StructureError(f"{tag} is given twice. Start each structure with its own data_ line.")

    def drop_dummy_sites(self) -> int:
        """Remove the sites whose coordinates are mere placeholders, and return their number."""
        is_real = [flag != "dum" for flag in self.column("_atom_site_calc_flag")]
        if all(is_real):
            return 0
        for tag, values in self._columns.items():
            if tag.startswith("_atom_site_") and len(values) == len(is_real):
                self._columns[tag] = list(compress(values, is_real))
        return is_real.count(False)

    def column(self, *tags: str) -> list[str]:
        """Return the values, still quoted, of the first of `tags` that has any."""
        for tag in tags:
            if tag in self._columns:
                return self._columns[tag]
        return []

    def is_blank(self, *tags: str) -> bool:
        """Tell whether the file has one of `tags`, but no value for any."""
        return not self._blank.isdisjoint(tags) and not self.column(*tags)

    def cell_parameters(self) -> tuple[list[float], list[float]]:
        # The CIF dictionary gives angles a default of 90 degrees, and lengths none.
        lengths = [self.number(f"_cell_length_{axis}", 0.0) for axis in "abc"]
        return lengths, [self.number(f"_cell_angle_{angle}", 90.0) for angle in ("alpha", "beta", "gamma")]

    def texts(self, *tags: str) -> list[str]:
        return list(map(gemmi.cif.as_string, self.column(*tags)))

    def text(self, *tags: str) -> str:
        values = self.column(*tags)
        return gemmi.cif.as_string(values[0]).strip() if values else ""

    def number(self, tag: str, default: float) -> float:
        return _to_number(tag, self._columns[tag][0]) if tag in self._columns else default

    def numbers(self, tag: str, default: float | None = None) -> Floats:
        """Return a column without its uncertainties. `default` stands in for ? and for a dot."""
        values = self.column(tag)
        numbers = list(map(gemmi.cif.as_number, values))
        if not isfinite(sum(numbers)):
            numbers = [
                default if default is not None and value in _NULL else _to_number(tag, value)
                for value in values
            ]
        return np.array(numbers, dtype=np.float64)


def _to_number(tag: str, value: str) -> float:
    number = gemmi.cif.as_number(gemmi.cif.as_string(value))
    if not isfinite(number):
        raise StructureError(f"{tag} holds {excerpt(value)}. Give a number.")
    return number


class Sites(NamedTuple):
    """A row for each occupant of each site of the asymmetric unit."""

    numbers: Integers
    coordinates: Floats
    is_fractional: bool
    shares: Floats
    labels: list[str]
    multiplicities: list[str]  # As the file states them, if it does.


def read_sites(block: CifBlock, in_formula: frozenset[int]) -> Sites:
    symbols = block.texts("_atom_site_type_symbol")
    labels = block.texts("_atom_site_label") or symbols
    is_fractional = bool(block.column("_atom_site_fract_x"))
    axes = [block.numbers(f"_atom_site_{'fract' if is_fractional else 'cartn'}_{axis}") for axis in "xyz"]
    if not labels or any(len(values) != len(labels) for values in axes):
        raise StructureError("there are no atoms with an element and three coordinates. List the sites.")
    occupants = [
        (row, *occupant)
        for row, (symbol, label) in enumerate(zip(symbols or [""] * len(labels), labels, strict=True))
        for occupant in (_occupants(symbol) if symbol else [(_element(label, in_formula), 1.0)])
    ]
    rows, numbers, parts = map(list, zip(*occupants, strict=True))
    shares = block.numbers("_atom_site_occupancy", default=1.0)
    stated = block.column("_atom_site_site_symmetry_multiplicity", "_atom_site_symmetry_multiplicity")
    return Sites(
        numbers=np.array(numbers, dtype=np.int64),
        coordinates=np.array(axes).T[rows],
        is_fractional=is_fractional,
        shares=shares[rows] * parts if len(shares) else np.array(parts),
        labels=[labels[row] for row in rows],
        multiplicities=[stated[row] for row in rows] if len(stated) == len(labels) else [],
    )


@lru_cache(maxsize=4096)
def _occupants(symbol: str) -> list[tuple[int, float]]:
    """Return each element of a type symbol, with its part of the site."""
    plain = _UNCERTAINTY.sub("", symbol)
    terms = list(_SHARE_FIRST.finditer(plain)) or list(_SHARE_LAST.finditer(plain))
    if terms and not terms[0].start() and (len(terms) > 1 or not symbol[0].isalpha()):
        return [(_element(term["name"]), float(term["share"])) for term in terms]
    if _NO_SHARES.match(symbol):
        raise StructureError(
            f"site {excerpt(symbol)} has several elements. Give each a row and an occupancy."
        )
    return [(_element(symbol), 1.0)]


@lru_cache(maxsize=4096)
def _element(name: str, in_formula: frozenset[int] = frozenset()) -> int:
    """Return the element of a type symbol or a label: Fe3+, CA, Ca1, C12A, OW, Wat."""
    letters = re.split("[^A-Za-z]", name)[0].capitalize()
    if letters.startswith("Wat"):
        return NUMBERS["O"]
    # T is a zeolite's tetrahedral site and X is unknown.
    long, short = (
        0 if start in ("T", "X") else NUMBERS.get(start, 0) for start in (letters[:2], letters[:1])
    )
    # HO1 may be holmium or a hydroxyl's hydrogen, and NO3 is hardly nobelium.
    is_doubtful = long not in in_formula and (short in in_formula or long > _LAST_IN_CRYSTALS)
    prefers_short = is_doubtful and name[:2].isupper()
    if short and (prefers_short or not long):
        return short
    if long:
        return long
    raise StructureError(f"site {excerpt(name)} names no element. Give it an _atom_site_type_symbol.")
