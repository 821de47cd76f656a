"""Vectors, distances and cosines that autograd can follow, twice.

Nothing here is a matrix product, which autocast and TF32 would take down to their precision.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lazygraph.errors import StructureError


def times_matrix(rows: Tensor, matrices: Tensor) -> Tensor:
    """Return `rows @ matrices` for (..., 3) and (..., 3, 3)."""
    x, y, z = rows.unsqueeze(-1).unbind(-2)
    a, b, c = matrices.unbind(-2)
    return x * a + y * b + z * c


def poison(values: Tensor, verdict: Tensor) -> Tensor:
    """Return the values, or NaN if a padded graph is not sound. As a product, it reaches derivatives too."""
    return values * torch.where(verdict[0] == 0, 1.0, torch.nan)


def recompute(
    graph: Mapping[str, Any], positions: Tensor, cell: Tensor, strain: Tensor | None
) -> dict[str, Tensor]:
    """Return the geometry of edges and triplets, given a graph's fields, in the finest input's precision."""
    _check("positions", positions, graph["positions"].shape)
    _check("cell", cell, graph["cell"].shape)
    batch = graph["batch"]
    dtype = torch.promote_types(graph["vectors"].dtype, torch.promote_types(positions.dtype, cell.dtype))
    positions, cell = positions.to(batch.device, dtype), cell.to(batch.device, dtype)
    if (verdict := graph.get("_verdict")) is not None:
        positions, cell = poison(positions, verdict), poison(cell, verdict)
    if strain is not None:
        _check("strain", strain, cell.shape, (3, 3))
        strain = strain.to(batch.device, dtype).expand_as(cell)
        positions = positions + times_matrix(positions, strain.index_select(0, batch))
        cell = cell + times_matrix(cell, strain.unsqueeze(1))

    vectors = vectors_of(positions, cell, batch, graph["edge_index"], graph["shifts"])
    distances = torch.linalg.vector_norm(vectors, dim=1)
    fields = {"positions": positions, "cell": cell, "vectors": vectors, "distances": distances}
    if (triplet_index := graph.get("triplet_index")) is not None:
        fields["cosines"] = cosines_of(vectors, distances, triplet_index)
    return fields


def vectors_of(positions: Tensor, cell: Tensor, batch: Tensor, edge_index: Tensor, shifts: Tensor) -> Tensor:
    centres, neighbors = edge_index
    offsets = times_matrix(shifts.to(cell.dtype), cell.index_select(0, batch.index_select(0, centres)))
    return (positions.index_select(0, neighbors) - positions.index_select(0, centres)) + offsets


def cosines_of(vectors: Tensor, distances: Tensor, triplet_index: Tensor) -> Tensor:
    first, second = triplet_index
    # By component, as torch gathers single numbers much faster than rows of three.
    directions = (vectors / distances.unsqueeze(1)).T.contiguous()
    x, y, z = (part.index_select(0, first) * part.index_select(0, second) for part in directions)
    cosines = -(x + y + z)
    # Only rounding passes ±1. Clamping the value alone keeps the curvature at straight angles.
    return cosines + (cosines.clamp(-1, 1) - cosines).detach()


def _check(name: str, values: object, *shapes: tuple[int, ...]) -> None:
    # Comparing (3, 3) with (B, 3, 3) would make a tracer assume that B is not 3.
    if not isinstance(values, Tensor) or values.shape not in [s for s in shapes if len(s) == values.dim()]:
        wanted = " or ".join(str(tuple(shape)) for shape in shapes)
        found = f"a {type(values).__name__} of shape {tuple(getattr(values, 'shape', ()))}"
        raise StructureError(f"{name} is {found}, but this graph needs a tensor of shape {wanted}.")
    if values.dtype not in (torch.float32, torch.float64):
        raise StructureError(
            f"{name} is in {values.dtype}, which is too coarse for geometry. Pass float32 or float64, "
            "or build in float32 and run the model under autocast."
        )
