"""What the adapters' collate functions share: their base classes, and the guard against pinning."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from lazygraph.adapters.inputs import read_label, read_structures, warn_of_lookalikes, with_matrix_property
from lazygraph.builder import Counts, GraphBuilder
from lazygraph.common.torch_versions import lets_containers_pin_themselves, shield_from_pinning
from lazygraph.errors import check_choice
from lazygraph.graph import Graph
from lazygraph.rules import LineGraph, Radius
from lazygraph.structures import Structures
from lazygraph.structures.elements import NUMBERS, SYMBOLS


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
        labels = {kind: read_label(reshaped, kind, name) for kind, name in self._label_names.items()}
        # CHGNet and matgl would learn another property. These models would learn no energy, in silence.
        if labels["energy"] is None and self._label_names["energy"] is not None:
            warn_of_lookalikes(structures, "energy", "Pass energy=NAME for a total in eV, or energy=None.")
        return structures, {kind: values for kind, values in labels.items() if values is not None}

    def _build(
        self, structures: Structures, of_structures: dict[str, Tensor], of_atoms: dict[str, Tensor]
    ) -> Graph:
        """Build with these as the only properties, so that they are cast and moved in one upload."""
        inputs = copy.copy(structures)
        inputs.properties, inputs.atom_properties = of_structures, of_atoms
        # The models set `requires_grad` themselves, which they can do only to leaves.
        with torch.no_grad():
            return self.builder(inputs)

    def _types(self, graph: Graph) -> Tensor:
        return type_table(self._elements, graph.device).index_select(0, graph.numbers)


def read_elements(option: str, given: Iterable[Any]) -> tuple[int, ...]:
    """Return the atomic numbers of distinct elements, given by number or by symbol."""
    listed = []
    if isinstance(given, Tensor):
        listed = given.tolist()
    elif isinstance(given, Iterable) and not isinstance(given, str):
        listed = list(given)
    numbers = [NUMBERS.get(each) if isinstance(each, str) else each for each in listed]
    if not numbers or len(set(numbers) & set(range(len(SYMBOLS)))) < len(numbers):
        raise ValueError(f"{option} is {given!r}, but must list distinct elements. Pass those of the model.")
    return tuple(map(int, numbers))  # type: ignore[arg-type]


@cache
def type_table(elements: tuple[int, ...], device: torch.device) -> Tensor:
    """Return the place in `elements` of each atomic number, or -1."""
    places = {number: place for place, number in enumerate(elements)}
    return torch.tensor([places.get(number, -1) for number in range(len(SYMBOLS))], device=device)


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
