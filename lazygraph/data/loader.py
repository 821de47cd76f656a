"""`Loader`: a `DataLoader` whose workers only gather, which builds one batch ahead, and which can resume."""

from __future__ import annotations

import gc
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from lazygraph.data.prefetch import Build, prefetch
from lazygraph.data.sampler import BudgetSampler
from lazygraph.structures import Structures
from lazygraph.structures.datasets import Convert, converter_of, gather

_WORKER_OPTIONS = (
    "num_workers",
    "timeout",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
    "in_order",
)

Batches = Iterable[Sequence[int]]


class Loader(DataLoader[Any]):
    """A `DataLoader` that builds in the training process, one batch ahead: on a thread, and on a side stream.

    Its workers only gather structures, so the graphs are built on the GPU with any `num_workers`. It shuffles
    as a `DataLoader` does from the same seed.

    Args:
        structures: a `Structures`, a `Subset` or `ConcatDataset` of them, or any map-style dataset of what
            `Structures.from_objects` takes.
        build: a `GraphBuilder`, or any callable on a `Structures`. It runs with its `device` current, if it
            has that attribute.
        batch_size: 1 if neither it nor `batch_sampler` is given.
        options: the other arguments of `DataLoader`. `pin_memory` pins what is built on the CPU.
    """

    batch_sampler: Batches  # type: ignore[assignment]

    def __init__(
        self,
        structures: Any,
        build: Build,
        *,
        batch_size: int | None = None,
        batch_sampler: Batches | None = None,
        shuffle: bool = False,
        num_workers: int = 0,
        **options: Any,
    ) -> None:
        if isinstance(structures, IterableDataset | str) or not hasattr(structures, "__getitem__"):
            raise TypeError(
                f"structures is a {type(structures).__name__}, which has no structures to index. "
                "Pass what lazygraph.load returns, or a map-style dataset."
            )
        if not callable(build):
            raise TypeError(f"build is {build!r}, but must be a GraphBuilder or another callable.")
        if isinstance(options.get("sampler"), BudgetSampler):
            raise TypeError("A BudgetSampler gives whole batches. Pass it as batch_sampler, not as sampler.")
        # Lightning copies a loader by passing its attributes back, under our names and DataLoader's.
        self.structures, self.build = structures, build
        dataset, collate_fn = options.pop("dataset", structures), options.pop("collate_fn", build)
        if dataset is not structures or collate_fn is not build:
            raise TypeError("Loader takes its dataset as `structures`, and its collate_fn as `build`.")
        super().__init__(
            structures,
            batch_size=1 if batch_size is None else batch_size,
            batch_sampler=batch_sampler,  # type: ignore[arg-type]
            shuffle=shuffle,
            num_workers=num_workers,
            collate_fn=build,
            **options,
        )
        self._progress: _Progress | None = None
        self._saved: _Progress | None = None
        self._persistent: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._saved or _sampler_attribute(self.batch_sampler, "epoch") is not None:
            return self._deliver_from_first_request()
        return self._deliver(*self._start())  # It draws its seed now, as a DataLoader does.

    def state_dict(self) -> dict[str, Any]:
        """Return how far the latest pass has come, counting the batches that the loop has been given.

        A state from after the loop starts a whole epoch. One from the last batch does too, unless the sampler
        has epochs, as `BudgetSampler` does: then nothing of that epoch is left.
        """
        if not getattr(self, "in_order", True):
            raise ValueError("With in_order=False no count says which batches were delivered. Leave it out.")
        if self._progress is None or self._progress.epoch != _sampler_attribute(self.batch_sampler, "epoch"):
            return asdict(_Iteration(self.batch_sampler).progress)
        return asdict(self._progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on where `state` was saved, unless another epoch is set before it."""
        self._progress = self._saved = saved = _Progress(**state)
        if saved.epoch is None:
            return
        for sampler in _samplers_in(self.batch_sampler):
            if _needs_epochs_counted(sampler):
                sampler.epoch = saved.epoch  # set_epoch would stop us from counting the epochs
            elif hasattr(sampler, "set_epoch"):
                sampler.set_epoch(saved.epoch)

    def _deliver_from_first_request(self) -> Iterator[Any]:
        """Yield a pass that starts only at `next`, as on resuming Lightning sets the epoch after `iter`."""
        saved = self._saved or _Progress()
        self._saved = None
        if saved.finished:
            # The first is torch's global generator, which is left to the user.
            _set_random_states(_generators_of(self.batch_sampler)[1:], saved.random_states[1:])
        if saved.is_under_way and saved.epoch == _sampler_attribute(self.batch_sampler, "epoch"):
            with torch.random.fork_rng(devices=[]):  # The run that was interrupted has made these draws.
                started = self._start(saved)
        else:
            started = self._start()
        yield from self._deliver(*started)

    def _start(self, resumed: _Progress | None = None) -> tuple[_Iteration, Iterator[Structures]]:
        """Begin a pass, and return it with the batches of structures that the workers gather for it."""
        if resumed is None:
            self._count_epoch()
        current = _Iteration(self.batch_sampler, resumed)
        self._progress = current.progress
        gatherer = self._persistent
        if gatherer is None:
            gatherer = DataLoader(
                _BatchDataset(self.dataset, converter_of(self.collate_fn)),  # type: ignore[arg-type]
                batch_size=None,
                sampler=_SwappableSampler(),
                collate_fn=Structures.from_objects,
                worker_init_fn=partial(_start_worker, self.worker_init_fn),
                generator=None if resumed else self.generator,
                **{name: getattr(self, name) for name in _WORKER_OPTIONS if hasattr(self, name)},
            )
            self._persistent = gatherer if self.persistent_workers else None
        cast(_SwappableSampler, gatherer.sampler).source = current.indices
        return current, iter(gatherer)

    def _count_epoch(self) -> None:
        """Advance the epoch for a loop that never calls `set_epoch`, so that it shuffles anew."""
        samplers = [sampler for sampler in _samplers_in(self.batch_sampler) if _needs_epochs_counted(sampler)]
        last = self._progress
        if not samplers or last is None:
            return
        sampler = samplers[0]
        # One rank's look at a batch must not put it in another epoch than the rest.
        if last.finished or (last.batches and sampler.world_size == 1):
            sampler.epoch += 1

    def _deliver(self, current: _Iteration, gathered: Iterator[Structures]) -> Iterator[Any]:
        """Yield the built batches of a pass, and count each one as the loop receives it."""
        try:
            with closing(prefetch(gathered, self.collate_fn, self.pin_memory)) as batches:  # type: ignore[arg-type]
                for batch in batches:
                    current.count_delivery()
                    yield batch
            current.finish()
        finally:
            # Torch waits for its iterator to be collected, which a traceback that is kept would prevent.
            if self.num_workers and not self.persistent_workers:
                gathered._shutdown_workers()  # type: ignore[attr-defined]


def _needs_epochs_counted(sampler: Any) -> bool:
    """Whether the loader counts the sampler's epochs, as it does for ours until `set_epoch` is called."""
    return not getattr(sampler, "_is_epoch_set", True)


def _start_worker(init: Callable[[int], None] | None, worker: int) -> None:
    # A full collection writes to every object that a forked worker inherited, and so copies their pages.
    gc.freeze()
    if init is not None:
        init(worker)


class _SwappableSampler:
    """The sampler of the loader that gathers, which persistent workers keep from pass to pass."""

    source: Iterator[Sequence[int]]

    def __iter__(self) -> Iterator[Sequence[int]]:
        return self.source


class _BatchDataset:
    """A dataset whose items are batches. Its attributes are those of `dataset`, for `worker_init_fn`."""

    def __init__(self, dataset: Any, convert: Convert) -> None:
        vars(self).update(_gathered_from=dataset, _gathered_by=convert)

    def __getitem__(self, indices: Sequence[int]) -> Structures:
        return gather(self._gathered_from, indices, self._gathered_by)

    def __reduce__(self) -> tuple[Any, ...]:
        return _BatchDataset, (self._gathered_from, self._gathered_by)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._gathered_from, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._gathered_from, name, value)


