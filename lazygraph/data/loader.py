"""`Loader`: a `DataLoader` whose workers only gather, and which builds one batch ahead."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, IterableDataset

from lazygraph.data.prefetch import Build, prefetch
from lazygraph.data.progress import (
    Batches,
    Iteration,
    Progress,
    generators_of,
    samplers_in,
    set_random_states,
    setting_of,
)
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
        self._progress: Progress | None = None
        self._saved: Progress | None = None
        self._persistent: DataLoader[Any] | None = None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._saved or setting_of(self.batch_sampler, "epoch") is not None:
            return self._deliver_from_first_request()
        return self._deliver(*self._start())  # It draws its seed now, as a DataLoader does.

    def state_dict(self) -> dict[str, Any]:
        """Return how far the latest pass has come, counting the batches that the loop has been given."""
        if not getattr(self, "in_order", True):
            raise ValueError("With in_order=False no count says which batches were delivered. Leave it out.")
        if self._progress is None or self._progress.epoch != setting_of(self.batch_sampler, "epoch"):
            return asdict(Iteration(self.batch_sampler).progress)
        return asdict(self._progress)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on where `state` was saved, unless another epoch is set before it."""
        self._progress = self._saved = saved = Progress(**state)
        if saved.epoch is None:
            return
        for sampler in samplers_in(self.batch_sampler):
            if _needs_epochs_counted(sampler):
                sampler.epoch = saved.epoch  # set_epoch would stop us from counting the epochs
            elif hasattr(sampler, "set_epoch"):
                sampler.set_epoch(saved.epoch)

    def _deliver_from_first_request(self) -> Iterator[Any]:
        """Yield a pass that starts only at `next`, as on resuming Lightning sets the epoch after `iter`."""
        saved = self._saved or Progress()
        self._saved = None
        if saved.finished:
            # The first is torch's global generator, which is left to the user.
            set_random_states(generators_of(self.batch_sampler)[1:], saved.random_states[1:])
        if saved.is_under_way and saved.epoch == setting_of(self.batch_sampler, "epoch"):
            with torch.random.fork_rng(devices=[]):  # The run that was interrupted has made these draws.
                started = self._start(saved)
        else:
            started = self._start()
        yield from self._deliver(*started)

    def _start(self, resumed: Progress | None = None) -> tuple[Iteration, Iterator[Structures]]:
        if resumed is None:
            self._count_epoch()
        current = Iteration(self.batch_sampler, resumed)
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
        """Shuffle anew for a loop that never calls `set_epoch`, as `shuffle=True` does."""
        samplers = [sampler for sampler in samplers_in(self.batch_sampler) if _needs_epochs_counted(sampler)]
        last = self._progress
        if not samplers or last is None:
            return
        sampler = samplers[0]
        # One rank's look at a batch must not put it in another epoch than the rest.
        if last.finished or (last.batches and sampler.world_size == 1):
            sampler.epoch += 1

    def _deliver(self, current: Iteration, gathered: Iterator[Structures]) -> Iterator[Any]:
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
