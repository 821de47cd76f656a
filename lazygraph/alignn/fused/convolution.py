"""The edge-gated convolution on tensors, for the graph and the line graph alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, silu

from lazygraph.alignn.fused import choice, native
from lazygraph.alignn.fused.edges import Edges
from lazygraph.alignn.fused.gating import Gating, Sums, Tangents
from lazygraph.alignn.fused.operators import Operator, Tensors, differentiate
from lazygraph.alignn.fused.precision import autocast, autocast_dtype, wide
from lazygraph.alignn.fused.products import add_outer, multiply
from lazygraph.alignn.fused.repeats import find_repeats, map_distinct
from lazygraph.alignn.fused.rowwise import map_rows

# ALIGNN adds this to the sum of a node's gates, which is zero for a node without edges.
_GATES_FLOOR = 1e-6
# The operator's inputs are x, y, and a weight and a bias for each of the first five parts of `Weights`.
_NUM_INPUTS, _EDGE_WEIGHT = 12, 8
# Equal rows in this many blocks share one product. More would find few more repeats, and take more memory.
_BLOCKS_THAT_SHARE = 4


class Weights(NamedTuple):
    """The weight and bias of each part of a layer, under ALIGNN's names, and the two norms' `eps`."""

    src_gate: Tensors
    dst_gate: Tensors
    dst_update: Tensors
    edge_gate: Tensors
    bn_edges: Tensors
    src_update: Tensors
    bn_nodes: Tensors
    edge_eps: float
    node_eps: float


def convolve(
    edges: Edges, x: Tensor, y: Tensor, weights: Weights, *, is_read: bool = True, is_spare: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Return the new features of the nodes and edges, given the old ones: `x` (N, C) and `y` (E, C).

    Unless `is_read`, those of the edges are None. If `y` is spare and no gradient is needed, they replace it.
    """
    width = len(weights.edge_gate[0])
    if x.shape != (edges.num_nodes, width) or y.shape != (len(edges), width):
        raise ValueError(
            f"The features have shapes {tuple(x.shape)} and {tuple(y.shape)}, but the graph has "
            f"{edges.num_nodes} nodes and {len(edges)} edges, and the layer is {width} wide. "
            "Pass a graph and a line graph of the same batch."
        )
    # The kernels are given bare addresses.
    ends = edges.sources, edges.targets
    if any(nodes.shape != (len(y),) or nodes.device != y.device for nodes in ends):
        raise ValueError(f"The graph must have one source and one target for each edge, on {y.device}.")
    if any(tensor.shape != (width,) or tensor.device != y.device for tensor in weights.bn_edges):
        raise ValueError(
            f"The layer's bn_edges must be {width} wide, as its edge_gate is, and on {y.device}."
        )
    inputs = [x, y, *weights.src_gate, *weights.dst_gate, *weights.dst_update, *weights.edge_gate]
    # DDP looks for unused parameters in the autograd graph.
    inputs += weights.bn_edges if is_read else [tensor.detach() for tensor in weights.bn_edges]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
    setup = _Setup(edges, weights.edge_eps, autocast_dtype(y), is_read, is_spare and not needs_gradient)
    total, gates, y = _Forward(setup)(*inputs)
    update = partial(_update_nodes, weights.node_eps)
    return map_rows(update, [x, total, gates], [*weights.src_update, *weights.bn_nodes], width), y


def _update_nodes(eps: float, x: Tensor, total: Tensor, gates: Tensor, *parameters: Tensor) -> Tensors:
    weight, bias, gain, shift = parameters
    own = linear(x, weight, bias)
    mixed = own + (total / (gates + _GATES_FLOOR)).to(own.dtype)
    return [x + silu(layer_norm(mixed, gain.shape, gain, shift, eps))]


class _Setup(NamedTuple):
    edges: Edges
    eps: float
    autocast: torch.dtype | None
    is_read: bool
    is_in_place: bool

    def formula(self, x: Tensor, y: Tensor, *parameters: Tensor) -> Tensors:
        sources, targets, (gain, shift) = self.edges.sources, self.edges.targets, parameters[8:]
        with autocast(y, self.autocast):
            a, b, v, product = (
                linear(rows, *parameters[2 * k : 2 * k + 2]).to(wide(y.dtype))
                for k, rows in enumerate([x, x, x, y])
            )
        m = a[sources] + b[targets] + product
        gate, zeros = m.sigmoid(), torch.zeros_like(a)
        out = y + silu(layer_norm(m, gain.shape, gain.to(m), shift.to(m), self.eps)).to(y.dtype)
        total, gates = zeros.index_add(0, targets, gate * v[sources]), zeros.index_add(0, targets, gate)
        return total, gates, out if self.is_read else None


