"""The convolution and the embeddings as modules, with the keys and the order of ALIGNN's parameters."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from lazygraph.alignn.conv import torch_backend
from lazygraph.alignn.conv.autograd import autocast_dtype
from lazygraph.alignn.conv.backends import Variant, choose_backend
from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.operators import LINEARS, NORMS, Convolution, DenseOperator, convolve
from lazygraph.alignn.conv.products import map_distinct
from lazygraph.common.tracing import is_compiling, is_plain, is_traced

NormType = Callable[[int], nn.Module]

CONVOLUTION_PARTS = dict.fromkeys(LINEARS, nn.Linear) | dict.fromkeys(NORMS, nn.LayerNorm)
DENSE_PARTS = {"0": nn.Linear, "1": nn.LayerNorm, "2": nn.SiLU}
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


class EdgeGatedConv(nn.Module):
    """ALIGNN's edge-gated convolution, for a graph or a line graph. `gating.py` has the formula.

    Args:
        width: the number of features of each node and edge.
        norm: makes the two norms. Only layer norms are fused.
        constant: is added to the sum of a node's gates, which divides the sum of its messages.
        fused: whether to use the fused passes, and not plain torch.
    """

    def __init__(
        self, width: int, *, norm: NormType = nn.LayerNorm, constant: float = 1e-6, fused: bool = True
    ) -> None:
        super().__init__()
        self.constant, self.fused = constant, fused
        self.src_gate, self.dst_gate, self.edge_gate = (nn.Linear(width, width) for _ in range(3))
        self.bn_edges = norm(width)
        self.src_update, self.dst_update = (nn.Linear(width, width) for _ in range(2))
        self.bn_nodes = norm(width)

    def forward(
        self, edges: Edges, x: Tensor, y: Tensor, *, update_edges: bool = True, overwrite: bool = False
    ) -> tuple[Tensor, Any]:
        """Return the new features of the nodes and edges, given the old ones: `x` (N, C) and `y` (E, C).

        Without `update_edges`, those of the edges are None. Pass `overwrite` if nothing else reads `x` and
        `y`, now or after the backward pass. Their memory is then used again.
        """
        if self.fused and not find_obstacle(self, CONVOLUTION_PARTS):
            return fused_convolution(self, edges, x, y, self.constant, update_edges, overwrite)
        return _plain_convolution(self, edges, x, y, self.constant, update_edges)


class Dense(nn.Module):
    """A linear layer, a norm and SiLU. Fused, it keeps only its input for the backward pass."""

    def __init__(
        self, inputs: int, outputs: int, *, norm: NormType = nn.LayerNorm, fused: bool = True
    ) -> None:
        super().__init__()
        self.fused = fused
        self.layer = nn.Sequential(nn.Linear(inputs, outputs), norm(outputs), nn.SiLU())

    def forward(self, rows: Tensor) -> Tensor:
        if self.fused and not find_dense_obstacle(self.layer):
            return fused_dense(self.layer, rows)
        return self.layer(rows)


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

    def __init__(
        self,
        start: float,
        stop: float,
        size: int,
        middle: int,
        width: int,
        *,
        norm: NormType = nn.LayerNorm,
        fused: bool = True,
    ) -> None:
        super().__init__(
            Gaussians(start, stop, size),
            Dense(size, middle, norm=norm, fused=fused),
            Dense(middle, width, norm=norm, fused=fused),
        )

    def forward(self, input: Tensor) -> Tensor:
        # A batch norm must see every row.
        if all(dense.fused and not find_dense_obstacle(dense.layer) for dense in list(self)[1:]):
            return map_distinct(super().forward, input)
        return super().forward(input)


def is_watched(module: nn.Module) -> bool:
    """Tell whether a module has a hook or a `forward` of its own, which a shortcut would pass over."""
    is_replaced = "forward" in vars(module) or "forward_tensors" in vars(module)
    return is_replaced or any(getattr(module, hooks) for hooks in HOOKS)


def find_obstacle(layer: nn.Module, kinds: dict[str, Any]) -> str | None:
    """Say why the parts of a layer must be called one by one, or return None if they can be fused."""
    for name, kind in kinds.items():
        part: Any = getattr(layer, name)
        if type(part) is not kind:
            return f"its {name} is a {type(part).__name__}"
        if is_watched(part):
            return f"its {name} has a hook or a forward of its own"
        if kind is not nn.SiLU and (part.weight is None or part.bias is None):
            return f"its {name} lacks a weight or a bias"
    return None


def find_dense_obstacle(layer: Any) -> str | None:
    if type(layer) is not nn.Sequential or len(layer) != len(DENSE_PARTS) or is_watched(layer):
        return "its layers are not ALIGNN's three, or have a hook"
    return find_obstacle(layer, DENSE_PARTS)


def fused_convolution(
    layer: Any, edges: Edges, x: Tensor, y: Tensor, constant: float, update_edges: bool, overwrite: bool
) -> tuple[Tensor, Any]:
    """Run the convolution with the parts of `layer`, in which `find_obstacle` has found nothing."""
    width = layer.edge_gate.out_features
    if x.shape != (edges.num_nodes, width) or y.shape != (len(edges), width):
        raise ValueError(
            f"The features have shapes {tuple(x.shape)} and {tuple(y.shape)}, but the graph has "
            f"{edges.num_nodes} nodes and {len(edges)} edges, and the layer is {width} wide. "
            "Pass a graph and a line graph of the same batch."
        )
    columns = edges.sources, edges.targets, edges.weights
    if any(it is not None and (it.shape != (len(y),) or it.device != y.device) for it in columns):
        raise ValueError(f"The graph must have one source, target and weight for each edge, on {y.device}.")
    parts = [getattr(layer, name) for name in CONVOLUTION_PARTS]
    parameters = [tensor for part in parts for tensor in (part.weight, part.bias)]
    shapes = [(width, width), (width,)] * len(LINEARS) + [(width,)] * 2 * len(NORMS)
    if not _suit_kernels(y, [x, *parameters], [x.shape, *shapes]):
        return _plain_convolution(layer, edges, x, y, constant, update_edges)
    if not update_edges:  # DDP looks for unused parameters in the autograd graph.
        parameters[-4:-2] = layer.bn_edges.weight.detach(), layer.bn_edges.bias.detach()
    backend = _choose(y, width, y.dtype, has_weights=edges.weights is not None)
    epsilons = layer.bn_edges.eps, layer.bn_nodes.eps
    operator = Convolution(
        backend, autocast_dtype(y), edges, float(constant), *epsilons, update_edges, overwrite
    )
    x, y, _ = operator(x, y, edges.weights, *parameters)
    return x, y


def fused_dense(layer: Any, rows: Tensor) -> Tensor:
    """Run a dense layer, in which `find_dense_obstacle` has found nothing."""
    linear, norm, _ = layer
    parameters, width = [linear.weight, linear.bias, norm.weight, norm.bias], linear.out_features
    if rows.ndim != 2 or not _suit_kernels(rows, parameters, [(width, rows.shape[1])] + [(width,)] * 3):
        return layer(rows)
    # Autocast runs a layer norm in float32, except on the CPU.
    autocast = autocast_dtype(rows)
    dtype = torch.float32 if autocast and not rows.is_cpu else autocast or rows.dtype
    backend = _choose(rows, width, dtype, has_edges=False)
    return DenseOperator(backend, autocast, norm.eps, dtype)(rows, *parameters)[0]


def _choose(rows: Tensor, width: int, features: torch.dtype, **options: bool) -> ModuleType:
    # What watches torch's operations on the CPU must see them all.
    if len(rows) == 0 or (rows.is_cpu and not is_plain(rows.detach())):
        return torch_backend
    return choose_backend(
        Variant(rows.device, width, features, autocast_dtype(rows) or rows.dtype, **options)
    )


def _plain_convolution(
    layer: Any, edges: Edges, x: Tensor, y: Tensor, constant: float, update_edges: bool
) -> tuple[Tensor, Any]:
    parts = [
        getattr(layer, name) if update_edges or name != "bn_edges" else None for name in CONVOLUTION_PARTS
    ]
    x, y, _, _ = convolve(parts, edges, x, y, constant)
    return x, y


def _suit_kernels(rows: Tensor, others: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> bool:
    """Tell whether kernels may be given these tensors' addresses. If not, torch runs them or says why not."""
    if is_compiling() or is_traced(rows):  # A compiler fuses the plain formula in its own way.
        return False
    types = {rows.dtype} if autocast_dtype(rows) is None else {torch.float32, torch.float16, torch.bfloat16}
    return rows.dtype in types and all(
        tensor.shape == shape and tensor.device == rows.device and tensor.dtype in types
        for tensor, shape in zip(others, shapes, strict=True)
    )
