"""From the parts of a source to entries: which are read, in which order, and with which labels."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.formats import format_of, is_spreadsheet
from lazygraph.io.formats.parsing import File, Parsed, split_compression
from lazygraph.io.formats.sheet import is_dataframe
from lazygraph.io.jobs import Entry
from lazygraph.io.options import LabelChoice, Options
from lazygraph.io.reuse import check_new_labels, renamed_provenance, stays_as_packed
from lazygraph.io.sources import (
    Archive,
    FileSet,
    Listing,
    MissingSourceError,
    Part,
    common_folder,
    expand_path,
    is_archive,
    is_path,
    object_entries,
    stored_entries,
)
from lazygraph.io.store import StoredStructures
from lazygraph.io.tables import FileIndex, IdMatcher, LabelTable, dataframe_table, match_files, read_table
from lazygraph.report import Provenance, Remark, Report, join_provenances, provenance_of
from lazygraph.structures import Structures

# ALIGNN's files, in its order of preference. Records hold their structures, and tables name files.
_ZIPPED_RECORDS = "id_prop.json.zip"
_RECORD_FILES = (_ZIPPED_RECORDS, "id_prop.json")
_TABLES = ("id_prop.csv", "id_prop.tsv", "id_prop.xlsx", "id_prop.parquet")
# A sort key counts rows within a part, and parts above these bits.
_PART_BITS = 40
# Of so many files, each is likely to hold one structure.
_MANY_FILES = 100


def open_targets(targets: Any, choice: LabelChoice) -> File | LabelTable | None:
    """Return the `targets` of `load` as a file yet to be read, or as a table."""
    if targets is None:
        return None
    if is_dataframe(targets):
        return dataframe_table(targets, choice)
    if not is_path(targets):
        raise TypeError(f"targets must be a path or a DataFrame, not {type(targets)}.")
    path = Path(expand_path(targets))
    if not path.is_file():
        raise MissingSourceError(f"The table {str(path)!r} is no file. Check the path.")
    return File.on_disk(path.name, str(path), str(path.absolute()))


class Selection:
    """The entries that a call of `load` reads, and the report of what it passes over.

    Tables of labels are read at once. A row that names a file reaches it through its entry. A row that names
    a frame, a record or an object reaches it through `matcher`, once the structure's id is known.
    """

    def __init__(self, parts: Iterable[Part], targets: File | LabelTable | None, options: Options) -> None:
        self._parts, self._targets, self._options = parts, targets, options
        self.report = Report()
        self.offered: dict[str, None] = {}  # The source's names for its labels and tags, chosen or not.
        self.matcher: IdMatcher | None = None
        self.table: LabelTable | None = None  # The last that was read.
        self.has_records = False  # Whether the structures come from ALIGNN's id_prop.json.
        self._inherited: list[Provenance] = []  # Those of the stores and `Structures` among the parts.
        self._inherited_of_alignn: set[str] = set()
        self._is_all_final = True
        self._keeps_unlisted = options.choice.missing == "keep"

        listed = parts if isinstance(parts, list) else []
        file_sets = [part for part in listed if isinstance(part, FileSet)]
        is_only_part = len(listed) == len(file_sets) == 1
        if not is_only_part:
            self._match_by_id()
        self._chosen = {part: self._choose(part, is_only_part) for part in file_sets}
        count = sum(len(part.names) for part in file_sets)
        self.expected_count = count if count > _MANY_FILES else None

    def entries(self) -> Iterator[Entry]:
        """Yield an entry for each file and object, once."""
        is_one_folder = len(self._chosen) <= 1
        uses: Counter[str] = Counter()
        if not is_one_folder:
            uses.update(name for ids, _ in self._chosen.values() for name in ids)
        top = common_folder([f"{part.top}/" for part in self._chosen])
        num_files = sum(len(ids) for ids, _ in self._chosen.values())
        for number, part in enumerate(self._parts):
            is_final = False
            if isinstance(part, StoredStructures):
                is_final = stays_as_packed(part, self._options, self._targets is not None)
                entries = stored_entries(self._note_provenance(part, is_final), is_final)
            elif isinstance(part, FileSet):
                _, entries = self._chosen.get(part) or self._choose(part)
            else:
                entries = object_entries((place, self._note_provenance(item)) for place, item in part)
            self._is_all_final &= is_final
            for entry in entries:
                entry.sort_key += number << _PART_BITS
                entry.is_among_files = num_files > 1
                if not is_one_folder and isinstance(part, FileSet):
                    entry.id = _distinct_id(entry.id, part.top, top, uses, self.matcher)
                yield entry

    def provenance(self, properties: Collection[str]) -> Provenance:
        """Return how the structures were read, once they all are and the report is complete."""
        options = self._options
        own = Provenance(
            primitive=options.reduces and not self.report.unknown_labels,
            tolerance=options.tolerance,
            reader=options.reader,
            reduced=bool(self.report.reduced),
            extensive=[name for name in properties if options.grows(name)],
        )
        joined = join_provenances(self._inherited if self._is_all_final else [own, *self._inherited])
        of_alignn = set(properties) if self.has_records else self._inherited_of_alignn & set(properties)
        if self.table and Path(self.table.location).name.lower().startswith("id_prop."):
            of_alignn |= self.table.labels.keys()
        elif self.table:
            of_alignn -= self.table.labels.keys()
        return joined._replace(of_alignn=sorted(of_alignn), converted=list(map(list, self.report.converted)))

    def _note_provenance(self, item: Any, is_final: bool = False) -> Any:
        """Return `item`. If it was loaded before, note how, and check that the table's labels suit it."""
        if isinstance(item, Structures):
            check_new_labels(item, self.matcher.table.labels if self.matcher else (), self._options)
            provenance = renamed_provenance(provenance_of(item), self._options.choice)
            self._inherited_of_alignn.update(provenance.of_alignn or ())
            if (is_final or provenance.reduced) and provenance not in self._inherited:
                self._inherited.append(provenance)
        return item

    def _match_by_id(self) -> None:
        if self._targets is not None and self.matcher is None:
            self.matcher = IdMatcher(self._read(self._targets, None), self._keeps_unlisted)

    def _choose(self, file_set: FileSet, is_only_part: bool = False) -> tuple[Sequence[str], Iterator[Entry]]:
        """Return the ids and the entries of the files to read. For an only part, this may set `matcher`."""
        names = self._structure_files(file_set)
        others = [name for name in names if format_of(name) != "json"]
        records, own_table = _find(file_set, _RECORD_FILES), _find(file_set, _TABLES)
        if records and (self._targets is None or not others):
            self._note_unused_tables(file_set, used=None)
            self._match_by_id()
            self.has_records = True
            return [], chain(
                self._record_entries(file_set.file(records)), self._unlisted(file_set, others, 1)
            )

        self._note_unused_tables(file_set, used=own_table)
        found = file_set.file(own_table) if own_table else None
        is_lone_file = file_set.listing is Listing.NAMED and len(file_set.names) == 1
        source = self._targets or found
        prefers_own_id = is_lone_file
        if self.matcher is None and source is not None:
            index = FileIndex(file_set.names, file_set.top, self._options.format)
            table = self._read(source, index)
            files = match_files(table, index)
            may_name_frames = names and is_only_part and (self._targets or len(others) <= 1)
            if any(files) or not may_name_frames:
                unlisted = self._unlisted(file_set, self._find_unlisted(names, files), len(files))
                return table.ids, chain(_labelled_entries(file_set, files, table), unlisted)
            self.matcher, prefers_own_id = IdMatcher(table, self._keeps_unlisted), True
        return names, _unlabelled_entries(file_set, names, prefers_own_id)

    def _record_entries(self, file: File) -> Iterator[Entry]:
        if is_archive(file.name) and file.path is not None:
            with ExitStack() as resources:
                yield from self._choose(Archive(file.location, resources))[1]
        else:
            yield Entry.of_file(file, file.name, prefers_own_id=True)

    def _structure_files(self, file_set: FileSet) -> list[str]:
        """Return the files to read unless a table says otherwise, and report the rest."""
        candidates = [name for name in file_set.names if not _is_table(name) and name != _ZIPPED_RECORDS]
        if isinstance(self._targets, File):
            # A Parquet table may lie among Parquet files of structures.
            candidates = [name for name in candidates if not _is_same(file_set, name, self._targets)]
        if file_set.listing is Listing.NAMED:
            return candidates or file_set.names
        format = self._options.format
        names = list(filter(format_of, candidates))
        if format:
            names = [name for name in names if format_of(name) == format]
        if not names and (format or file_set.listing is Listing.GLOB):
            return candidates or file_set.names
        chosen = set(names)
        self.report.ignored += [name for name in candidates if name not in chosen]
        return names

    def _find_unlisted(self, names: list[str], files: list[str | None]) -> list[str]:
        """Return the files of structures among `names` that are not a table's `files`."""
        listed = set(filter(None, files))
        # Beside structures of another format, JSON files are usually settings.
        expects_json = any(format_of(name) == "json" for name in listed)
        self.report.ignored[:] = [name for name in self.report.ignored if name not in listed]
        unlisted: list[str] = []
        for name in names:
            if name in listed:
                continue
            if format_of(name) == "json" and not expects_json:
                self.report.ignored.append(name)
            else:
                unlisted.append(name)
        return unlisted

    def _unlisted(self, file_set: FileSet, names: list[str], first_key: int) -> Iterable[Entry]:
        """Return entries for the files that have no labels, or else report them as left out."""
        if names and self._keeps_unlisted:
            return _unlabelled_entries(file_set, names, prefers_own_id=False, first_key=first_key)
        self.report.unlisted += names
        return ()

    def _note_unused_tables(self, file_set: FileSet, used: str | None) -> None:
        """Report the tables in `file_set` that are not used, unless the user has named one."""
        if self._targets is not None:
            return
        for name in file_set.names:
            if name == used or not _is_table(name):
                continue
            if name.rpartition("/")[2].lower() in _TABLES:
                reason = "this table is not used. Pass it as targets, or load its own folder."
                self.report.warnings.append(Remark(file_set.file(name).location, reason))
            else:
                self.report.ignored.append(name)

    def _read(self, table: File | LabelTable, index: FileIndex | None) -> LabelTable:
        """Return the table, read if it is still a file, and add what it says to the report."""
        if isinstance(table, File):
            table = read_table(table, lambda cell: bool(index and index.find(cell)), self._options.choice)
        self.report.warnings += table.notes
        self.report.converted += table.converted
        self.offered.update(dict.fromkeys(table.offered))
        self.table = table
        return table


