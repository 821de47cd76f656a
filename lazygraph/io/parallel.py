"""Running jobs here, in worker processes or on any executor, in order and with a progress bar."""

import multiprocessing
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, TypeVar
from uuid import uuid4

from lazygraph.errors import LazygraphError

Job = TypeVar("Job")
Result = TypeVar("Result")

# An executor does not tell its size, so `workers` may. Only this many jobs and results are in memory.
_ASSUMED_WORKERS = 32
_JOBS_A_WORKER = 2
QUIET_SECONDS = 1.0
_GUARD = (
    "Here each worker starts by running your script again. Put the script's work under "
    '`if __name__ == "__main__":`, or load without workers.'
)


class LostWorkerError(LazygraphError, BrokenExecutor):
    """A worker process ended in the middle of a job."""


def progress_bar(title: str, total: int | None, is_shown: bool = True) -> Any:
    """Return a bar that shows only on a terminal, and only for long work."""
    if find_spec("tqdm") is None:  # An offline machine with a GPU may have little but torch.
        return nullcontext(SimpleNamespace(update=lambda count=1: None))
    from tqdm import tqdm

    # With disable=None, tqdm asks whether it has a terminal.
    disable = None if is_shown else True
    return tqdm(
        desc=title, total=total, unit=" structures", delay=QUIET_SECONDS, leave=False, disable=disable
    )


def refuse_unguarded_script(workers: int | None, executor: Executor | None) -> None:
    """Raise in a worker that runs the script's own `load` again, and would wait for its parent's store."""
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    if is_starting and (executor is not None or (workers or 0) > 1):
        raise LostWorkerError(_GUARD)


def map_in_order(
    run: Callable[[Job], Result], jobs: Iterable[Job], workers: int | None, executor: Executor | None
) -> Generator[Result, None, None]:
    """Yield the result of each job, in order: from `executor`, from new processes, or from here."""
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
            raise LostWorkerError(f"A worker process ended before its first result. {_GUARD}") from error
        raise LostWorkerError(
            "A worker process was killed or crashed while reading, most often because memory ran out. "
            "Pass fewer workers, or allow more memory. Without workers, the cause shows in this process."
        ) from error
    finally:
        for future in running:
            future.cancel()


def _run_anew(run: Callable[[Job], Result], job: Job, token: str) -> Result:
    """Run a job. Dask would answer a call that it has seen from memory, so each has a `token` of its own."""
    return run(job)


def _end_with_parent() -> None:
    """End this worker when its parent is killed. It would wait for ever, holding the store's lock."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
