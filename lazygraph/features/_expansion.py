"""What the bases and envelopes share: their input, their precision, and the choice of a fused kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lazygraph.common.tracing import is_compiling
from lazygraph.engine.choice import triton_problem
from lazygraph.graph import Graph
from lazygraph.graph.featurizer import FeatureError

# Far more functions than any model uses, and few enough for a row of one kernel's tile.
MAX_SIZE = 1024


class Kernel(NamedTuple):
    """A function in `_kernels.py`, the columns that it writes, and the numbers that it reads."""

    name: str
    size: int
    constants: tuple[float, ...]


class Expansion(nn.Module):
    """A function of one field of a graph: a feature for a builder, and a layer for a model."""

    field: str
    # None where torch alone is as fast, or has parameters to follow.
    _kernel: Kernel | None = None

    def forward(self, source: Graph | Tensor) -> Tensor:
        """Expand the graph's `field`, or a tensor of such values with any leading dimensions."""
        values = source if isinstance(source, Tensor) else field_of(source, self.field)
        dtype = values.dtype if values.is_floating_point() else torch.get_default_dtype()
        values = values.to(torch.promote_types(dtype, torch.float32))
        is_from_search = isinstance(source, Graph) and not source._is_recomputed
        if self._kernel and is_from_search and not values.requires_grad and runs_triton(values.device):
            from lazygraph.features._kernels import launch

            return launch(self._kernel, values).to(dtype)
        return self._expand(values).to(dtype)

    def _expand(self, values: Tensor) -> Tensor:
        raise NotImplementedError


def runs_triton(device: torch.device) -> bool:
    # A compiler fuses the plain formula by itself.
    return device.type == "cuda" and not is_compiling() and triton_problem(device) is None


def field_of(graph: Graph, name: str) -> Tensor:
    values = getattr(graph, name)
    if values is None:
        raise FeatureError("A feature of angles needs triplets. Give the GraphBuilder a LineGraph().")
    return values


def learned(values: Sequence[float], learnable: bool) -> nn.Parameter | None:
    """Fixed values are no buffer, which would tie a feature to one device and let `.half()` round it."""
    return nn.Parameter(torch.tensor(values)) if learnable else None


def steps(first: float, last: float, count: int, like: Tensor) -> Tensor:
    return torch.linspace(first, last, count, dtype=like.dtype, device=like.device)
