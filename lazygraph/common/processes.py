"""Work in several processes: which rank this is, and how tensors cross from one process to another.

Torch would send each tensor in a shared segment of its own, which holds a file descriptor while it lives. A
loop that keeps the labels of every batch from a worker would then run out of descriptors. So small tensors
cross as bytes, and a batch's large ones share one segment. Ordinary pickles are unchanged.
"""

from __future__ import annotations

import math
import os
import pickle
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

# Smaller tensors cross as bytes, in the pipe.
_SHARED_FROM_BYTES = 2**17
_ALIGNMENT = 64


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
    """Make this process send small tensors as bytes, whatever holds them."""
    ForkingPickler.register(Tensor, _pack_tensor)


def send_in_one_segment(*kinds: type) -> None:
    """Make the tensors among the attributes of such an object cross in at most one shared segment."""
    for kind in kinds:
        ForkingPickler.register(kind, _pack_batch)


def _pack_tensor(tensor: Tensor) -> Any:
    """Return how to pickle a tensor: as its bytes if it is small, and otherwise as torch does."""
    is_small = _is_dense_on_cpu(tensor) and tensor.nbytes < _SHARED_FROM_BYTES
    # A tensor that is already shared may be meant to stay so. Torch refuses one that has a history.
    if not is_small or tensor.is_shared() or not tensor.is_leaf:
        return reduce_tensor(tensor)
    content = _bytes_of(tensor.detach())
    return _unpack_tensor, (content, tensor.dtype, tuple(tensor.shape), tensor.requires_grad)


def _unpack_tensor(
    content: bytearray, dtype: torch.dtype, shape: tuple[int, ...], requires_grad: bool
) -> Tensor:
    return _view_of(content, dtype, shape).requires_grad_(requires_grad)


class _Packed(NamedTuple):
    """A tensor on its way. `place` is its bytes, or where they lie in the segment."""

    place: bytearray | slice
    dtype: torch.dtype
    shape: tuple[int, ...]


def _pack_batch(batch: Any) -> Any:
    """Return how to pickle a batch: its small tensors as bytes, and its large ones in one segment."""
    if get_spawning_popen() is not None:
        # This is the dataset of a new process. Torch shares it in place, once for all workers.
        return batch.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    large: list[tuple[slice, Tensor]] = []
    segment_bytes = 0

    def pack(value: Any) -> Any:
        nonlocal segment_bytes
        if type(value) is not Tensor or not _is_dense_on_cpu(value) or value.requires_grad:
            return value
        if value.nbytes < _SHARED_FROM_BYTES:
            return _Packed(_bytes_of(value), value.dtype, tuple(value.shape))
        start = math.ceil(segment_bytes / _ALIGNMENT) * _ALIGNMENT
        segment_bytes = start + value.nbytes
        place = slice(start, segment_bytes)
        large.append((place, value))
        return _Packed(place, value.dtype, tuple(value.shape))

    fields = _map_values(pack, vars(batch))
    segment = None
    if large:
        storage = torch.UntypedStorage._new_shared(segment_bytes)
        segment = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        for place, tensor in large:
            _view_of(segment.numpy()[place], tensor.dtype, tensor.shape).copy_(tensor)
    return _unpack_batch, (type(batch), fields, segment)


def _unpack_batch(kind: type, fields: dict[str, Any], segment: Any) -> Any:
    def unpack(value: Any) -> Any:
        if not isinstance(value, _Packed):
            return value
        content = segment.numpy()[value.place] if isinstance(value.place, slice) else value.place
        return _view_of(content, value.dtype, value.shape)

    batch: Any = object.__new__(kind)
    vars(batch).update(_map_values(unpack, fields))
    return batch


def _map_values(change: Callable[[Any], Any], fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _map_values(change, value) if type(value) is dict else change(value)
        for name, value in fields.items()
    }


def _is_dense_on_cpu(tensor: Tensor) -> bool:
    """Whether its bytes, dtype and shape say all about it."""
    is_special = tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout == torch.strided and not is_special


def _bytes_of(tensor: Tensor) -> bytearray:
    content = bytearray(tensor.nbytes)
    _view_of(content, tensor.dtype, tensor.shape).copy_(tensor)
    return content


def _view_of(content: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Return a tensor over `content` with a storage of its own.

    Views of one storage would share a count of edits, which autograd checks, and would each be saved whole.
    """
    if len(content) == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(content, dtype=dtype).resize_(shape)
