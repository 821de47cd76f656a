"""The convolution's formula, and the four functions that compute all of it but the matrix products.

The functions here are in torch. They run anywhere, and are the reference for the kernels in C++ and Triton.

Each node has four projections of C columns, `a`, `b`, `v` and `own`. For an edge e from s to t:

    m       = product[e] + a[s] + b[t]                                          gate_forward
    gate    = weights[e] * sigmoid(m)
    sums[t] = the sum of gate * v[s], and beside it the sum of gate
    out[e]  = y[e] + silu(layer_norm(m))

    mean    = sums[t, :C] / (sums[t, C:] + constant)                            update_forward
    out[t]  = x[t] + silu(layer_norm(own[t] + mean))

`gate_backward` overwrites the product with its gradient, and gives those of the norm, as (2, C), of `a`, `b`
and `v`, and of the weights. `update_backward` gives those of the norm, of `own` and of the sums.

A name that starts with `d` is a gradient. One that starts with `t` is a tangent: the rate at which the value
changes as the inputs move in some direction. Given tangents, each function computes the tangents of its
results in their place, and `x` and `y` are tangents too. Only the gradients of the product and the
projections then come both ways, because the gradients of the matrices need both.

An output may be the same tensor as the input of its shape. Tensors are contiguous, except that `own` may be
a part of the projections. Its gradients and tangents are laid out as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from lazygraph.graph import Graph, ReducedGraph

aten = torch.ops.aten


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
        """Return the sources and targets of a range of edges, without their weights."""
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
    """The inputs of `gate_forward`. Of `edges`, only the sources and targets are read."""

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


@dataclass
class Backend:
    """One implementation of the four functions.

    If `is_chunked`, it gets some rows at a time, and adds to sums that start as zeros. Otherwise it gets all
    rows at once, and writes the sums.
    """

    name: str
    is_chunked: bool
    gate_forward: Callable[..., None]
    gate_backward: Callable[..., None]
    update_forward: Callable[..., None]
    update_backward: Callable[..., None]


def gate_forward(gating: Gating, y: Tensor, out: Tensor | None, sums: Tensor) -> None:
    """Add the edges' messages and gates to `sums`, and fill `out` with their new features."""
    m, sent, tm, tsent = _gather(gating)
    if out is not None:
        torch.add(y, _activate(gating.norm, m, tm), out=out)
    logistic = m.sigmoid_()
    gate = _weigh(logistic, gating.weights)
    if tm is None:
        total = sent.mul_(gate)
    else:
        tgate = _weigh_tangent(gating, logistic, aten.sigmoid_backward(tm, logistic))
        total, gate = sent.mul_(tgate).addcmul_(gate, tsent), tgate
    _scatter(sums, 2 * gating.edges.targets, total)
    _scatter(sums, 2 * gating.edges.targets + 1, gate)


def gate_backward(
    gating: Gating, dout: Any, dsums: Tensor, dnorm: Tensor, dnodes: Tensor, dweights: Any, tdnodes: Any
) -> None:
    """Compute the gradients of `gate_forward`. `dout` is None if it gave no new features."""
    m, sent, tm, tsent = _gather(gating)
    dtotal, dgates = dsums.index_select(0, gating.edges.targets).chunk(2, 1)
    logistic, dgate = m.sigmoid(), torch.addcmul(dgates, dtotal, sent)
    dm = aten.sigmoid_backward(_weigh(dgate, gating.weights), logistic)
    dweight = None if dweights is None else dgate * logistic
    if dout is not None:
        dm_of_out, tdm_of_out = _activate_backward(gating.norm, m, tm, dout, dnorm)
    if tm is not None:
        tlogistic, tdgate = aten.sigmoid_backward(tm, logistic), tsent.mul_(dtotal)
        dweight = None if dweights is None else (tdgate * logistic).addcmul_(dgate, tlogistic)
        tdm = aten.sigmoid_backward(_weigh_tangent(gating, dgate, tdgate), logistic)
        tdm.addcmul_(dm, torch.addcmul(tm, tm, logistic, value=-2))
        if dout is not None:
            tdm += tdm_of_out
        tdsent = _weigh_tangent(gating, logistic, tlogistic).mul_(dtotal)
        _distribute(gating, tdm, tdsent, gating.tproduct, tdnodes)
    if dout is not None:
        dm += dm_of_out
    dsent = _weigh(logistic, gating.weights).mul_(dtotal)
    _distribute(gating, dm, dsent, gating.product, dnodes)
    if dweight is not None:
        torch.sum(dweight, 1, out=dweights)


def update_forward(update: Update, x: Tensor | None, out: Tensor) -> None:
    """Fill `out` with the nodes' new features."""
    m, tm, _, _ = _add_mean(update)
    change = _activate(update.norm, m, tm)
    out.copy_(change if x is None else change.add_(x))


