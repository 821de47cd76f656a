"""Features that are plain functions of a graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from lazygraph.features.expansion import Source, field_of
from lazygraph.graph import Graph


def unit_vectors(graph: Graph) -> Tensor:
    """Return (E, 3), from centre to neighbor."""
    return graph.vectors / graph.distances.unsqueeze(1)


def angles(source: Source) -> Tensor:
    """Return a graph's (T,) angles, or those of a tensor of cosines, in radians.

    An angle has a kink at 0 and at π. Where rounding cannot tell it from those (1e-3 in float32, 4e-8 in
    float64) it is exactly 0 or π, and its derivatives are zero. So the Hessian of a function of it misses
    the straight angles' share, even if that function is smooth. For force constants, use `graph.cosines`.
    """
    given = source if isinstance(source, Tensor) else field_of(source, "cosines")
    cosines = given.to(torch.promote_types(given.dtype, torch.float32))
    straight = is_straight(cosines)
    # The arccosine must never see ±1: autograd would multiply its infinite slope by zero.
    bent = torch.acos(cosines.masked_fill(straight, 0))
    return torch.where(straight, torch.acos(cosines.detach().sign()), bent).to(given.dtype)


def is_straight(cosines: Tensor) -> Tensor:
    """Return where a cosine is within four epsilons of ±1, by which that of a straight angle may miss."""
    epsilon = 2.0**-52 if cosines.dtype == torch.float64 else 2.0**-23  # TorchScript has no finfo.
    return cosines.abs() >= 1 - 4 * epsilon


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
