"""Keeps `DataLoader(pin_memory=True)` from pinning a batch that is on the GPU, which torch refuses."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import _pytree as pytree

from lazygraph.common.torch_versions import lets_containers_pin_themselves, shield_from_pinning


def pinnable(batch: Any, device: torch.device) -> Any:
    """Return `batch`, whose tensors are on `device`, in a form that pinning passes over."""
    if device.type == "cpu":
        return batch
    if isinstance(batch, tuple | dict) and lets_containers_pin_themselves():
        return _UnpinnedTuple(batch) if isinstance(batch, tuple) else _UnpinnedDict(batch)
    return pytree.tree_map(shield_from_pinning, batch)


class _UnpinnedTuple(tuple[Any, ...]):
    def pin_memory(self) -> _UnpinnedTuple:
        return self


class _UnpinnedDict(dict[str, Any]):
    def pin_memory(self) -> _UnpinnedDict:
        return self


pytree.register_pytree_node(
    _UnpinnedTuple, lambda batch: (list(batch), None), lambda parts, _: _UnpinnedTuple(parts)
)
pytree.register_pytree_node(
    _UnpinnedDict,
    lambda batch: (list(batch.values()), list(batch)),
    lambda parts, names: _UnpinnedDict(zip(names, parts, strict=True)),
)
