"""Formulas that treat each row alone, run a chunk of rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazygraph.alignn.fused.operators import Formula, Operator, Tensors, differentiate
from lazygraph.alignn.fused.precision import autocast, autocast_dtype, wide

# Numbers in a chunk. On a CPU its temporaries should stay in cache. On a GPU it must outlast its launches.
CPU_CHUNK, GPU_CHUNK = 2**18, 2**24


def chunks(num_rows: int, width: int, device: torch.device) -> list[slice]:
    """There is always one, so that no rows give what torch gives: empty outputs and zero gradients."""
    step = max(1, (CPU_CHUNK if device.type == "cpu" else GPU_CHUNK) >> (width - 1).bit_length())
    return [slice(start, start + step) for start in range(0, max(num_rows, 1), step)]


def map_rows(formula: Formula, rows: Sequence[Tensor], parameters: Sequence[Tensor], width: int) -> Tensor:
    """Return the one output of `formula(*rows, *parameters)`, which has `width` columns."""
    dtype = autocast_dtype(parameters[0])

    def as_first_run(*inputs: Tensor) -> Tensors:
        with autocast(inputs[-1], dtype):
            return formula(*inputs)

    splits = [True] * len(rows) + [False] * len(parameters)
    return _Rowwise(as_first_run, splits, [True], width)(*rows, *parameters)[0]


class _Rowwise(Operator):
    """`splits` marks the inputs that have rows, and `joins` the outputs. Other outputs are sums over rows."""

    def __init__(self, formula: Formula, splits: list[bool], joins: list[bool], width: int) -> None:
        super().__init__(formula)
        self.splits, self.joins, self.width = splits, joins, width

    def run(self, *inputs: Any) -> Tensors:
        num_rows = len(inputs[0])
        blocks = chunks(num_rows, self.width, inputs[0].device)
        if len(blocks) == 1:
            return self.formula(*inputs)
        outputs: dict[int, Tensor] = {}
        for rows in blocks:
            chunk = (
                tensor[rows] if is_split and tensor is not None else tensor
                for tensor, is_split in zip(inputs, self.splits, strict=True)
            )
            for place, part in enumerate(self.formula(*chunk)):
                if part is None:
                    continue
                if not self.joins[place]:
                    outputs[place] = part.to(wide(part.dtype)) + outputs.get(place, 0)
                    continue
                if place not in outputs:
                    outputs[place] = part.new_empty(num_rows, *part.shape[1:])
                outputs[place][rows] = part
        return [outputs.get(place) for place in range(len(self.joins))]

    def derivative(self, wanted: Sequence[bool], slopes: Tensors) -> Operator:
        return _Rowwise(
            differentiate(self.formula, wanted), self.splits + self.joins, self.splits, self.width
        )
