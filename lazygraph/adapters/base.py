"""What the adapters' collate functions share: base classes, and reading elements and labels."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lazygraph.builder import Counts, GraphBuilder
from lazygraph.common.torch_versions import lets_containers_pin_themselves, shield_from_pinning
from lazygraph.errors import StructureError, check_choice
from lazygraph.graph import Graph
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM, LAYOUTS, OTHER_NAMES, as_tensor, likely_targets
from lazygraph.rules import LineGraph, Radius
from lazygraph.structures import Structures
from lazygraph.structures.cells import complete_cells, fractions_in, volumes
from lazygraph.structures.elements import NUMBERS, SYMBOLS, refuse_mixed, structure_of_atom

# What else may hold each label: a part of its name, and the shapes of its rows.
_LOOKALIKES: dict[str, tuple[re.Pattern[str], list[tuple[int, ...]]]] = {
    "energy": (re.compile("^(?!config_).*energy", re.IGNORECASE), [()]),
    "forces": (re.compile("force", re.IGNORECASE), [(3,)]),
    "stress": (re.compile("stress|virial", re.IGNORECASE), [(3, 3), (9,), (6,)]),
}


class BuilderCollate:
    """A collate function that recasts the graphs of its `builder`."""

    builder: GraphBuilder

    @property
    def device(self) -> torch.device | None:
        return self.builder.device

    @property
    def line_graph(self) -> LineGraph | None:
        return self.builder.line_graph

    def count(self, structures: Any) -> Counts:
        """Return each structure's atoms, edges and triplets, as `GraphBuilder.count` does."""
        return self.builder.count(structures)

    def _build(
        self, structures: Structures, of_structures: dict[str, Tensor], of_atoms: dict[str, Tensor]
    ) -> Graph:
        """Build with these as the only properties, so that they are cast and moved in one upload."""
        inputs = copy.copy(structures)
        inputs.properties, inputs.atom_properties = of_structures, of_atoms
        # The models set `requires_grad` themselves, which they can do only to leaves.
        with torch.no_grad():
            return self.builder(inputs)


class PotentialCollate(BuilderCollate):
    """A collate function for a model of some `elements` that takes every edge within `cutoff`.

    MACE, NequIP and SevenNet are such models. All three take lazygraph's units.
    """

    def __init__(
        self,
        elements: tuple[int, ...],
        cutoff: float,
        label_names: Mapping[str, str | None],
        dtype: torch.dtype | None,
        **placement: Any,
    ) -> None:
        check_choice("dtype", dtype, (None, torch.float32, torch.float64))
        self._elements, self._label_names = elements, label_names
        # MACE keeps its cutoff in a tensor.
        self._cutoff = cutoff.item() if isinstance(cutoff, Tensor) else cutoff
        self.builder = GraphBuilder(Radius(self._cutoff), dtype=dtype, **placement)

    def __repr__(self) -> str:
        return f"Collate({len(self._elements)} elements, cutoff={self._cutoff}, device={self.device})"

    def _read(self, items: Any) -> tuple[Structures, dict[str, Tensor]]:
        """Return the structures, and in float64 those of "energy", "forces" and "stress" that they have."""
        structures = read_structures(items, self._elements, "the model")
        reshaped = with_matrix_property(structures, self._label_names["stress"])
        labels = read_labels(reshaped, self._label_names)
        # CHGNet and matgl would learn another property. These models would learn no energy, in silence.
        if "energy" not in labels and self._label_names["energy"] is not None:
            warn_of_lookalikes(structures, "energy", "Pass energy=NAME for a total in eV, or energy=None.")
        return structures, labels


def read_elements(option: str, given: Iterable[Any]) -> tuple[int, ...]:
    """Return the atomic numbers of distinct elements, given by number or by symbol."""
    listed = []  # for what is no list of elements, which is refused below
    if isinstance(given, Tensor):
        listed = given.tolist()
    elif isinstance(given, Iterable) and not isinstance(given, str):
        listed = list(given)
    numbers = [NUMBERS.get(each) if isinstance(each, str) else each for each in listed]
    if not numbers or len(set(numbers) & set(range(len(SYMBOLS)))) < len(numbers):
        raise ValueError(f"{option} is {given!r}, but must list distinct elements. Pass those of the model.")
    return tuple(map(int, numbers))  # type: ignore[arg-type]


def atom_types(graph: Graph, elements: tuple[int, ...]) -> Tensor:
    """Return (N,): the place of each atom's element in `elements`."""
    return _type_table(elements, graph.device).index_select(0, graph.numbers)


