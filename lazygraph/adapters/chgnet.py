"""`Collate`: structures in, the batch that CHGNet and its `Trainer` take out. `Converter` makes one graph."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import Any, Literal

import torch
from pymatgen.core import Element
from torch import Tensor

from lazygraph.adapters.base import (
    BuilderCollate,
    pinnable,
    read_label,
    read_labels,
    read_structures,
    read_target,
    with_fractions,
)
from lazygraph.builder import GraphBuilder
from lazygraph.errors import StructureError, check_choice, check_length, needs_extra
from lazygraph.graph import Graph
from lazygraph.rules import LineGraph, Radius
from lazygraph.structures import Structures
from lazygraph.structures.elements import SYMBOLS, structure_of_atom

with needs_extra("chgnet"):
    from chgnet.graph import CrystalGraph, CrystalGraphConverter

__all__ = ["Collate", "Converter"]

# CHGNet's embedding ends at plutonium.
_ELEMENTS = range(1, 95)


class Collate(BuilderCollate):
    """Builds what CHGNet's converter and `collate_graphs` give: `(list of CrystalGraph, dict of targets)`.

    Call it on anything that a `GraphBuilder` takes. It is picklable. The targets are "e", a (B,) tensor in
    eV an atom, and where the structures have them, lists with a tensor for each structure: "f" in eV/Å,
    "s" in GPa with tension positive, and "m", the sizes of the magnetic moments.

    Args:
        atom_graph_cutoff: the longest edge, in Å.
        bond_graph_cutoff: the longest bond in an angle. None is `atom_graph_cutoff`.
        on_isolated_atoms: "error", "warn" or "ignore", for an atom without any edge.
        target: a property to give as "e" unchanged, in place of `energy`. Where there is no energy either,
            None is "target", or the only property, or else NaN.
        energy: the property with each structure's total energy, in eV.
        forces, stress, magmoms: the properties with those labels; the stress in eV/Å³, tension positive.
            None leaves one out.
        device, threads, max_bytes: as for `GraphBuilder`.
    """

    def __init__(
        self,
        *,
        atom_graph_cutoff: float = 6.0,
        bond_graph_cutoff: float | None = 3.0,
        on_isolated_atoms: Literal["error", "warn", "ignore"] = "error",
        target: str | None = None,
        energy: str | None = "energy",
        forces: str | None = "forces",
        stress: str | None = "stress",
        magmoms: str | None = "magmoms",
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        bond_graph_cutoff = atom_graph_cutoff if bond_graph_cutoff is None else bond_graph_cutoff
        check_length("atom_graph_cutoff", atom_graph_cutoff)
        check_length("bond_graph_cutoff", bond_graph_cutoff)
        check_choice("on_isolated_atoms", on_isolated_atoms, ("error", "warn", "ignore"))
        self._cutoffs: dict[str, Any] = {
            "atom_graph_cutoff": atom_graph_cutoff,
            "bond_graph_cutoff": bond_graph_cutoff,
        }
        self._on_isolated_atoms = on_isolated_atoms
        self._target, self._energy = target, energy
        self._label_names = {"forces": forces, "stress": stress, "magmoms": magmoms}
        self.builder = GraphBuilder(
            Radius(atom_graph_cutoff),
            LineGraph(bond_graph_cutoff),
            device=device,
            dtype=torch.float32,
            index_dtype=torch.int32,
            threads=threads,
            max_bytes=max_bytes,
        )

    def __repr__(self) -> str:
        cutoffs = ", ".join(f"{name}={value}" for name, value in self._cutoffs.items())
        return f"Collate({cutoffs}, device={self.device})"

    def __call__(self, items: Any) -> tuple[list[CrystalGraph], dict[str, Any]]:
        structures = read_structures(items, _ELEMENTS, "CHGNet")
        labels = read_labels(structures, self._label_names)
        labels["energy"] = self._energies_per_atom(structures)
        graphs, graph = self._convert(structures, labels, self._on_isolated_atoms)
        return pinnable((graphs, _targets(graph, structures.num_atoms.tolist())), graph.device)

    def _convert(
        self, structures: Structures, labels: dict[str, Tensor], on_isolated_atoms: str
    ) -> tuple[list[CrystalGraph], Graph]:
        """Return each structure's `CrystalGraph`, and the graph of the batch, which holds the labels."""
        with torch.no_grad():  # The Trainer sets `requires_grad`, which it can do only to leaves.
            # CHGNet divides by a signed volume, so a left-handed cell would negate its stress.
            graph = self.builder(with_fractions(structures, labels, right_handed=True))
        if on_isolated_atoms != "ignore":
            self._check_isolated_atoms(structures, graph, on_isolated_atoms)
        parts = zip(structures.ids, _formulas(structures), _split_fields(graph), strict=True)
        graphs = [
            CrystalGraph(**fields, **self._cutoffs, graph_id=name, mp_id=name, composition=formula)
            for name, formula, fields in parts
        ]
        return graphs, graph

    def _energies_per_atom(self, structures: Structures) -> Tensor:
        """Return (B,): the total energies over the numbers of atoms, or else the targets as they are."""
        total = read_label(structures, "energy", self._energy) if self._target is None else None
        if total is not None:
            return total / structures.num_atoms
        targets = read_target(structures, self._target)
        if targets.dim() > 1:
            raise StructureError(
                f"The target of structure {structures.ids[0]} has {targets.shape[1]} numbers, but CHGNet "
                "predicts one. Pass target= to name a property with one."
            )
        return targets

    def _check_isolated_atoms(self, structures: Structures, graph: Graph, response: str) -> None:
        degrees = graph.edge_index[0].bincount(minlength=len(graph.numbers))
        if degrees.all():
            return
        index = structure_of_atom(structures, int(degrees.argmin()))
        message = (
            f"Structure {structures.ids[index]} has an isolated atom, with no neighbor "
            f"within {self._cutoffs['atom_graph_cutoff']} Å, on which CHGNet predicts no force. "
            'Leave the structure out, or pass on_isolated_atoms="ignore".'
        )
        if response == "error":
            raise StructureError(message, index=index)
        warnings.warn(message, stacklevel=4)


