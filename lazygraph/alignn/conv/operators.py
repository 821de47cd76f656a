"""The passes of the convolution and of a dense layer: the matrix products around a back end's work."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, silu

from lazygraph.alignn.conv import products
from lazygraph.alignn.conv.autograd import Operator, Saved, Tensors, wide
from lazygraph.alignn.conv.gating import Edges, Gating, Norm, Update
from lazygraph.alignn.conv.products import add_outer, multiply, multiply_into

# The parts of a convolution. The first four give the projections `a`, `b`, `v` and `own` of gating.py.
LINEARS, NORMS = ("src_gate", "dst_gate", "dst_update", "src_update", "edge_gate"), ("bn_edges", "bn_nodes")
_LINEAR_INPUTS = slice(3, 3 + 2 * len(LINEARS))


def convolve(parts: Any, edges: Edges, x: Tensor, y: Tensor, constant: float, update_edges: bool) -> Tensors:
    """Return the new `x` and `y` and the two sums, in plain torch. `parts` computes LINEARS and NORMS."""
    src_gate, dst_gate, dst_update, src_update, edge_gate, bn_edges, bn_nodes = parts
    m = src_gate(x).index_select(0, edges.sources) + dst_gate(x).index_select(0, edges.targets) + edge_gate(y)
    gate = m.to(wide(m.dtype)).sigmoid()
    if edges.weights is not None:
        gate = gate * edges.weights.to(gate.dtype).unsqueeze(1)
    zeros = gate.new_zeros(len(x), gate.shape[1])
    total = zeros.index_add(0, edges.targets, gate * dst_update(x).index_select(0, edges.sources))
    gates = zeros.index_add(0, edges.targets, gate)
    new_x = x + silu(bn_nodes(src_update(x) + (total / (gates + constant)).to(m.dtype)))
    return new_x, y + silu(bn_edges(m)) if update_edges else None, total, gates


@dataclass
class DenseOperator(Operator):
    """silu(layer_norm(linear(rows))). Its inputs are the rows and four parameters, and it has no sums."""

    num_features = 1
    eps: float
    out_dtype: torch.dtype

    def formula(self, *inputs: Any) -> Tensors:
        rows, matrix, bias, gain, shift = inputs
        return silu(layer_norm(linear(rows, matrix, bias), gain.shape, gain, shift, self.eps)), None

    def forward(self, inputs: Tensors, is_last_use: bool) -> Tensors:
        out = inputs[0].new_empty(len(inputs[0]), len(inputs[1]), dtype=self.out_dtype)
        for part, _, update in self._updates(*inputs):
            self.backend.update_forward(update, None, out[part])
        return out, None

    def backward(self, saved: Saved, is_last_use: bool, trows: Any = None, tout: Any = None) -> Tensors:
        """Given the tangent of the rows, it returns those of the gradients, and fills `tout`."""
        inputs, _, (dout, _), wanted = saved
        drows = inputs[0].new_empty(inputs[0].shape) if wanted[0] else None
        dmatrix, dbiases, dnorm = None, [], _new_sums(self.backend, dout, 2, dout.shape[1])
        for part, rows, update in self._updates(*inputs):
            matrix, down = self.casts[0], update.own
            if trows is not None:
                moved = trows[part].to(rows.dtype)
                down = multiply(moved, matrix.T)
                update = update._replace(town=down)
                self.backend.update_forward(update, None, tout[part])
            self.backend.update_backward(update, dout[part], dnorm, update.own, None, update.town)
            if drows is not None:
                multiply_into(drows[part], down, matrix)
            if wanted[1] or wanted[2]:
                dbiases.append(down.sum(0, dtype=dnorm.dtype))
                dmatrix = add_outer(dmatrix, down, rows)
                if trows is not None:
                    add_outer(dmatrix, update.own, moved)
        return drows, dmatrix, reduce(torch.add, dbiases) if dbiases else None, *dnorm

    def double_backward(self, saved: Saved, tangents: Tensors) -> Tensors:
        tout = torch.empty_like(saved.grads[0])
        return *self.backward(saved, False, tangents[0], tout), None, tout, None

    def _updates(self, rows: Tensor, *parameters: Tensor) -> Iterator[tuple[slice, Tensor, Update]]:
        """Yield each chunk, its rows in the type of the products, and its update."""
        (matrix, bias, gain, shift), dtype = parameters, self.autocast or rows.dtype
        matrix, bias = self.casts = self.casts or (matrix.to(dtype), bias.to(dtype))
        for part in _chunks(self.backend, rows, len(matrix)):
            cast = rows[part].to(dtype)
            yield part, cast, Update(_norm(gain, shift, self.eps), multiply(cast, matrix.T, bias))


@dataclass
class Convolution(Operator):
    """Its inputs are x, y, the edges' weights, and the weight and bias of each of LINEARS and NORMS.

    With `overwrite`, the new x and y replace the old where no gradient is needed. In training, the last
    backward pass replaces y with its gradient.
    """

    num_features = 3
    edges: Edges
    constant: float
    edge_eps: float
    node_eps: float
    update_edges: bool
    overwrite: bool

    def formula(self, *inputs: Any) -> Tensors:
        x, y, weights, *parameters = inputs
        *linears, bn_edges, bn_nodes = zip(parameters[::2], parameters[1::2], strict=True)
        parts: list[Any] = [partial(linear, weight=matrix, bias=bias) for matrix, bias in linears]
        parts.append(lambda m: layer_norm(m, m.shape[1:], *bn_edges, self.edge_eps))
        parts.append(lambda m: layer_norm(m, m.shape[1:], *bn_nodes, self.node_eps))
        edges = Edges(self.edges.sources, self.edges.targets, len(x), weights)
        new_x, new_y, *sums = convolve(parts, edges, x, y, self.constant, self.update_edges)
        return new_x.to(x.dtype), new_y.to(y.dtype) if self.update_edges else None, torch.cat(sums, 1)

    def forward(self, inputs: Tensors, is_last_use: bool) -> Tensors:
        work = _Pass(self, *inputs)
        new_y, sums = work.like(work.y, is_last_use) if self.update_edges else None, work.new_sums()
        for part, _, gating in work.gatings():
            self.backend.gate_forward(gating, work.y[part], _at(new_y, part), sums)
        del gating
        new_x = work.like(work.x, is_last_use)
        for part, update in work.updates(sums):
            self.backend.update_forward(update, work.x[part], new_x[part])
        del update, work.nodes
        return new_x, new_y, None if is_last_use else sums

    def backward(self, saved: Saved, is_last_use: bool) -> Tensors:
        work, (dnew_x, dnew_y, _), wanted = _Pass(self, *saved.inputs), saved.grads, saved.wanted
        dnodes, dsums, dnorms = work.pull_through_update(saved)
        dy = work.like(work.y, is_last_use) if wanted[1] else None
        dweights = torch.empty_like(work.weights) if wanted[2] else None
        dmatrix = None
        for part, y, gating in work.gatings():
            dout = _at(dnew_y, part)
            self.backend.gate_backward(gating, dout, dsums, dnorms[0], dnodes, _at(dweights, part), None)
            if any(wanted[_LINEAR_INPUTS]):
                dmatrix = add_outer(dmatrix, gating.product, y)
            if dy is not None:
                multiply_into(dy[part], gating.product, work.edge_matrix, dout)
        del gating, y, dsums, work.nodes
        dnodes = dnodes.to(work.dtype)
        dx = multiply_into(torch.empty_like(work.x), dnodes, work.node_matrix, dnew_x) if wanted[0] else None
        dnode_matrix = None if dmatrix is None else add_outer(None, dnodes, work.cast_x)
        return dx, dy, dweights, *_in_order(saved, dnodes, dnode_matrix, dmatrix, dnorms)

    def double_backward(self, saved: Saved, tangents: Tensors) -> Tensors:
        work, (dnew_x, dnew_y, _), wanted = _Pass(self, *saved.inputs), saved.grads, saved.wanted
        tx = torch.zeros_like(work.x) if tangents[0] is None else tangents[0]
        ty = torch.zeros_like(work.y) if tangents[1] is None else tangents[1]
        tweights = None if tangents[2] is None else tangents[2].to(work.wide)
        cast_tx = tx.to(work.dtype)
        tnodes, tsums = multiply(cast_tx, work.node_matrix.T), work.new_sums()
        dnodes, dsums, _ = work.pull_through_update(saved)
        tdnodes, tdnorms = work.new_node_gradients(), _new_sums(self.backend, work.y, 2, 2, work.width)
        tnew_y = None if dnew_y is None else torch.empty_like(work.y)
        tdy = torch.empty_like(work.y) if wanted[1] else None
        tdweights = torch.empty_like(work.weights) if wanted[2] else None
        tdmatrix = tdnode_matrix = None
        for part, y, gating in work.gatings():
            cast_ty = ty[part].to(work.dtype)
            tproduct = multiply(cast_ty, work.edge_matrix.T)
            gating = gating._replace(tproduct=tproduct, tnodes=tnodes, tweights=_at(tweights, part))
            outputs = tdnorms[0], dnodes, _at(tdweights, part), tdnodes
            self.backend.gate_forward(gating, ty[part], _at(tnew_y, part), tsums)
            self.backend.gate_backward(gating, _at(dnew_y, part), dsums, *outputs)
            if any(wanted[_LINEAR_INPUTS]):
                tdmatrix = add_outer(add_outer(tdmatrix, tproduct, y), gating.product, cast_ty)
            if tdy is not None:
                multiply_into(tdy[part], tproduct, work.edge_matrix)
        tnew_x, tdsums = torch.empty_like(work.x), dsums
        for part, update in work.updates(saved.sums):
            update = update._replace(town=work.own(tnodes, part), tsums=tsums[part])
            outputs = tdnorms[1], work.own(dnodes, part), tdsums[part], work.own(tdnodes, part)
            self.backend.update_forward(update, tx[part], tnew_x[part])
            self.backend.update_backward(update, dnew_x[part], *outputs)
        del gating, update, tnodes, work.nodes
        tdnodes = tdnodes.to(work.dtype)
        tdx = multiply_into(torch.empty_like(work.x), tdnodes, work.node_matrix) if wanted[0] else None
        if tdmatrix is not None:
            tdnode_matrix = add_outer(add_outer(None, tdnodes, work.cast_x), dnodes.to(work.dtype), cast_tx)
        tdparameters = _in_order(saved, tdnodes, tdnode_matrix, tdmatrix, tdnorms)
        return tdx, tdy, tdweights, *tdparameters, tdsums, tnew_x, tnew_y, tsums


class _Pass:
    """What each pass of the convolution starts from: its inputs in the right types, and the projections."""

    def __init__(self, layer: Convolution, x: Tensor, y: Tensor, weights: Any, *parameters: Tensor) -> None:
        self.layer, self.backend, self.width = layer, layer.backend, y.shape[1]
        self.dtype, self.wide = layer.autocast or y.dtype, wide(y.dtype)
        self.x, self.y = x.contiguous(), y.contiguous()
        self.weights: Any = None if weights is None else weights.to(self.wide).contiguous()
        *linears, edge_gain, edge_shift, node_gain, node_shift = parameters
        self.edge_norm = _norm(edge_gain, edge_shift, layer.edge_eps)
        self.node_norm = _norm(node_gain, node_shift, layer.node_eps)
        casts = layer.casts
        if not casts:
            stack = torch.vstack(linears[::2] + linears[1::2]).to(self.dtype)
            casts = self.x.detach().to(self.dtype), *stack.split([4 * self.width, self.width, 4, 1])
            layer.casts = () if y.is_cpu else casts  # A GPU is short of launches, and a CPU of memory.
        self.cast_x, self.node_matrix, self.edge_matrix, node_bias, self.edge_bias = casts
        self.nodes = multiply(self.cast_x, self.node_matrix.T, node_bias.flatten())

    def own(self, nodes: Tensor, part: slice) -> Tensor:
        return nodes[part, -self.width :]

    def like(self, features: Tensor, is_last_use: bool) -> Tensor:
        return features.detach() if is_last_use and self.layer.overwrite else torch.empty_like(features)

    def new_sums(self) -> Tensor:
        return _new_sums(self.backend, self.y, len(self.x), 2 * self.width)

    def new_node_gradients(self) -> Tensor:
        dtype = self.wide if self.backend.IS_CHUNKED else self.dtype
        return _new_sums(self.backend, self.y, *self.nodes.shape, dtype=dtype)

    def gatings(self) -> Iterator[tuple[slice, Tensor, Gating]]:
        """Yield each chunk of the edges, its features in the type of the products, and its gating."""
        for part in _chunks(self.backend, self.y, self.width):
            y, weights = self.y[part].to(self.dtype), _at(self.weights, part)
            product = multiply(y, self.edge_matrix.T, self.edge_bias[0])
            yield part, y, Gating(self.layer.edges[part], self.edge_norm, product, self.nodes, weights)

    def updates(self, sums: Tensor) -> Iterator[tuple[slice, Update]]:
        for part in _chunks(self.backend, self.x, self.width):
            own = self.own(self.nodes, part)
            yield part, Update(self.node_norm, own, sums[part], self.layer.constant)

    def pull_through_update(self, saved: Saved) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the projections, the sums and the norms, as far as the update goes."""
        dnodes, dsums = self.new_node_gradients(), torch.empty_like(saved.sums)
        dnorms, (dnew_x, _, more_dsums) = _new_sums(self.backend, self.y, 2, 2, self.width), saved.grads
        for part, update in self.updates(saved.sums):
            down = self.own(dnodes, part)
            self.backend.update_backward(update, dnew_x[part], dnorms[1], down, dsums[part], None)
        return dnodes, dsums if more_dsums is None else dsums.add_(more_dsums), dnorms