@cache
def _type_table(elements: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the place in `elements` of each atomic number, or -1."""
    places = {number: place for place, number in enumerate(elements)}
    return torch.tensor([places.get(number, -1) for number in range(len(SYMBOLS))], device=device)


def read_structures(items: Any, elements: tuple[int, ...] | range, model: str) -> Structures:
    """Gather `items`, and refuse those that a model with the given atomic numbers cannot take."""
    structures = Structures.from_objects(items)
    refuse_mixed(structures, "this model")
    sizes, numbers = structures.num_atoms.numpy(force=True), structures.numbers.numpy(force=True)
    if not sizes.all():
        index = int(sizes.argmin())
        raise StructureError(
            f"Structure {structures.ids[index]} has no atoms, which {model} cannot take. Leave it out.",
            index=index,
        )
    known = _known_elements(elements).take(numbers + 1, mode="clip")
    if not known.all():
        atom = int(known.argmin())
        number, index = int(numbers[atom]), structure_of_atom(structures, atom)
        element = SYMBOLS[number] if 0 < number < len(SYMBOLS) else f"an atom of number {number}"
        raise StructureError(
            f"Structure {structures.ids[index]} has {element}, which is not among the "
            f"{len(elements)} elements of {model}. Leave the structure out, or use a model that has it.",
            index=index,
        )
    return structures


@cache
def _known_elements(elements: tuple[int, ...] | range) -> np.ndarray:
    """Return a flag at each atomic number plus one. The two ends stand for the numbers of no element."""
    return np.isin(np.arange(-1, len(SYMBOLS) + 1), elements)


def with_fractions(
    structures: Structures, labels: dict[str, Tensor], right_handed: bool = False
) -> Structures:
    """Return the structures in whole cells, with "fractions" and `labels` as their only properties.

    So the builder casts just what the batch needs, and moves it in one upload. A stress becomes GPa.
    """
    inputs = copy.copy(structures)
    inputs.cell = complete_cells(structures, length=1.0)  # matgl's cell of a molecule is the identity.
    if right_handed:  # The negated vectors span the same lattice.
        inputs.cell = torch.where(torch.linalg.det(inputs.cell).view(-1, 1, 1) < 0, -inputs.cell, inputs.cell)
    inputs.properties, inputs.atom_properties = {}, {"fractions": fractions_in(structures, inputs.cell)}
    for kind, values in labels.items():
        table = LAYOUTS[kind].table if kind in LAYOUTS else "properties"
        getattr(inputs, table)[kind] = values
    if "stress" in inputs.properties:
        inputs.properties["stress"] = inputs.properties["stress"] * GPA_PER_EV_PER_CUBIC_ANGSTROM
    return inputs


def read_labels(
    structures: Structures, names: Mapping[str, str | None], optional: bool = True
) -> dict[str, Tensor]:
    """Return by kind what `read_label` finds under each of the `names`, leaving out what is missing."""
    labels = {kind: read_label(structures, kind, name, optional) for kind, name in names.items()}
    return {kind: values for kind, values in labels.items() if values is not None}


def read_label(structures: Structures, kind: str, name: str | None, optional: bool = True) -> Tensor | None:
    """Return the property `name` in float64 as a label of that kind, in lazygraph's units.

    An `optional` label may be missing, but only under the name of its kind, so a misspelling is an error.
    """
    table, shape = LAYOUTS[kind]
    if name is None:
        return None
    if name == kind and kind in OTHER_NAMES:
        values = find_label(structures, kind)
        if values is None:
            remedy = f"Pass {kind}=NAME for one in lazygraph's units and signs, or {kind}=None."
            warn_of_lookalikes(structures, kind, remedy)
            return None
    elif optional and name == kind and name not in getattr(structures, table):
        return None
    else:
        values = read_property(structures, kind, name, table)
        if kind == "stress" and "virial" in name.lower():
            warnings.warn(
                f"stress is {name!r}, which is taken for a stress in eV/Å³. If it is a virial in eV, name it "
                '"virial" and leave the option out.',
                stacklevel=2,
            )
    if values.shape[1:] not in (shape, (*shape, 1)):
        raise StructureError(
            f"{kind} is {name!r}, whose rows have the shape {tuple(values.shape[1:])} in structure "
            f"{structures.ids[0]}, but must have {shape}. Reshape it, or pass {kind}=None to leave it out."
        )
    return values.double().reshape(len(values), *shape)


def read_target(structures: Structures, name: str | None) -> Tensor:
    """Return (B,) or (B, K) in float64: the property `name`, or "target", or the only one, or else NaN."""
    names = likely_targets(structures.properties)
    if name is None and ("target" in names or len(names) == 1):
        name = "target" if "target" in names else names[0]
    if name is None:
        if names:
            warnings.warn(f"The targets are NaN. Pass target= to choose one of {names}.", stacklevel=2)
        return structures.positions.new_full((len(structures),), torch.nan)
    values = read_property(structures, "target", name).double()
    return values if values.dim() == 1 else values.flatten(1).squeeze(1)


def read_property(structures: Structures, option: str, name: str, table: str = "properties") -> Tensor:
    """Return the property `name`, or raise an error that names the `option` which asked for it."""
    available: dict[str, Tensor] = getattr(structures, table)
    if name not in available:
        raise StructureError(
            f"{option} is {name!r}, but the {table} of structure {structures.ids[0]} and its batch are "
            f"{list(available)}. Name one of those."
        )
    return available[name]


def with_matrix_property(structures: Structures, name: str | None) -> Structures:
    """Return the structures with a property of nine numbers, or of Voigt's six, as (3, 3) matrices."""
    values = structures.properties.get(name or "")
    if name is None or values is None or values.shape[1:] not in ((6,), (9,)):
        return structures
    reshaped = copy.copy(structures)
    reshaped.properties = structures.properties | {name: as_tensor(values, row_axes=1)}
    return reshaped


def find_label(structures: Structures, kind: str) -> Tensor | None:
    """Return "forces" in eV/Å or "stress" in eV/Å³, tension positive.

    Its gaps are filled from the labels under the names that GAP's, NEP's and DeePMD's files use.
    """
    labels = getattr(structures, LAYOUTS[kind].table)
    usual = labels.get(kind)
    for name in OTHER_NAMES[kind]:
        if name not in labels:
            continue
        other = _as_stress(labels[name], structures.cell) if kind == "stress" else _as_forces(labels[name])
        if usual is None:
            usual = other
        elif other is not None and other.shape == usual.shape:
            usual = torch.where(usual.isnan(), other, usual)
    return usual


def warn_of_lookalikes(structures: Structures, kind: str, remedy: str) -> None:
    """Say that a batch goes without a label that it seems to have under another name."""
    pattern, shapes = _LOOKALIKES[kind]
    labels = getattr(structures, LAYOUTS[kind].table).items()
    names = [name for name, values in labels if pattern.search(name) and values.shape[1:] in shapes]
    if names:
        warnings.warn(f"The batch gets no {kind}, though the structures have {names}. {remedy}", stacklevel=2)


def _as_forces(force: Tensor) -> Tensor | None:
    return force if force.shape[1:] == (3,) else None


def _as_stress(virial: Tensor, cell: Tensor) -> Tensor | None:
    """Return the stress of a virial in eV, or None for six numbers, on whose order programs differ."""
    if virial.shape[1:] not in ((3, 3), (9,)):
        return None
    volume = volumes(cell.detach()).view(-1, 1, 1)
    return torch.where(volume > 0, -virial.reshape(-1, 3, 3) / volume, torch.nan)


def pinnable(batch: Any, device: torch.device) -> Any:
    """Return `batch`, whose tensors are on `device`, in a form that pinning passes over.

    `DataLoader(pin_memory=True)` would try to pin a batch that is on the GPU, which torch refuses.
    """
    if device.type == "cpu":
        return batch
    if isinstance(batch, tuple | dict) and lets_containers_pin_themselves():
        return _UnpinnedTuple(batch) if isinstance(batch, tuple) else _UnpinnedDict(batch)
    return pytree.tree_map(shield_from_pinning, batch)


class _UnpinnedTuple(tuple[Any, ...]):
    def pin_memory(self) -> _UnpinnedTuple:
        return self


class _UnpinnedDict(dict[str, Any]):
    def pin_memory(self) -> _UnpinnedDict:
        return self


pytree.register_pytree_node(
    _UnpinnedTuple, lambda batch: (list(batch), None), lambda parts, _: _UnpinnedTuple(parts)
)
pytree.register_pytree_node(
    _UnpinnedDict,
    lambda batch: (list(batch.values()), list(batch)),
    lambda parts, names: _UnpinnedDict(zip(names, parts, strict=True)),
)
