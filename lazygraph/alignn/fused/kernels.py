"""The gating in Triton. `gating.py` has the formula and the names, and `chunked.py` the reference.

A program walks the edges of one node in a fixed order, holding whole rows in float32. So no sum needs an
atomic, and runs repeat. Each kernel also computes the tangent of its result, if it is given tangents.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lazygraph.alignn.fused.gating import Gating, Sums, Tangents
from lazygraph.engine.devices import ROUNDING, current_device

# Each sums the norm's gradients over several nodes. That is a few times as many as an H100 runs at once.
_BACKWARD_PROGRAMS = 8192
# Columns for each warp. One warp holds a row of the published model without a barrier, but the backward
# pass then spills registers. Tangents halve the columns again.
_FORWARD_COLUMNS, _BACKWARD_COLUMNS, _MOST_WARPS = 256, 128, 16

# Specializing would compile anew where the number of nodes divides by 16, or a row of an index starts oddly.
_kernel = triton.jit(do_not_specialize=["num_nodes", "sources", "targets"])


@triton.jit
def _load(rows: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, BLOCK)
    return tl.load(rows + row * WIDTH + column, column < WIDTH, other=0).to(tl.float32)


@triton.jit
def _store(
    rows: tl.tensor, row: tl.tensor, values: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    column = tl.arange(0, BLOCK)
    tl.store(rows + row * WIDTH + column, values, column < WIDTH)


@triton.jit
def _centre(values: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The columns past the width are zero, before and after."""
    return tl.where(tl.arange(0, BLOCK) < WIDTH, values - tl.sum(values, 0) / WIDTH, 0)