def _in_order(saved: Saved, dnodes: Tensor, dnode_matrix: Any, dmatrix: Any, dnorms: Tensor) -> Tensors:
    """Return the gradients of the parameters, in the order of the inputs."""
    pairs: list[Any] = [(None, None)] * len(LINEARS)
    if dmatrix is not None:
        dbiases = dnodes.sum(0, dtype=dnorms.dtype).chunk(4)
        # The biases of `b` and of the product have the same gradient, but must not share its memory.
        pairs = [*zip(dnode_matrix.chunk(4), dbiases, strict=True), (dmatrix, dbiases[1].clone())]
    pairs += [(None, None) if saved.grads[1] is None else dnorms[0], dnorms[1]]
    return [grad for pair in pairs for grad in pair]


def _norm(gain: Tensor, shift: Tensor, eps: float) -> Norm:
    return Norm(gain.to(wide(gain.dtype)).contiguous(), shift.to(wide(shift.dtype)).contiguous(), eps)


def _chunks(backend: ModuleType, rows: Tensor, width: int) -> list[slice]:
    return products.chunks(len(rows), width, rows.device) if backend.IS_CHUNKED else [slice(None)]


def _new_sums(backend: ModuleType, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return (like.new_zeros if backend.IS_CHUNKED else like.new_empty)(shape, dtype=dtype or wide(like.dtype))


def _at(tensor: Tensor | None, part: slice) -> Any:
    return None if tensor is None else tensor[part]
