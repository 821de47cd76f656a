"""A table of ids, labels and tags, and which of its rows belongs to which file or structure."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygraph.common.printable import printable
from lazygraph.errors import StructureError
from lazygraph.io.formats import format_of, strip_extension
from lazygraph.io.formats.parsing import File, as_structure_error, excerpt
from lazygraph.io.formats.records import as_numbers, like_json
from lazygraph.io.formats.sheet import (
    NamesFile,
    Sheet,
    find_id_column,
    from_dataframe,
    holds_text,
    is_index_heading,
    is_meant_as_number,
)
from lazygraph.io.formats.tabular import read_sheet
from lazygraph.io.options import LabelChoice, infinite_label
from lazygraph.labels import TARGET
from lazygraph.report import Remark, Report
from lazygraph.structures.frames import Block, Columns, nan_dtype
from lazygraph.structures.ids import Ids, Tags, is_empty
from lazygraph.structures.ragged import Integers


@dataclass
class LabelTable:
    """The chosen labels of a table, under their new names and in lazygraph's units, and its tags."""

    location: str
    ids: list[str]
    lines: Sequence[int]
    titles: frozenset[str]  # The first cells of the rows above the data.
    labels: Columns = field(default_factory=dict)
    tags: Tags = field(default_factory=dict)
    per_atom: list[str] = field(default_factory=list)  # The totals that it states per atom.
    offered: list[str] = field(default_factory=list)  # Its own names for its columns, chosen or not.
    faults: dict[int, str] = field(default_factory=dict)  # Row -> what is wrong with it.
    notes: list[Remark] = field(default_factory=list)
    converted: list[Remark] = field(default_factory=list)

    def place(self, row: int) -> str:
        return f"{self.location}, row {self.lines[row]}"

    def encoding_hint(self, row: int) -> str:
        """Return what to add to the message for a row whose id finds nothing."""
        is_sure = self.ids[row].isascii() or not re.search(r"(?i)\.(csv|tsv|txt)", self.location)
        return "" if is_sure else " If the id's letters look wrong here, save the table as UTF-8."

    def refuse_repeats(self, keys: Sequence[str | None]) -> None:
        """Raise if two rows have the same key, be it their id or the file that it names."""
        first_row: dict[str, int] = {}
        for row, key in enumerate(keys):
            first = first_row.setdefault(key, row) if key else row
            if first != row:
                raise StructureError(
                    f"{self.place(row)}: {self.ids[row]!r} repeats {self.ids[first]!r} of row "
                    f"{self.lines[first]}. Keep one row for each structure.{self.encoding_hint(row)}"
                )


def read_table(file: File, names_file: NamesFile, choice: LabelChoice) -> LabelTable:
    """Read a table. A row whose first cell passes `names_file` is never a title or a header."""
    try:
        with as_structure_error():
            sheet = read_sheet(file, names_file)
    except StructureError as error:
        raise StructureError(f"{file.location}: {error}") from error
    return _as_table(sheet, names_file, choice)


def dataframe_table(data: Any, choice: LabelChoice) -> LabelTable:
    return _as_table(from_dataframe("targets", data), lambda cell: False, choice)


def _as_table(sheet: Sheet, names_file: NamesFile, choice: LabelChoice) -> LabelTable:
    """Make tags of the text, and labels of the chosen numbers. Those without a header are one `target`."""
    if not sheet.lines or not sheet.headings:
        raise StructureError(f"{sheet.location} has no rows. Give each structure one with its id and labels.")
    id_name = find_id_column(sheet, names_file)
    table = LabelTable(sheet.location, sheet.as_cells(id_name), sheet.lines, sheet.titles)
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
    _convert(table, sheet.units, choice)
    return table


def _convert(table: LabelTable, units: dict[str, str], choice: LabelChoice) -> None:
    """Rename the labels and tags, and bring the labels from the `units` that the table states into ours."""
    for name, values in table.labels.items():
        for row in _rows_with(np.isinf(values)):
            table.faults.setdefault(row, infinite_label(name))
    labels = choice.pick(table.labels)
    try:
        conversion = choice.conversion(labels, units)
    except StructureError as error:
        raise StructureError(f"{table.location}: {error}") from error
    table.labels = conversion.shape_and_scale(labels, row_axes=1)
    table.tags = choice.rename_tags(table.tags)
    table.per_atom, table.converted = conversion.per_atom, conversion.converted


