"""How the benchmarks measure time and peak memory."""

import multiprocessing
import pickle
import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Literal, TypeVar

import torch

from lazygraph.builder import GraphBuilder
from lazygraph.structures import Structures

Item = TypeVar("Item")
Work = Callable[[], object]

# Short work repeats for this many seconds, so that it does not only meet the caches that other work left.
_SHORTEST_TURN = 0.05

_CLEAR_REFS = Path("/proc/self/clear_refs")
_STATUS = Path("/proc/self/status")


def one_pass(call: Callable[[Item], object], items: Iterable[Item]) -> Work:
    """Return the work of calling `call` on each item. No result is kept, as in training."""
    kept = list(items)

    def work() -> None:
        for item in kept:
            call(item)

    return work


def median_seconds(
    work: Mapping[str, Work], *, seconds: float = 1.0, min_rounds: int = 3, device: torch.device | None = None
) -> dict[str, float]:
    """Return the median time of one call of each piece of work, including the wait for `device`.

    After a warm-up, the pieces take turns for at least `seconds` and `min_rounds`. That spreads a machine's
    changes of speed over all of them, which keeps their ratios true.
    """
    for call in work.values():
        _time_turn(call, device)
    turns: dict[str, list[float]] = {name: [] for name in work}
    rounds, start = 0, perf_counter()
    while rounds < min_rounds or perf_counter() - start < seconds:
        for name, call in work.items():
            turns[name].append(_time_turn(call, device))
        rounds += 1
    return {name: statistics.median(times) for name, times in turns.items()}


def _time_turn(call: Work, device: torch.device | None) -> float:
    calls, elapsed, start = 0, 0.0, perf_counter()
    while elapsed < _SHORTEST_TURN:
        call()
        _synchronize(device)
        calls += 1
        elapsed = perf_counter() - start
    return elapsed / calls


def _synchronize(device: torch.device | None) -> None:
    if device is None or device.type == "cpu":
        return
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    else:
        getattr(torch, device.type).synchronize()


def peak_bytes(build: GraphBuilder, batches: Sequence[Structures], device: torch.device) -> int | None:
    """Return how far building the batches in turn raises the memory in use on `device`, the builder's.

    That includes scratch space. It is None unless the device is a CUDA GPU, or the CPU under Linux.
    """
    if device.type == "cuda":
        return _peak_gpu_bytes(build, batches, device)
    if device.type != "cpu" or not _CLEAR_REFS.exists():
        return None
    # The engine maps its own memory and keeps it for later batches. So no allocator's statistics see it, and
    # only a process that has built nothing shows it grow.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as fresh_process:
        # Pickled here, or torch would send each tensor through a shared memory file of its own.
        return fresh_process.submit(_peak_host_bytes, pickle.dumps((build, batches))).result()


def _peak_gpu_bytes(build: GraphBuilder, batches: Sequence[Structures], device: torch.device) -> int:
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    one_pass(build, batches)()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


def _peak_host_bytes(pickled: bytes) -> int:
    build, batches = pickle.loads(pickled)
    # One lone atom pages the code in, which is not what is being measured.
    build(Structures([1], torch.zeros(1, 3), torch.zeros(1, 3, 3), [[False] * 3], [0, 1]))
    reset_peak_memory()
    before = resident_bytes("VmHWM")
    one_pass(build, batches)()
    return resident_bytes("VmHWM") - before


def resident_bytes(field: Literal["VmRSS", "VmHWM"]) -> int:
    """Return this process's resident memory now (VmRSS) or at its peak (VmHWM). It needs Linux."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0])


def reset_peak_memory() -> None:
    """Lower the recorded peak of this process's resident memory to the present value. See proc(5)."""
    _CLEAR_REFS.write_text("5")


def format_number(value: float) -> str:
    """Return a figure with three significant digits, which is more than a timing has, and no exponent."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"
