"""Forces and stresses, as the derivatives of a model's energies."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lazygraph.graph import Graph

Model = Callable[[Graph], Tensor]

# Of the product of a cell's lengths. Float32 cannot tell a smaller volume from that of a flat cell.
_FLAT = 1e-6
# An energy without a gradient must stay the same under this strain, to this relative tolerance.
_PROBING_STRAIN, _ROUNDING = -0.05, 1e-6


class Evaluation(NamedTuple):
    """(B,) in eV, (N, 3) in eV/Å, and (B, 3, 3) in eV/Å³ with tension positive, or None if not asked for."""

    energy: Tensor
    forces: Tensor
    stress: Tensor | None


def evaluate(model: Model, graph: Graph, *, stress: bool = False, create_graph: bool = False) -> Evaluation:
    """Return the energies, forces and stresses of a batch. It works under `no_grad` and `inference_mode` too.

    Args:
        model: from a `Graph` to its (B,) energies, in eV.
        graph: is left unchanged. The model sees it after `with_geometry`.
        stress: also differentiate by a symmetric strain, and divide by the cell's volume. A structure without
            a periodic axis, or whose cell has no volume, gets zero.
        create_graph: keeps the results differentiable, to train on them. Otherwise they are detached.
    """
    with torch.inference_mode(False), torch.enable_grad():
        # Autograd cannot save a tensor that was made in inference mode.
        graph = graph._map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
        moves = torch.zeros_like(graph.positions, requires_grad=True)
        strain = torch.zeros_like(graph.cell, requires_grad=True) if stress else None
        energy = model(graph.with_geometry(graph.positions + moves, strain=strain))
        _check_energy(energy, graph)
        inputs = [moves] if strain is None else [moves, strain]
        found = _differentiate(energy, inputs, create_graph)
        if found[0] is None:
            _check_constant(model, graph, energy)
        slopes = [
            torch.zeros_like(each) if slope is None else slope
            for each, slope in zip(inputs, found, strict=True)
        ]
        stresses = _per_volume(slopes[1], graph) if stress else None
        if create_graph:
            return Evaluation(energy, -slopes[0], stresses)
        return Evaluation(energy.detach(), -slopes[0], None if stresses is None else stresses.detach())


def has_volume(graph: Graph) -> Tensor:
    """Return (B,) bool, true where a stress is defined. A molecule's box does not count."""
    spans_space = _volumes(graph.cell) > _FLAT * torch.linalg.vector_norm(graph.cell, dim=2).prod(1)
    return graph.pbc.all(1) | (graph.pbc.any(1) & spans_space)


def _check_energy(energy: object, graph: Graph) -> None:
    if not isinstance(energy, Tensor) or energy.shape != graph.cell.shape[:1]:
        raise ValueError(
            f"The model returned a {type(energy).__name__} of shape {tuple(getattr(energy, 'shape', ()))}, "
            f"but must return a tensor of shape ({graph.num_structures},): one energy for each structure."
        )


def _differentiate(energy: Tensor, inputs: list[Tensor], create_graph: bool) -> Sequence[Tensor | None]:
    """Return the gradient in each input, or None where autograd does not lead to it."""
    if not energy.requires_grad:
        return [None] * len(inputs)
    return torch.autograd.grad(energy.sum(), inputs, create_graph=create_graph, allow_unused=True)


def _check_constant(model: Model, graph: Graph, energy: Tensor) -> None:
    """Raise if an energy without a gradient depends on the geometry. Forces of zero would then be wrong."""
    strain = _PROBING_STRAIN * torch.eye(3, dtype=graph.cell.dtype, device=graph.device)
    squeezed = model(graph.with_geometry(strain=strain))
    if not torch.allclose(squeezed, energy, rtol=_ROUNDING, atol=0, equal_nan=True):
        raise ValueError(
            "The model's energy changes as the atoms move, but has no gradient, so it gives no forces. "
            "Remove any no_grad, inference_mode or detach from the model."
        )


def _per_volume(slopes: Tensor, graph: Graph) -> Tensor:
    is_defined = has_volume(graph)
    # Dividing by zero anywhere would leave NaN in the gradients of the loss.
    scale = is_defined / _volumes(graph.cell).masked_fill(~is_defined, 1)
    return (slopes + slopes.mT) * (scale / 2)[:, None, None]


def _volumes(cell: Tensor) -> Tensor:
    """Unlike `det`, the triple product is differentiable on a flat cell."""
    a, b, c = cell.unbind(1)
    return (a * (b.roll(-1, 1) * c.roll(1, 1) - b.roll(1, 1) * c.roll(-1, 1))).sum(1).abs()
