"""The convolution and the embeddings as modules, with the keys of ALIGNN's state dicts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from lazygraph.alignn.fused import choice, edges
from lazygraph.alignn.fused.convolution import Weights, convolve

NormType = Callable[[int], nn.Module]


def backend_name(device: torch.device, width: int, dtype: torch.dtype = torch.float32) -> str:
    """Return the name of the back end that runs a fused convolution."""
    module = choice.choose_backend(device, width, dtype, dtype).__name__.rpartition(".")[2]
    return {"kernels": "Triton", "native": "C++", "chunked": "torch"}[module]


class Edges(edges.Edges):
    """Sources, targets and optional weights, each (E,)."""

    def __init__(
        self, sources: Tensor, targets: Tensor, num_nodes: int, weights: Tensor | None = None
    ) -> None:
        super().__init__(sources, targets, num_nodes)
        self.weights = weights


class EdgeGatedConv(nn.Module):
    """ALIGNN's edge-gated convolution."""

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
    ) -> tuple[Tensor, Tensor | None]:
        is_usual = edges.weights is None and self.constant == 1e-6
        if self.fused and is_usual and isinstance(self.bn_edges, nn.LayerNorm):
            parts = [(getattr(self, name).weight, getattr(self, name).bias) for name in Weights._fields[:7]]
            weights = Weights._make([*parts, self.bn_edges.eps, self.bn_nodes.eps])
            return convolve(edges, x, y, weights, is_read=update_edges, is_spare=overwrite)
        m = self.src_gate(x)[edges.sources] + self.dst_gate(x)[edges.targets] + self.edge_gate(y)
        gate = m.sigmoid() if edges.weights is None else m.sigmoid() * edges.weights[:, None]
        zeros = gate.new_zeros(x.shape)
        total = zeros.index_add(0, edges.targets, gate * self.dst_update(x)[edges.sources])
        mean = total / (zeros.index_add(0, edges.targets, gate) + self.constant)
        x = x + silu(self.bn_nodes(self.src_update(x) + mean))
        return x, y + silu(self.bn_edges(m)) if update_edges else None


class Dense(nn.Module):
    """A linear layer, a norm and SiLU."""

    def __init__(
        self, inputs: int, outputs: int, *, norm: NormType = nn.LayerNorm, fused: bool = True
    ) -> None:
        super().__init__()
        self.fused = fused
        self.layer = nn.Sequential(nn.Linear(inputs, outputs), norm(outputs), nn.SiLU())

    def forward(self, rows: Tensor) -> Tensor:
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