@dataclass
class _Progress:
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


class _Iteration:
    """One pass over `batch_sampler`, from its start or from `resumed`. `indices` runs ahead of the loop."""

    def __init__(self, batch_sampler: Batches, resumed: _Progress | None = None) -> None:
        self._batch_sampler = batch_sampler
        # Of the batches drawn but not yet delivered, and then None at the end.
        self._checksums: deque[int | None] = deque()
        self.progress = _Progress(
            _sampler_attribute(batch_sampler, "epoch"), _sampler_attribute(batch_sampler, "rank")
        )
        self.indices = _recorded_batches(batch_sampler, self.progress, self._checksums)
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

    def _replay(self, saved: _Progress) -> None:
        """Skip the batches that were delivered before `saved`, and raise if they are not the same ones."""
        with torch.random.fork_rng(devices=[]):
            _set_random_states(_generators_of(self._batch_sampler), saved.random_states)
            for _ in islice(self.indices, saved.batches):
                self.count_delivery()
            # Taking one more draws the order from the saved random states, even if nothing was skipped.
            self.indices = chain(list(islice(self.indices, 1)), self.indices)
        is_same = saved.rank != self.progress.rank or saved.checksum == self.progress.checksum
        if self.progress.batches < saved.batches or not is_same:
            raise ValueError(
                f"The state was saved after {saved.batches:,} batches, but this loader does not begin with "
                "the same ones. Resume with the same structures, sampler, seed and number of ranks. "
                "A sampler of your own must take its order from set_epoch or from torch's random numbers."
            )


def _samplers_in(batch_sampler: Batches) -> list[Any]:
    """Return the batch sampler and the samplers that it wraps."""
    samplers: list[Any] = [batch_sampler]
    # The `sampler` of a BudgetSampler is itself.
    while hasattr(samplers[-1], "sampler") and samplers[-1].sampler is not samplers[-1]:
        samplers.append(samplers[-1].sampler)
    return samplers


def _sampler_attribute(batch_sampler: Batches, name: str) -> int | None:
    """Return the "epoch" or "rank" of the outermost sampler that has one."""
    for sampler in _samplers_in(batch_sampler):
        value = getattr(sampler, name, None)
        if isinstance(value, int | np.integer):
            return int(value)
    return None


def _generators_of(batch_sampler: Batches) -> list[torch.Generator]:
    """Return torch's global generator, and then the samplers' own."""
    own = [getattr(sampler, "generator", None) for sampler in _samplers_in(batch_sampler)]
    return [torch.default_generator, *(each for each in own if isinstance(each, torch.Generator))]


def _set_random_states(generators: list[torch.Generator], states: list[Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state.cpu())  # map_location may have moved it


def _random_states(batch_sampler: Batches) -> list[Tensor]:
    return [generator.get_state() for generator in _generators_of(batch_sampler)]


def _recorded_batches(
    batch_sampler: Batches, progress: _Progress, checksums: deque[int | None]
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
