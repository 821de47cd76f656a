"""The fixed bases in Triton: one launch that writes the output once, where torch makes a pass for each step.

A program writes a tile of whole rows. The formulas are with each basis. Their numbers come in `constants`,
because Triton would take Python floats as float32.
"""

import math
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from lazygraph.engine.tensors import ROUNDING, allocate, current_device

# Four values for each thread. With eight, the sine in float64 spills registers.
_TILE, _WARPS = 1024, 8

# Specializing would compile anew where the number of rows, or the address of the values, divides by 16.
_kernel = triton.jit(do_not_specialize=["values", "num_rows"])


@triton.jit
def _place(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The (ROWS, 1) rows and (1, COLUMNS) columns of this program's tile."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]


@_kernel
def gaussians(
    values: tl.tensor,
    constants: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _place(ROWS, COLUMNS)
    per_width, largest_exponent = tl.load(constants), tl.load(constants + 1)
    center = tl.load(constants + 2 + column, column < SIZE, other=0)
    scaled = (tl.load(values + row, row < num_rows, other=0) - center) * per_width
    tile = tl.where(scaled * scaled >= largest_exponent, 0, tl.exp(-scaled * scaled))  # which keeps a NaN
    tl.store(out + row * SIZE + column, tile, (row < num_rows) & (column < SIZE))


@_kernel
def bessels(
    values: tl.tensor,
    constants: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _place(ROWS, COLUMNS)
    scale, shortest = tl.load(constants), tl.load(constants + 1)
    frequency = tl.load(constants + 2 + column, column < SIZE, other=0)
    distance = tl.load(values + row, row < num_rows, other=1)
    distance = tl.where(distance < shortest, shortest, distance)  # a maximum would drop a NaN
    tile = tl.sin(distance * frequency) * (scale / distance)
    tl.store(out + row * SIZE + column, tile, (row < num_rows) & (column < SIZE))


@_kernel
def polynomials(
    values: tl.tensor,
    constants: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _place(ROWS, COLUMNS)
    x = tl.load(values + row, row < num_rows, other=0)
    before, current = tl.zeros_like(x), tl.zeros_like(x) + 1
    tile = tl.broadcast_to(current, (ROWS, COLUMNS))
    n = 0
    while n < SIZE - 1:
        following = tl.load(constants + 2 * n) * x * current - tl.load(constants + 2 * n + 1) * before
        before, current = current, following
        n += 1
        tile = tl.where(column == n, current, tile)
    tl.store(out + row * SIZE + column, tile, (row < num_rows) & (column < SIZE))


@_kernel
def harmonics(
    values: tl.tensor,
    constants: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _place(ROWS, COLUMNS)
    x = tl.load(values + 3 * row, row < num_rows, other=1)
    y = tl.load(values + 3 * row + 1, row < num_rows, other=1)
    z = tl.load(values + 3 * row + 2, row < num_rows, other=1)
    length = tl.sqrt(x * x + y * y + z * z)
    x, y, z = x / length, y / length, z / length
    real, imaginary = tl.zeros_like(x) + 1, tl.zeros_like(x)
    tile = tl.broadcast_to(imaginary, (ROWS, COLUMNS))
    step = 0
    m = 0
    while m * m < SIZE:
        before, current = tl.zeros_like(x), tl.zeros_like(x)
        n = m
        while n * n < SIZE:
            a, b = tl.load(constants + 3 * step), tl.load(constants + 3 * step + 1)
            following = tl.where(n == m, a, a * y * current - b * before)
            before, current = current, following
            scaled = tl.load(constants + 3 * step + 2) * current
            tile = tl.where(column == n * (n + 1) - m, scaled * imaginary, tile)
            tile = tl.where(column == n * (n + 1) + m, scaled * real, tile)
            n += 1
            step += 1
        real, imaginary = z * real - x * imaginary, z * imaginary + x * real
        m += 1
    tl.store(out + row * SIZE + column, tile, (row < num_rows) & (column < SIZE))


KERNELS = {"gaussians": gaussians, "bessels": bessels, "polynomials": polynomials, "harmonics": harmonics}


def tile_for(size: int) -> dict[str, int]:
    """Return the kernels' constant arguments for rows of `size` values."""
    columns = 2 ** math.ceil(math.log2(size))
    return {"SIZE": size, "ROWS": _TILE // columns, "COLUMNS": columns}


def launch(kernel: tuple[str, int, tuple[float, ...]], values: Tensor) -> Tensor:
    """Return (len(values), size), given the kernel's name, size and constants, and float32 or float64."""
    name, size, numbers = kernel
    num_rows, tile = values.shape[0], tile_for(size)
    out = allocate(num_rows, size, dtype=values.dtype, device=values.device)
    if num_rows > 0:
        constants = _upload(numbers, values.dtype, values.device)
        with current_device(values.device):
            grid = (math.ceil(num_rows / tile["ROWS"]),)
            KERNELS[name][grid](
                values.contiguous(), constants, out, num_rows, **tile, num_warps=_WARPS, **ROUNDING
            )
    return out


@cache  # Never evicted, because a launch on another stream may still be reading them.
def _upload(constants: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(constants or (0.0,), dtype=dtype, device=device)
