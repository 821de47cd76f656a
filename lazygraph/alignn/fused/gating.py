"""What a back end of the convolution is given. It does all the work on edges but the matrix products.

For an edge e from s to t, with C columns throughout:

    m        = product[e] + nodes[0, s] + nodes[1, t]
    total[t] = sum of sigmoid(m) * nodes[2, s]
    gates[t] = sum of sigmoid(m)
    out[e]   = y[e] + silu(layer_norm(m))

A name that starts with `d` is a gradient, and one that starts with `t` a tangent: the rate at which the
value changes as the inputs move in some direction. Tensors are contiguous. A back end may overwrite the
products. Sums must be zero on entry, or hold those of a back end's earlier blocks.
"""

from typing import NamedTuple

from torch import Tensor

from lazygraph.alignn.fused.edges import Edges


class Gating(NamedTuple):
    edges: Edges
    product: Tensor  # (E, C)
    nodes: Tensor  # (3, N, C)
    gain: Tensor  # (C,), of the layer norm, in the type of the sums
    shift: Tensor
    eps: float


class Sums(NamedTuple):
    """The outputs, their gradients or their tangents. `out` is None where nothing reads it."""

    total: Tensor  # (N, C)
    gates: Tensor
    out: Tensor | None  # (E, C)

    def of(self, rows: slice) -> "Sums":
        return self._replace(out=None if self.out is None else self.out[rows])


class Tangents(NamedTuple):
    product: Tensor
    nodes: Tensor
    y: Tensor
