"""How a batch crosses between processes: in at most one shared segment.

Torch would give each tensor a segment of its own, and each segment holds a file descriptor while it lives.
Only `multiprocessing` uses this. Ordinary pickles are unchanged.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.common.processes import SHARED_FROM_BYTES, bytes_of, is_dense_on_cpu, view_of
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.structures import Structures

_ALIGNMENT = 64


class _Packed(NamedTuple):
    """A tensor on its way. `place` is its bytes, or where they lie in the segment."""

    place: bytearray | slice
    dtype: torch.dtype
    shape: tuple[int, ...]


def register() -> None:
    for kind in (Structures, Graph, ReducedGraph):
        ForkingPickler.register(kind, _pack)


def _pack(batch: Structures | Graph) -> Any:
    if get_spawning_popen() is not None:
        # This is the dataset of a new process. Torch shares it in place, once for all workers.
        return batch.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    large: list[tuple[slice, Tensor]] = []
    segment_bytes = 0

    def pack(value: Any) -> Any:
        nonlocal segment_bytes
        if type(value) is not Tensor or not is_dense_on_cpu(value) or value.requires_grad:
            return value
        if value.nbytes < SHARED_FROM_BYTES:
            return _Packed(bytes_of(value), value.dtype, tuple(value.shape))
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
            view_of(segment.numpy()[place], tensor.dtype, tensor.shape).copy_(tensor)
    return _unpack, (type(batch), fields, segment)


def _unpack(kind: type[Structures | Graph], fields: dict[str, Any], segment: Any) -> Structures | Graph:
    def unpack(value: Any) -> Any:
        if not isinstance(value, _Packed):
            return value
        content = segment.numpy()[value.place] if isinstance(value.place, slice) else value.place
        return view_of(content, value.dtype, value.shape)

    batch = object.__new__(kind)
    vars(batch).update(_map_values(unpack, fields))
    return batch


def _map_values(change: Callable[[Any], Any], fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _map_values(change, value) if type(value) is dict else change(value)
        for name, value in fields.items()
    }
