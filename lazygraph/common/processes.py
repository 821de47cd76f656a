"""Work in several processes: which rank this is, and how small tensors cross between processes."""

from __future__ import annotations

import os
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

# Smaller tensors cross as bytes, in the pipe.
SHARED_FROM_BYTES = 2**17


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size. What is None comes from the process group, or else `torchrun`."""
    if world_size == 1 and rank is None:
        return 0, 1
    if dist.is_available() and dist.is_initialized():
        found_rank, found_size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        found_rank, found_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif rank is None and world_size is not None:
        raise ValueError(
            f"world_size is {world_size}, but no process group says which rank this is. Pass rank."
        )
    else:
        found_rank, found_size = 0, 1
    if rank is None:
        rank = found_rank
    if world_size is None:
        world_size = found_size
    if not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank}, but must be from 0 to below world_size, which is {world_size}.")
    return rank, world_size


def pipe_small_tensors() -> None:
    """Make this process send small tensors as bytes, whatever holds them.

    Torch would give each a shared segment, which holds a file descriptor while it lives. A loop that keeps
    the labels of every batch from a worker would then run out of descriptors.
    """
    ForkingPickler.register(Tensor, _reduce)


def is_dense_on_cpu(tensor: Tensor) -> bool:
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
    if (
        not is_dense_on_cpu(tensor)
        or tensor.nbytes >= SHARED_FROM_BYTES
        or tensor.is_shared()
        or not tensor.is_leaf
    ):
        return reduce_tensor(tensor)
    return _rebuild, (bytes_of(tensor.detach()), tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def _rebuild(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool) -> Tensor:
    return view_of(content, dtype, shape).requires_grad_(requires_grad)
