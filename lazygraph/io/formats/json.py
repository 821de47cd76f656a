"""JSON of pymatgen, JARVIS, ALIGNN and ASE: one structure, or records in lists, dicts, tables or lines."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.formats._json_shapes import (
    holds_structure,
    is_record,
    is_row,
    opened_members,
)
from lazygraph.io.formats._json_tables import Table, columns_in, holds_numbers, unnamed_row
from lazygraph.io.formats._json_text import Key, Large, Reader, load, members, outline
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import NoStructureError, Parse
from lazygraph.io.formats.records import Found, as_record, split_records
from lazygraph.report import LabelNote

Path = tuple[Key, ...]

# A list may begin with records whose structure is missing.
_RECORDS_TRIED = 64
# A dict in which more members hold structures is neither one record nor a table, and its keys are ids.
_MOST_COLUMNS = 8
# Beyond so many members that are no records, the rest of a dict is read as one value.
_MOST_LABELS = 1024


def split(file: File) -> Iterator[Parse]:
    with file.text() as stream:
        reader = Reader(stream)
        if not (opener := reader.peek()):
            return
        first = reader.value()
        if opener == "{" and _is_ase_database(outline(first)):
            from lazygraph.io.formats import through_ase

            yield from through_ase.split(file, "json")
            return
        walk = _Walk(file)
        yield from split_records(walk.with_notes(walk.top(opener, first, reader)))


def _is_ase_database(value: dict[str, Any]) -> bool:
    """Its list of ids comes last, and so is not in the outline of a large one."""
    key, row = next(iter(value.items()), ("", None))
    has_row = key.isdigit() and isinstance(row, dict) and {"cell", "ctime", "numbers"} <= row.keys()
    return has_row or ("ids" in value and "nextid" in value)


class _Walk:
    """Finds the records of one file, of which it holds only a few at a time."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._left_out: dict[str, None] = {}
        # What the first records under keys were like, by which the broken ones are told from metadata.
        self._fields: set[str] = set()
        self._depths: set[int] = set()

    def with_notes(self, records: Iterator[Found]) -> Iterator[Found]:
        """What was left out is known only at the end, so the last record tells of it."""
        if (last := next(records, None)) is None:
            return
        for record in records:
            yield last
            last = record
        cause = "stands beside the structures but cannot be matched to them, so it is left out."
        notes = (
            LabelNote(f"{name!r} {cause} Put its values in the records.", name) for name in self._left_out
        )
        yield last._replace(notes=tuple(notes))

    def top(self, opener: str, first: Any, reader: Reader) -> Iterator[Found]:
        later = (load(reader.value()) for _ in iter(reader.peek, ""))
        if opener == "[":
            yield from self._sequence(load(item) for _, item in members(first))
            if reader.peek():
                raise StructureError("this is not valid JSON, as text follows the list. Correct the file.")
            return
        if opener == "{":
            first, rest = _read_head(first)
            if any(holds_structure(outline(member)) for member in first.values()) or as_record(first):
                yield from self._dict(first, rest)
                yield from self._items(enumerate(later, 1), ())
                return
        yield from self._sequence(chain([load(first)], later))

    def _sequence(self, items: Iterator[Any]) -> Iterator[Found]:
        head = list(islice(items, 1))
        if not holds_structure(head):
            head += islice(items, _RECORDS_TRIED)
        if holds_structure(head):
            yield from self._items(enumerate(chain(head, items)), ())
        elif head:
            raise NoStructureError(
                "this JSON holds no structure of pymatgen, JARVIS or ASE. Save one as they do."
            )

    def _dict(self, head: dict[str, Any], rest: Iterator[tuple[str, Any]]) -> Iterator[Found]:
        """The first members show whether it is a record, a table, or a dict of ids."""
        seen = {key: outline(member) for key, member in head.items()}
        pairs, last = chain(head.items(), rest), head[next(reversed(head))]
        if sum(map(holds_structure, seen.values())) > _MOST_COLUMNS:
            yield from self._by_key(seen, pairs)
        elif _is_one_record(seen):
            yield Found({key: load(member) for key, member in pairs})
        elif isinstance(last, Large) and Table(seen).depends_on_the_rest():
            yield from self._in_two_passes(pairs)
        elif (key := (table := Table(seen)).main_key()) is None:
            yield from self._by_key(seen, pairs)
        else:
            keys = () if isinstance(head[key], Large) else self._pass_over(head[key])
            yield from table.rows(key, head[key], keys, self._left_out)
            for _, member in rest:
                self._pass_over(member)

    def _in_two_passes(self, first_pass: Iterator[tuple[str, Any]]) -> Iterator[Found]:
        """Labels may follow the structures. So gather them first, and then read the file again."""
        seen: dict[str, Any] = {}
        keys: dict[str, Collection[Key]] = {}
        has_ids = False
        for name, member in first_pass:
            self._file.restart_meter()
            seen[name] = outline(member)
            if holds_structure(seen[name]):
                keys[name] = self._pass_over(member)
            if has_ids := len(keys) > _MOST_COLUMNS:
                break
        for _, member in first_pass:
            self._pass_over(member)
        with self._file.text() as stream:
            whole = Reader(stream).value()
            if not has_ids and _is_one_record(seen):
                yield Found(load(whole))
            elif has_ids or (key := (table := Table(seen)).main_key()) is None:
                yield from self._by_key(seen, opened_members(whole))
            else:
                for name, member in opened_members(whole):
                    if name == key:
                        yield from table.rows(key, member, keys[key], self._left_out)
                        break
                    self._pass_over(member)

    def _pass_over(self, value: Any) -> Collection[Key]:
        """Read a list or a dict to its end, and return its positions or keys."""
        is_list, keys, count = isinstance(outline(value), list), [], 0
        for key, member in members(value) if isinstance(value, Large | list | dict) else ():
            load(member)
            self._file.restart_meter()
            keys += [] if is_list else [key]
            count += 1
        return range(count) if is_list else keys

    def _by_key(self, seen: dict[str, Any], pairs: Iterable[tuple[str, Any]]) -> Iterator[Found]:
        self._study(seen, 1)
        return self._members(pairs, ())

    def _study(self, value: dict[str, Any], depth: int) -> None:
        for key, member in value.items():
            if is_record(key, member):
                self._fields.update(as_record(member) or ())
                self._depths.add(depth)
            elif isinstance(member, dict) and holds_structure(member):
                self._study(member, depth + 1)

    def _members(self, pairs: Iterable[tuple[str, Any]], above: Path) -> Iterator[Found]:
        keys: Collection[Key] = ()
        for key, member in pairs:
            path, seen = (*above, key), outline(member)
            if is_record(key, seen) or self._is_broken(seen, len(path)):
                yield Found(member, path)
            elif isinstance(seen, list) and holds_structure(seen):
                yield from self._items(opened_members(member), path)
            elif isinstance(seen, dict) and (holds_structure(seen) or self._holds_broken(seen, len(path))):
                keys = seen.keys()
                yield from self._members(opened_members(member), path)
            elif above:
                self._left_out |= {key: None} if holds_numbers(member) else {}
            else:
                columns = columns_in({key: member}, keys)
                self._left_out |= {names[-1]: None for names, column in columns if holds_numbers(column)}

    def _is_broken(self, value: Any, depth: int) -> bool:
        """What is null, or has a record's keys but no structure, is a broken record. The rest is metadata."""
        is_like = value is None or (isinstance(value, dict) and not self._fields.isdisjoint(value))
        return depth in self._depths and is_like and not holds_structure(value)

    def _holds_broken(self, value: dict[str, Any], depth: int) -> bool:
        return any(inner is not None and self._is_broken(inner, depth + 1) for inner in value.values())

    def _items(self, items: Iterable[tuple[int, Any]], above: Path) -> Iterator[Found]:
        """Every item of a list is a record, whole or broken, unless it has records of its own."""
        for position, item in items:
            path, seen = (*above, position), outline(item)
            if is_row(seen):
                yield Found(unnamed_row(item), path)
            elif as_record(seen) or not holds_structure(seen):
                yield Found(load(item), path)
            elif isinstance(seen, list):
                yield from self._items(opened_members(item), path)
            else:
                yield from self._within(load(item), path)

    def _within(self, item: dict[str, Any], path: Path) -> Iterator[Found]:
        """Yield the records in an item, such as the steps of a relaxation, which share its other fields."""
        holders = {key: value for key, value in item.items() if holds_structure(value)}
        shared = {key: value for key, value in item.items() if key not in holders}
        if shared and all(map(as_record, holders.values())):
            yield Found(item, path)
            return
        for record in self._members(holders.items(), path):
            yield record._replace(value=shared | (as_record(record.value) or {}))


def _read_head(value: Any) -> tuple[dict[str, Any], Iterator[tuple[str, Any]]]:
    """Read a dict up to its first `Large` member, or until it is clear that its keys are ids."""
    head, count, rest = {}, 0, opened_members(value)
    for position, (key, member) in enumerate(rest):
        head[key] = member
        count += holds_structure(member)
        if isinstance(member, Large) or count > _MOST_COLUMNS:
            break
        if position == _MOST_LABELS and isinstance(value, Large):
            return head | value.reader.rest_of_dict(), iter(())
    return head, rest


def _is_one_record(parts: dict[str, Any]) -> bool:
    """A record holds a structure beside its labels. A dict of ids holds several structures, or records."""
    count = sum(as_record(part) is not None for part in parts.values())
    return as_record(parts) is not None and not count == len(parts) > 1
