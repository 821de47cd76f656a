"""The work that can go to another process: from a few hundred entries to their arrays."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from lazygraph._frames import Block, Frame, stack
from lazygraph._ragged import Integers
from lazygraph.errors import StructureError
from lazygraph.io.cleanup.checks import check_frame, doubt_unit
from lazygraph.io.cleanup.disorder import PartialFrame, resolve_disorder
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import KnownStructureError, NoStructureError, as_structure_error
from lazygraph.io.options import SKIP_REMEDY, Options
from lazygraph.io.sources.entries import Entry, Naming, broken, unpack, unpack_whole
from lazygraph.report import Remark, Report

# About a tenth of a second of work. Jobs never depend on the number of workers, so neither do results.
_JOB_ENTRIES = 256
_JOB_BYTES = 2**20


class Outcome(NamedTuple):
    block: Block
    ranks: Integers
    atoms_read: Integers
    uneven: list[Remark]  # The properties left out of `block` because their shapes differ.
    report: Report


def make_jobs(entries: Iterable[Entry], options: Options) -> Iterator[list[Entry]]:
    job: list[Entry] = []
    size = 0
    for entry in entries:
        for part in _portable(entry, options):
            job.append(part)
            size += part.size
            if len(job) == _JOB_ENTRIES or size >= _JOB_BYTES:
                yield job
                job, size = [], 0
    if job:
        yield job


def _portable(entry: Entry, options: Options) -> Iterable[Entry]:
    """A small file goes to a worker whole. A large one is streamed from here, a structure at a time."""
    if not isinstance(entry.content, File):
        return (entry,)
    if entry.size > _JOB_BYTES:
        return unpack(entry, options.format, check_first=options.errors == "skip")
    try:
        with as_structure_error():
            entry.content = entry.content.portable()
    except StructureError as error:
        entry = broken(entry.id, entry.location, str(error))
    return (entry,)


def run_job(job: list[Entry], options: Options) -> Outcome:
    report = Report()
    read = [
        (entry, frame)
        for whole in job
        for entry in unpack_whole(whole, options.format)
        if (frame := _read(entry, options, report)) is not None
    ]
    frames = [frame for _, frame in read]
    atoms_read = np.array([len(frame.numbers) for frame in frames], dtype=np.int64)
    if options.primitive:
        from lazygraph.io.cleanup.primitive import reduce_frames

        reduced = iter(
            reduce_frames([frame for entry, frame in read if not entry.is_final], options.tolerance)
        )
        frames = [frame if entry.is_final else next(reduced) for entry, frame in read]
    report.warnings += [Remark(str(frame.id), note) for frame in frames for note in frame.notes]
    shapes = Report()
    block = stack(frames, shapes)
    return Outcome(
        block, np.array([entry.rank for entry, _ in read], np.int64), atoms_read, shapes.warnings, report
    )


def _read(entry: Entry, options: Options, report: Report) -> Frame | None:
    """Return the entry's frame, named, labelled and checked, or None if it is left out."""
    assert not isinstance(entry.content, File)
    name = entry.id
    try:
        with as_structure_error():
            frame = entry.content()
            if entry.naming is Naming.OWN and frame.id:
                name = frame.id
            if not entry.is_final:
                frame = _check(frame, name, options, report)
    except NoStructureError:
        report.ignored.append(name)
    except StructureError as error:
        if entry.naming is Naming.OWN and isinstance(error, KnownStructureError):
            name = error.id
        if options.errors == "raise":
            raise StructureError(f"{entry.describe(name)}: {error}\n{SKIP_REMEDY}") from error
        report.skipped.append(Remark(name, f"{entry.describe(name)}: {error}"))
    else:
        frame.id, frame.notes = name, frame.notes + entry.notes
        frame.properties.update(entry.labels)
        return frame
    return None


def _check(frame: Frame, name: str, options: Options, report: Report) -> Frame:
    check_frame(frame)
    if isinstance(frame, PartialFrame):
        frame, was_disordered = resolve_disorder(frame, majority=options.disorder == "majority")
        if not len(frame.numbers):
            raise StructureError("every site is mostly empty, so no atom is left. Give an ordered structure.")
        if was_disordered:
            report.ordered.append(name)
    frame.notes += doubt_unit(frame)
    return frame
