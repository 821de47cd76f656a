"""What a builder asks of an engine."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lazygraph.engine.plan import Plan
from lazygraph.graph import Graph
from lazygraph.structures import Structures

CPU = torch.device("cpu")


class Job(NamedTuple):
    """A builder's options, with the defaults that depend on the moment filled in."""

    plan: Plan
    device: torch.device
    dtype: torch.dtype
    index_dtype: torch.dtype
    threads: int
    max_bytes: float | None

    @property
    def working_dtype(self) -> torch.dtype:
        """What the kernels write. Half precision is rounded from float32 afterwards."""
        return torch.float64 if self.dtype is torch.float64 else torch.float32

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """The dtype that a tensor has in the graph."""
        return self.dtype if tensor.is_floating_point() else tensor.dtype

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype_of(tensor), copy=True, memory_format=torch.contiguous_format)


class Engine(Protocol):
    atoms_counted_at_once: int

    def build(self, structures: Structures, job: Job) -> Graph:
        """Return a graph without features, on the job's device. Its geometry may be in `working_dtype`."""

    def count(self, structures: Structures, job: Job) -> Tensor:
        """Return the (3, B) atoms, edges and triplets of each structure."""
