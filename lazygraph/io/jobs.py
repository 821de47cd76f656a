"""Entries, which each stand for a file or a structure, and the jobs in which they go to another process."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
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
from lazygraph.labels import SOURCE_FILE
from lazygraph.report import Remark, Report
from lazygraph.structures import Structures
from lazygraph.structures.frames import Block, Columns, Frame, as_numeric
from lazygraph.structures.objects import with_target

_BYTES_AN_ATOM = 50  # As in a text file, so that objects and files make jobs of one size.

# About a tenth of a second of work. Jobs never depend on the number of workers, so neither do results.
_JOB_ENTRIES = 256
_JOB_BYTES = 2**20


class Naming(Enum):
    GIVEN = auto()  # The entry's id stands.
    FILE = auto()  # It stands for a file's only structure. Each of several goes by its own, if it has one.
    OWN = auto()  # The structure's own id comes first.


@dataclass(slots=True)
class Entry:
    content: File | Parse
    id: str
    naming: Naming
    location: str = ""
    rank: int = 0  # The result is sorted by it, and entries of equal rank stay in order.
    labels: Columns = field(default_factory=dict)
    size: int = 0  # In bytes, roughly.
    is_optional: bool = False  # Whether it was merely found, and may turn out to be no structure.
    is_among_files: bool = False  # Whether the source has other files of structures.
    is_final: bool = False  # Whether it comes from a store, and stays as it is.
    tags: dict[str, str] = field(default_factory=dict)
    per_atom: tuple[str, ...] = ()  # The totals among `labels` that their table states per atom.
    is_broken: bool = False  # Whether it stands for a file that could not be read to its end.

    def failing(self, error: StructureError) -> Entry:
        # A new error has no traceback, which would keep all that was read.
        fresh = Parsed(type(error)(str(error)))
        return Entry(
            fresh, self.id, Naming.GIVEN, self.location, is_optional=self.is_optional, is_broken=True
        )

    def parse(self) -> Frame:
        assert not isinstance(self.content, File), "A file is cut into its structures first."
        frame = self.content()
        if self.naming is Naming.OWN and frame.id:
            self.id = frame.id
        frame.id = self.id
        return frame

    def leave_out(self, error: StructureError, options: Options, report: Report) -> None:
        if self.is_optional and isinstance(error, NoStructureError):
            report.ignored.append(self.id)
            return
        name = getattr(error, "structure_id", self.id) if self.naming is Naming.OWN else self.id
        is_redundant = not name or f"/{self.location}".endswith(f"/{name}")
        place = self.location if is_redundant else f"{name} ({self.location})"
        reason = f"{printable(place if self.location else f'Structure {name}')}: {error}"
        if isinstance(error, LeftOutError):
            report.skipped.append(Remark(name, reason))
        else:
            options.skip_or_raise(Remark(name, reason), report, error)


def has_target(item: Any) -> bool:
    """Tell `(structure, target)` from two items of a source, where a dict may be a structure or a record."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    first, second = (isinstance(member, Structures) or is_convertible(member) for member in item)
    return first and not (second or isinstance(item[1], dict) or has_target(item[1]))


def object_entries(items: Iterable[tuple[int, Any]]) -> Iterator[Entry]:
    """Yield entries for numbered items, converting each before the next is asked for."""
    for is_record, run in groupby(items, lambda item: isinstance(item[1], dict)):
        yield from (_record_entries if is_record else _other_entries)(run)


def _record_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    start, first = next(items)
    records = chain([first], (record for _, record in items))
    for position, parse in enumerate(split_records(records, may_change=True), start):
        yield Entry(parse, str(position), Naming.OWN)


def _other_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    for position, item in items:
        structure, *target = item if has_target(item) else (item,)
        if isinstance(item, Entry):  # A row of a DataFrame.
            yield item
        elif isinstance(structure, Structures):
            yield from stored_entries(
                with_target(structure, *target) if target else structure, is_final=False
            )
        elif is_convertible(structure):
            yield Entry(parse_now(_convert, structure, *target), str(position), Naming.OWN)
        else:
            raise TypeError(
                f"Item {position} is a {type(item).__name__}. `load` takes paths, structures of ASE, "
                "pymatgen or JARVIS, dicts that hold one, and pairs of a structure and its target."
            )


def _convert(structure: Any, *target: Any) -> Frame:
    with as_structure_error():
        frame = to_frame(structure)
    if target and as_numeric(*target) is None:
        raise StructureError(f"it has the target {target[0]!r}. Give a number or an array of them.")
    return (with_target(frame, *target) if target else frame).copy()


def stored_entries(structures: Structures, is_final: bool) -> Iterator[Entry]:
    for frame in Block.from_structures(structures).frames():
        size = _BYTES_AN_ATOM * len(frame.numbers)
        yield Entry(parse_now(frame.copy), str(frame.id), Naming.GIVEN, size=size, is_final=is_final)


class Job(NamedTuple):
    entries: list[Entry]
    large_file: int | None  # If they are a part of one large file, a number that stands for it.


def make_jobs(entries: Iterable[Entry], options: Options) -> Iterator[Job]:
    """A small file goes to a worker whole. A large one is streamed from here, in jobs of its own."""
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
                    part.id, part.naming = f"{entry.id}@{index}", Naming.OWN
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
        if len(group) == _JOB_ENTRIES or size >= _JOB_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _is_large(entry: Entry, options: Options) -> bool:
    file = entry.content
    return isinstance(file, File) and entry.size * expansion_of(file, options.format) > _JOB_BYTES


def _portable(entry: Entry) -> Entry:
    try:
        if isinstance(entry.content, File):
            with as_structure_error():
                entry.content = entry.content.portable()
    except StructureError as error:
        return entry.failing(error)
    return entry
