"""What a back end is given. It does all the work of a layer but the matrix products.

Each node has four projections of C columns, `a`, `b`, `v` and `own`. For an edge e from s to t:

    m       = product[e] + a[s] + b[t]                                          gate_forward
    gate    = weights[e] * sigmoid(m)
    sums[t] = the sum of gate * v[s], and beside it the sum of gate
    out[e]  = y[e] + silu(layer_norm(m))

    mean    = sums[t, :C] / (sums[t, C:] + constant)                            update_forward
    out[t]  = x[t] + silu(layer_norm(own[t] + mean))

`gate_backward` overwrites the product with its gradient, and gives those of the norm, as (2, C), of `a`, `b`
and `v`, and of the weights. `update_backward` gives those of the norm, of `own` and of the sums. A back end
that `IS_CHUNKED` gets some rows at a time, and adds to sums that start as zeros.

A name that starts with `d` is a gradient. One that starts with `t` is a tangent: the rate at which the value
changes as the inputs move in some direction. Given tangents, each function computes the tangents of its
results in their place, and `x` and `y` are tangents too. Only the gradients of the product and the
projections then come both ways, because the gradients of the matrices need both.

An output may be the same tensor as the input of its shape. Tensors are contiguous, except that `own` may be
a part of the projections. Its gradients and tangents are laid out as it is.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from lazygraph.graph import Graph, ReducedGraph


class Edges:
    """The edges that a convolution runs on. In a line graph they are triplets, and its nodes are edges.

    Sources, targets and weights are each (E,), in any order. Give all layers the same object, so that a GPU
    sorts the edges only once.
    """

    # In a reduced graph, how many nodes and edges each row stands for. Only a batch norm reads them.
    node_multiplicity: Tensor | None = None
    multiplicity: Tensor | None = None

    def __init__(
        self, sources: Tensor, targets: Tensor, num_nodes: int, weights: Tensor | None = None
    ) -> None:
        self.sources, self.targets = sources.long().contiguous(), targets.long().contiguous()
        self.num_nodes, self.weights = num_nodes, weights

    @classmethod
    def of_atoms(cls, graph: Graph) -> "Edges":
        """Return the edges of a graph, from centre to neighbor. A class weighs as much as its members."""
        edges = cls(graph.edge_index[0], graph.edge_index[1], len(graph.numbers))
        if isinstance(graph, ReducedGraph):
            edges.weights = graph.edge_weights("neighbor").float()
            edges.node_multiplicity, edges.multiplicity = graph.atom_multiplicity, graph.edge_multiplicity
        return edges

    @classmethod
    def of_line_graph(cls, graph: Graph) -> "Edges":
        """Return the triplets of a graph in the same way, from the first edge to the second."""
        assert graph.triplet_index is not None
        edges = cls(graph.triplet_index[0], graph.triplet_index[1], len(graph.distances))
        if isinstance(graph, ReducedGraph):
            edges.weights = graph.triplet_weights("second").float()
            edges.node_multiplicity, edges.multiplicity = graph.edge_multiplicity, graph.triplet_multiplicity
        return edges

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, part: slice) -> "Edges":
        """Return where some of the edges lie. Their weights are left out."""
        return self if part == slice(None) else Edges(self.sources[part], self.targets[part], self.num_nodes)

    @cached_property
    def by_source(self) -> tuple[Tensor, Tensor]:
        return self._group(self.sources)

    @cached_property
    def by_target(self) -> tuple[Tensor, Tensor]:
        return self._group(self.targets)

    def _group(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """Return `order` and `ptr`. Node n has the edges `order[ptr[n] : ptr[n + 1]]`, ascending."""
        # Stable, so that sums have one order. Unlike `bincount`, the search does not wait for the GPU.
        ascending, order = nodes.sort(stable=True)
        bounds = torch.arange(self.num_nodes + 1, device=nodes.device)
        return order, torch.searchsorted(ascending, bounds)


class Norm(NamedTuple):
    """A layer norm. A back end computes in the type of its gain."""

    gain: Tensor
    shift: Tensor
    eps: float


class Gating(NamedTuple):
    """The inputs of `gate_forward`. `edges` says only where the edges lie."""

    edges: Edges
    norm: Norm
    product: Tensor  # (E, C)
    nodes: Tensor  # (N, 4C), the projections
    weights: Tensor | None = None  # (E,)
    tproduct: Tensor | None = None
    tnodes: Tensor | None = None
    tweights: Tensor | None = None


class Update(NamedTuple):
    """The inputs of `update_forward`. Without sums and without `x`, it is the end of a dense layer."""

    norm: Norm
    own: Tensor  # (N, C)
    sums: Tensor | None = None  # (N, 2C)
    constant: float = 0.0
    town: Tensor | None = None
    tsums: Tensor | None = None