class _Products:
    """The matrix products around the gating, in the type that autocast chose."""

    def __init__(self, setup: _Setup, x: Tensor, y: Tensor, *parameters: Tensor) -> None:
        self.setup, self.dtype, self.wide = setup, setup.autocast or y.dtype, wide(y.dtype)
        self.x, self.y = x.to(self.dtype).contiguous(), y.contiguous()
        *self.node_weights, self.edge_weight = (weight.to(self.dtype) for weight in parameters[0:8:2])
        self.norm = [tensor.to(self.wide).contiguous() for tensor in parameters[8:]]
        a, b, v, edge_bias = parameters[1:8:2]
        self.nodes = map_distinct(partial(self.project, biases=[a, b + edge_bias, v]), self.x, dim=1)
        self.backend = choice.choose_backend(y.device, y.shape[1], y.dtype, self.dtype)

    def project(self, x: Tensor, biases: Tensors = (None,) * 3) -> Tensor:
        nodes = x.new_empty(3, *x.shape)
        for weight, bias, out in zip(self.node_weights, biases, nodes, strict=True):
            multiply(x, weight.T, None if bias is None else bias.to(x).expand_as(x), out)
        return nodes

    def blocks(self) -> Iterator[tuple[slice, Tensor, Gating]]:
        blocks, weight, (gain, shift) = self.backend.blocks(self.y), self.edge_weight.T, self.norm
        for first in range(0, len(blocks), _BLOCKS_THAT_SHARE):
            span = blocks[first : first + _BLOCKS_THAT_SHARE]
            shared, kinds = find_repeats(self.y[span[0].start : span[-1].stop])
            if kinds is not None:
                shared = multiply(shared.to(self.dtype), weight)
            for rows in span:
                y = self.y[rows].to(self.dtype)
                if kinds is None:
                    product = multiply(y, weight)
                else:
                    product, kinds = shared.index_select(0, kinds[: len(y)]), kinds[len(y) :]
                yield (
                    rows,
                    y,
                    Gating(self.setup.edges[rows], product, self.nodes, gain, shift, self.setup.eps),
                )

    def zeros(self, *shape: int) -> Tensor:
        return self.y.new_zeros(shape, dtype=self.wide)

    def new_sums(self, out: Tensor | None, dtype: torch.dtype) -> Sums:
        return Sums(torch.zeros_like(self.x, dtype=dtype), torch.zeros_like(self.x, dtype=dtype), out)

    def gradients(
        self, wanted: Sequence[bool], dnodes: Tensor, dy: Tensor | None, dweight: Tensor | None, dnorm: Any
    ) -> list[Any]:
        """Return those of all inputs, given what the edges have summed."""
        del self.nodes
        dx = self.x.new_empty(self.x.shape, dtype=self.wide) if wanted[0] else None
        found: list[Any] = [dx, dy]
        for k, weight in enumerate(self.node_weights):
            slope, (wants_weight, wants_bias) = dnodes[k].to(self.dtype), wanted[2 + 2 * k : 4 + 2 * k]
            if dx is not None:
                multiply(slope, weight, dx if k > 0 else None, dx)
            found.append(add_outer(self.zeros(*weight.shape), slope, self.x) if wants_weight else None)
            found.append(dnodes[k].sum(0) if wants_bias else None)
        found += [dweight, dnodes[1].sum(0) if wanted[_EDGE_WEIGHT + 1] else None]
        return found + _only([None, None] if dnorm is None else dnorm, wanted[_EDGE_WEIGHT + 2 : _NUM_INPUTS])


def _only(gradients: Tensors, wanted: Sequence[bool]) -> list[Any]:
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)]


def _contiguous(slopes: Tensors) -> Sums:
    total, gates, out = slopes
    return Sums(total.contiguous(), gates.contiguous(), None if out is None else out.contiguous())


