"""Keeps `DataLoader(pin_memory=True)` from pinning a batch that is on the GPU, which torch refuses."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data._utils.pin_memory import pin_memory

__all__: list[str] = []


def pinnable(batch: Any, device: torch.device) -> Any:
    """Return `batch`, whose tensors are on `device`, in a form that pinning passes over."""
    if device.type == "cpu":
        return batch
    if isinstance(batch, tuple | dict) and _asks_the_tuple():
        return _Batch(batch) if isinstance(batch, tuple) else _Fields(batch)
    return pytree.tree_map(_shield, batch)


class _Batch(tuple[Any, ...]):
    def pin_memory(self) -> _Batch:
        return self


class _Fields(dict[str, Any]):
    def pin_memory(self) -> _Fields:
        return self


pytree.register_pytree_node(_Batch, lambda batch: (list(batch), None), lambda parts, _: _Batch(parts))
pytree.register_pytree_node(
    _Fields,
    lambda batch: (list(batch.values()), list(batch)),
    lambda parts, names: _Fields(zip(names, parts, strict=True)),
)


@cache
def _asks_the_tuple() -> bool:
    """Older releases of torch, to which DGL holds its users, go straight to the tensors."""
    return pin_memory(batch := _Batch()) is batch


class _Shielded(Tensor):
    """Every operation on it, pinning included, gives a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def pin_memory(self, device: Any = None) -> Tensor:
        return self.as_subclass(Tensor)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


def _shield(part: Any) -> Any:
    if isinstance(part, Tensor):
        return part.as_subclass(_Shielded)
    return part.apply(_shield) if hasattr(part, "pin_memory") else part  # PyG's batch, or MACE's
