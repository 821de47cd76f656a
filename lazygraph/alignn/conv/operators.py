"""The passes of the convolution and of a dense layer: the matrix products around a back end's work.

`gating.py` has the formula, and explains the names that start with `d` and `t`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear, silu

from lazygraph.alignn.conv.autograd import Operator, Saved, Tensors, sum_dtype
from lazygraph.alignn.conv.gating import Backend, Edges, Gating, Norm, Update

# The parts of a convolution. The first four give the projections `a`, `b`, `v` and `own` of gating.py.
LINEARS = "src_gate", "dst_gate", "dst_update", "src_update", "edge_gate"
NORMS = "bn_edges", "bn_nodes"

# Numbers in a chunk. On a CPU its temporaries should stay in cache. On a GPU it must outlast its launches.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24
# Narrower products take too little time for the choice of library to matter.
_ONEDNN_MIN_WIDTH = 64
# oneDNN generates code for each shape that it meets, so it is given only multiples of this many rows.
_ONEDNN_ROW_STEP = 64


def convolve(parts: Any, edges: Edges, x: Tensor, y: Tensor, constant: float, update_edges: bool) -> Tensors:
    """Return the new `x` and `y` and the two sums, in plain torch. `parts` computes LINEARS and NORMS."""
    src_gate, dst_gate, dst_update, src_update, edge_gate, bn_edges, bn_nodes = parts
    m = src_gate(x).index_select(0, edges.sources) + dst_gate(x).index_select(0, edges.targets) + edge_gate(y)
    gate = m.to(sum_dtype(m.dtype)).sigmoid()
    if edges.weights is not None:
        gate = gate * edges.weights.to(gate.dtype).unsqueeze(1)
    zeros = gate.new_zeros(len(x), gate.shape[1])
    total = zeros.index_add(0, edges.targets, gate * dst_update(x).index_select(0, edges.sources))
    gates = zeros.index_add(0, edges.targets, gate)
    mean = (total / (gates + constant)).to(m.dtype)
    new_x = x + silu(bn_nodes(src_update(x) + mean))
    new_y = y + silu(bn_edges(m)) if update_edges else None
    return new_x, new_y, total, gates


@dataclass(kw_only=True)
class DenseOperator(Operator):
    """Computes silu(layer_norm(linear(rows))) from the rows and four parameters. It has no sums."""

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
        """Return the gradients of the inputs. Given `trows`, return their tangents, and fill `tout`."""
        inputs, dout = saved.inputs, saved.grad_outputs[0]
        wants_rows, wants_matrix, wants_bias = saved.wanted[:3]
        drows = inputs[0].new_empty(inputs[0].shape) if wants_rows else None
        dmatrix, dbiases, dnorm = None, [], _new_sums(self.backend, dout, 2, dout.shape[1])
        for part, rows, update in self._updates(*inputs):
            matrix, down = self.casts[0], update.own
            if trows is not None:
                cast_trows = trows[part].to(rows.dtype)
                down = multiply(cast_trows, matrix.T)
                update = update._replace(town=down)
                self.backend.update_forward(update, None, tout[part])
            self.backend.update_backward(update, dout[part], dnorm, update.own, None, update.town)
            if drows is not None:
                multiply_into(drows[part], down, matrix)
            if wants_matrix or wants_bias:
                dbiases.append(down.sum(0, dtype=dnorm.dtype))
                dmatrix = add_outer(dmatrix, down, rows)
                if trows is not None:
                    add_outer(dmatrix, update.own, cast_trows)
        dbias = reduce(torch.add, dbiases) if dbiases else None
        return drows, dmatrix, dbias, *dnorm

    def double_backward(self, saved: Saved, tangents: Tensors) -> Tensors:
        tout = torch.empty_like(saved.grad_outputs[0])
        return *self.backward(saved, False, trows=tangents[0], tout=tout), None, tout, None

    def _updates(self, rows: Tensor, *parameters: Tensor) -> Iterator[tuple[slice, Tensor, Update]]:
        """Yield each chunk, its rows in the type of the products, and its update."""
        matrix, bias, gain, shift = parameters
        dtype = self.autocast or rows.dtype
        if not self.casts:
            self.casts = matrix.to(dtype), bias.to(dtype)
        matrix, bias = self.casts
        for part in _chunks(self.backend, rows, len(matrix)):
            cast = rows[part].to(dtype)
            yield part, cast, Update(_norm(gain, shift, self.eps), multiply(cast, matrix.T, bias))


@dataclass(kw_only=True)
class ConvOperator(Operator):
    """Computes the new x and y of a convolution, and its sums.

    Its inputs are x, y, the edges' weights, and the weight and bias of each of LINEARS and NORMS.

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
        new_y = new_y.to(y.dtype) if self.update_edges else None
        return new_x.to(x.dtype), new_y, torch.cat(sums, 1)

    def forward(self, inputs: Tensors, is_last_use: bool) -> Tensors:
        work = _Workspace(self, *inputs)
        new_y = work.output_like(work.y, is_last_use) if self.update_edges else None
        sums = work.new_sums()
        for part, _, gating in work.gatings():
            self.backend.gate_forward(gating, work.y[part], _at(new_y, part), sums)
        del gating  # Here and below, memory is freed before more is taken.
        new_x = work.output_like(work.x, is_last_use)
        for part, update in work.updates(sums):
            self.backend.update_forward(update, work.x[part], new_x[part])
        del update, work.nodes
        return new_x, new_y, None if is_last_use else sums

    def backward(self, saved: Saved, is_last_use: bool) -> Tensors:
        work = _Workspace(self, *saved.inputs)
        dnew_x, dnew_y, _ = saved.grad_outputs
        wants_x, wants_y, wants_weights, wants_linears = _read_wanted(saved)
        dnodes, dsums, dnorms = work.backward_through_update(saved)
        dy = work.output_like(work.y, is_last_use) if wants_y else None
        dweights = torch.empty_like(work.weights) if wants_weights else None
        dmatrix = None
        for part, y, gating in work.gatings():
            dout = _at(dnew_y, part)
            self.backend.gate_backward(gating, dout, dsums, dnorms[0], dnodes, _at(dweights, part), None)
            if wants_linears:
                dmatrix = add_outer(dmatrix, gating.product, y)
            if dy is not None:
                multiply_into(dy[part], gating.product, work.edge_matrix, dout)
        del gating, y, dsums, work.nodes
        dnodes = dnodes.to(work.dtype)
        dx = multiply_into(torch.empty_like(work.x), dnodes, work.node_matrix, dnew_x) if wants_x else None
        dnode_matrix = None if dmatrix is None else add_outer(None, dnodes, work.cast_x)
        return dx, dy, dweights, *_parameter_gradients(saved, dnodes, dnode_matrix, dmatrix, dnorms)

    def double_backward(self, saved: Saved, tangents: Tensors) -> Tensors:
        work = _Workspace(self, *saved.inputs)
        dnew_x, dnew_y, _ = saved.grad_outputs
        wants_x, wants_y, wants_weights, wants_linears = _read_wanted(saved)
        tx, ty, tweights = tangents[: self.num_features]
        tx = torch.zeros_like(work.x) if tx is None else tx
        ty = torch.zeros_like(work.y) if ty is None else ty
        tweights = None if tweights is None else tweights.to(work.sum_dtype)
        cast_tx = tx.to(work.dtype)
        tnodes, tsums = multiply(cast_tx, work.node_matrix.T), work.new_sums()
        dnodes, dsums, _ = work.backward_through_update(saved)
        tdnodes, tdnorms = work.new_node_gradients(), _new_sums(self.backend, work.y, 2, 2, work.width)
        tnew_y = None if dnew_y is None else torch.empty_like(work.y)
        tdy = torch.empty_like(work.y) if wants_y else None
        tdweights = torch.empty_like(work.weights) if wants_weights else None
        tdmatrix = tdnode_matrix = None

        for part, y, gating in work.gatings():
            cast_ty = ty[part].to(work.dtype)
            tproduct = multiply(cast_ty, work.edge_matrix.T)
            gating = gating._replace(tproduct=tproduct, tnodes=tnodes, tweights=_at(tweights, part))
            outputs = tdnorms[0], dnodes, _at(tdweights, part), tdnodes
            self.backend.gate_forward(gating, ty[part], _at(tnew_y, part), tsums)
            self.backend.gate_backward(gating, _at(dnew_y, part), dsums, *outputs)
            if wants_linears:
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
        tdx = multiply_into(torch.empty_like(work.x), tdnodes, work.node_matrix) if wants_x else None
        if tdmatrix is not None:
            tdnode_matrix = add_outer(add_outer(None, tdnodes, work.cast_x), dnodes.to(work.dtype), cast_tx)
        tdparameters = _parameter_gradients(saved, tdnodes, tdnode_matrix, tdmatrix, tdnorms)
        return tdx, tdy, tdweights, *tdparameters, tdsums, tnew_x, tnew_y, tsums


