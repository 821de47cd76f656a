"""JSON of pymatgen, JARVIS, ALIGNN and ASE: one structure, or records in lists, dicts, tables or lines.

A file may be larger than memory, which rules out `pandas.read_json`. Its layout is told from outlines.
"""

import io
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.formats.json_stream import (
    JsonStream,
    Key,
    Unread,
    members,
    outline,
    read_lines,
    read_whole,
    too_deep,
)
from lazygraph.io.formats.parsing import TAG_NAMES, File, NoStructureError, Parse, split_compression
from lazygraph.io.formats.records import (
    CONTAINER_KEYS,
    INDEX_KEY,
    RawRecord,
    as_record,
    has_number,
    is_structure_field,
    split_records,
)
from lazygraph.labels import TARGET
from lazygraph.report import LabelNote
from lazygraph.structures.objects import ID_KEYS

KeyPath = tuple[Key, ...]

# A file may begin with so many records whose structure is missing.
_RECORDS_TRIED = 1024
# A dict in which more members hold structures is neither one record nor a table, and its keys are ids.
_MAX_COLUMNS = 8
_MAX_DEPTH = 64
_HEAD_LENGTH = 2**18
_NAMES_STRUCTURES = re.compile(r"(\w+_)?(structures?|atoms|molecules?|cifs?)", re.IGNORECASE)
# These keys are no ids: the first hold records, and the others describe them.
_GROUPS = (*CONTAINER_KEYS, "train", "val", "valid", "validation", "test")
_DESCRIPTIONS = """
    about author citation comment description info license meta metadata name note notes reference source
    status title url version
""".split()
_METADATA = (*ID_KEYS, *TAG_NAMES, *_DESCRIPTIONS)


def split(file: File) -> Iterator[Parse]:
    finder = _RecordFinder(file)
    with file.text() as stream:
        head = stream.read(_HEAD_LENGTH)
        if _has_lines(file.name, head):
            lines = chain(io.StringIO(head + stream.readline()), stream)
            records = finder.in_sequence(read_lines(lines))
        else:
            reader = JsonStream(stream, head)
            if not reader.peek():
                return
            first = reader.value()
            if _is_ase_database(outline(first)):
                from lazygraph.io.formats import ase

                yield from ase.split(file, "json")
                return
            records = finder.in_document(first, reader)
        yield from split_records(finder.with_notes(records))


def _has_lines(name: str, head: str) -> bool:
    """Tell whether each line holds a value. No single value has two dicts without a comma between them."""
    if head.lstrip().startswith(("[", "{\n")):
        return False
    return split_compression(name)[0].lower().endswith((".jsonl", ".ndjson")) or '}\n{"' in head


def _is_ase_database(value: Any) -> bool:
    """Tell whether it is ASE's database. Its list of ids comes last, and may be beyond the outline."""
    if not isinstance(value, dict):
        return False
    key, row = next(iter(value.items()), ("", None))
    has_row = key.isdigit() and isinstance(row, dict) and {"cell", "ctime", "numbers"} <= row.keys()
    return has_row or ("ids" in value and "nextid" in value)


