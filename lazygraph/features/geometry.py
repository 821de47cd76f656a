"""Features that are plain functions of a graph."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from lazygraph.features._expansion import field_of
from lazygraph.graph import Graph

# The cosine of a straight angle misses ±1 by up to this many epsilons.
_ROUNDING = 4


def unit_vectors(graph: Graph) -> Tensor:
    """Return (E, 3), from centre to neighbor."""
    return graph.vectors / graph.distances.unsqueeze(1)


def angles(source: Graph | Tensor) -> Tensor:
    """Return a graph's (T,) angles, or those of a tensor of cosines, in radians.

    An angle has a kink at 0 and at π. Where rounding cannot tell it from those (1e-3 in float32, 4e-8 in
    float64) it is exactly 0 or π, and its derivatives are zero.
    """
    given = source if isinstance(source, Tensor) else field_of(source, "cosines")
    cosines = given.to(torch.promote_types(given.dtype, torch.float32))
    is_straight = cosines.abs() >= 1 - _ROUNDING * torch.finfo(cosines.dtype).eps
    # The arccosine must never see ±1: autograd would multiply its infinite slope by zero.
    bent = torch.acos(cosines.masked_fill(is_straight, 0))
    return torch.where(is_straight, torch.acos(cosines.detach().sign()), bent).to(given.dtype)


def coordination_numbers(graph: Graph, envelope: Callable[[Graph], Tensor] | None = None) -> Tensor:
    """Return (N,) floats: each atom's number of edges, or the smooth sum of `envelope` over them."""
    weights = torch.ones_like(graph.distances) if envelope is None else envelope(graph)
    centres = graph.edge_index[0]
    # In half precision a sum stops growing after a few hundred.
    dtype = torch.promote_types(weights.dtype, torch.float32)
    totals = torch.zeros(graph.numbers.shape[0], dtype=dtype, device=graph.device)
    if envelope is not None and totals.is_cuda:
        # There index_add sums in no fixed order, which would change the last bit from run to run.
        return totals.index_put((centres,), weights.to(dtype), accumulate=True).to(weights.dtype)
    return totals.index_add(0, centres, weights.to(dtype)).to(weights.dtype)
