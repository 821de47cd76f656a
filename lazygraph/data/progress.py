"""How far a pass over a batch sampler has come, and how to come back there."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batches = Iterable[Sequence[int]]


@dataclass
class Progress:
    """How far a pass has come. It holds no indices, so every rank can resume from the same one.

    Attributes:
        epoch, rank: the sampler's, if it has them.
        batches: how many the loop has been given.
        checksum: of the indices in those.
        random_states: of the generators that the order is drawn from: before the pass, or after its end.
        finished: whether the pass has ended.
    """

    epoch: int | None = None
    rank: int | None = None
    batches: int = 0
    checksum: int = 0
    random_states: list[Tensor] = field(default_factory=list)
    finished: bool = False

    @property
    def is_under_way(self) -> bool:
        return bool(self.random_states) and not self.finished


class Iteration:
    """One pass over `batch_sampler`, from its start or from `resumed`. `indices` runs ahead of the loop."""

    def __init__(self, batch_sampler: Batches, resumed: Progress | None = None) -> None:
        self._batch_sampler = batch_sampler
        # Of the batches drawn but not yet delivered, and then None at the end.
        self._checksums: deque[int | None] = deque()
        self.progress = Progress(setting_of(batch_sampler, "epoch"), setting_of(batch_sampler, "rank"))
        self.indices = _draw(batch_sampler, self.progress, self._checksums)
        if resumed:
            self._replay(resumed)

    def count_delivery(self) -> None:
        self.progress.batches += 1
        self.progress.checksum = self._checksums.popleft() or 0
        # Lightning never asks past the last batch. With no epoch to tell by, it would resume an empty pass.
        if self.progress.epoch is None and self._checksums and self._checksums[0] is None:
            self.finish()

    def finish(self) -> None:
        self.progress.finished = True
        self.progress.random_states = _random_states(self._batch_sampler)

    def _replay(self, saved: Progress) -> None:
        with torch.random.fork_rng(devices=[]):
            set_random_states(generators_of(self._batch_sampler), saved.random_states)
            for _ in islice(self.indices, saved.batches):
                self.count_delivery()
            # With nothing to skip, the order has yet to be drawn.
            self.indices = chain(list(islice(self.indices, 1)), self.indices)
        is_same = saved.rank != self.progress.rank or saved.checksum == self.progress.checksum
        if self.progress.batches < saved.batches or not is_same:
            raise ValueError(
                f"The state was saved after {saved.batches:,} batches, but this loader does not begin with "
                "the same ones. Resume with the same structures, sampler, seed and number of ranks. "
                "A sampler of your own must take its order from set_epoch or from torch's random numbers."
            )


def samplers_in(batch_sampler: Batches) -> list[Any]:
    """Return the batch sampler and the samplers that it wraps."""
    samplers: list[Any] = [batch_sampler]
    # The `sampler` of a BudgetSampler is itself.
    while hasattr(samplers[-1], "sampler") and samplers[-1].sampler is not samplers[-1]:
        samplers.append(samplers[-1].sampler)
    return samplers


def setting_of(batch_sampler: Batches, name: str) -> int | None:
    """Return the "epoch" or "rank" of the outermost sampler that has one."""
    for sampler in samplers_in(batch_sampler):
        value = getattr(sampler, name, None)
        if isinstance(value, int | np.integer):
            return int(value)
    return None


def generators_of(batch_sampler: Batches) -> list[torch.Generator]:
    """Return torch's global generator, and then the samplers' own."""
    own = [getattr(sampler, "generator", None) for sampler in samplers_in(batch_sampler)]
    return [torch.default_generator, *(each for each in own if isinstance(each, torch.Generator))]


def set_random_states(generators: list[torch.Generator], states: list[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state.cpu())  # map_location may have moved it


def _random_states(batch_sampler: Batches) -> list[Tensor]:
    return [generator.get_state() for generator in generators_of(batch_sampler)]


def _draw(
    batch_sampler: Batches, progress: Progress, checksums: deque[int | None]
) -> Iterator[Sequence[int]]:
    """Yield the sampler's batches, and note the random states before them and the checksum after each."""
    progress.random_states = _random_states(batch_sampler)
    checksum = 0
    for batch in batch_sampler:
        indices = np.asarray(batch)
        checksum = zlib.crc32(indices.astype("<i8").tobytes(), checksum)
        checksums.append(checksum)
        yield indices.tolist()
    checksums.append(None)
