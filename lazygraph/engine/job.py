"""What a builder asks of an engine."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lazygraph.engine.plan import Plan

CPU = torch.device("cpu")

Fields = dict[str, Tensor]  # by the names that they have in a Graph
COUNTS = ("num_atoms", "num_edges", "num_triplets")


class Stage(IntEnum):
    """How far an engine goes. Mirrors `Stage` in csrc/cpu/module.cpp."""

    COUNT = 0
    FILL = 1  # the edges, and for a line graph their `links`
    EXPAND = 2  # the links into triplets


class Capacity(NamedTuple):
    """The lengths of a padded graph's tensors."""

    edges: int
    triplets: int


class Job(NamedTuple):
    """A builder's options, with the defaults that depend on the moment filled in.

    It has no property, which torch 2.4 could not compile.
    """

    plan: Plan
    device: torch.device
    dtype: torch.dtype
    index_dtype: torch.dtype
    threads: int
    max_bytes: float | None
    capacity: Capacity | None = None
    label_dtype: torch.dtype = torch.float32

    def working_dtype(self) -> torch.dtype:
        """What the kernels write. Half precision is rounded from float32 afterwards."""
        return torch.float64 if self.dtype is torch.float64 else torch.float32

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """The dtype that a label has in the graph."""
        return self.label_dtype if tensor.is_floating_point() else tensor.dtype

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copy to the device: as a label, unless `dtype` is given."""
        dtype = self.dtype_of(tensor) if dtype is None else dtype
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)


class Engine(Protocol):
    atoms_counted_at_once: int

    def run(
        self, geometry: list[Tensor], labels: list[Tensor], job: Job, stage: Stage
    ) -> tuple[Fields, list[Tensor]]:
        """Return a graph's tensors as far as `stage`, and copies of the `labels`, on the job's device.

        `geometry` is from `search_inputs`. Floats may be in `working_dtype`, and counts alone on the CPU.
        A refusal raises `RefusedError`. With a capacity nothing is refused: `_verdict` is among the tensors.
        """
