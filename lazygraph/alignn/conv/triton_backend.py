"""The functions of `gating.py` in Triton. That file has the formula and explains the names.

A program walks the edges of one node in a fixed order, holding whole rows in float32. So no sum needs an
atomic, and runs repeat. A tensor that is None leaves its part out of the compiled kernel.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from lazygraph.alignn.conv.gating import Backend, Gating, Norm, Update
from lazygraph.engine.tensors import ROUNDING, current_device

# Each sums the norm's gradients over several nodes. That is a few times as many as an H100 runs at once.
_BACKWARD_PROGRAMS = 8192
# Columns for each warp. One warp holds a row of the published model without a barrier, but the backward
# pass then spills registers.
_FORWARD_COLUMNS, _BACKWARD_COLUMNS, _MOST_WARPS = 256, 128, 16

# Specializing would compile anew where the number of nodes divides by 16, or a row of an index starts oddly.
_kernel = triton.jit(do_not_specialize=["num_nodes", "sources", "targets", "weights", "tweights"])


@triton.jit
def _load(rows: tensor, row: tensor, WIDTH: constexpr, BLOCK: constexpr) -> tensor:
    column = tl.arange(0, BLOCK)
    return tl.load(rows + row * WIDTH + column, column < WIDTH, other=0).to(tl.float32)


@triton.jit
def _store(rows: tensor, row: tensor, values: tensor, WIDTH: constexpr, BLOCK: constexpr) -> None:
    column = tl.arange(0, BLOCK)
    tl.store(rows + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def _normalize(m: tensor, eps: tensor, WIDTH: constexpr) -> tuple[tensor, tensor]:
    """Return the normalized row and its scale. Columns past the width stay zero, as in all that is loaded."""
    centred = tl.where(tl.arange(0, m.shape[0]) < WIDTH, m - tl.sum(m, 0) / WIDTH, 0)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    return centred * scale, scale


@triton.jit
def _through_norm(values: tensor, unit: tensor, scale: tensor, WIDTH: constexpr) -> tensor:
    """Apply the normalization's Jacobian. It is symmetric, so it serves gradients and tangents."""
    return scale * (values - tl.sum(values, 0) / WIDTH - unit * (tl.sum(values * unit, 0) / WIDTH))


@triton.jit
def _activate(
    m: tensor, tm: tensor, gain: tensor, shift: tensor, eps: tensor, HAS_TANGENT: constexpr, WIDTH: constexpr
) -> tensor:
    """Return silu(layer_norm(m)), or its tangent."""
    unit, scale = _normalize(m, eps, WIDTH)
    normed = unit * gain + shift
    logistic = tl.sigmoid(normed)
    result = normed * logistic
    if HAS_TANGENT:
        result = gain * _through_norm(tm, unit, scale, WIDTH) * logistic * (1 + normed * (1 - logistic))
    return result


