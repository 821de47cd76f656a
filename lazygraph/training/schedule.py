"""The batches of every rank in an epoch, with the same number of steps in all epochs."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lazygraph.structures.ragged import Integers, ptr_from_sizes
from lazygraph.training.packing import argsort, cut_in_order, deal, is_over, weigh

# A number of steps is chosen only if several trial deals meet it, so that an epoch's deal seldom fails.
# Large sets need fewer trials, as their deals differ less.
_FEWEST_TRIALS, _MOST_TRIALS, _STRUCTURES_IN_TRIALS = 2, 8, 200_000
_TRIES_IN_AN_EPOCH = 8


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
