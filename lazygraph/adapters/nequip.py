"""lazygraph for NequIP and Allegro: as their neighbor-list back end, or as the whole of their data path."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lazygraph.adapters.base import PotentialCollate, atom_types, pinnable, read_elements
from lazygraph.builder import GraphBuilder
from lazygraph.errors import needs_extra
from lazygraph.rules import Radius
from lazygraph.structures import Structures

__all__ = ["Collate", "register"]


def register() -> None:
    """Give NequIP the neighbor-list back end "lazygraph", in this process. A second call does no harm."""
    with needs_extra("nequip"):
        from nequip.data import register_neighborlist_backend
    register_neighborlist_backend("lazygraph", _add_edges, supports_cuda=True, overwrite=True)


def _add_edges(data: dict[str, Tensor], r_max: float) -> dict[str, Tensor]:
    """Add the edges of one frame or of a batch to `data`, on its device and in one build."""
    positions = data["pos"].detach()
    sizes = data["num_atoms"].flatten() if "batch" in data else torch.tensor([len(positions)])
    count = len(sizes)
    cell = data["cell"].detach() if "cell" in data else positions.new_zeros(3, 3)
    pbc = data["pbc"] if "pbc" in data else positions.new_zeros(3, dtype=torch.bool)
    structures = Structures(
        positions.new_ones(len(positions), dtype=torch.int64),
        positions,
        cell.reshape(-1, 3, 3).expand(count, 3, 3),
        pbc.reshape(-1, 3).expand(count, 3),
        pad(sizes.cumsum(0), (1, 0)).to(positions.device),
    )
    graph = _builder(float(r_max), positions.device)(structures)
    data["edge_index"] = graph.edge_index
    if "cell" in data:
        data["edge_cell_shift"] = graph.shifts.to(positions.dtype)
    return data


@lru_cache(maxsize=16)
def _builder(cutoff: float, device: torch.device) -> GraphBuilder:
    return GraphBuilder(Radius(cutoff), device=device, dtype=torch.float32)  # Its floats are not used.


class Collate(PotentialCollate):
    """Builds the batched `AtomicDataDict` that NequIP's dataset, transforms and collate function give.

    Call it on anything that a `GraphBuilder` takes. It is picklable.

    Args:
        type_names, cutoff: the model's `type_names`, which must be elements, and its `r_max` in Å.
        energy, forces, stress: the properties with those labels, in eV and Å, tension positive. None leaves
            one out.
        dtype: float64, which NequIP's data have whatever its `model_dtype`, or float32.
        device, threads, max_bytes: as for `GraphBuilder`.
    """

    def __init__(
        self,
        type_names: Sequence[str],
        cutoff: float,
        *,
        energy: str | None = "energy",
        forces: str | None = "forces",
        stress: str | None = "stress",
        dtype: torch.dtype | None = torch.float64,
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        super().__init__(
            read_elements("type_names", type_names),
            cutoff,
            {"energy": energy, "forces": forces, "stress": stress},
            dtype,
            device=device,
            threads=threads,
            max_bytes=max_bytes,
        )

    def __call__(self, items: Any) -> dict[str, Tensor]:
        structures, labels = self._read(items)
        if "energy" in labels:
            labels["total_energy"] = labels.pop("energy").unsqueeze(1)
        of_atoms = {"forces": labels.pop("forces")} if "forces" in labels else {}
        graph = self._build(structures, labels, of_atoms)
        data = {
            "pos": graph.positions,
            "cell": graph.cell,
            "pbc": graph.pbc,
            "atomic_numbers": graph.numbers,
            "atom_types": atom_types(graph, self._elements),
            "batch": graph.batch,
            "num_atoms": graph.num_atoms,
            "edge_index": graph.edge_index,
            # NequIP has no use for the vectors, and their memory is recycled, where fresh pages are slow.
            "edge_cell_shift": graph.vectors.copy_(graph.shifts),
        }
        return pinnable(data | graph.properties | graph.atom_properties, graph.device)
