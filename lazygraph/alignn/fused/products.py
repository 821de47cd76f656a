"""Products of many rows with a square weight, by the faster of torch's two libraries for the CPU.

`torch.mm` calls MKL, which leaves AVX-512 unused on AMD's processors, and is then half as fast as oneDNN.
oneDNN generates code for each shape that it meets, so it is given a few round numbers of rows only.
"""

from functools import cache

import torch
from torch import Tensor

from lazygraph.alignn.fused.rowwise import chunks

# Narrower products take too little time to matter.
_NARROWEST = 64
_ROUND_ROWS = 64


def multiply(rows: Tensor, weight: Tensor, base: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Return `base + rows @ weight`. `out` may be `base` itself, and of a wider type than the factors."""
    parts = _parts(rows)
    if out is None and base is None and parts == [(slice(0, len(rows)), True)]:
        return _onednn(rows, weight)
    out = torch.empty_like(rows) if out is None else out
    for part, is_onednn in parts:
        _multiply(rows[part], weight, None if base is None else base[part], out[part], is_onednn)
    return out


def add_outer(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left.T @ right` to the gradient of a weight."""
    for part, is_onednn in _parts(left):
        _multiply(left[part].T, right[part], total, total, is_onednn)


def _parts(rows: Tensor) -> list[tuple[slice, bool]]:
    """Return ranges of rows, and whether each is for oneDNN."""
    num_rows, width = rows.shape
    end = num_rows - num_rows % _ROUND_ROWS
    is_suited = rows.is_cpu and rows.dtype == torch.float32 and width >= _NARROWEST and end > 0
    if not (is_suited and torch.backends.mkldnn.enabled and has_onednn()):
        return [(slice(None), False)]
    parts = [(slice(part.start, min(part.stop, end)), True) for part in chunks(end, width, rows.device)]
    return parts if end == num_rows else [*parts, (slice(end, None), False)]


def _multiply(left: Tensor, right: Tensor, base: Tensor | None, out: Tensor, is_onednn: bool) -> None:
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


def _onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def has_onednn() -> bool:
    """The operator is one that torch keeps for its compiler, so it is tried before it is trusted."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    square = torch.arange(_NARROWEST**2, dtype=torch.float32, device="cpu").view(_NARROWEST, -1) % 7
    layouts = [(left, right) for left in (square, square.T) for right in (square, square.T)]
    try:
        return all(torch.equal(_onednn(left, right), left @ right) for left, right in layouts)
    except (AttributeError, RuntimeError):
        return False
