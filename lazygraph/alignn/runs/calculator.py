"""The ASE calculator of a `Predictor`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from ase.stress import full_3x3_to_voigt_6_stress

from lazygraph.alignn.collate import Collate
from lazygraph.alignn.runs.inference import inputs_of, run_batch
from lazygraph.alignn.runs.network import Network
from lazygraph.structures import Structures

if TYPE_CHECKING:
    from lazygraph.alignn.runs.predictor import Predictor


class ForceField(Calculator):
    implemented_properties: ClassVar[list[str]] = ["energy", "free_energy", "forces", "stress"]  # type: ignore[misc]

    def __init__(self, predictor: Predictor, network: Network, collate: Collate) -> None:
        super().__init__()
        self._predictor, self._network, self._collate = predictor, network, collate

    def calculate(
        self, atoms: Atoms | None = None, properties: Any = None, system_changes: Sequence[str] = all_changes
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        assert self.atoms is not None
        with torch.inference_mode(False):
            # This copy has no calculator, so no results come along as labels.
            structure = self._predictor._checkpoint.reading.with_its_axes(Structures.from_objects(self.atoms))
            outputs = run_batch(self._network, self._collate(inputs_of(self._network, structure, True)), True)
        labelled = self._predictor._in_ases_units(outputs, structure)
        energy = labelled.properties["energy"].item()
        self.results = {
            "energy": energy,
            "free_energy": energy,
            "forces": labelled.atom_properties["forces"].numpy(),
        }
        if "stress" in outputs and self.atoms.cell.rank == 3:
            self.results["stress"] = full_3x3_to_voigt_6_stress(labelled.properties["stress"][0].numpy())
