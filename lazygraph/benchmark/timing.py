"""Times pieces of work against each other."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import NamedTuple, TypeVar

import torch

Item = TypeVar("Item")
Work = Callable[[], object]

# Short work repeats for this many seconds, so that it does not only meet the caches that other work left.
_SHORTEST_TURN = 0.05


class Timing(NamedTuple):
    """The seconds that one call took, over `rounds` turns."""

    median: float
    fastest: float
    slowest: float
    rounds: int


def time_interleaved(
    work: Mapping[str, Work], *, seconds: float = 1.0, min_rounds: int = 3, synchronize: Work = lambda: None
) -> dict[str, Timing]:
    """Warm up each piece of work, then let them take turns for at least `seconds` and `min_rounds`.

    Taking turns spreads a machine's changes of pace over all of them, which keeps their ratios true.
    `synchronize` waits for the device, and is timed after every call.
    """
    for call in work.values():
        _take_turn(call, synchronize)
    rounds: list[list[float]] = []
    start = perf_counter()
    while len(rounds) < min_rounds or perf_counter() - start < seconds:
        rounds.append([_take_turn(call, synchronize) for call in work.values()])
    return {
        name: Timing(statistics.median(turns), min(turns), max(turns), len(turns))
        for name, turns in zip(work, zip(*rounds, strict=True), strict=True)
    }


def one_pass(call: Callable[[Item], object], items: Iterable[Item]) -> Work:
    """Return the work of calling `call` on each item. No result is kept, as in training."""
    kept = list(items)

    def work() -> None:
        for item in kept:
            call(item)

    return work


def synchronizer(device: torch.device) -> Work:
    """Return the function that waits until `device` has finished its work."""
    if device.type == "cuda":
        return lambda: torch.cuda.synchronize(device)
    return getattr(torch, device.type).synchronize


def _take_turn(call: Work, synchronize: Work) -> float:
    calls, elapsed, start = 0, 0.0, perf_counter()
    while elapsed < _SHORTEST_TURN:
        call()
        synchronize()
        calls += 1
        elapsed = perf_counter() - start
    return elapsed / calls
