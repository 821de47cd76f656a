"""`BudgetSampler`: batches of even size from structures of uneven size, by bin packing.

Throughout, `sizes` is (D, N): a row for each of the D budgets, and a column for each structure. Every rank
packs for itself and all must agree, so sorts are by whole numbers without ties, which every processor sorts
alike.
"""

from __future__ import annotations

import math
import operator
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterator
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Sampler

from lazygraph import _cpu
from lazygraph.builder import Collate
from lazygraph.common.processes import find_rank
from lazygraph.errors import GraphTooLargeError, check_choice, taken_from
from lazygraph.structures import Structures
from lazygraph.structures.datasets import converter_of, gather, gather_in_chunks
from lazygraph.structures.ragged import Integers, ptr_from_sizes

_MOST_NAMED = 5
# Above any count, and a hundred times it still fits in 64 bits.
_NO_LIMIT = 2**56
_INDEX_BITS = 32
# Each structure weighs this share of the mean at least, so that those without edges are spread out too.
_LEAST_WEIGHT = 1 / 8
# A number of steps is chosen only if several trial packings meet it, so that an epoch's seldom fails.
# Large sets need fewer trials, as their packings differ less.
_FEWEST_TRIALS, _MOST_TRIALS, _STRUCTURES_IN_TRIALS = 2, 8, 200_000
_TRIES_IN_AN_EPOCH = 8


