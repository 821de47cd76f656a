"""Tables of ids, labels and tags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygraph.convert.frames import Columns
from lazygraph.errors import StructureError
from lazygraph.io.formats.text import excerpt
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.tables.columns import holds_text, is_meant_as_number, is_missing
from lazygraph.io.tables.spreadsheet import BOOLEANS, decimal_marks, looks_numeric, parse_number
from lazygraph.labels import TARGET
from lazygraph.report import Remark
from lazygraph.structures.ids import Ids
from lazygraph.structures.tags import Tags

Column = list[str] | NDArray[Any]  # Cells yet to be read, or numbers.

_KEEP_MISSING = 'or pass missing="nan"'


@dataclass
class Table:
    location: str
    ids: list[str]
    lines: Sequence[int]
    headings: frozenset[str] = frozenset()  # The first cells of the rows above the data.
    is_decoded: bool = False  # Whether its text came from bytes that do not state their encoding.
    labels: Columns = field(default_factory=dict)
    tags: Tags = field(default_factory=dict)
    offered: list[str] = field(default_factory=list)  # Its own names for its columns, chosen or not.
    faults: dict[int, str] = field(default_factory=dict)  # Row -> what is wrong with it.
    notes: list[Remark] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)  # Those that it states, by column.

    def __post_init__(self) -> None:
        self.faults |= {row: "the id is empty. Fill it in." for row, name in enumerate(self.ids) if not name}

    def place(self, row: int) -> str:
        return f"{self.location}, row {self.lines[row]}"

    def doubt_encoding(self, row: int) -> str:
        """Return what to add to the message for a row whose id finds nothing."""
        if self.is_decoded and not self.ids[row].isascii():
            return " If the id's letters look wrong here, save the table as UTF-8."
        return ""

    def refuse_repeats(self, keys: Sequence[str | None]) -> None:
        """Raise if two rows have the same key, be it their id or the file that it names."""
        if len(set(keys)) == len(keys):
            return
        first_row: dict[str, int] = {}
        for row, key in enumerate(keys):
            if key and (first := first_row.setdefault(key, row)) != row:
                raise StructureError(
                    f"{self.place(row)}: {self.ids[row]!r} repeats {self.ids[first]!r} of row "
                    f"{self.lines[first]}. Keep one row for each structure."
                    f"{self.doubt_encoding(row)}"
                )

    def fill(
        self, columns: Mapping[str, Column], choice: LabelChoice, delimiter: str = ",", is_named: bool = True
    ) -> None:
        """Make tags of the text, and labels of the chosen numbers. Those without names are one `target`."""
        texts = {
            name: cells
            for name, cells in columns.items()
            if isinstance(cells, list) and self._is_tag(name, cells, choice)
        }
        self.tags = {name: Ids.from_texts(cells) for name, cells in texts.items()}
        numeric = {name: column for name, column in columns.items() if name not in texts}
        self.offered += list(columns) if is_named or not numeric else [TARGET, *texts]

        marks = {name: decimal_marks(cells) for name, cells in numeric.items() if isinstance(cells, list)}
        labels = {}
        for name, column in numeric.items():
            if choice.keeps(name if is_named else TARGET):
                if isinstance(column, list):
                    own_marks = marks[name] or set().union(*marks.values())
                    column = self._parse(name, column, own_marks, delimiter, choice.missing)
                labels[name] = self._checked(name, column, choice.missing)
        if labels and not is_named:
            parts = list(labels.values())
            labels = {TARGET: np.column_stack(parts) if len(parts) > 1 else parts[0]}
        self.labels = labels

    def _is_tag(self, name: str, cells: list[str], choice: LabelChoice) -> bool:
        if not holds_text(cells):
            return False
        number = next(filter(is_meant_as_number, cells), None)
        if number is not None and not choice.asks_for(name):
            reason = f"{name!r} is mostly text, so it is a tag, although it also holds {excerpt(number)}."
            self.notes.append(Remark(self.location, f"{reason} If it is a label, name it in labels."))
            return True
        return number is None

    def _parse(
        self, name: str, cells: list[str], marks: set[str], delimiter: str, missing: str
    ) -> NDArray[Any]:
        values = np.full(len(cells), np.nan)
        booleans = {} if any(map(looks_numeric, cells)) else BOOLEANS
        for row, cell in enumerate(cells):
            word = cell.lower()
            try:
                values[row] = booleans[word] if word in booleans else parse_number(cell, marks, delimiter)
            except ValueError as error:
                if not is_missing(cell):
                    self.faults.setdefault(row, f"{name} is {excerpt(cell)}, which {error}.")
                elif missing == "raise":
                    found = f"{excerpt(cell)}, which is no number" if cell else "empty"
                    self.faults.setdefault(row, f"{name} is {found}. Fill it in, {_KEEP_MISSING}.")
        return values

    def _checked(self, name: str, values: NDArray[Any], missing: str) -> NDArray[Any]:
        within_row = tuple(range(1, values.ndim))
        for row in np.flatnonzero(np.isnan(values).any(within_row)).tolist() if missing == "raise" else ():
            self.faults.setdefault(row, f"{name} is {values[row]}. Give a finite number, {_KEEP_MISSING}.")
        return values
