"""A crystal's symmetry repeats its angles, and with them many rows of features in every layer."""

from collections.abc import Callable

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.alignn.fused.precision import autocast_dtype, wide
from lazygraph.common.tracing import is_plain

# With more distinct rows than this, copying them costs about what sharing saves.
_LARGEST_SHARE = 0.75


def find_repeats(rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the distinct rows and each row's place among them, or else `rows` and None."""
    # In half precision, the sums of the repeats' gradients would be poor.
    is_full_precision = rows.dtype == wide(rows.dtype) and autocast_dtype(rows) is None
    if not (rows.is_cpu and is_full_precision and is_plain(rows) and rows.is_contiguous() and len(rows)):
        return rows, None
    kinds, examples = (rows.new_empty(len(rows), dtype=torch.int64) for _ in range(2))
    count = _cpu.find_repeats(
        rows.data_ptr(), len(rows), rows[0].nbytes, kinds.data_ptr(), examples.data_ptr()
    )
    if count > _LARGEST_SHARE * len(rows):
        return rows, None
    return rows.index_select(0, examples[:count]), kinds


def map_distinct(function: Callable[[Tensor], Tensor], rows: Tensor, dim: int = 0) -> Tensor:
    """Return `function(rows)`, for a function that treats each row alone and has its results along `dim`."""
    distinct, kinds = find_repeats(rows)
    return function(rows) if kinds is None else function(distinct).index_select(dim, kinds)
