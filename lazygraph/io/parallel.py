"""Running jobs here, in worker processes or on any executor, with their results in order."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from typing import TypeVar

from lazygraph.errors import LazygraphError

Job = TypeVar("Job")
Result = TypeVar("Result")

# An executor does not tell its size, so `workers` may. Only this many jobs and results are in memory.
_ASSUMED_WORKERS = 32
_JOBS_A_WORKER = 2


class LostWorkerError(LazygraphError, BrokenExecutor):
    """A worker process ended in the middle of a job."""


def map_in_order(
    run: Callable[[Job], Result], jobs: Iterable[Job], workers: int | None, executor: Executor | None
) -> Generator[Result, None, None]:
    if executor is not None:
        yield from _map_ahead(run, jobs, executor, _JOBS_A_WORKER * (workers or _ASSUMED_WORKERS))
    elif workers is not None and workers > 1:
        with ProcessPoolExecutor(workers, initializer=_end_with_parent) as pool:
            yield from _map_ahead(run, jobs, pool, _JOBS_A_WORKER * workers)
    else:
        yield from map(run, jobs)


def _map_ahead(
    run: Callable[[Job], Result], jobs: Iterable[Job], executor: Executor, ahead: int
) -> Generator[Result, None, None]:
    """Like `Executor.map`, which however submits every job at once."""
    running: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            running.append(executor.submit(run, job))
            if len(running) >= ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except BrokenExecutor as error:
        raise LostWorkerError(
            "A worker process was killed or crashed while reading, most often because memory ran out. "
            "Pass fewer workers, or allow more memory. Without workers, the cause shows in this process."
        ) from error
    finally:
        for future in running:
            future.cancel()


def _end_with_parent() -> None:
    """The workers of a killed process would wait for ever, holding the lock of its store."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