class _Workspace:
    """What each pass of the convolution starts from: its inputs in the right types, and the projections."""

    def __init__(
        self, operator: ConvOperator, x: Tensor, y: Tensor, weights: Any, *parameters: Tensor
    ) -> None:
        self.operator, self.backend, self.width = operator, operator.backend, y.shape[1]
        self.dtype, self.sum_dtype = operator.autocast or y.dtype, sum_dtype(y.dtype)
        self.x, self.y = x.contiguous(), y.contiguous()
        self.weights: Any = None if weights is None else weights.to(self.sum_dtype).contiguous()
        *linears, edge_gain, edge_shift, node_gain, node_shift = parameters
        self.edge_norm = _norm(edge_gain, edge_shift, operator.edge_eps)
        self.node_norm = _norm(node_gain, node_shift, operator.node_eps)
        casts = operator.casts
        if not casts:
            # One stack, so that one operation casts all the matrices and biases.
            matrices, biases = linears[::2], linears[1::2]
            stack = torch.vstack(matrices + biases).to(self.dtype)
            casts = self.x.detach().to(self.dtype), *stack.split([4 * self.width, self.width, 4, 1])
            operator.casts = () if y.is_cpu else casts  # A GPU is short of launches, and a CPU of memory.
        self.cast_x, self.node_matrix, self.edge_matrix, node_bias, self.edge_bias = casts
        self.nodes = multiply(self.cast_x, self.node_matrix.T, node_bias.flatten())

    def own(self, nodes: Tensor, part: slice) -> Tensor:
        """Return the last of the four projections, for a chunk of the nodes."""
        return nodes[part, -self.width :]

    def output_like(self, features: Tensor, is_last_use: bool) -> Tensor:
        """Return memory for an output: that of the features if they may be overwritten."""
        if is_last_use and self.operator.overwrite:
            return features.detach()
        return torch.empty_like(features)

    def new_sums(self) -> Tensor:
        return _new_sums(self.backend, self.y, len(self.x), 2 * self.width)

    def new_node_gradients(self) -> Tensor:
        dtype = self.sum_dtype if self.backend.is_chunked else self.dtype
        return _new_sums(self.backend, self.y, *self.nodes.shape, dtype=dtype)

    def gatings(self) -> Iterator[tuple[slice, Tensor, Gating]]:
        """Yield each chunk of the edges, its features in the type of the products, and its gating."""
        for part in _chunks(self.backend, self.y, self.width):
            y, weights = self.y[part].to(self.dtype), _at(self.weights, part)
            product = multiply(y, self.edge_matrix.T, self.edge_bias[0])
            yield part, y, Gating(self.operator.edges[part], self.edge_norm, product, self.nodes, weights)

    def updates(self, sums: Tensor) -> Iterator[tuple[slice, Update]]:
        """Yield each chunk of the nodes, and its update."""
        for part in _chunks(self.backend, self.x, self.width):
            own = self.own(self.nodes, part)
            yield part, Update(self.node_norm, own, sums[part], self.operator.constant)

    def backward_through_update(self, saved: Saved) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of the projections, the sums and the norms, as far as the update goes."""
        dnodes, dsums = self.new_node_gradients(), torch.empty_like(saved.sums)
        dnorms = _new_sums(self.backend, self.y, 2, 2, self.width)
        dnew_x, _, given_dsums = saved.grad_outputs
        for part, update in self.updates(saved.sums):
            down = self.own(dnodes, part)
            self.backend.update_backward(update, dnew_x[part], dnorms[1], down, dsums[part], None)
        if given_dsums is not None:
            dsums += given_dsums
        return dnodes, dsums, dnorms


def _read_wanted(saved: Saved) -> tuple[bool, bool, bool, bool]:
    """Tell whether the gradients of x, of y, of the edges' weights, and of any linear layer are wanted."""
    x, y, weights, *parameters = saved.wanted
    return x, y, weights, any(parameters[: 2 * len(LINEARS)])


