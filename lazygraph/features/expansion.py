"""What the bases and envelopes share: their input, their precision, and the choice of a fused kernel."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from lazygraph import _cpu
from lazygraph.common.torch_versions import is_addressable, is_dynamo
from lazygraph.engine.dispatch import place_work, simd_level, triton_problem
from lazygraph.graph import Graph
from lazygraph.graph.featurizer import FeatureError

# Far more functions than any model uses, and few enough for a row of one kernel's tile.
MAX_SIZE = 1024

if TYPE_CHECKING:
    Source = Graph | Tensor
else:
    Source = Tensor  # TorchScript reads the annotations, and cannot compile a Graph.


class Kernel(NamedTuple):
    """A function in `kernels.py` and in `expansions.cpp`, its columns, and the numbers that it reads."""

    name: str
    size: int
    constants: tuple[float, ...]


class Expansion(nn.Module):
    """A function of one field of a graph: a feature for a builder, and a layer for a model."""

    __jit_unused_properties__ = ["_kernel"]  # noqa: RUF012

    field: str

    def forward(self, source: Source) -> Tensor:
        """Expand the graph's `field`, or a tensor of such values with any leading dimensions."""
        given = source if isinstance(source, Tensor) else field_of(source, self.field)
        if not given.is_floating_point():
            given = given * 1.0  # in torch's default dtype
        values = given.to(torch.promote_types(given.dtype, torch.float32))
        if not torch.jit.is_scripting():
            fused = self._fuse(values, source)
            if fused is not None:
                return fused.to(given.dtype)
        return self._expand(values).to(given.dtype)

    def _expand(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def _kernel(self) -> Kernel | None:
        """The fused kernel, or None where torch alone is as fast, or has parameters to follow."""
        return None

    def _fuse(self, values: Tensor, source: Source) -> Tensor | None:
        """Return what `_expand` would, in one pass over the output, or None where torch must do it."""
        # A compiler fuses the plain formula by itself, and a user's subclass may have another formula.
        if is_dynamo() or not type(self).__module__.startswith("lazygraph.features."):
            return None
        kernel = self._kernel if is_addressable(values) else None
        if kernel is None:
            return None
        is_from_search = isinstance(source, Graph) and not source._is_recomputed
        if is_from_search and runs_triton(values.device):
            from lazygraph.features.kernels import launch

            return launch(kernel, values)
        return _run_on_cpu(kernel, values) if values.is_cpu else None


def _run_on_cpu(kernel: Kernel, values: Tensor) -> Tensor | None:
    """Run the kernel in C++. Return None for values that it cannot take."""
    values, shape = values.resolve_neg().contiguous(), values.shape
    if kernel.name == "harmonics":
        if shape[-1:] != (3,):
            return None
        shape = shape[:-1]
    address = values.data_ptr()
    if not address:  # It is empty.
        return None
    _, threads = place_work(values.device, None)
    rows = _cpu.expand(*kernel, address, shape.numel(), values.dtype is torch.float64, simd_level(), threads)
    # Not a view, which a model could not change in place once it had left `no_grad`.
    return torch.from_dlpack(rows).view(*shape, kernel.size).detach()


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and triton_problem(device) is None


def field_of(graph: Graph, name: str) -> Tensor:
    """Return a graph's distances, vectors or cosines. Raise if it has no triplets for the last."""
    values = getattr(graph, name)
    if values is None:
        raise FeatureError("A feature of angles needs triplets. Give the GraphBuilder a LineGraph().")
    return values


def parameter_if_learnable(values: Sequence[float], learnable: bool) -> nn.Parameter | None:
    """Return a parameter, or None. A buffer would tie a feature to one device and let `.half()` round it."""
    return nn.Parameter(torch.tensor(values)) if learnable else None


def linspace_like(first: float, last: float, count: int, like: Tensor) -> Tensor:
    return torch.linspace(first, last, count, dtype=like.dtype, device=like.device)
