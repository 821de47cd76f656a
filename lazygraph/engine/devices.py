"""Working on a device that may not be the current one, without fragmenting its memory."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

# Torch's allocator packs smaller tensors into segments of one size, where they cannot strand much.
_SMALLEST_ROUNDED_BYTES = 2**20
# Four sizes to each doubling: at most a quarter is wasted, and a freed block fits the next batch.
_SIGNIFICANT_BITS = 3

# Options for every Triton kernel. Its default changes in release 3.10, and 3.9 warns whoever relies on it.
ROUNDING = {"enable_fp_fusion": True}
_UNCHANGED = nullcontext()

# What Triton and torch.compile call for each launch. The public way makes a Stream object each time.
_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def current_stream(device: torch.device) -> int:
    """Return the handle of torch's current stream, as the driver knows it."""
    return 0 if device.index is None else _raw_stream(device.index)


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the one that kernels launch on, whichever was current."""
    is_other = device.index is not None and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_other else _UNCHANGED


def allocate(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but asks the allocator for one of a few regular sizes."""
    count = math.prod(shape)
    if count * dtype.itemsize < _SMALLEST_ROUNDED_BYTES:
        return torch.empty(*shape, dtype=dtype, device=device)
    step = 1 << (count.bit_length() - _SIGNIFICANT_BITS)
    return torch.empty(-(-count // step) * step, dtype=dtype, device=device).resize_(*shape)


def allocator(most_bytes: int) -> Callable[..., Tensor]:
    """Return `allocate`, or where no tensor is large enough to be rounded, the faster `torch.empty`."""
    return allocate if most_bytes >= _SMALLEST_ROUNDED_BYTES else torch.empty