class _RecordFinder:
    """Finds the records of one file, of which it holds only a few at a time."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._left_out: dict[str, None] = {}

    def with_notes(self, records: Iterator[RawRecord]) -> Iterator[RawRecord]:
        """Yield the records. The last has a note for each field that was left out."""
        last, count = next(records, None), 1
        if last is None:
            return
        try:
            for record in records:
                yield last
                last, count = record, count + 1
        except StructureError as error:
            raise StructureError(f"after record {count}, {error}") from error
        cause = "stands beside the structures but cannot be matched to them, so it is left out."
        notes = [
            LabelNote(f"{name!r} {cause} Put its values in the records.", name) for name in self._left_out
        ]
        yield last._replace(notes=tuple(notes))

    def in_document(self, value: Any, reader: JsonStream) -> Iterator[RawRecord]:
        """Yield the records in a file's first value, and in any that follow it."""
        later = reader.remaining_values()
        parts = outline(value)
        if isinstance(value, Unread) and isinstance(parts, dict) and not _shows_layout(parts):
            parts = self._look_ahead()
        if isinstance(parts, list):
            yield from self.in_sequence(read_whole(item) for _, item in members(value))
        elif isinstance(parts, dict) and _holds_structure(parts):
            yield from self._in_dict(value, parts)
        else:
            yield from self.in_sequence(chain([read_whole(value)], later))
        yield from self._in_list(enumerate(later, 1), ())

    def in_sequence(self, items: Iterator[Any]) -> Iterator[RawRecord]:
        """Yield the records among `items`, or raise if none of the first holds a structure."""
        head = []
        for item in islice(items, _RECORDS_TRIED):
            head.append(item)
            if _holds_structure(item):
                yield from self._in_list(enumerate(chain(head, items)), ())
                return
        for item in head:
            if isinstance(item, StructureError):
                raise item
        if head:
            raise NoStructureError(
                "this JSON holds no structure of pymatgen, JARVIS or ASE. Save one as they do."
            )

    def _look_ahead(self) -> dict[str, Any]:
        """Read ahead for labels that follow the structures, and return the members of the file's dict."""
        parts: dict[str, Any] = {}
        with self._file.text() as stream:
            for key, member in islice(members(JsonStream(stream).value()), _RECORDS_TRIED):
                seen = outline(member)
                if _holds_structure(seen) and _shows_layout(parts | {key: seen}):
                    return parts | {key: seen}
                parts[key] = self._read_past(member)
        return parts

    def _read_past(self, value: Any) -> Any:
        """Read a value to its end, and return it with None for each structure beyond its outline."""
        seen = outline(value)
        if not isinstance(value, Unread) or not _holds_structure(seen) or is_structure_field(seen):
            value = read_whole(value)
            self._file.restart_count()
            return value
        blanks: dict[Key, Any] = {}
        for key, member in members(value):
            self._read_past(member)
            blanks[key] = None
        blanks |= members(seen)
        return blanks if isinstance(seen, dict) else list(blanks.values())

    def _in_dict(self, value: Any, parts: dict[str, Any]) -> Iterator[RawRecord]:
        """Yield the records in a dict. `parts` show whether it is one record, a table or a dict of ids."""
        if _is_record("", parts):
            yield RawRecord(read_whole(value))
            return
        main = _main_column(parts)
        if main is None:
            yield from self._under_keys(value, parts, ())
            return
        for key, member in members(value):
            if key != main:
                self._read_past(member)
            elif _has_headings(parts):
                yield from _rows_under_headings(member, parts)
            else:
                yield from self._in_columns(member, main, parts)

    def _in_columns(self, cells: Any, main: str, parts: dict[str, Any]) -> Iterator[RawRecord]:
        """Yield the rows of pandas' orient="columns", or of lists side by side."""
        columns, keys = {}, dict(members(parts[main]))
        for path, column in _columns_beside(parts, parts[main]):
            if isinstance(column, dict):
                columns[path] = column
            elif len(column) == len(keys):
                columns[path] = dict(zip(keys, column, strict=True))
            elif has_number(column):
                self._left_out[path[-1]] = None
        without_structure = {key: None for column in columns.values() for key in column if key not in keys}
        for key, member in chain(members(cells), without_structure.items()):
            cell = read_whole(member)
            record = dict(as_record(cell) or (cell if isinstance(cell, dict) else {}))
            beside: dict[str, Any] = {}
            for (*above, name), column in columns.items():
                holder = beside
                for step in above:
                    holder = holder.setdefault(step, {})
                holder["id" if name == "ids" else name] = column.get(key)
            record |= {f"column_{name}" if name in record else name: part for name, part in beside.items()}
            yield RawRecord(record, (key,), has_index=True)

    def _under_keys(self, value: Any, parts: dict[str, Any], above: KeyPath) -> Iterator[RawRecord]:
        """Yield the records under a dict's keys. If those are ids, a member without a structure is broken."""
        with_structures = [key for key, part in parts.items() if _holds_structure(part)]
        has_ids = not with_structures or any(key not in _GROUPS for key in with_structures)
        for key, member in _opened_members(value, above):
            path, seen = (*above, key), outline(member)
            if is_structure_field(seen) or _is_record(key, seen):
                yield RawRecord(member, path)
            elif isinstance(seen, list) and _holds_structure(seen):
                yield from self._in_list(_opened_members(member, path), path)
            elif isinstance(seen, dict) and (_holds_structure(seen) or _holds_broken_records(seen)):
                yield from self._under_keys(member, seen, path)
            elif key in _METADATA or key.startswith("@"):
                continue
            elif has_ids and (isinstance(member, dict) or not has_number(member)):
                yield RawRecord(member, path)
            elif has_number(member) and (has_ids or isinstance(member, list)):
                self._left_out[key] = None

    def _in_list(self, items: Iterable[tuple[int, Any]], above: KeyPath) -> Iterator[RawRecord]:
        """Yield the records in a list. Each item is one, whole or broken, unless it holds several."""
        for position, item in items:
            path, seen = (*above, position), outline(item)
            if _is_row(seen):
                yield RawRecord(_unnamed_row(item), path)
            elif as_record(seen) or not _holds_structure(seen):
                yield RawRecord(read_whole(item), path)
            elif isinstance(seen, list):
                yield from self._in_list(_opened_members(item, path), path)
            else:
                yield from self._within_item(read_whole(item), path)

    def _within_item(self, item: dict[str, Any], path: KeyPath) -> Iterator[RawRecord]:
        """Yield the records in an item, such as the steps of a relaxation, which share its other fields."""
        with_structures = {key: value for key, value in item.items() if _holds_structure(value)}
        shared = {key: value for key, value in item.items() if key not in with_structures}
        if shared and all(map(as_record, with_structures.values())):
            yield RawRecord(item, path)
            return
        for record in self._under_keys(with_structures, with_structures, path):
            yield record._replace(value=shared | (as_record(record.value) or {}))


