"""`Collate`: structures in, the batch that matgl's models and Lightning modules take out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pymatgen.core import Element
from torch import Tensor

from lazygraph.adapters.base import (
    BuilderCollate,
    atom_types,
    pinnable,
    read_label,
    read_labels,
    read_property,
    read_structures,
    read_target,
    with_fractions,
)
from lazygraph.builder import GraphBuilder
from lazygraph.errors import needs_extra
from lazygraph.graph import Graph
from lazygraph.rules import Radius
from lazygraph.structures import Structures
from lazygraph.structures.elements import NUMBERS, SYMBOLS

with needs_extra("matgl"):
    import matgl
    from matgl.config import DEFAULT_ELEMENTS
    from torch_geometric.data import Batch, Data

    from lazygraph.graph.pyg import make_batch

__all__ = ["Collate"]

_MASSES = np.array([0.0, *(Element(symbol).atomic_mass for symbol in SYMBOLS[1:])])


class Collate(BuilderCollate):
    """Builds what matgl's converters and collate functions give, from anything that a `GraphBuilder` takes.

    Like `MGLDataLoader`, it goes by the labels. Structures with forces give the batch of `collate_fn_pes`,
    `(g, lat, state_attr, energies, forces, stresses)`, with the stresses in GPa, tension positive. Others
    give that of `collate_fn_graph`, `(g, lat, state_attr, labels)`. It is picklable.

    Args:
        element_types: the model's `element_types`, in their order.
        cutoff: the longest edge, in Å.
        target: the property to give as `labels`, whether or not there are forces. None is "target", or the
            only property, or else NaN.
        energy, forces, stress: the properties with those labels: each structure's total energy in eV, forces
            in eV/Å, and stress in eV/Å³, tension positive. None leaves one out.
        magmoms, charges: an atom property to append to a batch with forces. matgl takes one of the two.
        state_attr: a property to give as the state, such as each structure's fidelity. None is matgl's own.
        device, threads, max_bytes: as for `GraphBuilder`.
    """

    def __init__(
        self,
        element_types: Sequence[str] = DEFAULT_ELEMENTS,
        cutoff: float = 5.0,
        *,
        target: str | None = None,
        energy: str | None = "energy",
        forces: str | None = "forces",
        stress: str | None = "stress",
        magmoms: str | None = None,
        charges: str | None = None,
        state_attr: str | None = None,
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        symbols = [] if isinstance(element_types, str) else list(element_types)
        if not symbols or len(set(symbols) & set(SYMBOLS[1:])) < len(symbols):
            raise ValueError(
                f"element_types is {element_types!r}, but must be the symbols of distinct elements. "
                "Pass the model's element_types."
            )
        if magmoms is not None and charges is not None:
            raise ValueError("matgl's batch has room for magmoms or for charges. Pass one of the two.")
        self._elements = tuple(NUMBERS[symbol] for symbol in symbols)
        self._cutoff = cutoff
        self._target, self._forces, self._state_attr = target, forces, state_attr
        self._label_names = {"energy": energy, "stress": stress}
        self._appended = {"magmoms": magmoms, "charges": charges}
        self.builder = GraphBuilder(
            Radius(cutoff),
            device=device,
            dtype=matgl.float_th,
            index_dtype=torch.int64 if matgl.int_th is torch.int64 else torch.int32,
            threads=threads,
            max_bytes=max_bytes,
        )

    def __repr__(self) -> str:
        return f"Collate({len(self._elements)} element types, cutoff={self._cutoff}, device={self.device})"

    def __call__(self, items: Any) -> tuple[Any, ...]:
        structures = read_structures(items, self._elements, "element_types")
        graph = self.builder(with_fractions(structures, self._labels(structures)))
        has_state = self._state_attr is not None
        state = graph.properties["state_attr"] if has_state else _usual_state(structures, graph)
        if "forces" in graph.atom_properties:
            cell, labels = graph.cell.squeeze(0), _potential_labels(graph)
        else:
            cell, labels = graph.cell, [graph.properties["target"]]
        return pinnable((self._pyg_batch(graph), cell, state, *labels), graph.device)

    def _labels(self, structures: Structures) -> dict[str, Tensor]:
        """Return the labels of a potential if there are forces, and otherwise the target."""
        forces = read_label(structures, "forces", self._forces) if self._target is None else None
        if forces is None:
            labels = {"target": read_target(structures, self._target)}
        else:
            labels = read_labels(structures, self._label_names)
            labels["forces"] = forces
            labels |= read_labels(structures, self._appended, optional=False)
        if self._state_attr is not None:
            labels["state_attr"] = read_property(structures, "state_attr", self._state_attr)
        return labels

    def _pyg_batch(self, graph: Graph) -> Batch:
        node_types = atom_types(graph, self._elements)
        atoms = {"node_type": node_types, "frac_coords": graph.atom_properties["fractions"]}
        edges = {"edge_index": graph.edge_index, "pbc_offset": graph.shifts.to(graph.cell.dtype)}
        return make_batch(Data, graph, {"atom": atoms, "edge": edges})


def _potential_labels(graph: Graph) -> list[Tensor]:
    """Return energies (B,), forces (N, 3), stresses (3 B, 3), and any magmoms (N, 1) or charges (N,)."""
    of_structures, of_atoms = graph.properties, graph.atom_properties
    zeros = graph.cell.new_zeros(graph.num_structures)  # matgl's mark of a batch without stresses
    labels = [
        of_structures.get("energy", zeros + torch.nan),
        of_atoms["forces"],
        of_structures["stress"].flatten(0, 1) if "stress" in of_structures else zeros,
    ]
    if "magmoms" in of_atoms:
        labels.append(of_atoms["magmoms"].unsqueeze(1))
    if "charges" in of_atoms:
        labels.append(of_atoms["charges"])
    return labels


def _usual_state(structures: Structures, graph: Graph) -> Tensor:
    """Return (B, 2): a molecule's weight and bonds for each atom, and zeros for anything periodic."""
    if structures.pbc.any(1).all():
        return graph.cell.new_zeros(len(structures), 2)
    # Summed on the host, where the order of the terms is the same on every run.
    weights = np.add.reduceat(
        _MASSES[structures.numbers.numpy(force=True)], structures.ptr.numpy(force=True)[:-1]
    )
    state = torch.stack([torch.from_numpy(weights).float().to(graph.device), graph.num_edges / 2], 1)
    return (state / graph.num_atoms.unsqueeze(1) * ~graph.pbc.any(1, keepdim=True)).to(graph.cell.dtype)
