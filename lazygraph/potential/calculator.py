"""A model of the energy as a calculator of ASE."""

from collections.abc import Callable, Sequence

import numpy as np
from ase import Atoms
from ase.calculators import calculator

from lazygraph.builder import GraphBuilder
from lazygraph.graph import Graph
from lazygraph.labels import as_voigt
from lazygraph.potential.evaluation import Model, evaluate, has_volume


class Calculator(calculator.Calculator):
    """Gives ASE the energy, forces and stress of a model. It builds a new graph for every geometry.

    Args:
        model: from a `Graph` to its (B,) energies, in eV.
        build: a builder, whose transforms are left out, or any function from `Atoms` to a `Graph`.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Model, build: GraphBuilder | Callable[[Atoms], Graph]) -> None:
        super().__init__()
        if isinstance(build, GraphBuilder):
            build = build.without_transforms()
            build.defer_features = True
        self.model, self.build = model, build

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        self.results = {}  # A refusal must not leave those of the last geometry.
        graph, is_periodic = self.build(self.atoms), bool(self.atoms.pbc.any())
        graph.check()
        energy, forces, stress = evaluate(self.model, graph, stress=is_periodic)
        # A padded graph has one more structure, of one atom.
        self.results["energy"] = self.results["free_energy"] = energy[0].item()
        self.results["forces"] = forces[: len(self.atoms)].numpy(force=True).astype(float)
        if stress is None:
            self.results["stress"] = np.zeros(6)
        elif has_volume(graph)[0]:  # Else ASE says that there is none, as a zero would end a relaxation.
            self.results["stress"] = as_voigt(stress[0].numpy(force=True).astype(float))
