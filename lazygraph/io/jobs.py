"""Entries, which each stand for a file or a structure, and the jobs in which they go to another process."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

from lazygraph.common.printable import printable
from lazygraph.errors import StructureError
from lazygraph.io.formats import expansion_of, jarvis, split_file
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import (
    LeftOutError,
    NoStructureError,
    Parse,
    Parsed,
    as_structure_error,
    parse_now,
)
from lazygraph.io.formats.records import is_convertible, split_records, to_frame
from lazygraph.io.options import Options
from lazygraph.io.tables.records import is_spreadsheet, split_spreadsheet
from lazygraph.labels import SOURCE_FILE, TARGET
from lazygraph.report import Remark, Report
from lazygraph.structures import Structures
from lazygraph.structures.core import to_block, with_target
from lazygraph.structures.frames import Columns, Frame, as_numeric

_BYTES_AN_ATOM = 50  # As in a text file, so that objects and files make jobs of one size.

# About a tenth of a second of work. Jobs never depend on the number of workers, so neither do results.
JOB_ENTRIES = 256
_JOB_BYTES = 2**20


@dataclass(slots=True)
class Entry:
    """A file or one structure, with its id and with the labels of its row in a table."""

    content: File | Parse
    id: str
    location: str = ""
    prefers_own_id: bool = False  # Whether an id that the structure itself has replaces `id`.
    rank: int = 0  # The result is sorted by it, and entries of equal rank stay in order.
    size: int = 0  # In bytes, roughly.
    labels: Columns = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    per_atom: Sequence[str] = ()  # The totals among `labels` that their table states per atom.
    is_optional: bool = False  # Whether it was merely found, and may turn out to be no structure.
    is_among_files: bool = False  # Whether the source has other files of structures.
    is_final: bool = False  # Whether it comes from a store, and stays as it is.
    is_broken: bool = False  # Whether it stands for a file that could not be read to its end.

    def failing(self, error: StructureError) -> Entry:
        """Return a broken entry that raises `error` in its turn."""
        # A new error has no traceback, which would keep all that was read.
        fresh = Parsed(type(error)(str(error)))
        return Entry(fresh, self.id, self.location, is_optional=self.is_optional, is_broken=True)

    def parse(self) -> Frame:
        assert not isinstance(self.content, File), "A file is cut into its structures first."
        frame = self.content()
        if self.prefers_own_id and frame.id:
            self.id = frame.id
        frame.id = self.id
        return frame

    def leave_out(self, error: StructureError, options: Options, report: Report) -> None:
        """Report that it failed with `error`, or raise if `options` do not allow that."""
        if self.is_optional and isinstance(error, NoStructureError):
            report.ignored.append(self.id)
            return
        name = getattr(error, "structure_id", self.id) if self.prefers_own_id else self.id
        if not self.location:
            place = f"Structure {name}"
        elif not name or f"/{self.location}".endswith(f"/{name}"):
            place = self.location
        else:
            place = f"{name} ({self.location})"
        remark = Remark(name, f"{printable(place)}: {error}")
        if isinstance(error, LeftOutError):
            report.skipped.append(remark)
        else:
            options.skip_or_raise(remark, report, error)


class Job(NamedTuple):
    entries: list[Entry]
    large_file: int | None  # If they are a part of one large file, a number that stands for it.


def has_target(item: Any) -> bool:
    """Tell `(structure, target)` from two items of a source, where a dict may be a structure or a record."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    first, second = (isinstance(member, Structures) or is_convertible(member) for member in item)
    return first and not (second or isinstance(item[1], dict) or has_target(item[1]))


def object_entries(items: Iterable[tuple[int, Any]]) -> Iterator[Entry]:
    """Yield entries for numbered items, converting each before the next is asked for."""
    for is_record, run in groupby(items, lambda item: isinstance(item[1], dict)):
        to_entries = _record_entries if is_record else _other_entries
        yield from to_entries(run)