@triton.jit
def _normalize(
    m: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    centred = _centre(m, WIDTH, BLOCK)
    scale = 1 / tl.sqrt(tl.sum(centred * centred, 0) / WIDTH + eps)
    return centred * scale, scale


@triton.jit
def _through_norm(
    values: tl.tensor, unit: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Apply the normalization's Jacobian. It is symmetric, so it serves gradients and tangents."""
    return scale * (_centre(values, WIDTH, BLOCK) - unit * (tl.sum(values * unit, 0) / WIDTH))


@_kernel
def gate_forward(
    order: tl.tensor,
    ptr: tl.tensor,
    sources: tl.tensor,
    product: tl.tensor,
    nodes: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    tproduct: tl.tensor,
    tnodes: tl.tensor,
    y: tl.tensor,
    totals: tl.tensor,
    gate_sums: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    num_nodes: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """By target. Given tangents, `y` is one too, and so are the three outputs."""
    target = tl.program_id(0).to(tl.int64)
    own = _load(nodes, num_nodes + target, WIDTH, BLOCK)
    gain, shift = _load(gains, 0, WIDTH, BLOCK), _load(shifts, 0, WIDTH, BLOCK)
    total, gates = tl.zeros_like(own), tl.zeros_like(own)
    slot, end = tl.load(ptr + target), tl.load(ptr + target + 1)
    while slot < end:
        edge = tl.load(order + slot)
        source = tl.load(sources + edge)
        m = _load(product, edge, WIDTH, BLOCK) + _load(nodes, source, WIDTH, BLOCK) + own
        gate, sent = tl.sigmoid(m), _load(nodes, 2 * num_nodes + source, WIDTH, BLOCK)
        if tproduct is not None:
            tm = _load(tproduct, edge, WIDTH, BLOCK) + _load(tnodes, source, WIDTH, BLOCK)
            tm += _load(tnodes, num_nodes + target, WIDTH, BLOCK)
            total += gate * _load(tnodes, 2 * num_nodes + source, WIDTH, BLOCK)
            gate *= (1 - gate) * tm
        total += gate * sent
        gates += gate
        if out is not None:
            unit, scale = _normalize(m, eps, WIDTH, BLOCK)
            normed = unit * gain + shift
            logistic = tl.sigmoid(normed)
            if tproduct is not None:
                tnormed = gain * _through_norm(tm, unit, scale, WIDTH, BLOCK)
                update = tnormed * logistic * (1 + normed * (1 - logistic))
            else:
                update = normed * logistic
            _store(out, edge, _load(y, edge, WIDTH, BLOCK) + update, WIDTH, BLOCK)
        slot += 1
    _store(totals, target, total, WIDTH, BLOCK)
    _store(gate_sums, target, gates, WIDTH, BLOCK)


@_kernel
def gate_backward(
    order: tl.tensor,
    ptr: tl.tensor,
    targets: tl.tensor,
    product: tl.tensor,
    nodes: tl.tensor,
    gains: tl.tensor,
    shifts: tl.tensor,
    tproduct: tl.tensor,
    tnodes: tl.tensor,
    dtotals: tl.tensor,
    dgate_sums: tl.tensor,
    douts: tl.tensor,
    dnodes: tl.tensor,
    tdnodes: tl.tensor,
    dnorms: tl.tensor,
    eps: tl.float32,
    num_nodes: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """By source. `dm` replaces the product, and its tangent the product's. Then `dnorms` holds tangents."""
    program = tl.program_id(0).to(tl.int64)
    gain, shift = _load(gains, 0, WIDTH, BLOCK), _load(shifts, 0, WIDTH, BLOCK)
    dgain, dshift = tl.zeros_like(gain), tl.zeros_like(gain)
    source = program
    while source < num_nodes:
        own, sent = _load(nodes, source, WIDTH, BLOCK), _load(nodes, 2 * num_nodes + source, WIDTH, BLOCK)
        down, dsent = tl.zeros_like(gain), tl.zeros_like(gain)
        tdown, tdsent = tl.zeros_like(gain), tl.zeros_like(gain)
        slot, end = tl.load(ptr + source), tl.load(ptr + source + 1)
        while slot < end:
            edge = tl.load(order + slot)
            target = tl.load(targets + edge)
            m = _load(product, edge, WIDTH, BLOCK) + own + _load(nodes, num_nodes + target, WIDTH, BLOCK)
            gate, dtotal = tl.sigmoid(m), _load(dtotals, target, WIDTH, BLOCK)
            steepness = gate * (1 - gate)
            dm = (dtotal * sent + _load(dgate_sums, target, WIDTH, BLOCK)) * steepness
            dsent += dtotal * gate
            if tproduct is not None:
                tm = _load(tproduct, edge, WIDTH, BLOCK) + _load(tnodes, source, WIDTH, BLOCK)
                tm += _load(tnodes, num_nodes + target, WIDTH, BLOCK)
                tsent = _load(tnodes, 2 * num_nodes + source, WIDTH, BLOCK)
                tdm = dtotal * tsent * steepness + dm * (1 - 2 * gate) * tm
                tdsent += dtotal * steepness * tm
            if douts is not None:
                unit, scale = _normalize(m, eps, WIDTH, BLOCK)
                normed, dout = unit * gain + shift, _load(douts, edge, WIDTH, BLOCK)
                logistic = tl.sigmoid(normed)
                dnormed = dout * logistic * (1 + normed * (1 - logistic))
                dunit = dnormed * gain
                through_norm = _through_norm(dunit, unit, scale, WIDTH, BLOCK)
                dm += through_norm
                if tproduct is not None:
                    tunit = _through_norm(tm, unit, scale, WIDTH, BLOCK)
                    bend = logistic * (1 - logistic) * (2 + normed * (1 - 2 * logistic))
                    tdnormed = dout * bend * tunit * gain
                    tdm += _through_norm(tdnormed * gain, unit, scale, WIDTH, BLOCK)
                    # The change of the Jacobian itself.
                    change = through_norm * tl.sum(tm * unit, 0) + tunit * tl.sum(dunit * unit, 0)
                    tdm -= (change + unit * tl.sum(dunit * tunit, 0)) * (scale / WIDTH)
                    dgain += tdnormed * unit + dnormed * tunit
                    dshift += tdnormed
                else:
                    dgain += dnormed * unit
                    dshift += dnormed
            _store(product, edge, dm, WIDTH, BLOCK)
            down += dm
            if tproduct is not None:
                _store(tproduct, edge, tdm, WIDTH, BLOCK)
                tdown += tdm
            slot += 1
        _store(dnodes, source, down, WIDTH, BLOCK)
        _store(dnodes, 2 * num_nodes + source, dsent, WIDTH, BLOCK)
        if tproduct is not None:
            _store(tdnodes, source, tdown, WIDTH, BLOCK)
            _store(tdnodes, 2 * num_nodes + source, tdsent, WIDTH, BLOCK)
        source += tl.num_programs(0)
    _store(dnorms, 2 * program, dgain, WIDTH, BLOCK)
    _store(dnorms, 2 * program + 1, dshift, WIDTH, BLOCK)


@_kernel
def sum_by_target(
    order: tl.tensor,
    ptr: tl.tensor,
    dm: tl.tensor,
    dnodes: tl.tensor,
    num_nodes: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    target = tl.program_id(0).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    slot, end = tl.load(ptr + target), tl.load(ptr + target + 1)
    while slot < end:
        total += _load(dm, tl.load(order + slot), WIDTH, BLOCK)
        slot += 1
    _store(dnodes, num_nodes + target, total, WIDTH, BLOCK)


def blocks(y: Tensor) -> list[slice]:
    return [slice(None)]


def forward(gating: Gating, y: Tensor, sums: Sums) -> None:
    _launch_forward(gating, None, y, sums)


def backward(gating: Gating, slopes: Sums, dnodes: Tensor, dnorm: Tensor | None) -> Tensor:
    _launch_backward(gating, None, slopes, dnodes, None, dnorm)
    return gating.product


def curvature(
    gating: Gating,
    slopes: Sums,
    tangents: Tangents,
    tsums: Sums,
    dnodes: Tensor,
    tdnodes: Tensor,
    tdnorm: Tensor,
) -> tuple[Tensor, Tensor]:
    _launch_forward(gating, tangents, tangents.y, tsums)
    _launch_backward(gating, tangents, slopes, dnodes, tdnodes, tdnorm)
    return gating.product, tangents.product


def _launch_forward(gating: Gating, tangents: Tangents | None, y: Tensor, sums: Sums) -> None:
    edges = gating.edges
    if len(edges) > 0:
        with current_device(y.device):
            gate_forward[(edges.num_nodes,)](
                *edges.by_target,
                edges.sources,
                *_inputs(gating, tangents),
                y,
                *sums,
                gating.eps,
                **_options(gating, tangents, _FORWARD_COLUMNS),
            )


def _launch_backward(
    gating: Gating,
    tangents: Tangents | None,
    slopes: Sums,
    dnodes: Tensor,
    tdnodes: Tensor | None,
    dnorm: Tensor | None,
) -> None:
    edges = gating.edges
    if len(edges) == 0:
        return
    dnorms = dnodes.new_empty(min(edges.num_nodes, _BACKWARD_PROGRAMS), 2, len(gating.gain))
    with current_device(dnodes.device):
        gate_backward[(len(dnorms),)](
            *edges.by_source,
            edges.targets,
            *_inputs(gating, tangents),
            *slopes,
            dnodes,
            tdnodes,
            dnorms,
            gating.eps,
            **_options(gating, tangents, _BACKWARD_COLUMNS),
        )
        add_up, options = sum_by_target[(edges.num_nodes,)], _options(gating, None, _FORWARD_COLUMNS)
        add_up(*edges.by_target, gating.product, dnodes, **options)
        if tangents is not None:
            add_up(*edges.by_target, tangents.product, tdnodes, **options)
    if dnorm is not None:
        torch.sum(dnorms, 0, out=dnorm)


def _inputs(gating: Gating, tangents: Tangents | None) -> tuple[Tensor | None, ...]:
    moved = (None, None) if tangents is None else (tangents.product, tangents.nodes)
    return gating.product, gating.nodes, gating.gain, gating.shift, *moved


def _options(gating: Gating, tangents: Tangents | None, columns: int) -> dict[str, Any]:
    width = len(gating.gain)
    block = 1 << (width - 1).bit_length()
    warps = min(max(block // (columns if tangents is None else columns // 2), 1), _MOST_WARPS)
    return {
        "num_nodes": gating.edges.num_nodes,
        "WIDTH": width,
        "BLOCK": block,
        "num_warps": warps,
    } | ROUNDING
