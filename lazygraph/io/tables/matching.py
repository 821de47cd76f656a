"""Which row of a table belongs to which file or structure."""

import unicodedata
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from lazygraph.common.printable import printable
from lazygraph.convert.frames import Block
from lazygraph.errors import StructureError
from lazygraph.io.formats import format_of, strip_extension
from lazygraph.io.tables.table import Table
from lazygraph.report import Remark, Report
from lazygraph.structures.ids import Ids
from lazygraph.structures.ragged import Integers


def _composed(text: str) -> str:
    """macOS may keep an accent apart from its letter."""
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
        """Return `path` without the leading folders in which the whole collection lies."""
        parts = path.split("/")
        for depth in range(len(parts) - 1, 0, -1):
            if (folder := "/".join(parts[:depth])) and self._root.endswith(f"/{folder}"):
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


def match_files(table: Table, index: FileIndex) -> list[str | None]:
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

    def __init__(self, table: Table) -> None:
        self.table = table
        self._row_of = {_composed(name): row for row, name in enumerate(table.ids)}
        self._is_used = np.zeros(len(table.ids), dtype=bool)
        self._untaken = sorted(table.faults.items())
        self._advice: dict[int, str] = {}

    def row(self, name: str) -> int:
        """Return the row of an id, or -1."""
        name = _composed(name)
        return self._row_of[name] if name in self._row_of else self._row_of.get(strip_extension(name), -1)

    def claim(self, ids: Sequence[str]) -> Integers:
        """Return the row of each id, or -1, and count those rows as used."""
        if mistaken := self.table.titles.intersection(ids) - self._row_of.keys():
            raise StructureError(
                f"{self.table.location}: the row of {min(mistaken)!r} holds no number, so it was taken for a "
                "header. Give it its labels, or put a header such as id,label above it."
            )
        rows = np.array([self.row(name) for name in ids], np.int64)
        self._is_used[rows[rows >= 0]] = True
        return rows

    def label(self, block: Block, report: Report) -> tuple[Block, Integers, Integers]:
        """Return the structures that have a sound row, with its id and labels; their rows; their indices."""
        table, rows = self.table, self.claim(block.ids)
        report.unlisted += block.ids.take(np.flatnonzero(rows < 0))
        kept = np.flatnonzero([row >= 0 and row not in table.faults for row in rows.tolist()])
        block, rows = block.take(kept), rows[kept]
        block.properties.update({name: values[rows] for name, values in table.labels.items()})
        block.tags.update({name: texts.take(rows) for name, texts in table.tags.items()})
        return block._replace(ids=Ids.from_texts(table.ids[row] for row in rows)), rows, kept

    def note_ambiguous(self, name: str, longer: str) -> None:
        """Prepare the advice for a row that says `name`, where several files go by `longer` ones."""
        self._advice.setdefault(self.row(name), f"several files have this name. Write it as in {longer!r}.")

    def take_faults(self, is_complete: bool) -> list[Remark]:
        """Return, each once, the rows with a bad label, and when all is read those that nothing claimed."""
        faults, self._untaken = self._untaken, []
        if is_complete:
            missing = "no file or structure has this id. Add it, or remove the row."
            unused = (row for row in np.flatnonzero(~self._is_used).tolist() if row not in self.table.faults)
            faults += [
                (row, self._advice.get(row, missing + self.table.doubt_encoding(row))) for row in unused
            ]
        ids, place = self.table.ids, self.table.place
        return [Remark(ids[row], printable(f"{ids[row]} ({place(row)}): {cause}")) for row, cause in faults]
