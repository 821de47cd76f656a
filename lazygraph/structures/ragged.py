"""Ragged arrays: flat rows and a `ptr`, so that item `i` owns rows `ptr[i]:ptr[i + 1]`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers = NDArray[np.int64]


def ptr_from_sizes(sizes: ArrayLike) -> Integers:
    """Return the (B + 1,) offsets of items with the given (B,) sizes."""
    sizes = np.asarray(sizes, dtype=np.int64)
    ptr = np.zeros(len(sizes) + 1, dtype=np.int64)
    sizes.cumsum(out=ptr[1:])
    return ptr


def join_ptrs(ptrs: Sequence[Integers]) -> Integers:
    """Return the offsets of several ragged arrays laid end to end."""
    seams = ptr_from_sizes([len(ptr) for ptr in ptrs])[1:-1] - 1
    return ptr_from_sizes(np.delete(np.diff(np.concatenate(ptrs)), seams))


def select_rows(ptr: Integers, items: Integers) -> tuple[Integers, Integers]:
    """Return the rows that `items` own, in order, and the `ptr` of that selection."""
    starts = ptr[items]
    sizes = ptr[items + 1] - starts
    selected_ptr = ptr_from_sizes(sizes)
    rows = (starts - selected_ptr[:-1]).repeat(sizes) + np.arange(selected_ptr[-1])
    return rows, selected_ptr


def resolve_index(index: slice | ArrayLike, length: int) -> Integers:
    """Turn an integer, a slice, a mask or a list of indices into positions in `range(length)`."""
    if isinstance(index, slice):
        return np.arange(*index.indices(length), dtype=np.int64)
    items = np.atleast_1d(index)
    if items.dtype == bool:
        if items.shape != (length,):
            raise IndexError(f"A mask of shape {items.shape} cannot select from {length} structures.")
        return np.flatnonzero(items)
    if items.size == 0:
        return np.empty(0, dtype=np.int64)
    if items.ndim != 1 or items.dtype.kind not in "iu":
        raise TypeError(f"Index with an integer, a slice, a mask or a flat list of integers, not {index!r}.")
    lowest, highest = int(items.min()), int(items.max())
    if lowest < -length or highest >= length:
        culprit = highest if highest >= length else lowest
        raise IndexError(f"Index {culprit} is out of range for {length} structures.")
    items = items.astype(np.int64, copy=False)
    return items % length if lowest < 0 else items
