"""Cutting files into their structures, and those into jobs that can go to another process."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from lazygraph.errors import StructureError
from lazygraph.io.formats import expansion_of, split_file
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import as_structure_error
from lazygraph.io.options import Options
from lazygraph.io.progress import progress_bar
from lazygraph.io.sources.entries import Entry, Naming

# About a tenth of a second of work. Jobs never depend on the number of workers, so neither do results.
_JOB_ENTRIES = 256
_JOB_BYTES = 2**20


def make_jobs(entries: Iterable[Entry], options: Options) -> Iterator[list[Entry]]:
    """A small file goes to a worker whole. A large one is streamed from here, a structure at a time."""
    job: list[Entry] = []
    size = 0
    for entry in entries:
        for part in unpack(entry, options) if _is_large(entry, options) else [_portable(entry)]:
            job.append(part)
            size += part.size
            if len(job) == _JOB_ENTRIES or size >= _JOB_BYTES:
                yield job
                job, size = [], 0
    if job:
        yield job


def unpack(entry: Entry, options: Options) -> Iterator[Entry]:
    """Yield an entry for each structure of a file. A file that breaks off is skipped whole, or not at all."""
    if not isinstance(file := entry.content, File):
        yield entry
        return
    try:
        with as_structure_error():
            parses = split_file(file, options.format)
            if not _is_large(entry, options):
                parses = iter(list(parses))
            elif options.errors == "skip":
                # It is too large to hold until its end is seen, so it is read twice.
                with progress_bar("Checking", None) as bar:
                    for _ in split_file(file, options.format):
                        bar.update()
            first = list(islice(parses, 2))
            for index, (parse, size) in enumerate(chain(first, parses)):
                part = replace(entry, content=parse, size=size)
                if len(first) > 1 and entry.naming is not Naming.GIVEN:
                    part.id, part.naming = f"{entry.id}@{index}", Naming.OWN
                elif index == 1:
                    part.notes = ("the file holds several structures, and all take the labels of its row.",)
                yield part
    except StructureError as error:
        yield entry.failing(error)


def _is_large(entry: Entry, options: Options) -> bool:
    file = entry.content
    return entry.size * (expansion_of(file, options.format) if isinstance(file, File) else 1) > _JOB_BYTES


def _portable(entry: Entry) -> Entry:
    try:
        if isinstance(entry.content, File):
            with as_structure_error():
                entry.content = entry.content.portable()
    except StructureError as error:
        return entry.failing(error)
    return entry
