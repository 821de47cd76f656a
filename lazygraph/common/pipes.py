"""Small tensors cross between processes as bytes, in the pipe.

Torch would give each a shared segment, which holds a file descriptor while it lives. A loop that keeps the
labels of every batch would then run out of descriptors.
"""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

SHARED_FROM_BYTES = 2**17


def pipe_small_tensors() -> None:
    """Send them so from this process, whatever holds them. It is for a worker that builds graphs."""
    ForkingPickler.register(Tensor, _reduce)


def is_plain(tensor: Tensor) -> bool:
    """Whether its bytes, dtype and shape say all about it."""
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


def bytes_of(tensor: Tensor) -> bytearray:
    content = bytearray(tensor.nbytes)
    view_of(content, tensor.dtype, tensor.shape).copy_(tensor)
    return content


def view_of(content: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Return a tensor over `content` with a storage of its own.

    Views of one storage would share a count of edits, which autograd checks, and would each be saved whole.
    """
    if len(content) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(content, dtype=dtype).resize_(shape)


def _reduce(tensor: Tensor) -> Any:
    # A tensor that is already shared may be meant to stay so. Torch refuses one that has a history.
    if not is_plain(tensor) or tensor.nbytes >= SHARED_FROM_BYTES or tensor.is_shared() or not tensor.is_leaf:
        return reduce_tensor(tensor)
    return _rebuild, (bytes_of(tensor.detach()), tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def _rebuild(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool) -> Tensor:
    return view_of(content, dtype, shape).requires_grad_(requires_grad)
