"""Fetching a batch from a `Structures`, through torch's wrappers, or from any map-style dataset."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from lazygraph.errors import StructureError, taken_from
from lazygraph.structures.core import Structures, concatenate, gather_objects
from lazygraph.structures.ragged import Integers, resolve_index

Result = TypeVar("Result")

_GATHERED_AT_ONCE = 4096
# From a dataset's items, and their places in it, to their structures.
Convert = Callable[[Any, list[int]], Structures]


def converter_of(build: Any) -> Convert:
    """Return what turns items into structures for `build`. ALIGNN's collate function takes records."""
    return getattr(build, "_lazygraph_convert", gather_objects)


def gather(dataset: Any, indices: slice | ArrayLike, convert: Convert = gather_objects) -> Structures:
    """Return the structures at `indices`, in that order, with one gather from each `Structures` inside."""
    if isinstance(dataset, Structures):
        return dataset[indices]
    items = resolve_index(indices, len(dataset))
    if _indexes_like(dataset, Subset):
        return gather(dataset.dataset, _look_up(dataset.indices, items), convert)
    if _indexes_like(dataset, ConcatDataset):
        return _gather_from_parts(dataset, items, convert)
    return _gather_items(dataset, items.tolist(), convert)


def gather_in_chunks(dataset: Any, convert: Convert) -> Iterator[Structures]:
    """Yield the whole dataset in order, and in at least one part."""
    for start in range(0, len(dataset) or 1, _GATHERED_AT_ONCE):
        yield gather(dataset, slice(start, start + _GATHERED_AT_ONCE), convert)


def map_chunks(work: Callable[[Structures], Result], chunks: Iterable[Structures]) -> Iterator[Result]:
    """Yield the result for each chunk. A refusal's `index` counts through them all."""
    start = 0
    for chunk in chunks:
        with taken_from(range(start, start + len(chunk))):
            result = work(chunk)
        yield result
        start += len(chunk)


def _indexes_like(dataset: Any, wrapper: type[Subset[Any] | ConcatDataset[Any]]) -> bool:
    """Tell whether `dataset` is such a wrapper, and no subclass that changes its items."""
    return isinstance(dataset, wrapper) and all(
        getattr(type(dataset), method, None) is getattr(wrapper, method, None)
        for method in ("__getitem__", "__getitems__")
    )


def _look_up(table: Any, items: Integers) -> ArrayLike:
    if isinstance(table, Tensor):
        table = table.numpy(force=True)
    if isinstance(table, np.ndarray):
        return table[items]
    return [int(table[item]) for item in items.tolist()]


def _gather_from_parts(dataset: ConcatDataset[Any], items: Integers, convert: Convert) -> Structures:
    starts = np.array([0, *dataset.cumulative_sizes])
    owners = np.searchsorted(starts, items, "right") - 1
    parts = [
        gather(dataset.datasets[owner], items[owners == owner] - starts[owner], convert)
        for owner in np.unique(owners)
    ]
    # Every batch has the properties and tags of every part, as it would from `a + b`.
    names = set().union(*map(_names, parts))
    for structures in _structures_inside(dataset):
        if not _names(structures) <= names:
            names |= _names(structures)
            parts.append(structures[:0])
    if len(parts) < 2:
        return parts[0] if parts else Structures.from_objects([])
    return concatenate(parts)[owners.argsort(kind="stable").argsort()]


def _names(structures: Structures) -> set[tuple[str, str]]:
    kinds = ("properties", "atom_properties", "tags")
    return {(kind, name) for kind in kinds for name in getattr(structures, kind)}


def _structures_inside(dataset: Any) -> Iterator[Structures]:
    if isinstance(dataset, Structures):
        yield dataset
    elif _indexes_like(dataset, Subset):
        yield from _structures_inside(dataset.dataset)
    elif _indexes_like(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _structures_inside(part)


def _gather_items(dataset: Any, items: list[int], convert: Convert) -> Structures:
    fetch = getattr(dataset, "__getitems__", None)
    batch = convert(fetch(items) if fetch else [dataset[item] for item in items], items)
    if len(batch) != len(items):
        raise StructureError(
            f"{len(items):,} items of the {type(dataset).__name__}, from item {items[0]} on, hold "
            f"{len(batch):,} structures. Make each item one structure, or join them with ConcatDataset."
        )
    return batch
