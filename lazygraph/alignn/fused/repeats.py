"""A crystal's symmetry repeats its angles, so what depends on an angle alone is computed once for each."""

from typing import NamedTuple

import torch
from torch import Tensor

from lazygraph.alignn.fused.precision import autocast_dtype, wide
from lazygraph.common.tracing import is_plain

# Each distinct angle takes a row of memory, which is worth it only where they are few.
_LARGEST_SHARE = 1 / 3


class Repeats(NamedTuple):
    """Row t is the same as row `examples[kinds[t]]`, bit for bit."""

    kinds: Tensor
    examples: Tensor


def find_repeats(cosines: Tensor) -> Repeats | None:
    """Return None where each cosine needs its own gradient, or where sharing would not pay."""
    # On a GPU the count would make the host wait. In half precision, the sums of gradients would be poor.
    is_full_precision = cosines.dtype == wide(cosines.dtype) and autocast_dtype(cosines) is None
    if not (cosines.is_cpu and is_full_precision and is_plain(cosines)):
        return None
    distinct, kinds = cosines.unique(return_inverse=True)
    if len(distinct) >= _LARGEST_SHARE * len(cosines):
        return None
    rows = torch.arange(len(kinds), device=kinds.device)
    return Repeats(kinds, kinds.new_empty(len(distinct)).scatter_(0, kinds, rows))
