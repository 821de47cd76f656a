"""The convolution and the embeddings as modules, with the keys and the order of ALIGNN's parameters."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from lazygraph.alignn.conv.autograd import Tensors, sum_dtype
from lazygraph.alignn.conv.backends import backend_for
from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.operators import LINEARS, NORMS, ConvOperator, DenseOperator, convolve
from lazygraph.common.torch_versions import autocast_dtype, is_compiling, is_traced

HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class Fusable(nn.Module):
    """A layer that runs in fused passes if it is `fused` and has layer norms, and else in plain torch."""

    # The parts whose formula the fused passes know.
    parts: ClassVar[dict[str, Any]]
    fused: bool

    def find_obstacle(self) -> str | None:
        """Return why the layer cannot be fused, or None. Its parts and their hooks may change at any time."""
        parts: list[tuple[str, Any]] = list(self.named_modules(remove_duplicate=False))[1:]
        for name, part in parts:
            if type(part) is not self.parts.get(name):
                return f"its {name} is a {type(part).__name__}"
            if is_customized(part):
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
        if self._runs_fused(y):
            width = self.edge_gate.out_features
            _check_features(edges, x, y, width)
            parameters = self._list_parameters(update_edges)
            shapes = [(width, width), (width,)] * len(LINEARS) + [(width,), (width,)] * len(NORMS)
            if _fit_kernels(y, [x, *parameters], [x.shape, *shapes]):
                operator = ConvOperator(
                    backend=backend_for(y, width, y.dtype, has_weights=edges.weights is not None),
                    autocast=autocast_dtype(y),
                    edges=edges,
                    constant=self.constant,
                    edge_eps=self.bn_edges.eps,
                    node_eps=self.bn_nodes.eps,
                    update_edges=update_edges,
                    overwrite=overwrite,
                )
                return operator(x, y, edges.weights, *parameters)[:2]
        parts = [getattr(self, name) for name in LINEARS]
        parts.append(partial(normalize, self.bn_edges, edges.multiplicity))
        parts.append(partial(normalize, self.bn_nodes, edges.node_multiplicity))
        return convolve(parts, edges, x, y, self.constant, update_edges)[:2]

    def _list_parameters(self, update_edges: bool) -> list[Tensor]:
        """Return the weight and the bias of each part, in the order of `ConvOperator`'s inputs."""
        parameters = []
        for name in self.parts:
            part = getattr(self, name)
            if name == "bn_edges" and not update_edges:
                # DDP finds unused parameters by their absence from the autograd graph.
                parameters += [part.weight.detach(), part.bias.detach()]
            else:
                parameters += [part.weight, part.bias]
        return parameters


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
        """Return the layer's output. A batch norm counts each row `multiplicity` times."""
        if x.ndim == 2 and self._runs_fused(x):
            linear, norm, _ = self.layer
            parameters, width = [linear.weight, linear.bias, norm.weight, norm.bias], linear.out_features
            if _fit_kernels(x, parameters, [(width, x.shape[1]), (width,), (width,), (width,)]):
                autocast = autocast_dtype(x)
                dtype = autocast or x.dtype
                if autocast and not x.is_cpu:  # There, autocast runs a layer norm in float32.
                    dtype = torch.float32
                backend = backend_for(x, width, dtype, has_edges=False)
                operator = DenseOperator(backend=backend, autocast=autocast, eps=norm.eps, out_dtype=dtype)
                return operator(x, *parameters)[0]
        if multiplicity is None:
            return self.layer(x)
        linear, norm, activation = self.layer
        return activation(normalize(norm, multiplicity, linear(x)))


class Gaussians(nn.Module):
    """Expands values in Gaussians. As in ALIGNN, the exponent is divided by the spacing, not its square."""

    centers: Tensor

    def __init__(self, start: float, stop: float, size: int) -> None:
        super().__init__()
        self.register_buffer("centers", torch.linspace(start, stop, size))
        self.gamma = 1 / float(torch.linspace(start, stop, size, device="cpu").diff().numpy().mean())

    def forward(self, values: Tensor) -> Tensor:
        return torch.exp(-self.gamma * (values.unsqueeze(1) - self.centers) ** 2)


class Embedding(nn.Sequential):
    """Maps distances or cosines, (N,), to features, (N, width), through a basis and two dense layers.

    The options are those of `Dense`.
    """

    def __init__(self, start: float, stop: float, size: int, middle: int, width: int, **options: Any) -> None:
        super().__init__(
            Gaussians(start, stop, size), Dense(size, middle, **options), Dense(middle, width, **options)
        )

    def forward(self, input: Tensor, multiplicity: Tensor | None = None) -> Tensor:
        basis, first, second = self
        return second(first(basis(input), multiplicity), multiplicity)


def run_convolutions(
    network: Any, bonds: Edges, angles: Edges | None, x: Tensor, y: Tensor, z: Tensor | None
) -> Tensor:
    """Return the atoms' features after a network's `alignn_layers` and `gcn_layers`.

    `x`, `y` and `z` are the features of the atoms, edges and triplets, and may be overwritten. Features that
    no later layer reads are not computed.
    """
    pairs, gcn_layers = network.alignn_layers, network.gcn_layers
    for number, pair in enumerate(pairs, 1):
        are_triplets_read = number < len(pairs)
        are_edges_read = are_triplets_read or len(gcn_layers) > 0
        x, y = pair.node_update(bonds, x, y, update_edges=are_edges_read, overwrite=True)
        if are_edges_read:
            y, z = pair.edge_update(angles, y, z, update_edges=are_triplets_read, overwrite=True)
    for number, layer in enumerate(gcn_layers, 1):
        x, y = layer(bonds, x, y, update_edges=number < len(gcn_layers), overwrite=True)
    return x


def normalize(norm: Any, multiplicity: Tensor | None, rows: Tensor) -> Tensor:
    """Apply a norm. In the statistics of a batch norm, each row counts `multiplicity` times."""
    uses_statistics = isinstance(norm, nn.BatchNorm1d) and norm.training and len(rows) > 0
    if multiplicity is None or not uses_statistics:
        return norm(rows)
    with torch.autocast(rows.device.type, enabled=False):
        values, count = rows.to(sum_dtype(rows.dtype)), multiplicity.sum()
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


def is_customized(module: nn.Module) -> bool:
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


def _fit_kernels(rows: Tensor, others: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> bool:
    """Tell whether kernels may be given these tensors' addresses. If not, torch runs them or says why not."""
    types = {rows.dtype} if autocast_dtype(rows) is None else {torch.float32, torch.float16, torch.bfloat16}
    return rows.dtype in types and all(
        tensor.shape == shape and tensor.device == rows.device and tensor.dtype in types
        for tensor, shape in zip(others, shapes, strict=True)
    )
