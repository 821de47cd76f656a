"""`Collate`: structures in, the batch that SevenNet's models and its `Trainer` take out."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lazygraph.adapters.base import PotentialCollate, pinnable, read_elements
from lazygraph.errors import StructureError, needs_extra
from lazygraph.structures import Structures
from lazygraph.structures.cells import volumes
from lazygraph.structures.elements import SYMBOLS

__all__ = ["Collate"]

# Where xx, yy, zz, xy, yz and zx stand among the nine entries of a stress.
_STRESS_ORDER = [0, 4, 8, 1, 5, 6]
_MODALITY = "data_modality"


class Collate(PotentialCollate):
    """Builds the PyG batch of `AtomGraphData` that SevenNet's dataset and loader give.

    Call it on anything that a `GraphBuilder` takes. It is picklable. A missing label is NaN, which SevenNet's
    losses skip. The batch's stress is (B, 6): xx yy zz xy yz zx in eV/Å³, compression positive.

    Args:
        cutoff: the model's, in Å.
        atomic_numbers: the model's `type_map`, to name a structure with any other element. None admits all.
        modal: the modality of every structure, for a model that has several. None reads each one's tag
            "data_modality", if there is one.
        energy, forces, stress: the properties with those labels, in eV and Å, tension positive. None leaves
            one out.
        dtype: the model's, float32 or float64. None is torch's default.
        device, threads, max_bytes: as for `GraphBuilder`.
    """

    def __init__(
        self,
        cutoff: float,
        *,
        atomic_numbers: Iterable[int] | None = None,
        modal: str | None = None,
        energy: str | None = "energy",
        forces: str | None = "forces",
        stress: str | None = "stress",
        dtype: torch.dtype | None = torch.float32,
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        _data_class()  # Refuses a missing package now, and not in a worker.
        self._modal = modal
        super().__init__(
            read_elements("atomic_numbers", SYMBOLS[1:] if atomic_numbers is None else atomic_numbers),
            cutoff,
            {"energy": energy, "forces": forces, "stress": stress},
            dtype,
            device=device,
            threads=threads,
            max_bytes=max_bytes,
        )

    def __call__(self, items: Any) -> Any:
        from lazygraph.graph.pyg import make_batch

        structures, labels = self._read(items)

        def label(kind: str, *shape: int) -> Tensor:
            return labels[kind] if kind in labels else structures.positions.new_full(shape, torch.nan)

        energy = label("energy", len(structures))
        of_structures = {
            "total_energy": energy,
            "per_atom_energy": energy / structures.num_atoms,
            "stress": -label("stress", len(structures), 3, 3).flatten(1)[:, _STRESS_ORDER],
            "cell_volume": volumes(structures.cell),
        }
        of_atoms = {"force_of_atoms": label("forces", len(structures.numbers), 3)}
        graph = self._build(structures, of_structures, of_atoms)
        numbers = dict.fromkeys(("x", "node_attr", "atomic_numbers"), graph.numbers)
        fields: dict[str, dict[str, Any]] = {
            "atom": {**numbers, "pos": graph.positions, **graph.atom_properties},
            "edge": {"edge_index": graph.edge_index, "edge_vec": graph.vectors},
            "structure": {"num_atoms": graph.num_atoms, **graph.properties, **self._modalities(structures)},
        }
        return pinnable(make_batch(_data_class(), graph, fields), graph.device)

    def _modalities(self, structures: Structures) -> dict[str, list[str]]:
        """Return the batch's field of modalities, or nothing if no structure has one."""
        if self._modal is not None:
            return {_MODALITY: [self._modal] * len(structures)}
        names = list(structures.tags.get(_MODALITY, ()))
        if any(names) and not all(names):
            index = names.index("")
            raise StructureError(
                f"Structure {structures.ids[index]} has no tag {_MODALITY!r}, though others in its "
                "batch do. Tag it, or pass modal= for all.",
                index=index,
            )
        return {_MODALITY: names} if any(names) else {}


def _data_class() -> Any:
    with needs_extra("sevennet"):
        from sevenn.atom_graph_data import AtomGraphData
    return AtomGraphData