def _labelled_entries(file_set: FileSet, files: list[str | None], table: LabelTable) -> Iterator[Entry]:
    """Yield an entry for each row, with its file and labels."""
    missing = f"{file_set.root} has no such file. Add the file, or remove the row."
    # Bad rows come first, so that their error need not wait for the files above them.
    for row, name in enumerate(files):
        if name is None or row in table.faults:
            error = StructureError(table.faults.get(row, missing + table.encoding_hint(row)))
            yield Entry(Parsed(error), table.ids[row], table.place(row))
    for row in file_set.reading_order(files):
        name = files[row]
        if name is not None and row not in table.faults:
            yield Entry.of_file(
                file_set.file(name),
                table.ids[row],
                sort_key=row,
                labels={key: values[row] for key, values in table.labels.items()},
                tags={key: texts[row] for key, texts in table.tags.items()},
                per_atom=table.per_atom,
            )


def _unlabelled_entries(
    file_set: FileSet, names: list[str], prefers_own_id: bool, first_key: int = 0
) -> Iterator[Entry]:
    if not names:
        raise StructureError(
            f"{file_set.root} holds no file of a known structure format. "
            'Check the path, or name the format, as in format="poscar".'
        )
    is_optional = file_set.listing is not Listing.NAMED
    for place in file_set.reading_order(names):
        file, key = file_set.file(names[place]), first_key + place
        yield Entry.of_file(
            file, file.name, prefers_own_id=prefers_own_id, sort_key=key, is_optional=is_optional
        )


