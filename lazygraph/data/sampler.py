"""`BudgetSampler`: batches of even size from structures of uneven size."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Iterator
from numbers import Real
from typing import Any, Literal

import numpy as np
from torch.utils.data import Sampler

from lazygraph.builder import Collate
from lazygraph.common.processes import find_rank
from lazygraph.data.bin_packing import OrderedPacking, ShuffledPacking, is_over_budget
from lazygraph.errors import GraphTooLargeError, check_choice, taken_from
from lazygraph.structures import Structures
from lazygraph.structures.datasets import converter_of, gather, gather_in_chunks
from lazygraph.structures.ragged import Integers

_MOST_NAMED = 5
# Above any count, and a hundred times it still fits in 64 bits.
_NO_LIMIT = 2**56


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
        find_rank(*self._ranks)

        self._budgets = np.array(list(budgets.values()))
        self._sizes = _measure(structures, build, list(budgets))
        self._kept: Integers | None = None
        fits = ~is_over_budget(self._sizes, self._budgets)
        if not fits.all() and oversize != "alone":
            cause = _describe_oversize(structures, build, self._sizes, budgets)
            if oversize == "raise":
                raise GraphTooLargeError(
                    f'{cause} Raise the budget, or pass oversize="skip" or "alone".', index=int(fits.argmin())
                )
            warnings.warn(f"{cause} Such structures are left out of every epoch.", stacklevel=2)
            self._kept, self._sizes = np.flatnonzero(fits), self._sizes.compress(fits, axis=1)
        self._packing_class = ShuffledPacking if shuffle else OrderedPacking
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

    def _current_packing(self) -> ShuffledPacking | OrderedPacking:
        # Lightning starts the process group only after the script has made its loaders.
        if self._packing.world_size != self.world_size:
            self._packing = self._make_packing()
        return self._packing

    def _make_packing(self) -> ShuffledPacking | OrderedPacking:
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


def _measure(dataset: Any, build: Collate, kinds: list[str]) -> Integers:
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