def update_backward(
    update: Update, dout: Tensor, dnorm: Tensor, down: Tensor, dsums: Any, tdown: Any
) -> None:
    """Compute the gradients of `update_forward`."""
    m, tm, mean, tmean = _add_mean(update)
    dm, tdm = _activate_backward(update.norm, m, tm, dout, dnorm)
    down.copy_(dm)
    if tdown is not None:
        tdown.copy_(tdm)
    if update.sums is not None:
        denominator = update.sums.chunk(2, 1)[1] + update.constant
        dtotal = dm / denominator
        if update.tsums is None:
            torch.cat([dtotal, -dtotal * mean], 1, out=dsums)
        else:
            tdtotal = (tdm - dtotal * update.tsums.chunk(2, 1)[1]) / denominator
            torch.cat([tdtotal, -tdtotal * mean - dtotal * tmean], 1, out=dsums)


TORCH = Backend("torch", True, gate_forward, gate_backward, update_forward, update_backward)


def _gather(gating: Gating) -> tuple[Tensor, Tensor, Any, Any]:
    """Return `m` and what each edge's source sends, and then their tangents."""
    sources, targets, dtype = gating.edges.sources, gating.edges.targets, gating.norm.gain.dtype

    def gather(product: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        a, b, v, _ = nodes.chunk(4, 1)
        m = a.index_select(0, sources).to(dtype).add_(product).add_(b.index_select(0, targets))
        return m, v.index_select(0, sources).to(dtype)

    if gating.tproduct is None or gating.tnodes is None:
        return *gather(gating.product, gating.nodes), None, None
    return *gather(gating.product, gating.nodes), *gather(gating.tproduct, gating.tnodes)


def _scatter(sums: Tensor, places: Tensor, rows: Tensor) -> None:
    """Add the rows to the sums, which count as rows of the same width."""
    sums.view(-1, rows.shape[1]).index_add_(0, places, rows)


def _distribute(gating: Gating, dm: Tensor, dsent: Tensor, dproduct: Any, dnodes: Tensor) -> None:
    """Pass the gradients of `m` and of what was sent on to the product, and to `a`, `b` and `v`."""
    dproduct.copy_(dm)
    _scatter(dnodes, 4 * gating.edges.sources, dm)
    _scatter(dnodes, 4 * gating.edges.targets + 1, dm)
    _scatter(dnodes, 4 * gating.edges.sources + 2, dsent)


def _weigh(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else rows * weights[:, None]


def _weigh_tangent(gating: Gating, rows: Tensor, trows: Tensor) -> Tensor:
    """Return the tangent of the rows times the weights."""
    trows = _weigh(trows, gating.weights)
    return trows if gating.tweights is None else trows.addcmul_(rows, gating.tweights[:, None])


def _add_mean(update: Update) -> tuple[Tensor, Any, Any, Any]:
    """Return `own + mean` and its tangent, and then the mean and its tangent."""
    mean: Any = 0.0
    tmean: Any = 0.0
    if update.sums is not None:
        total, gates = update.sums.chunk(2, 1)
        mean = total / (gates + update.constant)
    if update.tsums is not None:
        ttotal, tgates = update.tsums.chunk(2, 1)
        tmean = (ttotal - mean * tgates) / (gates + update.constant)
    dtype = update.norm.gain.dtype
    tm = None if update.town is None else update.town.to(dtype) + tmean
    return update.own.to(dtype) + mean, tm, mean, tmean


def _activate(norm: Norm, m: Tensor, tm: Tensor | None) -> Tensor:
    """Return silu(layer_norm(m)), or its tangent."""
    normed, mean, scale = torch.native_layer_norm(m, m.shape[1:], *norm)
    if tm is None:
        return silu(normed, inplace=True)
    return aten.silu_backward(_through_norm(tm, m, mean, scale).mul_(norm.gain), normed)


def _through_norm(rows: Tensor, m: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Apply the normalization's Jacobian. It is symmetric, so it serves gradients and tangents."""
    wanted = [True, False, False]
    return aten.native_layer_norm_backward(rows, m, m.shape[1:], mean, scale, None, None, wanted)[0]


def _activate_backward(norm: Norm, m: Tensor, tm: Any, dout: Tensor, dnorm: Tensor) -> tuple[Tensor, Any]:
    """Return the gradient of `m` and its tangent, and add to the gradients of the norm."""
    normed, mean, scale = torch.native_layer_norm(m, m.shape[1:], *norm)

    def norm_backward(dnormed: Tensor) -> Tensor:
        arguments = m.shape[1:], mean, scale, norm.gain, norm.shift, [True, True, True]
        dm, dgain, dshift = aten.native_layer_norm_backward(dnormed, m, *arguments)
        dnorm.add_(torch.stack([dgain, dshift]))
        return dm

    dnormed = aten.silu_backward(dout.to(m.dtype), normed)
    if tm is None:
        return norm_backward(dnormed), None
    dunit, unit, logistic = dnormed * norm.gain, (m - mean).mul_(scale), normed.sigmoid()
    dm, tunit = _through_norm(dunit, m, mean, scale), _through_norm(tm, m, mean, scale)
    curvature = aten.sigmoid_backward(normed.addcmul_(normed, logistic, value=-2).add_(2), logistic)
    tdm = norm_backward(curvature.mul_(tunit).mul_(norm.gain).mul_(dout))
    dnorm[0] += dnormed.mul_(tunit).sum(0)
    # The change of the Jacobian itself.
    for along, left, right in (dm, tm, unit), (tunit, dunit, unit), (unit, dunit, tunit):
        tdm.addcmul_(along, (left * right).mean(1, keepdim=True) * scale, value=-1)
    return dm, tdm
