"""The gating in torch, for a chunk of edges. It runs anywhere, and is the reference for the kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from lazygraph.alignn.fused.gating import Gating, Sums, Tangents
from lazygraph.alignn.fused.rowwise import chunks

aten = torch.ops.aten


def blocks(y: Tensor) -> list[slice]:
    return chunks(len(y), y.shape[1], y.device)


def forward(gating: Gating, y: Tensor, sums: Sums) -> None:
    """Fill `sums`, whose `out` may be `y` itself."""
    m, sent = _gather(gating, gating.product, gating.nodes)
    if sums.out is not None:
        torch.add(y, functional.silu(_normalize(gating, m)[0], inplace=True), out=sums.out)
    gate = m.sigmoid_()
    _add(sums.gates, gating.edges.targets, gate)
    _add(sums.total, gating.edges.targets, sent.mul_(gate))


def backward(gating: Gating, slopes: Sums, dnodes: Tensor, dnorm: Tensor | None) -> Tensor:
    """Return the product's gradient. Sum those of the nodes, and of the gain and shift into (2, C)."""
    m, sent = _gather(gating, gating.product, gating.nodes)
    gate = m.sigmoid()
    dtotal, dgate = _gather_slopes(gating, slopes, sent)
    dm = aten.sigmoid_backward(dgate, gate)
    if slopes.out is not None:
        normed, mean, scale = _normalize(gating, m)
        dnormed = aten.silu_backward(slopes.out.to(m.dtype), normed)
        dm += _normalize_backward(gating, dnormed, m, mean, scale, dnorm)
    _scatter(gating, dnodes, dm, dtotal.mul_(gate))
    return dm


def curvature(
    gating: Gating,
    slopes: Sums,
    tangents: Tangents,
    tsums: Sums,
    dnodes: Tensor,
    tdnodes: Tensor,
    tdnorm: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the product's gradient and its tangent. Fill the tangents of `forward` and `backward`."""
    m, sent = _gather(gating, gating.product, gating.nodes)
    tm, tsent = _gather(gating, tangents.product, tangents.nodes)
    gate = m.sigmoid()
    tgate = aten.sigmoid_backward(tm, gate)
    dtotal, dgate = _gather_slopes(gating, slopes, sent)
    _add(tsums.gates, gating.edges.targets, tgate)
    _add(tsums.total, gating.edges.targets, sent.mul_(tgate).addcmul_(gate, tsent))
    dm = aten.sigmoid_backward(dgate, gate)
    tdm = aten.sigmoid_backward(tsent.mul_(dtotal), gate).addcmul_(dm, torch.addcmul(tm, tm, gate, value=-2))
    if slopes.out is not None and tsums.out is not None:
        dout = slopes.out.to(m.dtype)
        unit, mean, scale = torch.native_layer_norm(m, m.shape[1:], None, None, gating.eps)
        normed = torch.addcmul(gating.shift, unit, gating.gain)
        # The Jacobian of the normalization is symmetric, so its backward pass also gives tangents.
        tunit = aten.native_layer_norm_backward(
            tm, m, m.shape[1:], mean, scale, None, None, [True, False, False]
        )[0]
        tnormed = tunit * gating.gain
        torch.add(tangents.y, aten.silu_backward(tnormed, normed), out=tsums.out)
        dnormed = aten.silu_backward(dout, normed)
        logistic = normed.sigmoid()
        bend = aten.sigmoid_backward(normed.addcmul_(normed, logistic, value=-2).add_(2), logistic)
        through_norm = _normalize_backward(gating, dnormed, m, mean, scale, None)
        dm += through_norm
        tdm += _normalize_backward(gating, bend.mul_(tnormed).mul_(dout), m, mean, scale, tdnorm)
        # What follows is the change of that Jacobian itself.
        factor = scale / -m.shape[1]
        tdm.addcmul_(through_norm, tm.mul_(unit).sum(1, keepdim=True) * factor)
        tdm.addcmul_(tunit, (dnormed * unit @ gating.gain)[:, None] * factor)
        tdgain = dnormed.mul_(tunit)
        tdm.addcmul_(unit, (tdgain @ gating.gain)[:, None] * factor)
        tdnorm[0] += tdgain.sum(0)
    _scatter(gating, dnodes, dm, gate.mul_(dtotal))
    _scatter(gating, tdnodes, tdm, tgate.mul_(dtotal))
    return dm, tdm


def _gather(gating: Gating, product: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    sources, targets, dtype = gating.edges.sources, gating.edges.targets, gating.gain.dtype
    m = product.to(dtype).add_(nodes[0].index_select(0, sources)).add_(nodes[1].index_select(0, targets))
    return m, nodes[2].index_select(0, sources).to(dtype)


def _gather_slopes(gating: Gating, slopes: Sums, sent: Tensor) -> tuple[Tensor, Tensor]:
    dtotal = slopes.total.index_select(0, gating.edges.targets)
    return dtotal, slopes.gates.index_select(0, gating.edges.targets).addcmul_(dtotal, sent)


def _scatter(gating: Gating, dnodes: Tensor, dm: Tensor, dsent: Tensor) -> None:
    _add(dnodes[0], gating.edges.sources, dm)
    _add(dnodes[1], gating.edges.targets, dm)
    _add(dnodes[2], gating.edges.sources, dsent)


def _add(sums: Tensor, nodes: Tensor, rows: Tensor) -> None:
    sums.index_add_(0, nodes, rows.to(sums.dtype))


def _normalize(gating: Gating, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return torch.native_layer_norm(m, m.shape[1:], gating.gain, gating.shift, gating.eps)


def _normalize_backward(
    gating: Gating, dnormed: Tensor, m: Tensor, mean: Tensor, scale: Tensor, dnorm: Tensor | None
) -> Tensor:
    wanted = [True, dnorm is not None, dnorm is not None]
    dm, *rest = aten.native_layer_norm_backward(
        dnormed, m, m.shape[1:], mean, scale, gating.gain, gating.shift, wanted
    )
    if dnorm is not None:
        dnorm += torch.stack(rest)
    return dm
