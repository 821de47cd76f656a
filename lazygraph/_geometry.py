"""Vectors, distances and cosines that autograd can follow, twice.

Nothing here is a matrix product, which autocast and TF32 would take down to their precision.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lazygraph.errors import StructureError

if TYPE_CHECKING:
    from lazygraph.graph import Graph


def times_matrix(rows: Tensor, matrices: Tensor) -> Tensor:
    """Return `rows @ matrices` for (..., 3) and (..., 3, 3)."""
    x, y, z = rows.unsqueeze(-1).unbind(-2)
    a, b, c = matrices.unbind(-2)
    return x * a + y * b + z * c


def attach_gradients(graph: Graph) -> None:
    """Tie the values that the search wrote to `positions` and `cell`, without recomputing them."""
    (centres, neighbors), shifts, batch = graph.edge_index, graph.shifts, graph.batch

    def pull_vectors(gradient: Tensor, positions: Tensor, cell: Tensor) -> tuple[Tensor, Tensor | None]:
        on_atoms = positions.new_zeros(positions.shape).index_add(0, neighbors, gradient)
        on_atoms = on_atoms.index_add(0, centres, gradient, alpha=-1)
        if not cell.requires_grad:
            return on_atoms, None
        outer = shifts.unsqueeze(2) * gradient.unsqueeze(1)
        return on_atoms, cell.new_zeros(cell.shape).index_add(0, batch.index_select(0, centres), outer)

    def pull_distances(gradient: Tensor, vectors: Tensor) -> tuple[Tensor]:
        return (vectors * (gradient / torch.linalg.vector_norm(vectors, dim=1)).unsqueeze(1),)

    graph.vectors = _Known.apply([graph.vectors], pull_vectors, graph.positions, graph.cell)
    graph.distances = _Known.apply([graph.distances], pull_distances, graph.vectors)
    if graph.triplet_index is None:
        return
    first, second = graph.triplet_index

    def pull_cosines(gradient: Tensor, directions: Tensor) -> tuple[Tensor]:
        weights, total = -gradient.unsqueeze(1), directions.new_zeros(directions.shape)
        total = total.index_add(0, first, weights * directions.index_select(0, second))
        return (total.index_add(0, second, weights * directions.index_select(0, first)),)

    graph.cosines = _Known.apply([graph.cosines], pull_cosines, graph.vectors / graph.distances.unsqueeze(1))


class _Known(torch.autograd.Function):
    """A function of `inputs` whose value is at hand. `pull` is its backward pass, in differentiable torch."""

    @staticmethod
    def forward(ctx: Any, value: list[Tensor], pull: Callable[..., Any], *inputs: Tensor) -> Tensor:
        ctx.pull = pull
        ctx.save_for_backward(*inputs)
        return value[0]  # Outside a list it would count as an input, and come back as a read-only view.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.pull(gradient, *ctx.saved_tensors)


def recompute(graph: Graph, positions: Tensor, cell: Tensor, strain: Tensor | None) -> dict[str, Tensor]:
    """Return the geometry of the graph's edges and triplets, in the precision of the finest input."""
    _check("positions", positions, graph.positions.shape)
    _check("cell", cell, graph.cell.shape)
    dtype = torch.promote_types(graph.vectors.dtype, torch.promote_types(positions.dtype, cell.dtype))
    positions, cell = positions.to(graph.device, dtype), cell.to(graph.device, dtype)
    if graph._verdict is not None:
        # A product, so that the derivatives of a padded graph that does not fit are NaN too.
        soundness = torch.where(graph._verdict[0] == 0, 1.0, torch.nan)
        positions, cell = positions * soundness, cell * soundness
    if strain is not None:
        _check("strain", strain, cell.shape, (3, 3))
        strain = strain.to(graph.device, dtype).expand_as(cell)
        positions = positions + times_matrix(positions, strain.index_select(0, graph.batch))
        cell = cell + times_matrix(cell, strain.unsqueeze(1))

    centres, neighbors = graph.edge_index
    offsets = times_matrix(graph.shifts.to(dtype), cell.index_select(0, graph.batch.index_select(0, centres)))
    vectors = (positions.index_select(0, neighbors) - positions.index_select(0, centres)) + offsets
    distances = torch.linalg.vector_norm(vectors, dim=1)
    fields = {"positions": positions, "cell": cell, "vectors": vectors, "distances": distances}
    if graph.triplet_index is not None:
        first, second = graph.triplet_index
        # By component, as torch gathers single numbers much faster than rows of three.
        directions = (vectors / distances.unsqueeze(1)).T.contiguous()
        x, y, z = (part.index_select(0, first) * part.index_select(0, second) for part in directions)
        cosines = -(x + y + z)
        # Only rounding passes ±1. Clamping the value alone keeps the curvature at straight angles.
        fields["cosines"] = cosines + (cosines.clamp(-1, 1) - cosines).detach()
    return fields


def _check(name: str, values: object, *shapes: tuple[int, ...]) -> None:
    if not isinstance(values, Tensor) or values.shape not in shapes:
        wanted = " or ".join(str(tuple(shape)) for shape in shapes)
        found = f"a {type(values).__name__} of shape {tuple(getattr(values, 'shape', ()))}"
        raise StructureError(f"{name} is {found}, but this graph needs a tensor of shape {wanted}.")
    if values.dtype not in (torch.float32, torch.float64):
        raise StructureError(
            f"{name} is in {values.dtype}, which is too coarse for geometry. Pass float32 or float64, "
            "or build in float32 and run the model under autocast."
        )
