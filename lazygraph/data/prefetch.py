"""Building one batch ahead of the training loop: on a thread, and on a side stream of the GPU."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from lazygraph import _cuda
from lazygraph.builder import GraphBuilder
from lazygraph.engine import cuda
from lazygraph.engine.dispatch import default_gpu
from lazygraph.errors import LazygraphError
from lazygraph.structures import Structures

Build = Callable[[Structures], Any]

# Torch cannot record a stream on a sparse tensor, but only on these.
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}


class _Request(NamedTuple):
    """A batch that is being built."""

    future: Future[Any]
    side: _SideStreamBuild | None = None

    def result(self) -> Any:
        batch = self.future.result()
        if self.side:
            self.side.hand_over()
        return batch


def prefetch(batches: Iterator[Structures], build: Build, pin_memory: bool) -> Generator[Any, None, None]:
    """Yield what `build` makes of each batch, having started on the next.

    Only `build` runs on the thread. Samplers, datasets and a builder's transforms stay on the caller's, so
    they draw random numbers in a fixed order, and closing never waits for more than one build.
    """
    if isinstance(build, GraphBuilder) and build.transforms:
        batches = map(partial(_build_with_ids_in_errors, build._transform), batches)
        build = build.without_transforms()
    detector = _RandomnessDetector(build)
    uses_gpu = _gpu_of(build) or (pin_memory and default_gpu())
    initializer = ignore_captures if uses_gpu else None
    with ThreadPoolExecutor(1, thread_name_prefix="lazygraph-loader", initializer=initializer) as thread:
        request = _request_next(batches, detector, pin_memory, thread)
        while request:
            # The last batch lives until here, so no build reuses memory of it that `tensors_in` misses.
            batch = request.result()
            request = _request_next(batches, detector, pin_memory, thread)
            if request and detector.is_random:
                wait([request.future])
            yield batch


class _RandomnessDetector:
    """Notes whether `build` draws from torch's generator, as one that calls a builder's transforms does.

    Beside the loop's dropout it would draw in no fixed order, and a seeded run would not repeat, with no sign
    of why. So the loop then waits for it. The first batch tells, because the loop waits for that one anyway.
    """

    def __init__(self, build: Build) -> None:
        self._build, self.device = build, getattr(build, "device", None)
        self.is_random: bool | None = None

    def __call__(self, structures: Structures) -> Any:
        if self.is_random is not None:
            return self._build(structures)
        before = torch.get_rng_state()
        batch = self._build(structures)
        self.is_random = not torch.equal(before, torch.get_rng_state())
        return batch


def _request_next(
    batches: Iterator[Structures], build: Build, pin_memory: bool, thread: ThreadPoolExecutor
) -> _Request | None:
    """Gather the next batch and start its build on the thread. Return None after the last."""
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
    work = partial(_build_with_ids_in_errors, build)
    pinning_gpu = default_gpu() if pin_memory else None
    if pinning_gpu is not None:
        work = partial(_build_and_pin, work, pinning_gpu)
    gpu = _gpu_of(build)
    if gpu is None:
        return _Request(thread.submit(work, structures))
    side = _SideStreamBuild(work, gpu)
    return _Request(thread.submit(side.run, structures), side)


def _gpu_of(build: Build) -> torch.device | None:
    """Return the GPU that `build` uses: by default the caller's current one, which no thread inherits."""
    named = getattr(build, "device", None)
    device = torch.device("cuda" if named is None else named)
    current = default_gpu() if device.type == "cuda" else None
    if current is None:
        return None
    return current if device.index is None else device


def _build_with_ids_in_errors(build: Build, structures: Structures) -> Any:
    """Call `build`, and add the structures' ids to any error that is not ours."""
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
    """Call `build`, and pin the parts of its batch that are on the CPU."""

    def pin(part: Any) -> Any:
        can_pin = hasattr(part, "pin_memory") and all(tensor.is_cpu for tensor in tensors_in(part))
        return part.pin_memory() if can_pin else part

    batch = build(structures)
    with torch.cuda.device(gpu):  # or else every rank would start a context on the first GPU
        return tree_map(pin, batch)


class _SideStreamBuild:
    """Builds one batch on the side stream. The building thread calls `run`, and the loop's `hand_over`."""

    def __init__(self, build: Callable[[Structures], Any], device: torch.device) -> None:
        self._build, self._device = build, device
        self._stream = _side_stream(device)
        # A blocking event puts the waiting thread to sleep, where another would spin on a core.
        self._requested = torch.cuda.Event(blocking=True)
        self._requested.record(torch.cuda.current_stream(device))
        self._built = torch.cuda.Event()
        self._outputs: list[Tensor] = []

    def run(self, structures: Structures) -> Any:
        torch.cuda.set_device(self._device)
        # What the loop had queued by the request ends first. So inputs on the GPU are ready, and a loop that
        # queues steps faster than they run cannot pile up batches. The next step still overlaps this build.
        self._requested.synchronize()
        for tensor in self._on_device(structures):
            tensor.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            batch = self._build(structures)
        self._built.record(self._stream)
        self._outputs = self._on_device(batch)
        return batch

    def hand_over(self) -> None:
        """Make the current stream wait for the batch, and the allocator for that stream."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(self._built)
        while self._outputs:
            self._outputs.pop().record_stream(stream)

    def _on_device(self, batch: Any) -> list[Tensor]:
        return [tensor for tensor in tensors_in(batch) if tensor.device == self._device]


def ignore_captures() -> None:
    """Let this thread wait and allocate, which would otherwise end a CUDA graph's capture in the loop."""
    with suppress(RuntimeError):  # no NVIDIA driver, as under ROCm
        _cuda.ignore_other_threads_captures(cuda.DRIVER)


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """Find the dense tensors in containers, in sparse tensors, and in objects such as DGL's graphs."""
    seen = {}  # It keeps its objects alive, or an id could come again.
    pending = [batch]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, ModuleType | type):
            continue
        seen[id(value)] = value
        if isinstance(value, Tensor):
            if value.layout is torch.strided:
                yield value
            pending += [getattr(value.detach(), part)() for part in _SPARSE_PARTS.get(value.layout, ())]
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value
        else:
            pending += getattr(value, "__dict__", {}).values()
            pending += [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the process's one side stream. With one for each epoch, the allocator's pools would pile up.

    Its priority is high, since the host waits for its short kernels.
    """
    # Freeing a tensor that two streams have used calls CUDA, which aborts a forked process that collects one.
    # That holds for the workers of any other DataLoader too, so it is done at every fork from now on.
    os.register_at_fork(after_in_child=gc.freeze)
    return torch.cuda.Stream(device, priority=-1)
