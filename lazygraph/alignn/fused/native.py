"""The gating in C++, for float32 on the CPU. It does in one pass over the edges what takes torch a dozen."""

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.alignn.fused import chunked
from lazygraph.alignn.fused.gating import Gating, Sums
from lazygraph.common.tracing import is_plain
from lazygraph.engine.choice import simd_level

# A row must be whole vectors. This is kWidthStep in gates.hpp.
WIDTH_STEP = 8
# The type of the forward sums. Rounded to float32, they hardly ever depend on the order of the edges. So
# atoms that are alike by symmetry keep equal features, and their rows repeat in every layer.
SUMS = torch.float64

blocks, curvature = chunked.blocks, chunked.curvature


def forward(gating: Gating, y: Tensor, sums: Sums) -> None:
    if _are_readable(gating, y):
        _cpu.gate_forward(_describe(gating), y.data_ptr(), _addresses(*sums), simd_level())
    else:
        chunked.forward(gating, y, sums)


def backward(gating: Gating, slopes: Sums, dnodes: Tensor, dnorm: Tensor | None) -> Tensor:
    if not _are_readable(gating, *slopes):
        return chunked.backward(gating, slopes, dnodes, dnorm)
    # Summing each block from zero keeps a sum over millions of edges accurate.
    of_block = gating.gain.new_zeros(2, len(gating.gain))
    _cpu.gate_backward(
        _describe(gating), _addresses(*slopes), dnodes.data_ptr(), of_block.data_ptr(), simd_level()
    )
    if dnorm is not None:
        dnorm += of_block
    return gating.product


def _are_readable(gating: Gating, *others: Tensor | None) -> bool:
    tensors = gating.edges.sources, gating.edges.targets, gating.product, gating.nodes, *others
    return all(tensor is None or is_plain(tensor) for tensor in tensors)


def _describe(gating: Gating) -> tuple[int, int, int, float, list[int]]:
    edges, *tensors, eps = gating
    return (
        len(edges),
        edges.num_nodes,
        len(gating.gain),
        eps,
        _addresses(edges.sources, edges.targets, *tensors),
    )


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
