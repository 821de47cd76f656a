"""The functions of `gating.py` in torch. They run anywhere, and are the reference for the kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from lazygraph.alignn.conv.gating import Gating, Norm, Update

NAME, IS_CHUNKED = "torch", True

aten = torch.ops.aten


def gate_forward(gating: Gating, y: Tensor, out: Tensor | None, sums: Tensor) -> None:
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
    m, sent, tm, tsent = _gather(gating)
    dtotal, dgates = dsums.index_select(0, gating.edges.targets).chunk(2, 1)
    logistic, dgate = m.sigmoid(), torch.addcmul(dgates, dtotal, sent)
    dm = aten.sigmoid_backward(_weigh(dgate, gating.weights), logistic)
    dweight = None if dweights is None else dgate * logistic
    if dout is not None:
        more, tmore = _activate_backward(gating.norm, m, tm, dout, dnorm)
    if tm is not None:
        tlogistic, tdgate = aten.sigmoid_backward(tm, logistic), tsent.mul_(dtotal)
        dweight = None if dweights is None else (tdgate * logistic).addcmul_(dgate, tlogistic)
        tdm = aten.sigmoid_backward(_weigh_tangent(gating, dgate, tdgate), logistic)
        tdm.addcmul_(dm, torch.addcmul(tm, tm, logistic, value=-2))
        tdsent = _weigh_tangent(gating, logistic, tlogistic).mul_(dtotal)
        _pull_to_nodes(gating, tdm if dout is None else tdm.add_(tmore), tdsent, gating.tproduct, tdnodes)
    dsent = _weigh(logistic, gating.weights).mul_(dtotal)
    _pull_to_nodes(gating, dm if dout is None else dm.add_(more), dsent, gating.product, dnodes)
    if dweight is not None:
        torch.sum(dweight, 1, out=dweights)


def update_forward(update: Update, x: Tensor | None, out: Tensor) -> None:
    change = _activate(update.norm, *_mix(update)[:2])
    out.copy_(change if x is None else change.add_(x))


def update_backward(
    update: Update, dout: Tensor, dnorm: Tensor, down: Tensor, dsums: Any, tdown: Any
) -> None:
    m, tm, mean, tmean = _mix(update)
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


def _pull_to_nodes(gating: Gating, dm: Tensor, dsent: Tensor, dproduct: Any, dnodes: Tensor) -> None:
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


def _mix(update: Update) -> tuple[Tensor, Any, Any, Any]:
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
    return (
        update.own.to(dtype) + mean,
        None if update.town is None else update.town.to(dtype) + tmean,
        mean,
        tmean,
    )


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
    bend = aten.sigmoid_backward(normed.addcmul_(normed, logistic, value=-2).add_(2), logistic)
    tdm = norm_backward(bend.mul_(tunit).mul_(norm.gain).mul_(dout))
    dnorm[0] += dnormed.mul_(tunit).sum(0)
    # The change of the Jacobian itself.
    for along, left, right in (dm, tm, unit), (tunit, dunit, unit), (unit, dunit, tunit):
        tdm.addcmul_(along, (left * right).mean(1, keepdim=True) * scale, value=-1)
    return dm, tdm
