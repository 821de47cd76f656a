"""How much memory building takes at its peak."""

import multiprocessing
import pickle
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal

import torch

from lazygraph.benchmark.timing import one_pass
from lazygraph.builder import GraphBuilder
from lazygraph.structures import Structures

_CLEAR_REFS = Path("/proc/self/clear_refs")
_STATUS = Path("/proc/self/status")


def peak_gpu_bytes(build: GraphBuilder, batches: Sequence[Structures], device: torch.device) -> int:
    """Return the most that building the batches in turn has allocated on the GPU, scratch space included."""
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    one_pass(build, batches)()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


def peak_host_bytes(build: GraphBuilder, batches: Sequence[Structures]) -> int | None:
    """Return how far building the batches in turn raises resident memory, or None where only Linux can tell.

    The engine maps its own memory and keeps it for later batches. So no allocator's statistics see it, and
    only a process that has built nothing shows it grow.
    """
    if not _CLEAR_REFS.exists():
        return None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as fresh_process:
        # Pickled here, or torch would send each tensor through a shared memory file of its own.
        return fresh_process.submit(_measure_growth, pickle.dumps((build, batches))).result()


def _measure_growth(pickled: bytes) -> int:
    build, batches = pickle.loads(pickled)
    # One lone atom pages the code in, which is not what is being measured.
    build(Structures([1], torch.zeros(1, 3), torch.zeros(1, 3, 3), [[False] * 3], [0, 1]))
    forget_peak()
    before = resident_bytes("VmHWM")
    one_pass(build, batches)()
    return resident_bytes("VmHWM") - before


def resident_bytes(field: Literal["VmRSS", "VmHWM"]) -> int:
    """Return this process's resident memory now, or at its peak. Only Linux can tell."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0])


def forget_peak() -> None:
    _CLEAR_REFS.write_text("5")  # See proc(5).
