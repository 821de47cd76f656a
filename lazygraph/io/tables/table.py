"""Tables of ids, labels and tags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygraph.convert.frames import Columns, nan_dtype
from lazygraph.errors import StructureError
from lazygraph.io.formats.fields import as_numbers
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import as_structure_error
from lazygraph.io.formats.records import like_json
from lazygraph.io.formats.text import excerpt
from lazygraph.io.label_choice import LabelChoice
from lazygraph.io.tables.cells import holds_text, is_empty, is_meant_as_number
from lazygraph.io.tables.files import read_sheet
from lazygraph.io.tables.sheet import NamesFile, Sheet, find_id_column, from_dataframe, is_index_heading
from lazygraph.labels import TARGET
from lazygraph.report import Remark
from lazygraph.structures.ids import Ids
from lazygraph.structures.tags import Tags


@dataclass
class Table:
    location: str
    ids: list[str]
    lines: Sequence[int]
    titles: frozenset[str]  # The first cells of the rows above the data.
    labels: Columns = field(default_factory=dict)
    tags: Tags = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # Those that it states, by column.
    offered: list[str] = field(default_factory=list)  # Its own names for its columns, chosen or not.
    faults: dict[int, str] = field(default_factory=dict)  # Row -> what is wrong with it.
    notes: list[Remark] = field(default_factory=list)

    def place(self, row: int) -> str:
        return f"{self.location}, row {self.lines[row]}"

    def doubt_encoding(self, row: int) -> str:
        """Return what to add to the message for a row whose id finds nothing."""
        is_sure = self.ids[row].isascii() or not re.search(r"(?i)\.(csv|tsv|txt)", self.location)
        return "" if is_sure else " If the id's letters look wrong here, save the table as UTF-8."

    def refuse_repeats(self, keys: Sequence[str | None]) -> None:
        """Raise if two rows have the same key, be it their id or the file that it names."""
        first_row: dict[str, int] = {}
        for row, key in enumerate(keys):
            if key and (first := first_row.setdefault(key, row)) != row:
                raise StructureError(
                    f"{self.place(row)}: {self.ids[row]!r} repeats {self.ids[first]!r} of row "
                    f"{self.lines[first]}. Keep one row for each structure.{self.doubt_encoding(row)}"
                )


def read_table(file: File, names_file: NamesFile, choice: LabelChoice) -> Table:
    """Read a table. A row whose first cell passes `names_file` is never a title or a header."""
    try:
        with as_structure_error():
            sheet = read_sheet(file, names_file)
    except StructureError as error:
        raise StructureError(f"{file.location}: {error}") from error
    return _as_table(sheet, names_file, choice)


def dataframe_table(data: Any, choice: LabelChoice) -> Table:
    return _as_table(from_dataframe("targets", data), lambda cell: False, choice)


def _as_table(sheet: Sheet, names_file: NamesFile, choice: LabelChoice) -> Table:
    """Make tags of the text, and labels of the chosen numbers. Those without a header are one `target`."""
    if not sheet.lines or not sheet.headings:
        raise StructureError(f"{sheet.location} has no rows. Give each structure one with its id and labels.")
    id_name = find_id_column(sheet, names_file)
    table = Table(sheet.location, sheet.as_cells(id_name), sheet.lines, sheet.titles)
    table.refuse_repeats(table.ids)
    table.faults = {row: "the id is empty. Fill it in." for row, name in enumerate(table.ids) if not name}
    for name in sheet.headings:
        is_blank = sheet.has_header and sheet.is_blank(name) and not choice.asks_for(name)
        if name == id_name or is_index_heading(name) or is_blank:
            continue
        if name in sheet.repeated and choice.keeps(name):
            count = sheet.repeated[name]
            raise StructureError(f"{sheet.location}: {count} columns are headed {name!r}. Rename one.")
        if name in sheet.cells and _is_tag(table, name, sheet.cells[name], choice):
            table.tags[name] = Ids.from_texts(sheet.cells[name])
        label = name if sheet.has_header or name in table.tags else TARGET
        table.offered.append(label)
        if name not in table.tags and choice.keeps(label):
            _add_label(table, sheet, name, choice)
    if table.labels and not sheet.has_header:
        parts = list(table.labels.values())
        table.labels = {TARGET: np.column_stack(parts) if len(parts) > 1 else parts[0]}
    table.units = {name: unit for name, unit in sheet.units.items() if name in table.labels}
    return table


def _is_tag(table: Table, name: str, cells: list[str], choice: LabelChoice) -> bool:
    if not holds_text(cells):
        # Spreadsheets may save a date as a number.
        return name.lower() == "date" and not choice.asks_for(name)
    number = next(filter(is_meant_as_number, cells), None)
    if number is not None and not choice.asks_for(name):
        reason = f"{name!r} is mostly text, so it is a tag, although it also holds {excerpt(number)}."
        table.notes.append(Remark(table.location, f"{reason} If it is a label, name it in labels."))
        return True
    return number is None


def _add_label(table: Table, sheet: Sheet, name: str, choice: LabelChoice) -> None:
    values: Any = sheet.numbers.get(name)
    if name in sheet.cells:
        values, faults = sheet.parse(name)
        table.faults = faults | table.faults
    elif name in sheet.objects:
        values = _stack(table, name, sheet.objects[name])
    if values is None:
        table.notes.append(
            Remark(table.location, f"{name!r} holds neither numbers nor text, and is left out.")
        )
        return
    table.labels[name] = values
    if choice.missing == "raise":
        for row in np.flatnonzero(np.isnan(values).reshape(len(values), -1).any(axis=1)).tolist():
            found = str(values[row])
            if name in sheet.cells:
                cell = sheet.cells[name][row]
                found = f"{excerpt(cell)}, which is no number" if cell else "empty"
            table.faults.setdefault(row, f'{name} is {found}. Fill it in, or pass missing="nan".')


def _stack(table: Table, name: str, column: list[Any]) -> NDArray[Any] | None:
    """Join arrays of one shape, with NaN for the rows that lack one."""
    values = {row: like_json(value) for row, value in enumerate(column) if not is_empty(value)}
    arrays = {row: as_numbers(value) for row, value in values.items() if type(value) is not list or value}
    shape = next((array.shape for array in arrays.values() if array is not None), None)
    if shape is None:
        return None
    for row, array in arrays.items():
        if array is None or array.shape != shape:
            raise StructureError(
                f"{table.location}: {name!r} is no array of shape {shape} in the row of {table.ids[row]!r}, "
                "unlike in others. Give it one shape, or leave it out of labels."
            )
    found = np.stack(list(arrays.values()))
    stacked = np.full((len(column), *shape), np.nan, nan_dtype(found.dtype))
    stacked[list(arrays)] = found
    return stacked
