"""Lets autograd follow the values that a search wrote, twice, without computing them again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lazygraph.graph.core import Graph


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
    if graph.face_areas is not None and graph.vectors.requires_grad:
        graph.face_areas = None  # As constants they would give wrong forces.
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
