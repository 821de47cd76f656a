"""Entries, which each stand for a file or a structure, and running them in jobs, here or elsewhere."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

from lazygraph.common.printable import printable
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.io.formats import split_file, unpacked_size
from lazygraph.io.formats.parsing import (
    File,
    LeftOutError,
    NoStructureError,
    Parse,
    Parsed,
    as_structure_error,
    in_groups,
)
from lazygraph.io.options import Options
from lazygraph.labels import SOURCE_FILE
from lazygraph.report import Remark, Report
from lazygraph.structures.frames import Columns, Frame

Task = TypeVar("Task")
Result = TypeVar("Result")

# About a tenth of a second of work. Jobs never depend on the number of workers, so neither do results.
JOB_ENTRIES = 256
_JOB_BYTES = 2**20
# An executor does not tell its size, so `workers` may. Only this many jobs and results are in memory.
_ASSUMED_WORKERS = 32
_JOBS_PER_WORKER = 2
_ASK_FOR_MAIN_GUARD = (
    "Here each worker starts by running your script again. Put the script's work under "
    '`if __name__ == "__main__":`, or load without workers.'
)


@dataclass(slots=True)
class Entry:
    """A file or one structure, with its id and with the labels of its row in a table."""

    content: File | Parse
    id: str
    location: str = ""
    prefers_own_id: bool = False  # Whether an id that the structure itself has replaces `id`.
    sort_key: int = 0  # The result is sorted by it, and entries with equal keys stay in order.
    size: int = 0  # In bytes, roughly.
    labels: Columns = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    per_atom: Sequence[str] = ()  # The totals among `labels` that their table states per atom.
    is_optional: bool = False  # Whether it was merely found, and may turn out to be no structure.
    is_among_files: bool = False  # Whether the source has other files of structures.
    is_final: bool = False  # Whether it comes from a store, and stays as it is.
    is_broken: bool = False  # Whether it stands for a file that could not be read to its end.

    @staticmethod
    def of_file(file: File, id: str, **fields: Any) -> Entry:
        return Entry(file, id, file.location, size=file.size, **fields)

    def as_broken(self, error: StructureError) -> Entry:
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


class ReadJob(NamedTuple):
    entries: list[Entry]
    large_file: int | None  # If they are a part of one large file, a number that stands for it.


def make_jobs(entries: Iterable[Entry], options: Options) -> Iterator[ReadJob]:
    """Group entries into jobs. A small file goes to a worker whole, and a large one in several jobs."""
    for is_large, run in groupby(enumerate(entries), lambda item: _is_large(item[1], options)):
        if is_large:
            for number, entry in run:
                yield from _as_jobs(unpack(entry, options), large_file=number)
        else:
            yield from _as_jobs((_portable(entry) for _, entry in run), large_file=None)


def unpack(entry: Entry, options: Options) -> Iterator[Entry]:
    """Yield an entry for each structure of a file, and a broken entry last if the file breaks off."""
    file = entry.content
    if not isinstance(file, File):
        yield entry
        return
    try:
        with as_structure_error():
            parses = split_file(file, options.format, options.elements, options.reader)
            first = list(islice(parses, 2))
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
        yield entry.as_broken(error)


def _as_jobs(entries: Iterable[Entry], large_file: int | None) -> Iterator[ReadJob]:
    for group in in_groups(entries, lambda entry: entry.size, JOB_ENTRIES, _JOB_BYTES):
        yield ReadJob(group, large_file)


def _is_large(entry: Entry, options: Options) -> bool:
    return isinstance(entry.content, File) and unpacked_size(entry.content, options.format) > _JOB_BYTES


def _portable(entry: Entry) -> Entry:
    """Return the entry in a form that another process can read."""
    try:
        if isinstance(entry.content, File):
            with as_structure_error():
                entry.content = entry.content.portable()
    except StructureError as error:
        return entry.as_broken(error)
    return entry


class LostWorkerError(LazygraphError, BrokenExecutor):
    """A worker process ended in the middle of a job."""


def refuse_unguarded_script(workers: int | None, executor: Executor | None) -> None:
    """Raise in a worker that runs the script's own `load` again, and would wait for its parent's store."""
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_starting and (executor is not None or (workers or 0) > 1):
        raise LostWorkerError(_ASK_FOR_MAIN_GUARD)


def map_in_order(
    run: Callable[[Task], Result], jobs: Iterable[Task], workers: int | None, executor: Executor | None
) -> Generator[Result, None, None]:
    """Yield the result of each job, in order: from `executor`, from new processes, or from here."""
    if executor is not None:
        yield from _map_ahead(run, jobs, executor, _JOBS_PER_WORKER * (workers or _ASSUMED_WORKERS))
    elif workers is not None and workers > 1:
        with ProcessPoolExecutor(workers, initializer=_end_with_parent) as pool:
            yield from _map_ahead(run, jobs, pool, _JOBS_PER_WORKER * workers)
    else:
        yield from map(run, jobs)


def _map_ahead(
    run: Callable[[Task], Result], jobs: Iterable[Task], executor: Executor, ahead: int
) -> Generator[Result, None, None]:
    """Yield the results in order, with `ahead` jobs submitted. `Executor.map` would submit all."""
    running: deque[Future[Result]] = deque()
    has_result = False
    try:
        for job in jobs:
            running.append(executor.submit(_run_anew, run, job, uuid4().hex))
            if len(running) >= ahead:
                yield running.popleft().result()
                has_result = True
        while running:
            yield running.popleft().result()
            has_result = True
    except BrokenExecutor as error:
        if not has_result and multiprocessing.get_start_method() != "fork":
            raise LostWorkerError(
                f"A worker process ended before its first result. {_ASK_FOR_MAIN_GUARD}"
            ) from error
        raise LostWorkerError(
            "A worker process was killed or crashed while reading, most often because memory ran out. "
            "Pass fewer workers, or allow more memory. Without workers, the cause shows in this process."
        ) from error
    finally:
        for future in running:
            future.cancel()


def _run_anew(run: Callable[[Task], Result], job: Task, token: str) -> Result:
    """Run a job. Dask would answer a call that it has seen from memory, so each has a `token` of its own."""
    return run(job)


def _end_with_parent() -> None:
    """End this worker when its parent is killed. It would wait for ever, holding the store's lock."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
