"""The edges that a convolution runs on. In a line graph they are triplets, and its nodes are edges."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor


class Groups(NamedTuple):
    """Node n has the edges `order[ptr[n] : ptr[n + 1]]`, ascending."""

    order: Tensor
    ptr: Tensor


class Edges:
    """Sources and targets, each (E,) and in any order. They are grouped when a kernel first asks."""

    def __init__(self, sources: Tensor, targets: Tensor, num_nodes: int) -> None:
        self.sources, self.targets = sources.long().contiguous(), targets.long().contiguous()
        self.num_nodes = num_nodes

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, rows: slice) -> Edges:
        return self if rows == slice(None) else Edges(self.sources[rows], self.targets[rows], self.num_nodes)

    @cached_property
    def by_source(self) -> Groups:
        return self._group(self.sources)

    @cached_property
    def by_target(self) -> Groups:
        return self._group(self.targets)

    def _group(self, nodes: Tensor) -> Groups:
        # Stable, so that sums have one order. Unlike `bincount`, the search does not wait for the GPU.
        ascending, order = nodes.sort(stable=True)
        bounds = torch.arange(self.num_nodes + 1, device=nodes.device)
        return Groups(order, torch.searchsorted(ascending, bounds))
