"""The ASE calculator of a `Predictor`."""

from collections.abc import Callable, Sequence
from typing import Any

from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes

from lazygraph.labels import as_voigt
from lazygraph.structures import Structures


class ForceField(Calculator):
    """`label` returns a structure with its "energy", its "forces" and any "stress"."""

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012 - ASE's type

    def __init__(self, label: Callable[[Structures], Structures]) -> None:
        super().__init__()
        self._label = label

    def calculate(
        self, atoms: Atoms | None = None, properties: Any = None, system_changes: Sequence[str] = all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        labelled = self._label(Structures.from_objects(self.atoms))
        energy, forces = labelled.properties["energy"].item(), labelled.atom_properties["forces"].numpy()
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}
        if "stress" in labelled.properties and self.atoms.cell.rank == 3:
            self.results["stress"] = as_voigt(labelled.properties["stress"][0].numpy())
