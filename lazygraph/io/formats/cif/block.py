"""The data blocks of a CIF, as gemmi parses them."""

from itertools import compress
from math import isfinite
from typing import Any

import gemmi
import numpy as np

from lazygraph.convert.frames import Floats
from lazygraph.errors import StructureError
from lazygraph.io.formats.cif.syntax import READ
from lazygraph.io.formats.text import excerpt

_NULL = {"?", "."}


class CifBlock:
    """Values by tag, in lower case and with _ for the dot of newer files: `_cell_length_a`."""

    def __init__(self, block: Any) -> None:
        self._columns: dict[str, list[str]] = {}
        self._blank: set[str] = set()
        for item in block:
            if pair := item.pair:
                self._add(pair[0], [pair[1]])
            elif (loop := item.loop) and READ.match((tags := loop.tags)[0]):
                values = loop.values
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
        return gemmi.cif.as_string(values[0]).strip() if (values := self.column(*tags)) else ""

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