def _distinct_id(name: str, folder: str, top: str, uses: Counter[str], matcher: IdMatcher | None) -> str:
    """Return the id of a file in one of several folders below `top`.

    A name that occurs once stays the id. One that repeats gets its folder, as in a/POSCAR and b/POSCAR.
    """
    path, distinct = f"{folder}/{name}", name
    from_top = path.removeprefix(top)
    if uses[name] > 1 and from_top != name:
        distinct = path if from_top in uses else from_top
    if matcher is None or matcher.row(distinct) >= 0:
        return distinct
    if distinct != name:
        matcher.note_ambiguous(name, distinct)
    # A table may write more of the path than is needed.
    parts = path.split("/")
    longer = ("/".join(parts[start:]) for start in range(len(parts) - distinct.count("/") - 1))
    return next((each for each in longer if matcher.row(each) >= 0 and each not in uses), distinct)


def _is_table(name: str) -> bool:
    return is_spreadsheet(name) or split_compression(name)[0].rpartition("/")[2].lower() in _TABLES


def _is_same(file_set: FileSet, name: str, table: File) -> bool:
    return name.endswith(table.name) and Path(file_set.top, name).resolve() == Path(str(table.path)).resolve()


def _find(file_set: FileSet, wanted: tuple[str, ...]) -> str | None:
    """Return the first of the `wanted` files that lies at the top of `file_set`, compressed or not."""
    candidates = (name for name in file_set.names if name.lower().startswith(wanted))
    found = {split_compression(name)[0].lower(): name for name in candidates}
    return next((found[name] for name in wanted if name in found), None)
