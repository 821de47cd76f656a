"""Building on a side stream of the GPU while the model runs on the main one."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from lazygraph import _cuda
from lazygraph.engine import cuda
from lazygraph.structures import Structures

# Torch cannot record a stream on a sparse tensor, but only on these.
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


class SideBuild:
    """One batch's way through the side stream. `run` is for the building thread, the rest for the loop's."""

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
    seen, pending = {}, [batch]  # It keeps what it has seen alive, or an id could come again.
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
    """One for the process: the allocator keeps a pool for each stream, so one an epoch would creep.

    Its priority is high, since the host waits for its short kernels.
    """
    # Freeing a tensor that two streams have used calls CUDA, which aborts a forked process that collects one.
    # That holds for the workers of any other DataLoader too, so it is done at every fork from now on.
    os.register_at_fork(after_in_child=gc.freeze)
    return torch.cuda.Stream(device, priority=-1)