def _values_of(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) else ()


def _holds_structure(value: Any) -> bool:
    if isinstance(value, dict | str) and as_record(value):
        return True
    inner = _values_of(value)
    return not {dict, list, str}.isdisjoint(map(type, inner)) and any(map(_holds_structure, inner))


def _holds_broken_records(value: dict[str, Any]) -> bool:
    return any(isinstance(inner, dict) and "structure" in inner for inner in value.values())


def _is_record(key: Key, value: Any) -> bool:
    """Tell a dict of a structure and its labels from one of structures under their ids."""
    if not isinstance(value, dict) or as_record(value) is None:
        return False
    names = [name for name, member in value.items() if is_structure_field(member)]
    if len(names) > _MAX_COLUMNS:
        return False
    has_labels = any(isinstance(member, int | float | list) and member != [] for member in value.values())
    if not names or has_labels or any(map(_NAMES_STRUCTURES.fullmatch, names)):
        return True
    return len(names) == 1 and not _NAMES_STRUCTURES.fullmatch(str(key)) and not re.search(r"\d", names[0])


def _is_row(value: Any) -> bool:
    """Tell whether `value` is a list of a structure and its labels."""
    if not isinstance(value, list):
        return False
    count = sum(as_record(cell) is not None for cell in value)
    return count == 1 or (count > 1 and any(isinstance(cell, int | float | list) for cell in value))


def _opened_members(value: Any, path: KeyPath) -> Iterator[tuple[Any, Any]]:
    """Yield the members of `value`, of which only those with many structures may stay `Unread`."""
    if len(path) > _MAX_DEPTH:
        raise too_deep()
    for key, member in members(value):
        stays = (
            isinstance(member, Unread)
            and _holds_structure(member.outline)
            and not _is_record(key, member.outline)
            and not (isinstance(key, int) and _is_row(member.outline))
        )
        yield key, member if stays else read_whole(member)


