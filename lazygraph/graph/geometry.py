"""Vectors, distances and cosines that autograd can follow, twice.

Nothing here is a matrix product, which autocast and TF32 would take down to their precision.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lazygraph.errors import StructureError


def times_matrix(rows: Tensor, matrices: Tensor) -> Tensor:
    """Return `rows @ matrices` for (..., 3) and (..., 3, 3)."""
    x, y, z = rows.unsqueeze(-1).unbind(-2)
    a, b, c = matrices.unbind(-2)
    return x * a + y * b + z * c


def nan_if_refused(values: Tensor, status: Tensor) -> Tensor:
    """Return the values, or NaN if a padded graph was refused. As a product, it reaches derivatives too."""
    return values * torch.where(status[0] == 0, 1.0, torch.nan)


def recompute(
    graph: Mapping[str, Any], positions: Tensor, cell: Tensor, strain: Tensor | None
) -> dict[str, Tensor]:
    """Return the geometry of edges and triplets, given a graph's fields, in the finest input's precision."""
    _check_input("positions", positions, graph["positions"].shape)
    _check_input("cell", cell, graph["cell"].shape)
    batch = graph["batch"]
    dtype = torch.promote_types(graph["vectors"].dtype, torch.promote_types(positions.dtype, cell.dtype))
    positions, cell = positions.to(batch.device, dtype), cell.to(batch.device, dtype)
    status = graph.get("_status")
    if status is not None:
        positions, cell = nan_if_refused(positions, status), nan_if_refused(cell, status)
    if strain is not None:
        _check_input("strain", strain, cell.shape, (3, 3))
        strain = strain.to(batch.device, dtype).expand_as(cell)
        positions = positions + times_matrix(positions, strain.index_select(0, batch))
        cell = cell + times_matrix(cell, strain.unsqueeze(1))

    vectors = vectors_of(positions, cell, batch, graph["edge_index"], graph["shifts"])
    distances = torch.linalg.vector_norm(vectors, dim=1)
    fields = {"positions": positions, "cell": cell, "vectors": vectors, "distances": distances}
    triplet_index = graph.get("triplet_index")
    if triplet_index is not None:
        fields["cosines"] = cosines_of(vectors, distances, triplet_index)
    return fields


def vectors_of(positions: Tensor, cell: Tensor, batch: Tensor, edge_index: Tensor, shifts: Tensor) -> Tensor:
    """Return the (E, 3) vectors `positions[j] + shifts @ cell - positions[i]`."""
    centres, neighbors = edge_index
    offsets = times_matrix(shifts.to(cell.dtype), cell.index_select(0, batch.index_select(0, centres)))
    return (positions.index_select(0, neighbors) - positions.index_select(0, centres)) + offsets


def cosines_of(vectors: Tensor, distances: Tensor, triplet_index: Tensor) -> Tensor:
    """Return the (T,) cosines of the angles at the middle atoms."""
    first, second = triplet_index
    # By component, as torch gathers single numbers much faster than rows of three.
    directions = (vectors / distances.unsqueeze(1)).T.contiguous()
    x, y, z = (part.index_select(0, first) * part.index_select(0, second) for part in directions)
    cosines = -(x + y + z)
    # Only rounding passes ±1. Clamping the value alone keeps the curvature at straight angles.
    return cosines + (cosines.clamp(-1, 1) - cosines).detach()


def _check_input(name: str, values: object, *shapes: tuple[int, ...]) -> None:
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


def attach_gradients(graph: Mapping[str, Any]) -> dict[str, Tensor | None]:
    """Return the geometry that a search wrote, tied to `positions` and `cell` without recomputing it."""
    centres, neighbors = graph["edge_index"]
    shifts, batch = graph["shifts"], graph["batch"]

    def vectors_backward(gradient: Tensor, positions: Tensor, cell: Tensor) -> tuple[Tensor, Tensor | None]:
        on_atoms = positions.new_zeros(positions.shape).index_add(0, neighbors, gradient)
        on_atoms = on_atoms.index_add(0, centres, gradient, alpha=-1)
        if not cell.requires_grad:
            return on_atoms, None
        outer = shifts.unsqueeze(2) * gradient.unsqueeze(1)
        return on_atoms, cell.new_zeros(cell.shape).index_add(0, batch.index_select(0, centres), outer)

    def distances_backward(gradient: Tensor, vectors: Tensor) -> tuple[Tensor]:
        return (vectors * (gradient / torch.linalg.vector_norm(vectors, dim=1)).unsqueeze(1),)

    vectors = _Precomputed.apply([graph["vectors"]], vectors_backward, graph["positions"], graph["cell"])
    distances = _Precomputed.apply([graph["distances"]], distances_backward, vectors)
    fields = {"vectors": vectors, "distances": distances}
    if graph.get("face_areas") is not None and vectors.requires_grad:
        fields["face_areas"] = None  # As constants they would give wrong forces.
    if graph.get("triplet_index") is None:
        return fields
    first, second = graph["triplet_index"]

    def cosines_backward(gradient: Tensor, directions: Tensor) -> tuple[Tensor]:
        weights, total = -gradient.unsqueeze(1), directions.new_zeros(directions.shape)
        total = total.index_add(0, first, weights * directions.index_select(0, second))
        return (total.index_add(0, second, weights * directions.index_select(0, first)),)

    directions = vectors / distances.unsqueeze(1)
    fields["cosines"] = _Precomputed.apply([graph["cosines"]], cosines_backward, directions)
    return fields


class _Precomputed(torch.autograd.Function):
    """A function of `inputs` whose value is at hand. Its backward pass is given, in differentiable torch."""

    @staticmethod
    def forward(ctx: Any, value: list[Tensor], backward: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.given_backward = backward
        ctx.save_for_backward(*inputs)
        return value[0]  # Outside a list it would count as an input, and come back as a read-only view.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.given_backward(gradient, *ctx.saved_tensors)
