"""Sharing structures among a given number of batches, so that none is over its budget.

`sizes` is (D, N): a row for each of the D budgets, and a column for each structure. Every rank plans for
itself and all must agree, so sorts are by whole numbers without ties, which every processor sorts alike.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygraph import _cpu
from lazygraph.structures.ragged import Integers, ptr_from_sizes

_INDEX_BITS = 32
# Each structure weighs this share of the mean at least, so that those without edges are spread out too.
_LEAST_WEIGHT = 1 / 8

# A number of steps is chosen only if several trial deals meet it, so that an epoch's deal seldom fails.
# Large sets need fewer trials, as their deals differ less.
_FEWEST_TRIALS, _MOST_TRIALS, _STRUCTURES_IN_TRIALS = 2, 8, 200_000
_TRIES_IN_AN_EPOCH = 8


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


class Epoch(NamedTuple):
    """Batch `b` is `members[ptr[b]:ptr[b + 1]]`, and `order` is the (steps, ranks) batches to take."""

    members: Integers
    ptr: Integers
    order: Integers


class InOrder:
    """Consecutive structures, with batches given to the ranks in turn."""

    def __init__(self, sizes: Integers, budgets: Integers, world_size: int) -> None:
        self.world_size = world_size
        self._ptr = cut_in_order(sizes, budgets, world_size)
        self.num_batches = len(self._ptr) - 1
        self.num_steps = -(-self.num_batches // world_size)

    def plan(self, seed: int, epoch: int) -> Epoch:
        order = np.resize(np.arange(self.num_batches), (self.num_steps, self.world_size))
        return Epoch(np.arange(self._ptr[-1]), self._ptr, order)


class Shuffled:
    """A new deal in each epoch. The batches of one step are of similar load."""

    def __init__(self, sizes: Integers, budgets: Integers, world_size: int) -> None:
        self.world_size = world_size
        self._sizes, self._budgets = sizes, budgets
        self._is_alone = is_over(sizes, budgets)
        self._num_alone = int(self._is_alone.sum())
        self._fitting = sizes.compress(~self._is_alone, axis=1) if self._num_alone else sizes

        needed = int((-(-self._fitting.sum(axis=1) // budgets)).max())
        needed = max(needed, min(1, self._fitting.shape[1])) + self._num_alone
        self.num_steps = _fewest(self._is_enough, -(-needed // world_size), -(-sizes.shape[1] // world_size))
        self.num_batches = min(self.num_steps * world_size, sizes.shape[1])

    def plan(self, seed: int, epoch: int) -> Epoch:
        rng = np.random.default_rng([seed % 2**64, epoch])
        tries = (self._deal(self.num_steps, rng) for _ in range(_TRIES_IN_AN_EPOCH))
        dealt = next((owners for owners in tries if owners is not None), None)
        if dealt is None:
            # The trials are known to work. Their batches still come in a new order.
            dealt = self._try(self.num_steps, int(rng.integers(self._num_trials)))
            assert dealt is not None
        owners = np.empty(len(self._is_alone), dtype=np.int64)
        owners[~self._is_alone] = dealt
        owners[self._is_alone] = np.arange(self.num_batches - self._num_alone, self.num_batches)

        loads = np.bincount(owners, weigh(self._sizes, self._budgets)).astype(np.float32)
        batches = np.resize(rng.permutation(self.num_batches), self.num_steps * self.world_size)
        steps = batches[argsort(loads[batches])].reshape(self.num_steps, self.world_size)
        order = rng.permuted(rng.permutation(steps), axis=1)
        return Epoch(argsort(owners), ptr_from_sizes(np.bincount(owners)), order)

    @property
    def _num_trials(self) -> int:
        return min(max(_STRUCTURES_IN_TRIALS // (len(self._is_alone) + 1), _FEWEST_TRIALS), _MOST_TRIALS)

    def _is_enough(self, num_steps: int) -> bool:
        return all(self._try(num_steps, trial) is not None for trial in range(self._num_trials))

    def _try(self, num_steps: int, trial: int) -> Integers | None:
        return self._deal(num_steps, np.random.default_rng(trial))

    def _deal(self, num_steps: int, rng: np.random.Generator) -> Integers | None:
        num_batches = num_steps * self.world_size - self._num_alone
        if num_batches >= self._fitting.shape[1]:
            return np.arange(self._fitting.shape[1])
        return deal(self._fitting, self._budgets, num_batches, rng)


def _fewest(works: Callable[[int], bool], lowest: int, highest: int) -> int:
    """Return a number that `works`, within 1% of one that does not. `highest` is taken to work."""
    failed, step = lowest - 1, 1
    while failed + step < highest and not works(failed + step):
        failed, step = failed + step, max(2 * step, lowest // 100)
    found = min(failed + step, highest)
    while found - failed > max(1, found // 100):
        middle = (failed + found) // 2
        failed, found = (failed, middle) if works(middle) else (middle, found)
    return found
