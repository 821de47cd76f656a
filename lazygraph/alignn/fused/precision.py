"""Autocast as it was in the forward pass, for whatever is computed again later."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def autocast_dtype(like: Tensor) -> torch.dtype | None:
    """Return the type in which autocast would now multiply this tensor, or None if it would not step in."""
    if like.dtype == torch.float64:
        return None
    if hasattr(torch, "get_autocast_dtype"):  # from torch 2.4
        kind = like.device.type
        is_on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if is_on else None
    if like.is_cuda:
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if like.is_cpu and torch.is_autocast_cpu_enabled() else None


def autocast(like: Tensor, dtype: torch.dtype | None) -> AbstractContextManager[object]:
    if dtype is None and autocast_dtype(like) is None:
        return nullcontext()
    # The cache would keep a cast that was made without gradients.
    return torch.autocast(like.device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the type for sums."""
    return torch.promote_types(dtype, torch.float32)