class Converter(CrystalGraphConverter):
    """A `graph_converter` for CHGNet's calculator, relaxer, dynamics and datasets.

    Assign it to the model's: `model.graph_converter = Converter(model)`. It takes over the cutoffs and the
    response to isolated atoms, and builds on the device that the model is on.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        own = getattr(model, "graph_converter", None)
        if not isinstance(own, CrystalGraphConverter):
            raise TypeError(f"model is a {type(model).__name__}, but must be a CHGNet.")
        cutoffs: dict[str, Any] = {
            "atom_graph_cutoff": own.atom_graph_cutoff,
            "bond_graph_cutoff": own.bond_graph_cutoff,
        }
        super().__init__(**cutoffs, on_isolated_atoms=own.on_isolated_atoms)
        self._collate = Collate(**cutoffs, device=next(model.parameters()).device)

    def forward(self, structure: Any, graph_id: str | None = None, mp_id: str | None = None) -> CrystalGraph:
        """Return the graph of one pymatgen `Structure`, or of any other that a `GraphBuilder` takes."""
        structures = Structures.from_objects([structure])
        name = graph_id or mp_id
        if name is not None:
            structures = structures.replace(ids=[name])
        structures = read_structures(structures, _ELEMENTS, "CHGNet")
        [graph], _ = self._collate._convert(structures, {}, self.on_isolated_atoms)
        graph.graph_id, graph.mp_id = graph_id, mp_id
        return graph


def _split_fields(graph: Graph) -> Iterator[dict[str, Any]]:
    """Yield the tensors of each structure's `CrystalGraph`, as views of tensors for the whole batch."""
    atoms, edges, triplets = torch.stack([graph.num_atoms, graph.num_edges, graph.num_triplets]).tolist()
    atom_graph, bond_of_edge, edge_of_bond, bond_graph = bond_tables(graph)
    fields = {
        "atomic_number": graph.numbers.int().split(atoms),
        "atom_frac_coord": [
            part.requires_grad_() for part in graph.atom_properties["fractions"].split(atoms)
        ],
        "lattice": [part.requires_grad_() for part in graph.cell.unbind()],
        "atom_graph": atom_graph.split(edges),
        "neighbor_image": graph.shifts.float().split(edges),
        "directed2undirected": bond_of_edge.split(edges),
        "undirected2directed": edge_of_bond.split([count // 2 for count in edges]),
        "bond_graph": bond_graph.split(triplets),
    }
    return (dict(zip(fields, parts, strict=True)) for parts in zip(*fields.values(), strict=True))


def _targets(graph: Graph, num_atoms: list[int]) -> dict[str, Any]:
    """Return the labels under CHGNet's keys, with a tensor for each structure."""
    targets: dict[str, Any] = {"e": graph.properties["energy"]}
    if "forces" in graph.atom_properties:
        targets["f"] = list(graph.atom_properties["forces"].split(num_atoms))
    if "stress" in graph.properties:
        targets["s"] = list(graph.properties["stress"].unbind())
    if "magmoms" in graph.atom_properties:
        targets["m"] = list(graph.atom_properties["magmoms"].abs().split(num_atoms))
    return targets


def _formulas(structures: Structures) -> Iterator[str]:
    """Yield formulas as pymatgen writes them, without the time that it takes to make a `Composition`."""
    numbers, ptr = structures.numbers.tolist(), structures.ptr.tolist()
    for begin, end in pairwise(ptr):
        counts = Counter(numbers[begin:end])
        yield " ".join(
            f"{SYMBOLS[number]}{counts[number]}" for number in sorted(counts, key=_electronegativity)
        )


@cache
def _electronegativity(number: int) -> float:
    return Element.from_Z(number).X


def bond_tables(graph: Graph) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return CHGNet's tables of an int32 `Radius` graph. Each structure counts atoms, edges and bonds from 0.

    Returns:
        (E, 2) the centre and the neighbor of each edge.
        (E,) the bond of each edge.
        (E / 2,) the earlier edge of each bond.
        (T, 5) the middle atom of each triplet, then the bond and the edge that leave it on either side.
    """
    assert graph.triplet_index is not None
    num_edges = len(graph.shifts)
    starts = torch.stack([graph.ptr[:-1], graph.num_edges.cumsum(0) - graph.num_edges]).int()
    owners = torch.repeat_interleave(graph.num_edges, output_size=num_edges)
    first_atom, first_edge = (row.index_select(0, owners) for row in starts)
    centres, neighbors = graph.edge_index - first_atom
    edges = torch.arange(num_edges, dtype=torch.int32, device=graph.device) - first_edge

    # A structure's bonds take the same stretch of `pairs` as its edges do of the batch.
    pairs = _pair_edges(graph)
    paired_edges = pairs.int() - first_edge.view(-1, 2)
    bonds = torch.empty_like(edges).scatter_(0, pairs.flatten(), edges >> 1)
    reverses = torch.empty_like(edges).scatter_(0, pairs.flatten(), paired_edges.flip(1).flatten())

    # Both of CHGNet's bonds leave the middle atom, so its first is the reverse of our incoming edge.
    incoming, outgoing = graph.triplet_index
    columns = [table.index_select(0, incoming) for table in (neighbors, bonds, reverses)]
    columns += [table.index_select(0, outgoing) for table in (bonds, edges)]
    return (
        torch.stack([centres, neighbors], 1),
        bonds,
        paired_edges[:, 0].contiguous(),
        torch.stack(columns, 1),
    )


def _pair_edges(graph: Graph) -> Tensor:
    """Return (E / 2, 2) int64: each bond's two edges, the earlier first. Every edge must have its reverse.

    Bonds are grouped by structure, in an order that does not depend on the batch.
    """
    centres, neighbors = graph.edge_index.long()
    if len(centres) == 0:
        return centres.view(0, 2)
    # Reversing an edge keeps i + j and negates its step, and no other edge shares both up to that sign.
    steps, bound = _signed_steps(neighbors - centres, graph.shifts, len(graph.numbers))
    keys = steps.abs_().add_(centres + neighbors, alpha=bound)
    return keys.argsort(stable=True).view(-1, 2)


def _signed_steps(hops: Tensor, shifts: Tensor, num_atoms: int) -> tuple[Tensor, int]:
    """Number the rows `(hop, *shift)` in order, with `-n` for the negated row. Also return a bound on `n`."""
    base = 2 * int(shifts.max()) + 1
    bound = num_atoms * base**3
    if 2 * num_atoms * bound < torch.iinfo(torch.int64).max:
        for shift in shifts.unbind(1):
            hops = hops.mul_(base).add_(shift)
        return hops, bound
    # Atoms far outside their cell: the digits do not fit in one integer, but the ranks of the rows do.
    rows, ranks = torch.column_stack([hops, shifts]).unique(dim=0, return_inverse=True)
    return 2 * ranks - (len(rows) - 1), len(rows)
