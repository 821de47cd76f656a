"""Which files of a collection are read, in which order, and with which labels."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats import format_of
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import Parsed
from lazygraph.io.labels.choice import LabelChoice, infinite_label
from lazygraph.io.sources.entries import Entry, Naming
from lazygraph.io.sources.listing import Archive, Collection, Origin, is_archive
from lazygraph.io.tables.matching import FileIndex, IdMatcher, match_files
from lazygraph.io.tables.table import Table, read_table
from lazygraph.report import Remark, Report

# ALIGNN's files, in its order of preference. Records hold their structures, and tables name files.
_ZIPPED_RECORDS = "id_prop.json.zip"
RECORD_FILES = (_ZIPPED_RECORDS, "id_prop.json")
_TABLES = ("id_prop.csv", "id_prop.tsv", "id_prop.xlsx", "id_prop.parquet")


class Chosen(NamedTuple):
    """The files of a collection that will be read."""

    ids: Sequence[str]
    entries: Iterator[Entry]


@dataclass
class Selector:
    """Labels reach files through their entries, and all else through `matcher`, once it is read."""

    targets: File | Table | None
    format: str | None
    choice: LabelChoice
    report: Report
    matcher: IdMatcher | None = None
    table: Table | None = None  # The last that was read.
    has_records: bool = False  # Whether one of `RECORD_FILES` was chosen.
    offered: dict[str, None] = field(default_factory=dict)  # The tables' own names for their columns.

    def match_by_id(self) -> None:
        if self.targets is not None and self.matcher is None:
            self.matcher = IdMatcher(self._read(self.targets, None))

    def choose(self, collection: Collection, is_only_part: bool = False) -> Chosen:
        """Choose the files and read their table at once. For an only part, that may set `matcher`."""
        names = self._structure_files(collection)
        others = [name for name in names if format_of(name) != "json"]
        records, own_table = _find(collection, RECORD_FILES), _find(collection, _TABLES)
        if records and (self.targets is None or not others):
            self._note_unused_tables(collection, used=None)
            self.report.unlisted += others
            self.match_by_id()
            self.has_records = True
            return Chosen([], self._record_entries(collection.file(records)))

        self._note_unused_tables(collection, used=own_table)
        found = collection.file(own_table) if own_table else None
        is_lone_file = collection.origin is Origin.NAMED and len(collection.names) == 1
        naming = Naming.OWN if is_lone_file else Naming.FILE
        if self.matcher is None and (source := self.targets or found) is not None:
            index = FileIndex(collection.names, collection.top, self.format)
            table = self._read(source, index)
            files = match_files(table, index)
            # A table that names no file may name the frames in them.
            if any(files) or not (names and is_only_part and (self.targets or len(others) <= 1)):
                self._note_unlisted(names, set(filter(None, files)))
                return Chosen(table.ids, _labelled_entries(collection, files, table))
            self.matcher, naming = IdMatcher(table), Naming.OWN
        return Chosen(names, _unlabelled_entries(collection, names, naming))

    def _record_entries(self, file: File) -> Iterator[Entry]:
        if is_archive(file.name) and file.path is not None:
            with ExitStack() as closing:
                yield from self.choose(Archive(file.location, closing)).entries
        else:
            yield Entry(file, file.name, Naming.OWN, file.location, size=file.size)

    def _structure_files(self, collection: Collection) -> list[str]:
        """Return the files to read unless a table says otherwise, and report the rest."""
        candidates = [name for name in collection.names if not _is_table(name) and name != _ZIPPED_RECORDS]
        if isinstance(self.targets, File):
            # A Parquet table may lie among Parquet files of structures.
            candidates = [name for name in candidates if not _is_same(collection, name, self.targets)]
        if collection.origin is Origin.NAMED:
            return candidates or collection.names
        names = [
            name for name in candidates if (implied := format_of(name)) and self.format in (None, implied)
        ]
        if not names and (self.format or collection.origin is Origin.GLOB):
            return candidates or collection.names
        chosen = set(names)
        self.report.ignored += [name for name in candidates if name not in chosen]
        return names

    def _note_unlisted(self, names: list[str], listed: set[str]) -> None:
        # Beside structures of another format, JSON files are usually settings.
        expects_json = any(format_of(name) == "json" for name in listed)
        self.report.ignored[:] = [name for name in self.report.ignored if name not in listed]
        for name in names:
            if name not in listed:
                is_setting = not expects_json and format_of(name) == "json"
                (self.report.ignored if is_setting else self.report.unlisted).append(name)

    def _note_unused_tables(self, collection: Collection, used: str | None) -> None:
        if self.targets is not None:
            return
        for name in collection.names:
            if name == used or not _is_table(name):
                continue
            if name.rpartition("/")[2].lower() in _TABLES:
                reason = "this table is not used. Pass it as targets, or load its own folder."
                self.report.warnings.append(Remark(collection.file(name).location, reason))
            else:
                self.report.ignored.append(name)

    def _read(self, table: File | Table, index: FileIndex | None) -> Table:
        """Return the table with the chosen labels, converted. Only totals per atom stay in its `units`."""
        if isinstance(table, File):
            table = read_table(table, lambda cell: bool(index and index.find(cell)), self.choice)
        self.report.warnings += table.notes
        self.offered.update(dict.fromkeys(table.offered))
        for name, values in table.labels.items():
            for row in np.flatnonzero(np.isinf(values).any(tuple(range(1, values.ndim)))).tolist():
                table.faults.setdefault(row, infinite_label(name))
        chosen = self.choice.pick(table.labels)
        try:
            conversion = self.choice.conversion(chosen, table.units)
        except StructureError as error:
            raise StructureError(f"{table.location}: {error}") from error
        self.report.converted += conversion.converted
        self.table = replace(
            table,
            labels=conversion.shape_and_scale(chosen, row_axes=1),
            tags=self.choice.rename_tags(table.tags),
            units=dict.fromkeys(conversion.per_atom, "eV/atom"),
        )
        return self.table


def _labelled_entries(collection: Collection, files: list[str | None], table: Table) -> Iterator[Entry]:
    """Yield an entry for each row, with its file and labels."""
    missing = f"{collection.root} has no such file. Add the file, or remove the row."
    # Bad rows come first, so that their error need not wait for the files above them.
    for row, name in enumerate(files):
        if name is None or row in table.faults:
            error = StructureError(table.faults.get(row, missing + table.doubt_encoding(row)))
            yield Entry(Parsed(error), table.ids[row], Naming.GIVEN, table.place(row))
    for row in collection.reading_order(files):
        if (name := files[row]) is not None and row not in table.faults:
            file = collection.file(name)
            entry = Entry(file, table.ids[row], Naming.GIVEN, file.location, row, size=file.size)
            entry.labels = {key: values[row] for key, values in table.labels.items()}
            entry.tags = {key: texts[row] for key, texts in table.tags.items()}
            entry.per_atom = tuple(table.units)
            yield entry


def _unlabelled_entries(collection: Collection, names: list[str], naming: Naming) -> Iterator[Entry]:
    if not names:
        raise StructureError(
            f"{collection.root} holds no file of a known structure format. "
            'Check the path, or name the format, as in format="poscar".'
        )
    is_optional = collection.origin is not Origin.NAMED
    for rank in collection.reading_order(names):
        file = collection.file(names[rank])
        yield Entry(file, file.name, naming, file.location, rank, size=file.size, is_optional=is_optional)


def _is_table(name: str) -> bool:
    base = split_compression(name)[0].rpartition("/")[2].lower()
    return base.endswith((".csv", ".tsv", ".xlsx")) or base in _TABLES


def _is_same(collection: Collection, name: str, table: File) -> bool:
    return (
        name.endswith(table.name) and Path(collection.top, name).resolve() == Path(str(table.path)).resolve()
    )


def _find(collection: Collection, wanted: tuple[str, ...]) -> str | None:
    """Return the first of the `wanted` files that lies at the top of `collection`, compressed or not."""
    candidates = (name for name in collection.names if name.lower().startswith(wanted))
    found = {split_compression(name)[0].lower(): name for name in candidates}
    return next((found[name] for name in wanted if name in found), None)
