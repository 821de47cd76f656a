"""The convolution and the embeddings as modules, with the keys and the order of ALIGNN's parameters."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lazygraph.alignn.conv.autograd import Tensors, wide
from lazygraph.alignn.conv.backends import backend_for
from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.operators import LINEARS, NORMS, Convolution, DenseOperator, convolve
from lazygraph.common.torch_versions import autocast_dtype, is_compiling, is_traced

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class Fusable(nn.Module):
    """A layer that runs in fused passes if it is `fused` and has layer norms, and else in plain torch."""

    # The parts whose formula the fused passes know.
    parts: ClassVar[dict[str, Any]]
    fused: bool

    def find_obstacle(self) -> str | None:
        """Say why the parts must be called one by one, if they must. They and their hooks may change."""
        parts: list[tuple[str, Any]] = list(self.named_modules(remove_duplicate=False))[1:]
        for name, part in parts:
            if type(part) is not self.parts.get(name):
                return f"its {name} is a {type(part).__name__}"
            if is_watched(part):
                return f"its {name} has a hook or a forward of its own"
            if any(parameter is None for parameter in part._parameters.values()):
                return f"its {name} lacks a weight or a bias"
        return None if len(parts) == len(self.parts) else "it lacks a part"

    def _runs_fused(self, rows: Tensor) -> bool:
        # A compiler fuses the plain formula in its own way.
        if not self.fused or is_compiling() or is_traced(rows):
            return False
        obstacle = self.find_obstacle()
        if obstacle:
            warnings.warn(f"A fused layer runs in plain torch, as {obstacle}.", stacklevel=1)
        return not obstacle


class EdgeGatedConv(Fusable):
    """ALIGNN's edge-gated convolution, for a graph or a line graph. `gating.py` has the formula."""

    parts = dict.fromkeys(LINEARS, nn.Linear) | dict.fromkeys(NORMS, nn.LayerNorm)

    def __init__(
        self, width: int, *, norm: type = nn.LayerNorm, constant: float = 1e-6, fused: bool = True
    ) -> None:
        super().__init__()
        self.constant, self.fused = float(constant), fused and norm is nn.LayerNorm
        self.src_gate, self.dst_gate, self.edge_gate = (nn.Linear(width, width) for _ in range(3))
        self.bn_edges = norm(width)
        self.src_update, self.dst_update = (nn.Linear(width, width) for _ in range(2))
        self.bn_nodes = norm(width)

    def forward(
        self, edges: Edges, x: Tensor, y: Tensor, *, update_edges: bool = True, overwrite: bool = False
    ) -> Tensors:
        """Return the new features of the nodes and edges, given the old ones: `x` (N, C) and `y` (E, C).

        Without `update_edges`, those of the edges are None. Pass `overwrite` if nothing else reads `x` and
        `y`, now or after the backward pass. Their memory is then used again.
        """
        parts = [getattr(self, name) for name in self.parts]
        if self._runs_fused(y):
            width = self.edge_gate.out_features
            _check_features(edges, x, y, width)
            parameters = [tensor for part in parts for tensor in (part.weight, part.bias)]
            if not update_edges:  # DDP looks for unused parameters in the autograd graph.
                parameters[-4:-2] = self.bn_edges.weight.detach(), self.bn_edges.bias.detach()
            shapes = [(width, width), (width,)] * len(LINEARS) + [(width,)] * 2 * len(NORMS)
            if _suit_kernels(y, [x, *parameters], [x.shape, *shapes]):
                backend = backend_for(y, width, y.dtype, has_weights=edges.weights is not None)
                settings = self.constant, self.bn_edges.eps, self.bn_nodes.eps, update_edges, overwrite
                operator = Convolution(backend, autocast_dtype(y), edges, *settings)
                return operator(x, y, edges.weights, *parameters)[:2]
        norms = (
            partial(normalize, self.bn_edges, edges.multiplicity),
            partial(normalize, self.bn_nodes, edges.node_multiplicity),
        )
        return convolve([*parts[: len(LINEARS)], *norms], edges, x, y, self.constant, update_edges)[:2]