class _Forward(Operator):
    def __init__(self, setup: _Setup) -> None:
        super().__init__(setup.formula)
        self.setup = setup

    def run(self, *inputs: Any) -> Tensors:
        with autocast(inputs[1], None):
            work, out = _Products(self.setup, *inputs), None
            if self.setup.is_read:
                out = work.y if self.setup.is_in_place else torch.empty_like(work.y)
            sums = work.new_sums(out, native.SUMS if work.backend is native else work.wide)
            for rows, _, gating in work.blocks():
                work.backend.forward(gating, work.y[rows], sums.of(rows))
            del work.nodes, gating
            return sums.total.to(work.wide), sums.gates.to(work.wide), out

    def derivative(self, wanted: Sequence[bool], slopes: Tensors) -> Operator:
        if slopes[0] is None or slopes[1] is None:  # a loss on the edges alone, which no model has
            return super().derivative(wanted, slopes)
        return _Backward(self.setup, wanted)


class _Backward(Operator):
    def __init__(self, setup: _Setup, wanted: Sequence[bool]) -> None:
        super().__init__(differentiate(setup.formula, wanted))
        self.setup, self.wanted = setup, wanted

    def run(self, *inputs: Any) -> Tensors:
        with autocast(inputs[1], None):
            work, slopes = _Products(self.setup, *inputs[:_NUM_INPUTS]), _contiguous(inputs[_NUM_INPUTS:])
            wanted, width = self.wanted, work.y.shape[1]
            dnodes = work.zeros(*work.nodes.shape)
            dy = torch.empty_like(work.y) if wanted[1] else None
            dweight = work.zeros(width, width) if wanted[_EDGE_WEIGHT] else None
            dnorm = work.zeros(2, width) if slopes.out is not None and any(wanted[-2:]) else None
            for rows, y, gating in work.blocks():
                dm = work.backend.backward(gating, slopes.of(rows), dnodes, dnorm).to(work.dtype)
                if dy is not None:
                    multiply(dm, work.edge_weight, slopes.of(rows).out, dy[rows])
                if dweight is not None:
                    add_outer(dweight, dm, y)
            del gating, y
            return work.gradients(wanted, dnodes, dy, dweight, dnorm)

    def derivative(self, wanted: Sequence[bool], slopes: Tensors) -> Operator:
        if any(slope is not None for slope in slopes[2:]):  # a loss on the gradients of the weights
            return super().derivative(wanted, slopes)
        return _Curvature(self, wanted)


class _Curvature(Operator):
    """The backward pass of the backward pass, for losses on forces and for Hessians.

    Second derivatives are symmetric. So take the slopes of dx and dy as a direction in which x and y move:
    the gradients sought are the tangents of the backward pass and of the forward pass.
    """

    def __init__(self, backward: _Backward, wanted: Sequence[bool]) -> None:
        super().__init__(differentiate(backward.formula, wanted))
        self.setup, self.wanted = backward.setup, wanted

    def run(self, *inputs: Any) -> Tensors:
        with autocast(inputs[1], None):
            work, wanted = _Products(self.setup, *inputs[:_NUM_INPUTS]), self.wanted
            *given, tx, ty = inputs[_NUM_INPUTS : _NUM_INPUTS + 5]
            slopes, width = _contiguous(given), work.y.shape[1]
            tx = torch.zeros_like(work.x) if tx is None else tx.to(work.dtype).contiguous()
            ty = torch.zeros_like(work.y) if ty is None else ty.contiguous()
            tnodes, tsums = (
                work.project(tx),
                work.new_sums(None if slopes.out is None else torch.empty_like(ty), work.wide),
            )
            dnodes, tdnodes, tdnorm = (
                work.zeros(*tnodes.shape),
                work.zeros(*tnodes.shape),
                work.zeros(2, width),
            )
            tdy = torch.empty_like(work.y) if wanted[1] else None
            tdweight = work.zeros(width, width) if wanted[_EDGE_WEIGHT] else None
            for rows, y, gating in work.blocks():
                moved = ty[rows].to(work.dtype)
                tangents = Tangents(multiply(moved, work.edge_weight.T), tnodes, ty[rows])
                dm, tdm = work.backend.curvature(
                    gating, slopes.of(rows), tangents, tsums.of(rows), dnodes, tdnodes, tdnorm
                )
                tdm = tdm.to(work.dtype)
                if tdy is not None:
                    multiply(tdm, work.edge_weight, out=tdy[rows])
                if tdweight is not None:
                    add_outer(tdweight, tdm, y)
                    add_outer(tdweight, dm.to(work.dtype), moved)
            found = work.gradients(wanted, tdnodes, tdy, tdweight, None if slopes.out is None else tdnorm)
            for dweight, dnode in zip(found[2:8:2], dnodes, strict=True):
                if dweight is not None:
                    add_outer(dweight, dnode.to(work.dtype), tx)
            return found + _only(tsums, wanted[_NUM_INPUTS:])