def _parameter_gradients(
    saved: Saved, dnodes: Tensor, dnode_matrix: Any, dmatrix: Any, dnorms: Tensor
) -> Tensors:
    """Return the gradients of the parameters, in the order of the inputs."""
    pairs: list[Any] = [(None, None)] * len(LINEARS)
    if dmatrix is not None:
        dbiases = dnodes.sum(0, dtype=dnorms.dtype).chunk(4)
        # The biases of `b` and of the product have the same gradient, but must not share its memory.
        pairs = [*zip(dnode_matrix.chunk(4), dbiases, strict=True), (dmatrix, dbiases[1].clone())]
    pairs += [(None, None) if saved.grad_outputs[1] is None else dnorms[0], dnorms[1]]
    return [grad for pair in pairs for grad in pair]


def _norm(gain: Tensor, shift: Tensor, eps: float) -> Norm:
    gain, shift = (tensor.to(sum_dtype(tensor.dtype)).contiguous() for tensor in (gain, shift))
    return Norm(gain, shift, eps)


def _chunks(backend: Backend, rows: Tensor, width: int) -> list[slice]:
    """Return the ranges of rows that a back end is given in turn."""
    return _split_rows(len(rows), width, rows.device) if backend.is_chunked else [slice(None)]


def _split_rows(num_rows: int, width: int, device: torch.device) -> list[slice]:
    """Return ranges of rows. No rows give one range too, and so empty outputs and zero gradients."""
    size = CPU_CHUNK if device.type == "cpu" else GPU_CHUNK
    step = max(1, size >> (width - 1).bit_length())  # a power of two
    return [slice(start, start + step) for start in range(0, max(num_rows, 1), step)]