class Dense(Fusable):
    """A linear layer, a norm and SiLU. Fused, it keeps only its input for the backward pass."""

    parts: ClassVar = {
        "layer": nn.Sequential,
        "layer.0": nn.Linear,
        "layer.1": nn.LayerNorm,
        "layer.2": nn.SiLU,
    }

    def __init__(self, inputs: int, outputs: int, *, norm: type = nn.LayerNorm, fused: bool = True) -> None:
        super().__init__()
        self.fused = fused and norm is nn.LayerNorm
        self.layer: Any = nn.Sequential(nn.Linear(inputs, outputs), norm(outputs), nn.SiLU())

    def forward(self, x: Tensor, multiplicity: Tensor | None = None) -> Tensor:
        """`multiplicity` says how many rows each one stands for, which a batch norm must know."""
        if x.ndim == 2 and self._runs_fused(x):
            linear, norm, _ = self.layer
            parameters, width = [linear.weight, linear.bias, norm.weight, norm.bias], linear.out_features
            if _suit_kernels(x, parameters, [(width, x.shape[1])] + [(width,)] * 3):
                # Autocast runs a layer norm in float32, except on the CPU.
                autocast = autocast_dtype(x)
                dtype = torch.float32 if autocast and not x.is_cpu else autocast or x.dtype
                backend = backend_for(x, width, dtype, has_edges=False)
                return DenseOperator(backend, autocast, norm.eps, dtype)(x, *parameters)[0]
        if multiplicity is None:
            return self.layer(x)
        linear, norm, activation = self.layer
        return activation(normalize(norm, multiplicity, linear(x)))


class Gaussians(nn.Module):
    """ALIGNN's basis, whose exponent is divided by the spacing of the centres and not by its square."""

    centers: Tensor

    def __init__(self, start: float, stop: float, size: int) -> None:
        super().__init__()
        self.register_buffer("centers", torch.linspace(start, stop, size))
        self.gamma = 1 / float(torch.linspace(start, stop, size, device="cpu").diff().numpy().mean())

    def forward(self, values: Tensor) -> Tensor:
        return torch.exp(-self.gamma * (values.unsqueeze(1) - self.centers) ** 2)


class Embedding(nn.Sequential):
    """Maps distances or cosines, (N,), to features, (N, width), through a basis and two dense layers."""

    def __init__(self, start: float, stop: float, size: int, middle: int, width: int, **options: Any) -> None:
        """The options are those of `Dense`."""
        super().__init__(
            Gaussians(start, stop, size), Dense(size, middle, **options), Dense(middle, width, **options)
        )

    def forward(self, input: Tensor, multiplicity: Tensor | None = None) -> Tensor:
        basis, first, second = self
        return second(first(basis(input), multiplicity), multiplicity)


def normalize(norm: Any, multiplicity: Tensor | None, rows: Tensor) -> Tensor:
    """Apply a norm. In the statistics of a batch norm, each row counts `multiplicity` times."""
    uses_statistics = isinstance(norm, nn.BatchNorm1d) and norm.training and len(rows) > 0
    if multiplicity is None or not uses_statistics:
        return norm(rows)
    with torch.autocast(rows.device.type, enabled=False):
        values, count = rows.to(wide(rows.dtype)), multiplicity.sum()
        shares = multiplicity.to(values.dtype) / count
        mean = shares @ values
        centred = values - mean
        variance = shares @ centred.square()
        out = torch.addcmul(norm.bias, centred, norm.weight * (variance + norm.eps).rsqrt())
    with torch.no_grad():
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, value in (norm.running_mean, mean), (norm.running_var, unbiased):
            running.lerp_(value.to(running.dtype), norm.momentum)
        norm.num_batches_tracked += 1
    return out.to(rows.dtype)


def is_watched(module: nn.Module) -> bool:
    """Tell whether a module has a hook or a `forward` of its own, which a shortcut would pass over."""
    is_replaced = "forward" in vars(module) or "forward_tensors" in vars(module)
    return is_replaced or any(getattr(module, hooks) for hooks in HOOKS)


def _check_features(edges: Edges, x: Tensor, y: Tensor, width: int) -> None:
    if x.shape != (edges.num_nodes, width) or y.shape != (len(edges), width):
        raise ValueError(
            f"The features have shapes {tuple(x.shape)} and {tuple(y.shape)}, but the graph has "
            f"{edges.num_nodes} nodes and {len(edges)} edges, and the layer is {width} wide. "
            "Pass a graph and a line graph of the same batch."
        )
    columns = edges.sources, edges.targets, edges.weights
    if any(it is not None and (it.shape != (len(y),) or it.device != y.device) for it in columns):
        raise ValueError(f"The graph must have one source, target and weight for each edge, on {y.device}.")


def _suit_kernels(rows: Tensor, others: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> bool:
    """Tell whether kernels may be given these tensors' addresses. If not, torch runs them or says why not."""
    types = {rows.dtype} if autocast_dtype(rows) is None else {torch.float32, torch.float16, torch.bfloat16}
    return rows.dtype in types and all(
        tensor.shape == shape and tensor.device == rows.device and tensor.dtype in types
        for tensor, shape in zip(others, shapes, strict=True)
    )
