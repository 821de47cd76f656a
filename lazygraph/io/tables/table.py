"""Tables of ids and labels."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygraph.convert.frames import TARGET, Columns
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import as_structure_error
from lazygraph.io.formats.text import excerpt
from lazygraph.io.tables import spreadsheet
from lazygraph.io.tables.headers import NamesFile, find_header, find_id_column, is_index_heading
from lazygraph.io.tables.spreadsheet import BOOLEANS, NO_VALUE, Row, looks_numeric, parse_number
from lazygraph.report import Remark

_ROWS_ABOVE_DATA = 50

Texts = dict[str, list[str]]


@dataclass
class Table:
    location: str
    ids: list[str]
    lines: Sequence[int]
    headings: frozenset[str] = frozenset()  # The first cells of the rows above the data.
    labels: Columns = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)  # Row -> what is wrong with it.
    notes: list[Remark] = field(default_factory=list)

    def place(self, row: int) -> str:
        return f"{self.location}, row {self.lines[row]}"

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
                )

    def add_numbers(self, name: str, values: NDArray[Any]) -> None:
        self.labels[name] = values
        for row in np.flatnonzero(~np.isfinite(values).all(axis=tuple(range(1, values.ndim)))).tolist():
            self.faults.setdefault(row, f"{name} is {values[row]}. Give a finite number.")

    def add_texts(self, columns: Texts, delimiter: str, may_hold_words: bool) -> None:
        """Parse columns of labels. Beside them, one of nothing but words, such as formulas, is left out."""
        numeric = {name: cells for name, cells in columns.items() if not _holds_words(cells)}
        if may_hold_words and (numeric or self.labels):
            words = [name for name in columns if name not in numeric]
            self.notes += [
                Remark(self.location, f"column {name!r} holds text, and is left out.") for name in words
            ]
            columns = numeric
        marks = {name: spreadsheet.decimal_marks(cells) for name, cells in columns.items()}
        for name, cells in columns.items():
            self._add_column(name, cells, marks[name] or set().union(*marks.values()), delimiter)

    def join_as_target(self) -> None:
        """As in ALIGNN, columns without a header are one target."""
        if columns := list(self.labels.values()):
            self.labels = {TARGET: np.column_stack(columns) if len(columns) > 1 else columns[0]}

    def _add_column(self, name: str, cells: list[str], marks: set[str], delimiter: str) -> None:
        values = np.full(len(cells), np.nan)
        booleans = {} if any(map(looks_numeric, cells)) else BOOLEANS
        for row, cell in enumerate(cells):
            word = cell.lower()
            try:
                values[row] = booleans[word] if word in booleans else parse_number(cell, marks, delimiter)
            except ValueError as error:
                cause = f"is {excerpt(cell)}, which {error}" if cell else "is empty. Fill it in"
                self.faults.setdefault(row, f"{name} {cause}.")
        self.add_numbers(name, values)


def _holds_words(cells: list[str]) -> bool:
    """Cells such as "3.2 eV" or "<0.1" are meant as numbers, and must fail as such."""
    return not any(cell.lower() in BOOLEANS or re.match(r"\W{0,3}\d", cell) for cell in cells) and any(
        cell and not NO_VALUE.fullmatch(cell) for cell in cells
    )


def read_table(file: File, names_file: NamesFile) -> Table:
    """Read a CSV or TSV file. A row whose first cell passes `names_file` is never a title or a header."""
    try:
        with as_structure_error(), file.binary() as stream:
            table = _parse_text(file.location, spreadsheet.decode(stream.read()), names_file)
    except StructureError as error:
        raise StructureError(f"{file.location}: {error}") from error
    table.refuse_repeats(table.ids)
    return table


def _parse_text(location: str, text: str, names_file: NamesFile) -> Table:
    delimiter = spreadsheet.find_delimiter(text)
    rows = spreadsheet.read_rows(text, delimiter)
    top = list(islice(rows, _ROWS_ABOVE_DATA))
    top_cells = [cells for _, cells in top]
    header, start = find_header(top_cells, names_file)
    # Between spaces, the mark of a commented header, as NumPy writes it, is a cell of its own.
    width = len(top_cells[start]) if start < len(top) else None
    if header and delimiter == " " and header[0] == "#" and len(header) - 1 == width:
        header = header[1:]
    lines, columns = _transpose(chain(top[start:], rows), len(header or ()))
    if not lines:
        raise StructureError("there are no rows of data. Give each structure a row with its id and labels.")
    id_column = 0 if header is None else find_id_column(header, top_cells[start:], names_file)
    table = Table(location, columns[id_column], lines, frozenset(cells[0] for cells in top_cells[:start]))
    table.faults = {row: "the id is empty. Fill it in." for row, name in enumerate(table.ids) if not name}

    if header is not None:
        table.add_texts(_named_columns(table, header, columns, id_column), delimiter, may_hold_words=True)
        return table
    # A delimiter at the end of each row is no column, unless that leaves no labels at all.
    while len(columns) > 2 and not any(columns[-1]):
        columns.pop()
    numbered = {f"column {number}": cells for number, cells in enumerate(columns[1:], 2)}
    table.add_texts(numbered, delimiter, may_hold_words=False)
    table.join_as_target()
    return table


def _transpose(rows: Iterable[Row], width: int) -> tuple[Sequence[int], list[list[str]]]:
    lines = array("q")
    columns: list[list[str]] = [[] for _ in range(width)]
    for line, cells in rows:
        columns += [[""] * len(lines) for _ in range(len(cells) - len(columns))]
        for index, column in enumerate(columns):
            column.append(cells[index] if index < len(cells) else "")
        lines.append(line)
    return lines, columns


def _named_columns(table: Table, header: list[str], columns: list[list[str]], id_column: int) -> Texts:
    for name, count in Counter(filter(None, header)).items():
        if count > 1:
            raise StructureError(f"{count} columns are headed {name!r}. Give each its own name.")
    named = {}
    for index, (cells, name) in enumerate(zip(columns, header + [""] * len(columns), strict=False)):
        if index == id_column or ((name or index == 0) and is_index_heading(name)):
            continue
        if name:
            named[name] = cells
        elif any(cells):
            row = next(row for row, cell in enumerate(cells) if cell)
            raise StructureError(
                f"row {table.lines[row]}, {table.ids[row]!r}, has {excerpt(cells[row])} in column "
                f"{index + 1}, which has no heading. Name the column, or write decimals with a point."
            )
    return named
