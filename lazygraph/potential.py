"""Forces, stresses and an ASE calculator, for any function from a `Graph` to its energies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.builder import GraphBuilder
from lazygraph.graph import Graph
from lazygraph.labels import as_voigt

if TYPE_CHECKING:
    from ase import Atoms

__all__ = ["Calculator", "evaluate"]  # noqa: F822 - `__getattr__` gives the first

Model = Callable[[Graph], Tensor]

# A cell is flat if its volume is below this share of the product of its lengths: the resolution of float32.
_FLAT = 1e-6
# An energy without a gradient must stay the same under this strain, to this relative tolerance.
_PROBING_STRAIN = -0.05
_ROUNDING = 1e-6


class Evaluation(NamedTuple):
    """The results for a batch of B structures with N atoms.

    Attributes:
        energy: (B,) in eV.
        forces: (N, 3) in eV/Å.
        stress: (B, 3, 3) in eV/Å³ with tension positive, or None if not asked for.
    """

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
        displacements = torch.zeros_like(graph.positions, requires_grad=True)
        strain = torch.zeros_like(graph.cell, requires_grad=True) if stress else None
        energy = model(graph.with_geometry(graph.positions + displacements, strain=strain))
        _check_energy(energy, graph)
        position_grad, strain_grad = _gradients(energy, displacements, strain, create_graph)
        if position_grad is None:
            _check_constant(model, graph, energy)
            position_grad = torch.zeros_like(displacements)
        stresses = _stress_from(strain_grad, graph) if stress else None
        if create_graph:
            return Evaluation(energy, -position_grad, stresses)
        return Evaluation(energy.detach(), -position_grad, None if stresses is None else stresses.detach())


def _check_energy(energy: object, graph: Graph) -> None:
    if not isinstance(energy, Tensor) or energy.shape != graph.cell.shape[:1]:
        raise ValueError(
            f"The model returned a {type(energy).__name__} of shape {tuple(getattr(energy, 'shape', ()))}, "
            f"but must return a tensor of shape ({graph.num_structures},): one energy for each structure."
        )


def _gradients(
    energy: Tensor, displacements: Tensor, strain: Tensor | None, create_graph: bool
) -> tuple[Tensor | None, Tensor | None]:
    """Return the energy's gradients by displacements and strain. One that autograd does not reach is None."""
    if not energy.requires_grad:
        return None, None
    inputs = [displacements] if strain is None else [displacements, strain]
    grads = torch.autograd.grad(energy.sum(), inputs, create_graph=create_graph, allow_unused=True)
    return grads[0], None if strain is None else grads[1]


def _check_constant(model: Model, graph: Graph, energy: Tensor) -> None:
    """Raise if an energy without a gradient depends on the geometry. Forces of zero would then be wrong."""
    strain = _PROBING_STRAIN * torch.eye(3, dtype=graph.cell.dtype, device=graph.device)
    squeezed = model(graph.with_geometry(strain=strain))
    if not torch.allclose(squeezed, energy, rtol=_ROUNDING, atol=0, equal_nan=True):
        raise ValueError(
            "The model's energy changes as the atoms move, but has no gradient, so it gives no forces. "
            "Remove any no_grad, inference_mode or detach from the model."
        )


def _stress_from(strain_grad: Tensor | None, graph: Graph) -> Tensor:
    """Return the symmetric part of the gradient over the volume, and zero where there is no volume."""
    if strain_grad is None:
        strain_grad = torch.zeros_like(graph.cell)
    has_volume = _has_volume(graph)
    # Dividing by zero anywhere would leave NaN in the gradients of the loss.
    scale = has_volume / _volumes(graph.cell).masked_fill(~has_volume, 1)
    return (strain_grad + strain_grad.mT) * (scale / 2)[:, None, None]


def _has_volume(graph: Graph) -> Tensor:
    """Return (B,) bool, true where a stress is defined. A molecule's box does not count."""
    spans_space = _volumes(graph.cell) > _FLAT * torch.linalg.vector_norm(graph.cell, dim=2).prod(1)
    return graph.pbc.all(1) | (graph.pbc.any(1) & spans_space)


def _volumes(cell: Tensor) -> Tensor:
    """Return (B,) volumes as triple products, which unlike `det` are differentiable on a flat cell."""
    a, b, c = cell.unbind(1)
    b_cross_c = b.roll(-1, 1) * c.roll(1, 1) - b.roll(1, 1) * c.roll(-1, 1)
    return (a * b_cross_c).sum(1).abs()


def _evaluate_atoms(model: Model, build: Callable[[Atoms], Graph], atoms: Atoms) -> Evaluation:
    """Evaluate one structure. A molecule has a stress of zero, and a flat periodic cell has none."""
    graph = build(atoms)
    graph.check()
    is_periodic = bool(atoms.pbc.any())
    energy, forces, stress = evaluate(model, graph, stress=is_periodic)
    if not is_periodic:
        stress = torch.zeros(1, 3, 3)
    elif not _has_volume(graph)[0]:
        stress = None  # A zero would end a relaxation.
    return Evaluation(energy, forces, stress)


def __getattr__(name: str) -> Any:
    """Define `Calculator` when it is first named. Only it needs ASE, which is slow to import."""
    if name != "Calculator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _define_calculator()


@cache
def _define_calculator() -> type:
    from ase.calculators import calculator

    class Calculator(calculator.Calculator):
        """Gives ASE the energy, forces and stress of a model. It builds a new graph for every geometry.

        Args:
            model: from a `Graph` to its (B,) energies, in eV.
            build: a builder, whose transforms are left out, or any function from `Atoms` to a `Graph`.
        """

        __qualname__ = "Calculator"  # the name under which pickle finds it
        implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012 - ASE's type

        def __init__(self, model: Model, build: GraphBuilder | Callable[[Atoms], Graph]) -> None:
            super().__init__()
            if isinstance(build, GraphBuilder):
                build = build.without_transforms()
                build.defer_features = True
            self._evaluate: Callable[[Atoms], Evaluation] = partial(_evaluate_atoms, model, build)

        @classmethod
        def _from_function(cls, evaluate_atoms: Callable[[Atoms], Evaluation]) -> Calculator:
            """Return the calculator of a model that gives its own forces, as a `Predictor` does."""
            self = cls.__new__(cls)
            calculator.Calculator.__init__(self)
            self._evaluate = evaluate_atoms
            return self

        def calculate(
            self,
            atoms: Atoms | None = None,
            properties: Sequence[str] = ("energy",),
            system_changes: Sequence[str] = calculator.all_changes,
        ) -> None:
            super().calculate(atoms, properties, system_changes)
            assert self.atoms is not None
            self.results = {}  # A refusal must not leave those of the last geometry.
            energy, forces, stress = self._evaluate(self.atoms)
            # A padded graph has one more structure, of one atom.
            self.results["energy"] = self.results["free_energy"] = energy[0].item()
            self.results["forces"] = forces[: len(self.atoms)].numpy(force=True).astype(float)
            if stress is not None:
                self.results["stress"] = as_voigt(stress[0].numpy(force=True).astype(float))

    return Calculator