def _rows_with(flags: NDArray[np.bool_]) -> list[int]:
    return np.flatnonzero(flags.reshape(len(flags), -1).any(axis=1)).tolist()


def _is_tag(table: LabelTable, name: str, cells: list[str], choice: LabelChoice) -> bool:
    """Tell whether a column is text. If that is so although it holds a number, add a note."""
    if not holds_text(cells):
        # Spreadsheets may save a date as a number.
        return name.lower() == "date" and not choice.asks_for(name)
    number = next(filter(is_meant_as_number, cells), None)
    if number is not None and not choice.asks_for(name):
        reason = f"{name!r} is mostly text, so it is a tag, although it also holds {excerpt(number)}."
        table.notes.append(Remark(table.location, f"{reason} If it is a label, name it in labels."))
        return True
    return number is None


def _add_label(table: LabelTable, sheet: Sheet, name: str, choice: LabelChoice) -> None:
    """Add the numbers of a column to `table`, with a fault for each row that lacks one."""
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
        for row in _rows_with(np.isnan(values)):
            found = str(values[row])
            if name in sheet.cells:
                cell = sheet.cells[name][row]
                found = f"{excerpt(cell)}, which is no number" if cell else "empty"
            table.faults.setdefault(row, f'{name} is {found}. Fill it in, or pass missing="nan".')


def _stack(table: LabelTable, name: str, column: list[Any]) -> NDArray[Any] | None:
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


def _composed(text: str) -> str:
    """Return `text` with each accent joined to its letter, which macOS may keep apart."""
    return unicodedata.normalize("NFC", text)


class FileIndex:
    """Finds the files that a table's cell may mean."""

    def __init__(self, names: list[str], folder: str, format: str | None) -> None:
        self._names, self._known = names, set(names)
        self._root = f"/{_composed(folder)}"
        self._format = format

    def find(self, cell: str) -> Sequence[str]:
        if cell in self._known:
            return (cell,)
        alias = _composed(cell).replace("\\", "/").removeprefix("./")
        if alias not in self._aliases:
            alias = self._below_root(alias)
        names = self._aliases.get(alias, ())
        if len(names) > 1:
            # Prefer the format that was asked for, and then files that are not in a subfolder.
            names = tuple(name for name in names if format_of(name) == self._format) or names
            names = tuple(name for name in names if name.count("/") == alias.count("/")) or names
        return names

    def _below_root(self, path: str) -> str:
        """Return `path` without the leading folders in which the whole set of files lies."""
        parts = path.split("/")
        for depth in range(len(parts) - 1, 0, -1):
            folder = "/".join(parts[:depth])
            if folder and self._root.endswith(f"/{folder}"):
                return "/".join(parts[depth:])
        return path

    @cached_property
    def _aliases(self) -> dict[str, tuple[str, ...]]:
        aliases: dict[str, tuple[str, ...]] = {}
        for name in self._names:
            path = _composed(name)
            spellings = {path, path.rpartition("/")[2]}
            stems = {strip_extension(spelling) for spelling in spellings}
            if self._format and not format_of(name):
                stems |= {spelling.rpartition(".")[0] for spelling in spellings}
            for alias in spellings | stems | {spelling.removesuffix(".gz") for spelling in spellings}:
                known = aliases.get(alias, ())
                # Thousands of folders may each hold a POSCAR, and a few are enough to show the clash.
                if alias and (len(known) < 3 or "/" not in name):
                    aliases[alias] = (*known, name)
        return aliases


def match_files(table: LabelTable, index: FileIndex) -> list[str | None]:
    """Return the file that each row names, or None."""
    files: list[str | None] = []
    for row, cell in enumerate(table.ids):
        names = index.find(cell)
        if len(names) > 1:
            raise StructureError(
                f"{table.place(row)}: {cell!r} could be {' or '.join(names)}. "
                "Write the file's whole name, or pass a format."
            )
        files.append(names[0] if names else None)
    table.refuse_repeats(files)
    return files


