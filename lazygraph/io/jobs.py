"""Splitting files into their structures, and grouping those into jobs that can go to another process."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from typing import NamedTuple

from lazygraph.errors import StructureError
from lazygraph.io.formats import expansion_of, jarvis, split_file
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import as_structure_error
from lazygraph.io.options import Options
from lazygraph.io.sources.entries import Entry, Naming
from lazygraph.io.tables.structures import is_spreadsheet, split_spreadsheet

# About a tenth of a second of work. Jobs never depend on the number of workers, so neither do results.
_JOB_ENTRIES = 256
_JOB_BYTES = 2**20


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