def _has_headings(parts: dict[str, Any]) -> bool:
    """Tell whether it has pandas' orient="split", which is Matbench's, or orient="table"."""
    has_headings = isinstance(parts.get("columns"), list) or isinstance(parts.get("schema"), dict)
    return has_headings and isinstance(parts.get("data"), list)


def _shows_layout(parts: dict[str, Any]) -> bool:
    """Tell whether the first members of a dict rule out that labels follow apart from their structures."""
    with_structures = {key: part for key, part in parts.items() if _holds_structure(part)}
    if _has_headings(parts):
        return "index" in parts or "schema" in parts
    for key, part in with_structures.items():
        records = [cell for cell in _values_of(part) if as_record(cell) is cell and cell is not None]
        # A list under another name may be a record's ionic steps, and a dict pandas' column of entries.
        if records and (key in _GROUPS if isinstance(part, list) else "@class" not in records[0]):
            return True
    return len(with_structures) > _MAX_COLUMNS or is_structure_field(parts)


def _main_column(parts: dict[str, Any]) -> str | None:
    """Return the key of the structures to which the other members belong, if there is one."""
    if _has_headings(parts):
        return "data"
    keys = [key for key, part in parts.items() if _holds_structure(part)]
    if any(_is_record(key, parts[key]) or not any(map(as_record, _values_of(parts[key]))) for key in keys):
        return None
    usual = [key for key in keys if key in ("structure", "structures", "atoms", "cif")]
    main = (usual or keys)[0]
    beside = [column for _, column in _columns_beside(parts, parts[main])]
    is_keyed = any(isinstance(column, dict) for column in beside)
    if len(keys) == 1 or len(usual) == 1:
        return main if is_keyed or (beside and isinstance(parts[main], list)) else None
    if is_keyed and len(keys) <= _MAX_COLUMNS:
        raise StructureError(
            f'it has several columns of structures, {keys}. Name the one to load "structure".'
        )
    return None


def _columns_beside(parts: dict[str, Any], structures: Any) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path to each list of labels, and to each dict that has some of the keys of `structures`."""
    keys = structures if isinstance(structures, dict) else ()
    for name, part in parts.items():
        if not isinstance(part, list | dict) or _holds_structure(part):
            continue
        if isinstance(part, list) or not part.keys().isdisjoint(keys):
            yield (name,), part
        else:
            yield from (((name, *path), column) for path, column in _columns_beside(part, structures))


def _rows_under_headings(rows: Any, parts: dict[str, Any]) -> Iterator[RawRecord]:
    if "columns" not in parts:
        key = next(iter(parts["schema"].get("primaryKey") or ()), None)
        for _, row in members(rows):
            yield RawRecord(
                {INDEX_KEY if name == key else name: value for name, value in read_whole(row).items()}
            )
        return
    names, index = [str(name) for name in parts["columns"]], parts.get("index")
    count = 0
    for position, member in members(rows):
        row, count = read_whole(member), position + 1
        if not isinstance(row, list) or len(row) != len(names):
            raise StructureError(f"row {position} lacks a cell for each of {names}. Write the file again.")
        label = {INDEX_KEY: index[position]} if index and position < len(index) else {}
        yield RawRecord(dict(zip(names, row, strict=True)) | label)
    if index is not None and count != len(index):
        raise StructureError(f"its index has {len(index)} entries for {count} rows. Write the file again.")


def _unnamed_row(cells: list[Any]) -> dict[str, Any]:
    """Return the record for a row of pandas' orient="values". As in a table, a lone label is the target."""
    record = {f"column_{position}": cell for position, cell in enumerate(cells)}
    labels = [name for name, cell in record.items() if not isinstance(cell, dict | str)]
    if len(labels) == 1:
        record[TARGET] = record.pop(labels[0])
    return record