class IdMatcher:
    """Gives rows to frames, records and objects, whose ids are known only once they are read."""

    def __init__(self, table: LabelTable, keeps_unlisted: bool = False) -> None:
        self.table, self._keeps_unlisted = table, keeps_unlisted
        self._next_key = len(table.ids)  # The sort key of a structure that is kept without a row.
        self._row_of = {_composed(name): row for row, name in enumerate(table.ids)}
        self._is_used = np.zeros(len(table.ids), dtype=bool)
        self._advice: dict[int, str] = {}

    def row(self, name: str) -> int:
        """Return the row of an id, or -1."""
        name = _composed(name)
        return self._row_of[name] if name in self._row_of else self._row_of.get(strip_extension(name), -1)

    def _use_rows(self, ids: Sequence[str]) -> Integers:
        """Return the row of each id, or -1, and count those rows as used."""
        mistaken = self.table.titles.intersection(ids) - self._row_of.keys()
        if mistaken:
            raise StructureError(
                f"{self.table.location}: the row of {min(mistaken)!r} holds no number, so it was taken for a "
                "header. Give it its labels, or put a header such as id,label above it."
            )
        rows = np.array([self.row(name) for name in ids], np.int64)
        self._is_used[rows[rows >= 0]] = True
        return rows

    def label(self, block: Block, atoms_read: Integers, report: Report) -> tuple[Block, Integers, Integers]:
        """Return the structures to keep, with their rows' ids and labels; their sort keys; their atoms."""
        self._use_rows([remark.id for remark in report.skipped])
        table, rows = self.table, self._use_rows(block.ids)
        if not self._keeps_unlisted:
            report.unlisted += block.ids.take(np.flatnonzero(rows < 0))
        kept = np.flatnonzero(
            [row not in table.faults and (row >= 0 or self._keeps_unlisted) for row in rows.tolist()]
        )
        block, rows, atoms_read = block.take(kept), rows[kept], atoms_read[kept]
        unlisted = np.flatnonzero(rows < 0)
        for name, values in table.labels.items():
            block.properties[name] = values[rows]
            if len(unlisted):
                block.properties[name] = values[rows].astype(nan_dtype(values.dtype))
                block.properties[name][unlisted] = np.nan
        for name in table.per_atom:
            block.properties[name] = (block.properties[name].T * atoms_read).T
        for name, texts in table.tags.items():
            block.tags[name] = Ids.from_texts(texts[row] if row >= 0 else "" for row in rows.tolist())
        ids = (table.ids[row] if row >= 0 else own for row, own in zip(rows.tolist(), block.ids, strict=True))
        block.ids = Ids.from_texts(ids)
        rows[unlisted] = self._next_key + np.arange(len(unlisted))
        self._next_key += len(unlisted)
        return block, rows, atoms_read

    def note_ambiguous(self, name: str, longer: str) -> None:
        """Prepare the advice for a row that says `name`, where several files go by `longer` ones."""
        self._advice.setdefault(self.row(name), f"several files have this name. Write it as in {longer!r}.")

    def bad_rows(self) -> list[Remark]:
        """Return what is wrong with each row that has a bad id or label."""
        return [self._remark(row, cause) for row, cause in sorted(self.table.faults.items())]

    def unused_rows(self) -> list[Remark]:
        """Return the other rows whose id no structure has had."""
        missing = "no file or structure has this id. Add it, or remove the row."
        return [
            self._remark(row, self._advice.get(row, missing + self.table.encoding_hint(row)))
            for row in np.flatnonzero(~self._is_used).tolist()
            if row not in self.table.faults
        ]

    def refuse_shared_rows(self, rows: Integers) -> None:
        """Raise if several structures have the id of one row of labels. The `rows` are sorted."""
        repeats = rows[1:][rows[1:] == rows[:-1]]
        if self.table.labels and len(repeats):
            table, row = self.table, int(repeats[0])
            raise StructureError(
                printable(f"{table.place(row)}: several structures have the id {table.ids[row]!r}, ")
                + "but the row has the labels of one. Give each structure an id and a row of its own."
            )

    def _remark(self, row: int, cause: str) -> Remark:
        name = self.table.ids[row]
        return Remark(name, printable(f"{name} ({self.table.place(row)}): {cause}"))
