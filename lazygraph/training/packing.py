"""Sharing structures among a given number of batches, so that none is over its budget.

`sizes` is (D, N): a row for each of the D budgets, and a column for each structure. Every rank plans for
itself and all must agree, so sorts are by whole numbers without ties, which every processor sorts alike.
"""

from __future__ import annotations

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from lazygraph import _cpu
from lazygraph.structures.ragged import Integers

_INDEX_BITS = 32
# Each structure weighs this share of the mean at least, so that those without edges are spread out too.
_LEAST_WEIGHT = 1 / 8


def deal(sizes: Integers, budgets: Integers, num_batches: int, rng: np.random.Generator) -> Integers | None:
    """Return the (N,) batch of each structure, or None if this try found no way.

    Like cards, a round at a time: the largest structures go first, each to one of the lightest batches. So
    every batch gets large and small ones, and the small ones level the loads. Sizes count as up to twice
    as large, at random, which gives a structure other companions in every deal.
    """
    if num_batches == 1:
        return None if (sizes.sum(axis=1) > budgets).any() else np.zeros(sizes.shape[1], dtype=np.int64)
    weights = weigh(sizes, budgets)
    weights += weigh(sizes.sum(axis=1, keepdims=True), budgets)[0] * _LEAST_WEIGHT / len(weights) or 1
    waiting = argsort(1 / (weights * (1 + rng.random(len(weights), np.float32))))
    owners = np.empty(len(waiting), dtype=np.int64)
    return owners if _cpu.deal(sizes, budgets, weights, waiting, num_batches, owners) else None


def cut_in_order(sizes: Integers, budgets: Integers, multiple_of: int) -> Integers:
    """Return the `ptr` of runs of consecutive structures, whose number is a multiple if there are enough."""
    totals = np.pad(sizes.cumsum(axis=1), ((0, 0), (1, 0)))
    ptr = _cut_when_full(totals, budgets)
    wanted = min(-(-(len(ptr) - 1) // multiple_of) * multiple_of, sizes.shape[1])
    if multiple_of == 1 or wanted == 0:
        return ptr

    # The lowest budget that needs no more batches spreads the load over all ranks.
    def cut_at(percent: int) -> Integers:
        return _cut_when_full(totals, budgets * percent // 100)

    ptr = cut_at(bisect_left(range(100), True, key=lambda percent: len(cut_at(percent)) - 1 <= wanted))
    while len(ptr) - 1 < wanted:
        loads = weigh(np.diff(totals[:, ptr]), budgets)
        heaviest = np.where(np.diff(ptr) > 1, loads, -1).argmax()
        ptr = np.insert(ptr, heaviest + 1, (ptr[heaviest] + ptr[heaviest + 1]) // 2)
    return ptr


def _cut_when_full(totals: Integers, budgets: Integers) -> Integers:
    """A structure that is over a budget stands alone."""
    ptr, rows = [0], list(zip(totals, budgets.tolist(), strict=True))
    while (start := ptr[-1]) < totals.shape[1] - 1:
        end = min(row.searchsorted(row[start] + budget, "right") for row, budget in rows) - 1
        ptr.append(max(end, start + 1))
    return np.array(ptr, dtype=np.int64)


def is_over(sizes: Integers, budgets: Integers) -> NDArray[np.bool_]:
    """Return which structures are over a budget by themselves."""
    return np.logical_or.reduce(sizes > budgets[:, None])


def weigh(sizes: Integers, budgets: Integers) -> NDArray[np.float32]:
    """Return the (N,) sums of the shares of each budget."""
    return (sizes.astype(np.float32) / budgets[:, None].astype(np.float32)).sum(axis=0)


def argsort(keys: NDArray[np.float32] | Integers) -> Integers:
    """A stable sort of keys that are not negative, several times as fast as NumPy's."""
    # Such floats are in the order of their bits.
    packed = (keys.view(np.int32) if keys.dtype == np.float32 else keys).astype(np.int64)
    packed <<= _INDEX_BITS
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 2**_INDEX_BITS - 1
    return packed
