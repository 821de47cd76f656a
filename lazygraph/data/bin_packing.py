"""Packing structures into batches within budgets, with the same number of steps in every epoch and rank.

`sizes` is (D, N): a row for each of the D budgets, and a column for each structure. Every rank packs for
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
# A number of steps is chosen only if several trial packings meet it, so that an epoch's seldom fails.
# Large sets need fewer trials, as their packings differ less.
_FEWEST_TRIALS, _MOST_TRIALS, _STRUCTURES_IN_TRIALS = 2, 8, 200_000
_TRIES_IN_AN_EPOCH = 8


class Epoch(NamedTuple):
    """Batch `b` is `members[ptr[b]:ptr[b + 1]]`, and `order` is the (steps, ranks) batches to take."""

    members: Integers
    ptr: Integers
    order: Integers


class OrderedPacking:
    """Packs consecutive structures, and gives the batches to the ranks in turn."""

    def __init__(self, sizes: Integers, budgets: Integers, world_size: int) -> None:
        self.world_size = world_size
        self._ptr = _cut_in_order(sizes, budgets, world_size)
        self.num_batches = len(self._ptr) - 1
        self.num_steps = _divide_up(self.num_batches, world_size)

    def epoch(self, seed: int, epoch: int) -> Epoch:
        order = np.resize(np.arange(self.num_batches), (self.num_steps, self.world_size))
        return Epoch(np.arange(self._ptr[-1]), self._ptr, order)


class ShuffledPacking:
    """Packs the structures anew in each epoch. The batches of one step are of similar weight."""

    def __init__(self, sizes: Integers, budgets: Integers, world_size: int) -> None:
        self.world_size = world_size
        self._sizes, self._budgets = sizes, budgets
        self._is_alone = is_over_budget(sizes, budgets)
        self._num_alone = int(self._is_alone.sum())
        self._fitting = sizes.compress(~self._is_alone, axis=1) if self._num_alone else sizes
        num_structures = sizes.shape[1]
        trials = _STRUCTURES_IN_TRIALS // (num_structures + 1)
        self._num_trials = min(max(trials, _FEWEST_TRIALS), _MOST_TRIALS)

        fewest_batches = self._num_alone
        if self._num_alone < num_structures:
            fewest_batches += max(1, *map(_divide_up, self._fitting.sum(axis=1).tolist(), budgets.tolist()))
        self.num_steps = _search_fewest(
            self._passes_trials,
            lowest=_divide_up(fewest_batches, world_size),
            highest=_divide_up(num_structures, world_size),
        )
        self.num_batches = min(self.num_steps * world_size, num_structures)

    def epoch(self, seed: int, epoch: int) -> Epoch:
        rng = np.random.default_rng([seed % 2**64, epoch])
        batch_of = np.empty(len(self._is_alone), dtype=np.int64)
        batch_of[~self._is_alone] = self._pack_surely(rng)
        batch_of[self._is_alone] = np.arange(self.num_batches - self._num_alone, self.num_batches)

        weights = np.bincount(batch_of, _weigh(self._sizes, self._budgets)).astype(np.float32)
        batches = np.resize(rng.permutation(self.num_batches), self.num_steps * self.world_size)
        steps = batches[_argsort(weights[batches])].reshape(self.num_steps, self.world_size)
        order = rng.permuted(rng.permutation(steps), axis=1)
        return Epoch(_argsort(batch_of), ptr_from_sizes(np.bincount(batch_of)), order)

    def _passes_trials(self, num_steps: int) -> bool:
        rngs = map(np.random.default_rng, range(self._num_trials))
        return all(self._pack(num_steps, rng) is not None for rng in rngs)

    def _pack_surely(self, rng: np.random.Generator) -> Integers:
        """Return a new packing, or after several failures that of a trial, which is known to work."""
        for _ in range(_TRIES_IN_AN_EPOCH):
            batch_of = self._pack(self.num_steps, rng)
            if batch_of is not None:
                return batch_of
        trial = int(rng.integers(self._num_trials))
        batch_of = self._pack(self.num_steps, np.random.default_rng(trial))
        assert batch_of is not None
        return batch_of

    def _pack(self, num_steps: int, rng: np.random.Generator) -> Integers | None:
        num_batches = num_steps * self.world_size - self._num_alone
        if num_batches >= self._fitting.shape[1]:
            return np.arange(self._fitting.shape[1])
        return pack(self._fitting, self._budgets, num_batches, rng)


def is_over_budget(sizes: Integers, budgets: Integers) -> NDArray[np.bool_]:
    """Return which structures are over a budget by themselves."""
    return np.logical_or.reduce(sizes > budgets[:, None])


def pack(sizes: Integers, budgets: Integers, num_batches: int, rng: np.random.Generator) -> Integers | None:
    """Return the (N,) batch of each structure, or None if this try found no way.

    This is worst-fit decreasing, in rounds: the largest structures go first, each to one of the lightest
    batches. So every batch gets large and small ones, and the small ones level the weights. Sizes count as up
    to twice as large, at random, which gives a structure other companions each time.
    """
    num_structures = sizes.shape[1]
    if num_batches == 1:
        fits = (sizes.sum(axis=1) <= budgets).all()
        return np.zeros(num_structures, dtype=np.int64) if fits else None
    total_weight = _weigh(sizes.sum(axis=1, keepdims=True), budgets)[0]
    weights = _weigh(sizes, budgets)
    weights += total_weight * _LEAST_WEIGHT / num_structures if total_weight else 1
    jittered = weights * (1 + rng.random(num_structures, np.float32))
    heaviest_first = _argsort(1 / jittered)
    batch_of = np.empty(num_structures, dtype=np.int64)
    fits = _cpu.pack_batches(sizes, budgets, weights, heaviest_first, num_batches, batch_of)
    return batch_of if fits else None


def _cut_in_order(sizes: Integers, budgets: Integers, multiple_of: int) -> Integers:
    """Return the `ptr` of runs of consecutive structures, whose number is a multiple if there are enough."""
    totals = np.pad(sizes.cumsum(axis=1), ((0, 0), (1, 0)))
    ptr = _cut_when_full(totals, budgets)
    wanted = min(_divide_up(len(ptr) - 1, multiple_of) * multiple_of, sizes.shape[1])
    if multiple_of == 1 or wanted == 0:
        return ptr

    def is_enough(percent: int) -> bool:
        return len(_cut_when_full(totals, budgets * percent // 100)) - 1 <= wanted

    # The lowest budget that needs no more batches spreads the work over all ranks.
    percent = bisect_left(range(100), True, key=is_enough)
    ptr = _cut_when_full(totals, budgets * percent // 100)
    while len(ptr) - 1 < wanted:
        weights = _weigh(np.diff(totals[:, ptr]), budgets)
        heaviest = np.where(np.diff(ptr) > 1, weights, -1).argmax()
        ptr = np.insert(ptr, heaviest + 1, (ptr[heaviest] + ptr[heaviest + 1]) // 2)
    return ptr


def _cut_when_full(totals: Integers, budgets: Integers) -> Integers:
    """Return the `ptr` of the longest runs within the budgets. A structure that is over one stands alone."""
    rows = list(zip(totals, budgets.tolist(), strict=True))
    ptr = [0]
    while ptr[-1] < totals.shape[1] - 1:
        start = ptr[-1]
        end = min(row.searchsorted(row[start] + budget, "right") for row, budget in rows) - 1
        ptr.append(max(end, start + 1))
    return np.array(ptr, dtype=np.int64)


def _search_fewest(works: Callable[[int], bool], lowest: int, highest: int) -> int:
    """Return a number that `works`, within 1% of one that does not. `highest` is taken to work."""
    failed, step = lowest - 1, 1
    while failed + step < highest and not works(failed + step):
        failed += step
        step = max(2 * step, lowest // 100)
    found = min(failed + step, highest)
    while found - failed > max(1, found // 100):
        middle = (failed + found) // 2
        if works(middle):
            found = middle
        else:
            failed = middle
    return found


def _weigh(sizes: Integers, budgets: Integers) -> NDArray[np.float32]:
    """Return the (N,) sums of the shares of each budget."""
    return (sizes.astype(np.float32) / budgets[:, None].astype(np.float32)).sum(axis=0)


def _argsort(keys: NDArray[np.float32] | Integers) -> Integers:
    """Sort keys that are not negative, stably and several times as fast as NumPy does."""
    # Such floats are in the order of their bits.
    packed = (keys.view(np.int32) if keys.dtype == np.float32 else keys).astype(np.int64)
    packed <<= _INDEX_BITS
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 2**_INDEX_BITS - 1
    return packed


def _divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
