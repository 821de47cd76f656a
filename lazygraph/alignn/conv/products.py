"""Products of many rows with a small matrix: in chunks, and with the faster library.

On a CPU `torch.mm` calls MKL, which leaves AVX-512 unused on AMD's processors, and is then half as fast as
oneDNN. oneDNN generates code for each shape that it meets, so it is given a few round numbers of rows only.
"""

from functools import cache

import torch
from torch import Tensor

from lazygraph.alignn.conv.autograd import wide

# Numbers in a chunk. On a CPU its temporaries should stay in cache. On a GPU it must outlast its launches.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24
# Narrower products take too little time for the library to matter.
_NARROWEST = 64
_ROUND_ROWS = 64


def chunks(num_rows: int, width: int, device: torch.device) -> list[slice]:
    """Return ranges of rows. No rows give one range too, and so empty outputs and zero gradients."""
    step = max(1, (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) >> (width - 1).bit_length())
    return [slice(start, start + step) for start in range(0, max(num_rows, 1), step)]


def multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `rows @ matrix + bias`."""
    parts = _onednn_parts(rows, min(matrix.shape))
    if not parts:
        return rows @ matrix if bias is None else torch.addmm(bias, rows, matrix)
    if len(parts) == 1 and parts[0][1]:
        return _onednn(rows, matrix, bias)
    out = rows.new_empty(len(rows), matrix.shape[1])
    return multiply_into(out, rows, matrix, None if bias is None else bias.expand_as(out))


def multiply_into(out: Tensor, rows: Tensor, matrix: Tensor, base: Tensor | None = None) -> Tensor:
    """Fill `out` with `base + rows @ matrix`, and return it. It may be of a wider type than the factors."""
    for part, is_onednn in _onednn_parts(rows, min(matrix.shape)) or [(slice(None), False)]:
        _multiply(out[part], rows[part], matrix, None if base is None else base[part], is_onednn)
    return out


def add_outer(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Add `left.T @ right` to the gradient of a matrix, which None starts, and return that."""
    out = left.new_empty(left.shape[1], right.shape[1], dtype=wide(left.dtype)) if total is None else total
    for part, is_onednn in _onednn_parts(left, min(out.shape)) or [(slice(None), False)]:
        _multiply(out, left[part].T, right[part], total, is_onednn)
        total = out
    return out


def _onednn_parts(rows: Tensor, width: int) -> list[tuple[slice, bool]]:
    """Return ranges of rows and whether each is for oneDNN, or nothing if none is."""
    end = len(rows) - len(rows) % _ROUND_ROWS
    is_suited = rows.is_cpu and rows.dtype == torch.float32 and width >= _NARROWEST and end > 0
    if not (is_suited and torch.backends.mkldnn.enabled and has_onednn()):
        return []
    parts = [(slice(part.start, min(part.stop, end)), True) for part in chunks(end, width, rows.device)]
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
    """Tell whether oneDNN is the faster. Torch keeps the operator for its compiler, so it is tried first."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    square = torch.arange(_NARROWEST**2, dtype=torch.float32, device="cpu").view(_NARROWEST, -1) % 7
    layouts = [(left, right) for left in (square, square.T) for right in (square, square.T)]
    try:
        return all(torch.equal(_onednn(a, b, square[1]), a @ b + square[1]) for a, b in layouts)
    except (AttributeError, RuntimeError):
        return False