def _record_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    start, first = next(items)
    records = chain([first], (record for _, record in items))
    for position, parse in enumerate(split_records(records, may_change=True), start):
        yield Entry(parse, str(position), prefers_own_id=True)


def _other_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    for position, item in items:
        structure = item[0] if has_target(item) else item
        if isinstance(item, Entry):  # A row of a DataFrame.
            yield item
        elif isinstance(structure, Structures):
            yield from stored_entries(item if item is structure else with_target(*item), is_final=False)
        elif is_convertible(structure):
            yield Entry(parse_now(_convert, item), str(position), prefers_own_id=True)
        else:
            raise TypeError(
                f"Item {position} is a {type(item).__name__}. `load` takes paths, structures of ASE, "
                "pymatgen or JARVIS, dicts that hold one, and pairs of a structure and its target."
            )


def _convert(item: Any) -> Frame:
    """Return a copy of an object, or of a pair of an object and its target."""
    if not has_target(item):
        with as_structure_error():
            return to_frame(item).copy()
    structure, target = item
    frame, values = _convert(structure), as_numeric(target)
    if values is None:
        raise StructureError(f"it has the target {target!r}. Give a number or an array of them.")
    frame.properties[TARGET] = values.copy()
    return frame


def stored_entries(structures: Structures, is_final: bool) -> Iterator[Entry]:
    """Yield an entry for each of `structures`."""
    block = to_block(structures)
    block.verify_origins()
    for frame in block.frames():
        size = _BYTES_AN_ATOM * len(frame.numbers)
        yield Entry(parse_now(frame.copy), str(frame.id), size=size, is_final=is_final)


def make_jobs(entries: Iterable[Entry], options: Options) -> Iterator[Job]:
    """Group entries into jobs. A small file goes to a worker whole, and a large one in several jobs."""
    for is_large, run in groupby(enumerate(entries), lambda item: _is_large(item[1], options)):
        if is_large:
            for number, entry in run:
                yield from (Job(group, number) for group in _in_groups(unpack(entry, options)))
        else:
            yield from (Job(group, None) for group in _in_groups(_portable(entry) for _, entry in run))


def unpack(entry: Entry, options: Options) -> Iterator[Entry]:
    """Yield an entry for each structure of a file, and a broken entry last if the file breaks off."""
    file = entry.content
    if not isinstance(file, File):
        yield entry
        return
    split = jarvis.split_file if options.reader == "alignn" else split_file
    if options.format is None and is_spreadsheet(file.name):
        split = split_spreadsheet
    try:
        with as_structure_error():
            parses = split(file, options.format, options.elements)
            first = list(islice(parses, 2) if _is_large(entry, options) else parses)
            if len(first) > 1 and entry.labels:
                raise StructureError(
                    "it holds several structures, but its row has the labels of one. Give each structure a "
                    f"row under its own id, or as {file.name}@0, {file.name}@1 and so on."
                )
            for index, (parse, size) in enumerate(chain(first, parses)):
                part = replace(entry, content=parse, size=size)
                if len(first) > 1:
                    part.id, part.prefers_own_id = f"{entry.id}@{index}", True
                    if entry.is_among_files:
                        part.tags = {SOURCE_FILE: entry.id} | entry.tags
                yield part
    except StructureError as error:
        yield entry.failing(error)


def _in_groups(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    group: list[Entry] = []
    size = 0
    for entry in entries:
        group.append(entry)
        size += entry.size
        if len(group) == JOB_ENTRIES or size >= _JOB_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _is_large(entry: Entry, options: Options) -> bool:
    file = entry.content
    return isinstance(file, File) and entry.size * expansion_of(file, options.format) > _JOB_BYTES


def _portable(entry: Entry) -> Entry:
    """Return the entry in a form that another process can read."""
    try:
        if isinstance(entry.content, File):
            with as_structure_error():
                entry.content = entry.content.portable()
    except StructureError as error:
        return entry.failing(error)
    return entry