def _new_sums(backend: Backend, like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Return memory that a back end sums into."""
    allocate = like.new_zeros if backend.is_chunked else like.new_empty
    return allocate(shape, dtype=dtype or sum_dtype(like.dtype))


def _at(tensor: Tensor | None, part: slice) -> Any:
    return None if tensor is None else tensor[part]


def multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ matrix + bias`."""
    parts = _choose_libraries(rows, min(matrix.shape))
    if len(parts) > 1:
        out = rows.new_empty(len(rows), matrix.shape[1])
        return multiply_into(out, rows, matrix, None if bias is None else bias.expand_as(out))
    [(_, is_onednn)] = parts
    if is_onednn:
        return _onednn(rows, matrix, bias)
    return rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)


def multiply_into(out: Tensor, rows: Tensor, matrix: Tensor, base: Tensor | None = None) -> Tensor:
    """Fill `out` with `base + rows @ matrix`, and return it. It may be of a wider type than the factors."""
    for part, is_onednn in _choose_libraries(rows, min(matrix.shape)):
        _multiply(out[part], rows[part], matrix, None if base is None else base[part], is_onednn)
    return out


def add_outer(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left.T @ right` to `total`, the gradient of a matrix, and return it. None counts as zeros."""
    shape = left.shape[1], right.shape[1]
    out = left.new_empty(shape, dtype=sum_dtype(left.dtype)) if total is None else total
    for part, is_onednn in _choose_libraries(left, min(out.shape)):
        _multiply(out, left[part].T, right[part], total, is_onednn)
        total = out
    return out


def _choose_libraries(rows: Tensor, width: int) -> list[tuple[slice, bool]]:
    """Return ranges of rows, and for each whether oneDNN multiplies it."""
    end = len(rows) - len(rows) % _ONEDNN_ROW_STEP
    is_suited = rows.is_cpu and rows.dtype == torch.float32 and width >= _ONEDNN_MIN_WIDTH and end > 0
    if not (is_suited and torch.backends.mkldnn.enabled and has_onednn()):
        return [(slice(None), False)]
    parts = [(slice(part.start, min(part.stop, end)), True) for part in _split_rows(end, width, rows.device)]
    return parts if end == len(rows) else [*parts, (slice(end, None), False)]


def _multiply(out: Tensor, left: Tensor, right: Tensor, base: Tensor | None, is_onednn: bool) -> None:
    if is_onednn or out.dtype != right.dtype:
        product = _onednn(left, right) if is_onednn else left @ right
        if base is None:
            out.copy_(product)
        else:
            torch.add(base, product, out=out)
    elif base is None:
        torch.mm(left, right, out=out)
    else:
        torch.addmm(base, left, right, out=out)


def _onednn(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")


@cache
def has_onednn() -> bool:
    """Tell whether oneDNN should multiply on this CPU.

    `torch.mm` calls MKL, which leaves AVX-512 unused on AMD's processors, and is then half as fast as oneDNN.
    With AVX2, MKL is the faster. Torch keeps oneDNN's operator for its compiler, so it is tested first.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    width = _ONEDNN_MIN_WIDTH
    square = torch.arange(width**2, dtype=torch.float32, device="cpu").view(width, width) % 7
    layouts = [(left, right) for left in (square, square.T) for right in (square, square.T)]
    try:
        return all(torch.equal(_onednn(a, b, square[1]), a @ b + square[1]) for a, b in layouts)
    except (AttributeError, RuntimeError):
        return False