@triton.jit
def _activate_backward(
    m: tensor, tm: tensor, dout: tensor, gain: tensor, shift: tensor, eps: tensor,
    HAS_TANGENT: constexpr, WIDTH: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:  # fmt: skip
    """Return the gradient of `m`, its tangent, and the gradients of the gain and the shift."""
    unit, scale = _normalize(m, eps, WIDTH)
    normed = unit * gain + shift
    logistic = tl.sigmoid(normed)
    dnormed = dout * logistic * (1 + normed * (1 - logistic))
    dunit = dnormed * gain
    dm = _through_norm(dunit, unit, scale, WIDTH)
    tdm, dgain, dshift = tm, dnormed * unit, dnormed
    if HAS_TANGENT:
        tunit = _through_norm(tm, unit, scale, WIDTH)
        dshift = dout * logistic * (1 - logistic) * (2 + normed * (1 - 2 * logistic)) * tunit * gain
        dgain = dshift * unit + dnormed * tunit
        # The change of the Jacobian itself.
        change = dm * tl.sum(tm * unit, 0) + tunit * tl.sum(dunit * unit, 0) + unit * tl.sum(dunit * tunit, 0)
        tdm = _through_norm(dshift * gain, unit, scale, WIDTH) - change * (scale / WIDTH)
    return dm, tdm, dgain, dshift


@_kernel
def gate_forward_kernel(
    order: tensor, ptr: tensor, sources: tensor,
    product: tensor, nodes: tensor, weights: tensor, tproduct: tensor, tnodes: tensor, tweights: tensor,
    y: tensor, out: tensor, sums: tensor,
    gains: tensor, shifts: tensor, eps: tl.float32, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Sum the messages of one target, and write the new features of its edges."""
    target = tl.program_id(0).to(tl.int64)
    b = _load(nodes, 4 * target + 1, WIDTH, BLOCK)
    gain, shift = _load(gains, 0, WIDTH, BLOCK), _load(shifts, 0, WIDTH, BLOCK)
    total, gates = tl.zeros_like(b), tl.zeros_like(b)
    slot, end = tl.load(ptr + target), tl.load(ptr + target + 1)
    while slot < end:
        edge = tl.load(order + slot)
        source = tl.load(sources + edge)
        m = _load(product, edge, WIDTH, BLOCK) + _load(nodes, 4 * source, WIDTH, BLOCK) + b
        logistic = tl.sigmoid(m)
        gate, tm = logistic, m
        if weights is not None:
            gate *= tl.load(weights + edge)
        if tproduct is not None:
            tm = _load(tproduct, edge, WIDTH, BLOCK) + _load(tnodes, 4 * source, WIDTH, BLOCK)
            tm += _load(tnodes, 4 * target + 1, WIDTH, BLOCK)
            total += gate * _load(tnodes, 4 * source + 2, WIDTH, BLOCK)
            gate *= (1 - logistic) * tm
            if tweights is not None:
                gate += logistic * tl.load(tweights + edge)
        total += gate * _load(nodes, 4 * source + 2, WIDTH, BLOCK)
        gates += gate
        if out is not None:
            change = _activate(m, tm, gain, shift, eps, tproduct is not None, WIDTH)
            _store(out, edge, _load(y, edge, WIDTH, BLOCK) + change, WIDTH, BLOCK)
        slot += 1
    _store(sums, 2 * target, total, WIDTH, BLOCK)
    _store(sums, 2 * target + 1, gates, WIDTH, BLOCK)


@_kernel
def gate_backward_kernel(
    order: tensor, ptr: tensor, targets: tensor, num_nodes: tl.int64,
    product: tensor, nodes: tensor, weights: tensor, tproduct: tensor, tnodes: tensor, tweights: tensor,
    douts: tensor, dsums: tensor, dnorms: tensor, dnodes: tensor, dweights: tensor, tdnodes: tensor,
    gains: tensor, shifts: tensor, eps: tl.float32, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Compute the gradients for the edges of some sources. That of `b` is left to `sum_by_target`."""
    program = tl.program_id(0).to(tl.int64)
    gain, shift = _load(gains, 0, WIDTH, BLOCK), _load(shifts, 0, WIDTH, BLOCK)
    dgains, dshifts = tl.zeros_like(gain), tl.zeros_like(gain)
    source = program
    while source < num_nodes:
        a, v = _load(nodes, 4 * source, WIDTH, BLOCK), _load(nodes, 4 * source + 2, WIDTH, BLOCK)
        da, dv, tda, tdv = tl.zeros_like(a), tl.zeros_like(a), tl.zeros_like(a), tl.zeros_like(a)
        slot, end = tl.load(ptr + source), tl.load(ptr + source + 1)
        while slot < end:
            edge = tl.load(order + slot)
            target = tl.load(targets + edge)
            m = _load(product, edge, WIDTH, BLOCK) + a + _load(nodes, 4 * target + 1, WIDTH, BLOCK)
            logistic, dtotal = tl.sigmoid(m), _load(dsums, 2 * target, WIDTH, BLOCK)
            dgate = dtotal * v + _load(dsums, 2 * target + 1, WIDTH, BLOCK)
            gate, dweight, tm = logistic, dgate * logistic, m
            if weights is not None:
                gate *= tl.load(weights + edge)
            dm = dgate * gate * (1 - logistic)
            dv += dtotal * gate
            if tproduct is not None:
                tm = _load(tproduct, edge, WIDTH, BLOCK) + _load(tnodes, 4 * source, WIDTH, BLOCK)
                tm += _load(tnodes, 4 * target + 1, WIDTH, BLOCK)
                tgate = gate * (1 - logistic) * tm
                if tweights is not None:
                    tgate += logistic * tl.load(tweights + edge)
                tdgate = dtotal * _load(tnodes, 4 * source + 2, WIDTH, BLOCK)
                tdm = (tdgate * gate + dgate * tgate) * (1 - logistic) - dm * logistic * tm
                tdv += dtotal * tgate
                dweight = tdgate * logistic + dweight * (1 - logistic) * tm
            if dweights is not None:
                tl.store(dweights + edge, tl.sum(dweight, 0))
            if douts is not None:
                dout = _load(douts, edge, WIDTH, BLOCK)
                dm_of_out, tdm_of_out, dgain, dshift = _activate_backward(
                    m, tm, dout, gain, shift, eps, tproduct is not None, WIDTH
                )
                dm, dgains, dshifts = dm + dm_of_out, dgains + dgain, dshifts + dshift
                if tproduct is not None:
                    tdm += tdm_of_out
            _store(product, edge, dm, WIDTH, BLOCK)
            da += dm
            if tproduct is not None:
                _store(tproduct, edge, tdm, WIDTH, BLOCK)
                tda += tdm
            slot += 1
        _store(dnodes, 4 * source, da, WIDTH, BLOCK)
        _store(dnodes, 4 * source + 2, dv, WIDTH, BLOCK)
        if tproduct is not None:
            _store(tdnodes, 4 * source, tda, WIDTH, BLOCK)
            _store(tdnodes, 4 * source + 2, tdv, WIDTH, BLOCK)
        source += tl.num_programs(0)
    _store(dnorms, 2 * program, dgains, WIDTH, BLOCK)
    _store(dnorms, 2 * program + 1, dshifts, WIDTH, BLOCK)


@_kernel
def sum_by_target(
    order: tensor, ptr: tensor, dm: tensor, db: tensor, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    target = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    slot, end = tl.load(ptr + target), tl.load(ptr + target + 1)
    while slot < end:
        total += _load(dm, tl.load(order + slot), WIDTH, BLOCK)
        slot += 1
    _store(db, 4 * target, total, WIDTH, BLOCK)


@_kernel
def update_kernel(
    num_nodes: tl.int64, STEP: constexpr,
    own: tensor, sums: tensor, constant: tl.float32, town: tensor, tsums: tensor,
    x: tensor, out: tensor, dnorms: tensor, down: tensor, dsums: tensor, tdown: tensor,
    gains: tensor, shifts: tensor, eps: tl.float32, WIDTH: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Update some nodes. Given `down`, run backward instead: `out` then holds the output's gradient.

    `own` is every STEP-th row of its tensor.
    """
    program = tl.program_id(0).to(tl.int64)
    gain, shift = _load(gains, 0, WIDTH, BLOCK), _load(shifts, 0, WIDTH, BLOCK)
    dgains, dshifts = tl.zeros_like(gain), tl.zeros_like(gain)
    node = program
    while node < num_nodes:
        m = _load(own, STEP * node, WIDTH, BLOCK)
        tm = m
        if town is not None:
            tm = _load(town, STEP * node, WIDTH, BLOCK)
        if sums is not None:
            gates = _load(sums, 2 * node + 1, WIDTH, BLOCK)
            inverse = tl.where(tl.arange(0, BLOCK) < WIDTH, 1 / (gates + constant), 0)
            mean = _load(sums, 2 * node, WIDTH, BLOCK) * inverse
            m += mean
            if town is not None:
                tgates = _load(tsums, 2 * node + 1, WIDTH, BLOCK)
                tmean = (_load(tsums, 2 * node, WIDTH, BLOCK) - mean * tgates) * inverse
                tm += tmean
        if down is None:
            result = _activate(m, tm, gain, shift, eps, town is not None, WIDTH)
            if x is not None:
                result += _load(x, node, WIDTH, BLOCK)
            _store(out, node, result, WIDTH, BLOCK)
        else:
            dout = _load(out, node, WIDTH, BLOCK)
            dm, tdm, dgain, dshift = _activate_backward(
                m, tm, dout, gain, shift, eps, town is not None, WIDTH
            )
            dgains, dshifts = dgains + dgain, dshifts + dshift
            _store(down, STEP * node, dm, WIDTH, BLOCK)
            if town is not None:
                _store(tdown, STEP * node, tdm, WIDTH, BLOCK)
            if sums is not None:
                dtotal = dm * inverse
                dgates = -dtotal * mean
                if town is not None:
                    tdtotal = (tdm - dtotal * tgates) * inverse
                    dtotal, dgates = tdtotal, -tdtotal * mean - dtotal * tmean
                _store(dsums, 2 * node, dtotal, WIDTH, BLOCK)
                _store(dsums, 2 * node + 1, dgates, WIDTH, BLOCK)
        node += tl.num_programs(0)
    if down is not None:
        _store(dnorms, 2 * program, dgains, WIDTH, BLOCK)
        _store(dnorms, 2 * program + 1, dshifts, WIDTH, BLOCK)


def gate_forward(gating: Gating, y: Tensor, out: Tensor | None, sums: Tensor) -> None:
    edges, norm, *inputs = gating
    arguments = *edges.by_target, edges.sources, *inputs, None if out is None else y, out, sums, *norm
    _launch(gate_forward_kernel, edges.num_nodes, arguments, norm, _FORWARD_COLUMNS)


def gate_backward(
    gating: Gating, dout: Any, dsums: Tensor, dnorm: Tensor, dnodes: Tensor, dweights: Any, tdnodes: Any
) -> None:
    edges, norm, *inputs = gating
    dnorms = dnorm.new_empty(min(edges.num_nodes, _BACKWARD_PROGRAMS), *dnorm.shape)
    outputs = dnorms, dnodes, dweights, tdnodes
    arguments = *edges.by_source, edges.targets, edges.num_nodes, *inputs, dout, dsums, *outputs, *norm
    _launch(gate_backward_kernel, len(dnorms), arguments, norm, _BACKWARD_COLUMNS)
    for dm, sums in (gating.product, dnodes), (gating.tproduct, tdnodes):
        if sums is not None:
            db = sums.chunk(4, 1)[1]
            _launch(sum_by_target, edges.num_nodes, (*edges.by_target, dm, db), norm, _FORWARD_COLUMNS)
    if dout is not None:
        torch.sum(dnorms, 0, out=dnorm)


def update_forward(update: Update, x: Tensor | None, out: Tensor) -> None:
    norm, *inputs = update
    step, no_gradients = update.own.stride(0) // out.shape[1], (None, None, None, None)
    arguments = len(out), step, *inputs, x, out, *no_gradients, *norm
    _launch(update_kernel, len(out), arguments, norm, _FORWARD_COLUMNS)


def update_backward(
    update: Update, dout: Tensor, dnorm: Tensor, down: Tensor, dsums: Any, tdown: Any
) -> None:
    norm, *inputs = update
    dnorms = dnorm.new_empty(min(len(dout), _BACKWARD_PROGRAMS), *dnorm.shape)
    step = down.stride(0) // dout.shape[1]
    arguments = len(dout), step, *inputs, None, dout, dnorms, down, dsums, tdown, *norm
    _launch(update_kernel, len(dnorms), arguments, norm, _BACKWARD_COLUMNS)
    torch.sum(dnorms, 0, out=dnorm)


TRITON = Backend("Triton", False, gate_forward, gate_backward, update_forward, update_backward)


def _launch(kernel: Any, programs: int, arguments: Any, norm: Norm, columns: int) -> None:
    block = 1 << (len(norm.gain) - 1).bit_length()
    warps = min(max(block // columns, 1), _MOST_WARPS)
    with current_device(norm.gain.device):
        kernel[(programs,)](*arguments, WIDTH=len(norm.gain), BLOCK=block, num_warps=warps, **ROUNDING)
