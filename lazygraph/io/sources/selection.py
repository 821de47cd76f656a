"""Which files of a collection are read, in which order, and with which labels."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from lazygraph.errors import StructureError
from lazygraph.io.formats import format_of
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.sources.entries import Entry, Naming
from lazygraph.io.sources.listing import Archive, Collection, Origin, is_archive
from lazygraph.io.tables.matching import FileIndex, IdMatcher, listed_entries, match_files
from lazygraph.io.tables.table import Table, read_table
from lazygraph.report import Remark, Report

# ALIGNN's files, in its order of preference. Records hold their structures, and tables name files.
_ZIPPED_RECORDS = "id_prop.json.zip"
RECORD_FILES = (_ZIPPED_RECORDS, "id_prop.json")
_TABLES = ("id_prop.csv", "id_prop.tsv")


class Selector:
    """Labels reach files through their entries, and all else through `matcher`, once it is read."""

    def __init__(self, targets: File | Table | None, format: str | None, report: Report) -> None:
        self.targets = targets
        self.matcher: IdMatcher | None = None
        self._format = format
        self._report = report

    def match_by_id(self) -> None:
        if self.targets is not None and self.matcher is None:
            self.matcher = IdMatcher(self._read(self.targets, None))

    def entries(self, collection: Collection, is_only_part: bool) -> Iterator[Entry]:
        names = self._structure_files(collection)
        others = [name for name in names if format_of(name) != "json"]
        records, own_table = _find(collection, RECORD_FILES), _find(collection, _TABLES)
        if records and (self.targets is None or not others):
            self._note_unused_tables(collection, used=None)
            self._report.unlisted += others
            yield from self._record_entries(collection, records)
            return

        self._note_unused_tables(collection, used=own_table)
        found = collection.file(own_table) if own_table else None
        is_lone_file = collection.origin is Origin.NAMED and len(collection.names) == 1
        naming = Naming.OWN if is_lone_file else Naming.FILE
        if self.matcher is None and (source := self.targets or found) is not None:
            index = FileIndex(collection, self._format)
            table = self._read(source, index)
            files = match_files(table, index)
            # A table that names no file may name the frames in them.
            if any(files) or not (names and is_only_part and (self.targets or len(others) <= 1)):
                self._note_unlisted(names, set(filter(None, files)))
                yield from listed_entries(table, collection, files)
                return
            self.matcher, naming = IdMatcher(table), Naming.OWN
        yield from _unlabelled_entries(collection, names, naming)

    def preview_ids(self, collections: Iterable[Collection]) -> Iterator[str]:
        """Yield the ids that `entries` will give to these parts of a source, and report nothing."""
        trial = Selector(self.targets, self._format, Report())
        trial.matcher = self.matcher
        return (entry.id for part in collections for entry in trial.entries(part, is_only_part=False))

    def _record_entries(self, collection: Collection, name: str) -> Iterator[Entry]:
        self.match_by_id()
        file = collection.file(name)
        if is_archive(name) and file.path is not None:
            with ExitStack() as closing:
                yield from self.entries(Archive(file.location, closing), is_only_part=False)
        else:
            yield Entry(file, name, Naming.OWN, file.location, size=file.size)

    def _structure_files(self, collection: Collection) -> list[str]:
        """Return the files to read unless a table says otherwise, and report the rest."""
        candidates = [name for name in collection.names if not _is_table(name) and name != _ZIPPED_RECORDS]
        if collection.origin is Origin.NAMED:
            return candidates or collection.names
        names = [
            name for name in candidates if (implied := format_of(name)) and self._format in (None, implied)
        ]
        if not names and (self._format or collection.origin is Origin.GLOB):
            return candidates
        chosen = set(names)
        self._report.ignored += [name for name in candidates if name not in chosen]
        return names

    def _note_unlisted(self, names: list[str], listed: set[str]) -> None:
        # Beside structures of another format, JSON files are usually settings.
        expects_json = any(format_of(name) == "json" for name in listed)
        self._report.ignored[:] = [name for name in self._report.ignored if name not in listed]
        for name in names:
            if name not in listed:
                is_structure = expects_json or format_of(name) != "json"
                (self._report.unlisted if is_structure else self._report.ignored).append(name)

    def _note_unused_tables(self, collection: Collection, used: str | None) -> None:
        if self.targets is not None:
            return
        for name in collection.names:
            if name == used or not _is_table(name):
                continue
            if name.rpartition("/")[2].lower() in _TABLES:
                reason = "this table is not used. Pass it as targets, or load its own folder."
                self._report.warnings.append(Remark(collection.file(name).location, reason))
            else:
                self._report.ignored.append(name)

    def _read(self, table: File | Table, index: FileIndex | None) -> Table:
        if isinstance(table, File):
            table = read_table(table, lambda cell: bool(index and index.find(cell)))
        self._report.warnings += table.notes
        return table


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
    return split_compression(name)[0].lower().endswith((".csv", ".tsv"))


def _find(collection: Collection, wanted: tuple[str, ...]) -> str | None:
    """Return the first of the `wanted` files that lies at the top of `collection`, compressed or not."""
    candidates = (name for name in collection.names if name.lower().startswith(wanted))
    found = {split_compression(name)[0].lower(): name for name in candidates}
    return next((found[name] for name in wanted if name in found), None)