class BudgetSampler(Sampler[list[int]]):
    """A batch sampler that fills each batch up to a budget, and gives each rank its share.

    Every structure appears once in an epoch, and `len` is the same in every epoch and on every rank.

    Args:
        structures: what the loader is given.
        build: a `GraphBuilder` or a `Collate`, which counts the edges and triplets, once. If it reduces
            graphs by their symmetry, the budgets are of classes.
        max_atoms, max_edges, max_triplets, max_structures: the most in one batch. Give one or more.
        oversize: for a structure that is over a budget by itself: `"raise"`, `"skip"` it with a warning, or
            give it a batch `"alone"`.
        shuffle: False keeps the order, for evaluation.
        seed: with the epoch, it decides the batches. Every rank needs the same.
        rank, world_size: None takes them from the process group or from `torchrun`, whenever they are needed.
    """

    def __init__(
        self,
        structures: Any,
        build: Collate,
        *,
        max_atoms: float | None = None,
        max_edges: float | None = None,
        max_triplets: float | None = None,
        max_structures: float | None = None,
        oversize: Literal["raise", "skip", "alone"] = "raise",
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_choice("oversize", oversize, ("raise", "skip", "alone"))
        budgets = _check_budgets(
            atoms=max_atoms, edges=max_edges, triplets=max_triplets, structures=max_structures
        )
        self.seed, self.epoch = operator.index(seed), 0
        self._is_epoch_set = False
        self._ranks = rank, world_size
        find_rank(rank, world_size)  # refuses a bad pair before the slow count

        self._budgets = np.array(list(budgets.values()))
        self._sizes = _sizes_of(structures, build, list(budgets))
        self._kept: Integers | None = None
        fits = ~_is_over_budget(self._sizes, self._budgets)
        if not fits.all() and oversize != "alone":
            cause = _describe_oversize(structures, build, self._sizes, budgets)
            if oversize == "raise":
                raise GraphTooLargeError(
                    f'{cause} Raise the budget, or pass oversize="skip" or "alone".', index=int(fits.argmin())
                )
            warnings.warn(f"{cause} Such structures are left out of every epoch.", stacklevel=2)
            self._kept, self._sizes = np.flatnonzero(fits), self._sizes.compress(fits, axis=1)
        self._packing_class = _ShuffledPacking if shuffle else _OrderedPacking
        self._packing = self._make_packing()

    @property
    def rank(self) -> int:
        return find_rank(*self._ranks)[0]

    @property
    def world_size(self) -> int:
        return find_rank(*self._ranks)[1]

    @property
    def sampler(self) -> BudgetSampler:
        """Itself, because Lightning sets the epoch through `batch_sampler.sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the batches of the passes to come. Until this is called, a `Loader` counts the epochs."""
        if operator.index(epoch) < 0:
            raise ValueError(f"epoch is {epoch}, but must be 0 or more.")
        self.epoch, self._is_epoch_set = int(epoch), True

    def __len__(self) -> int:
        return self._current_packing().num_steps

    def __iter__(self) -> Iterator[list[int]]:
        members, ptr, order = self._current_packing().epoch(self.seed, self.epoch)
        if self._kept is not None:
            members = self._kept[members]
        mine = order[:, self.rank]
        for start, end in zip(ptr[mine].tolist(), ptr[mine + 1].tolist(), strict=True):
            yield members[start:end].tolist()

    def _current_packing(self) -> _ShuffledPacking | _OrderedPacking:
        # Lightning starts the process group only after the script has made its loaders.
        if self._packing.world_size != self.world_size:
            self._packing = self._make_packing()
        return self._packing

    def _make_packing(self) -> _ShuffledPacking | _OrderedPacking:
        packing = self._packing_class(self._sizes, self._budgets, self.world_size)
        repeats = packing.num_steps * packing.world_size - packing.num_batches
        if repeats:
            warnings.warn(
                f"{packing.num_batches:,} structures are too few to give {packing.world_size} ranks the "
                f"same number of batches within the budget, so each epoch has {repeats} repeats. "
                "Use a larger budget or fewer ranks.",
                stacklevel=3,
            )
        return packing


def _check_budgets(**limits: float | None) -> dict[str, int]:
    """Return the limits that are given, as whole numbers by kind."""
    budgets: dict[str, int] = {}
    for kind, limit in limits.items():
        if limit is None:
            continue
        if not isinstance(limit, Real) or isinstance(limit, bool) or not limit >= 1:
            raise ValueError(f"max_{kind} is {limit!r}, but must be a number of {kind}, 1 or more.")
        budgets[kind] = math.floor(min(limit, _NO_LIMIT))
    if not budgets:
        raise ValueError("There is no budget. Pass max_atoms, max_edges, max_triplets or max_structures.")
    return budgets


def _sizes_of(dataset: Any, build: Collate, kinds: list[str]) -> Integers:
    """Return the (kinds, structures) sizes, searching for neighbors only if a budget needs it."""
    needs_search = "edges" in kinds or "triplets" in kinds
    if needs_search and not hasattr(build, "count"):
        raise TypeError(
            f"build is a {type(build).__name__}, which cannot count edges and triplets. "
            "Pass the GraphBuilder or Collate that it uses, or limit only atoms and structures."
        )
    if "triplets" in kinds and getattr(build, "line_graph", True) is None:
        raise ValueError("max_triplets would limit nothing, as build has no LineGraph. Use max_edges.")
    if getattr(build, "symmetry", False):  # Only the graph tells which atoms are alike.
        needs_search = True

    sizes = np.ones((len(kinds), len(dataset)), dtype=np.int64)
    if kinds == ["structures"] or not len(dataset):
        return sizes
    start = 0
    # Gathering would copy a `Structures`, whose counting is bounded already.
    chunks = [dataset] if isinstance(dataset, Structures) else gather_in_chunks(dataset, converter_of(build))
    for chunk in chunks:
        with taken_from(range(start, start + len(chunk))):
            counts = build.count(chunk) if needs_search else chunk
        for row, kind in zip(sizes, kinds, strict=True):
            if kind != "structures":
                row[start : start + len(chunk)] = getattr(counts, f"num_{kind}").numpy(force=True)
        start += len(chunk)
    return sizes


def _describe_oversize(dataset: Any, build: Collate, sizes: Integers, budgets: dict[str, int]) -> str:
    """Name the largest structures that are over each budget by themselves."""
    sentences = []
    for row, (kind, budget) in zip(sizes, budgets.items(), strict=True):
        over = np.flatnonzero(row > budget)
        if len(over):
            largest = over[np.argsort(-row[over], kind="stable")[:_MOST_NAMED]]
            ids = gather(dataset, largest, converter_of(build)).ids
            named = [
                f"{name!r} (index {index}) has {row[index]:,}"
                for name, index in zip(ids, largest, strict=True)
            ]
            rest = f", and {len(over) - _MOST_NAMED:,} more are over it" if len(over) > _MOST_NAMED else ""
            sentences.append(f"max_{kind} is {budget:,}, but structure {', '.join(named)}{rest}.")
    return " ".join(sentences)


class _Epoch(NamedTuple):
    """The batches of one epoch.

    Batch `b` is `members[ptr[b]:ptr[b + 1]]`, and `order` is the (steps, ranks) batches to take.
    """

    members: Integers
    ptr: Integers
    order: Integers


class _OrderedPacking:
    """Packs consecutive structures, and gives the batches to the ranks in turn."""

    def __init__(self, sizes: Integers, budgets: Integers, world_size: int) -> None:
        self.world_size = world_size
        self._ptr = _cut_in_order(sizes, budgets, world_size)
        self.num_batches = len(self._ptr) - 1
        self.num_steps = _divide_up(self.num_batches, world_size)

    def epoch(self, seed: int, epoch: int) -> _Epoch:
        order = np.resize(np.arange(self.num_batches), (self.num_steps, self.world_size))
        return _Epoch(np.arange(self._ptr[-1]), self._ptr, order)


class _ShuffledPacking:
    """Packs the structures anew in each epoch. The batches of one step are of similar weight."""

    def __init__(self, sizes: Integers, budgets: Integers, world_size: int) -> None:
        self.world_size = world_size
        self._sizes, self._budgets = sizes, budgets
        self._is_alone = _is_over_budget(sizes, budgets)
        self._num_alone = int(self._is_alone.sum())
        self._fitting = sizes.compress(~self._is_alone, axis=1) if self._num_alone else sizes
        num_structures = sizes.shape[1]
        trials = _STRUCTURES_IN_TRIALS // (num_structures + 1)
        self._num_trials = min(max(trials, _FEWEST_TRIALS), _MOST_TRIALS)

        fewest_batches = self._num_alone
        if self._num_alone < num_structures:
            totals = self._fitting.sum(axis=1).tolist()
            fewest_batches += max(1, *map(_divide_up, totals, budgets.tolist()))
        self.num_steps = _search_fewest(
            self._passes_trials,
            lowest=_divide_up(fewest_batches, world_size),
            highest=_divide_up(num_structures, world_size),
        )
        self.num_batches = min(self.num_steps * world_size, num_structures)

    def epoch(self, seed: int, epoch: int) -> _Epoch:
        rng = np.random.default_rng([seed % 2**64, epoch])
        batch_of = np.empty(len(self._is_alone), dtype=np.int64)
        batch_of[~self._is_alone] = self._pack_or_fall_back(rng)
        batch_of[self._is_alone] = np.arange(self.num_batches - self._num_alone, self.num_batches)

        weights = np.bincount(batch_of, _weigh(self._sizes, self._budgets)).astype(np.float32)
        batches = np.resize(rng.permutation(self.num_batches), self.num_steps * self.world_size)
        steps = batches[_argsort(weights[batches])].reshape(self.num_steps, self.world_size)
        order = rng.permuted(rng.permutation(steps), axis=1)
        return _Epoch(_argsort(batch_of), ptr_from_sizes(np.bincount(batch_of)), order)

    def _passes_trials(self, num_steps: int) -> bool:
        """Whether every trial packing fits in so many steps."""
        rngs = map(np.random.default_rng, range(self._num_trials))
        return all(self._pack(num_steps, rng) is not None for rng in rngs)

    def _pack_or_fall_back(self, rng: np.random.Generator) -> Integers:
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


def _is_over_budget(sizes: Integers, budgets: Integers) -> NDArray[np.bool_]:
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
    least_weight = total_weight * _LEAST_WEIGHT / num_structures if total_weight else 1
    weights += least_weight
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
