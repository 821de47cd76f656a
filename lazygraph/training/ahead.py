"""Building one batch ahead of the training loop, on a thread."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from lazygraph.builder import GraphBuilder
from lazygraph.engine.choice import default_gpu
from lazygraph.errors import LazygraphError
from lazygraph.structures import Structures
from lazygraph.training.streams import SideBuild, ignore_captures, tensors_in

Build = Callable[[Structures], Any]


class _Request(NamedTuple):
    future: Future[Any]
    side: SideBuild | None = None

    def result(self) -> Any:
        batch = self.future.result()
        if self.side:
            self.side.hand_over()
        return batch


def build_ahead(batches: Iterator[Structures], build: Build, pin_memory: bool) -> Generator[Any, None, None]:
    """Yield what `build` makes of each batch, having started on the next.

    Only `build` runs on the thread. Samplers, datasets and a builder's transforms stay on the caller's, so
    they draw random numbers in a fixed order, and closing never waits for more than one build.
    """
    if isinstance(build, GraphBuilder) and build.transforms:
        batches = map(partial(_build_or_name_batch, build._transform), batches)
        build = build.without_transforms()
    watched = _Watched(build)
    uses_gpu = _gpu_of(build) or (pin_memory and default_gpu())
    with ThreadPoolExecutor(1, "lazygraph-loader", ignore_captures if uses_gpu else None) as thread:
        request = _request_next(batches, watched, pin_memory, thread)
        while request:
            # The last batch lives until here, so no build reuses memory that `SideBuild` cannot see in it.
            batch = request.result()
            request = _request_next(batches, watched, pin_memory, thread)
            if request and watched.draws:
                wait([request.future])
            yield batch


class _Watched:
    """Notes whether `build` draws from torch's generator, as one that calls a builder's transforms does.

    Beside the loop's dropout it would draw in no fixed order, and a seeded run would not repeat, with no sign
    of why. So the loop then waits for it. The first batch tells, because the loop waits for that one anyway.
    """

    def __init__(self, build: Build) -> None:
        self._build, self.device = build, getattr(build, "device", None)
        self.draws: bool | None = None

    def __call__(self, structures: Structures) -> Any:
        if self.draws is not None:
            return self._build(structures)
        before = torch.get_rng_state()
        batch = self._build(structures)
        self.draws = not torch.equal(before, torch.get_rng_state())
        return batch


def _request_next(
    batches: Iterator[Structures], build: Build, pin_memory: bool, thread: ThreadPoolExecutor
) -> _Request | None:
    try:
        # The thread is outside inference mode, and could not edit tensors that were made inside it.
        with torch.inference_mode(False):
            structures = next(batches)
    except StopIteration:
        return None
    except Exception as error:
        # It belongs to the next batch, so the one before it is still delivered.
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return _Request(failed)
    work = partial(_build_or_name_batch, build)
    if pin_memory and (current := default_gpu()):
        work = partial(_build_and_pin, work, current)
    gpu = _gpu_of(build)
    side = None if gpu is None else SideBuild(work, gpu)
    return _Request(thread.submit(side.run if side else work, structures), side)


def _gpu_of(build: Build) -> torch.device | None:
    """No `device` means the caller's current GPU, which a new thread does not inherit."""
    named = getattr(build, "device", None)
    device = torch.device("cuda" if named is None else named)
    if device.type != "cuda" or (current := default_gpu()) is None:
        return None
    return current if device.index is None else device


def _build_or_name_batch(build: Build, structures: Structures) -> Any:
    try:
        return build(structures)
    except LazygraphError:
        raise
    except Exception as error:
        note = f"It was raised for the batch of the structures {', '.join(structures.ids)}."
        if error.args == (str(error),):
            error.args = (f"{error}\n{note}",)
        else:
            vars(error).setdefault("__notes__", []).append(note)
        raise


def _build_and_pin(build: Build, gpu: torch.device, structures: Structures) -> Any:
    def pin(part: Any) -> Any:
        can_pin = hasattr(part, "pin_memory") and all(tensor.is_cpu for tensor in tensors_in(part))
        return part.pin_memory() if can_pin else part

    batch = build(structures)
    with torch.cuda.device(gpu):  # or else every rank would start a context on the first GPU
        return tree_map(pin, batch)
