"""JARVIS's features of the elements, as tables indexed by atomic number."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from lazygraph.errors import StructureError, needs_extra
from lazygraph.features import ElementTable
from lazygraph.graph import Graph
from lazygraph.report import Remark
from lazygraph.structures import Structures, owner_of
from lazygraph.structures.elements import MAIN_OCCUPANT, SYMBOLS, occupants, structure_of_atom, weighted_rows

FeatureSet = str | tuple[str, ...]

# JARVIS's data end at lawrencium. The last three elements borrow fermium's cgcnn features.
_FERMIUM, _LAST_ELEMENT = 100, 103


@cache
def feature_table(features: FeatureSet, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return (104, F). Row 0 is no element's. "cgcnn" and "atomic_number" need no JARVIS."""
    numbers = np.arange(1, _LAST_ELEMENT + 1)
    if features == "cgcnn":
        rows = ElementTable.cgcnn()._table[numbers.clip(max=_FERMIUM)]
    elif features == "atomic_number":
        rows = numbers[:, None]
    else:
        with needs_extra("alignn"):
            from jarvis.core.specie import get_node_attributes
        try:
            rows = np.array([get_node_attributes(SYMBOLS[number], features) for number in numbers])
        except NotImplementedError as error:
            raise ValueError(f"atom_features is {features!r}, which JARVIS refuses: {error}.") from error
    return torch.tensor(np.pad(rows, ((1, 0), (0, 0))), dtype=dtype, device=device)


def features_of(graph: Graph, features: FeatureSet) -> Tensor:
    """Return (N, F). A mixed site has the sum of its elements' rows, each times its occupancy."""
    table = feature_table(features, graph.device, graph.distances.dtype)
    if MAIN_OCCUPANT in graph.atom_properties:
        return weighted_rows(table, *occupants(graph))
    return table.index_select(0, graph.numbers)


def elements_of(structures: Structures) -> Tensor:
    """Return (N, K): the atomic numbers on each site. K is 1, unless sites are mixed."""
    is_listed = MAIN_OCCUPANT in structures.atom_properties
    return occupants(structures)[0] if is_listed else structures.numbers.unsqueeze(1)


def skip_unknown_elements(structures: Structures) -> Structures:
    """Leave out the structures that `check_elements` would refuse, and add them to the report."""
    numbers = elements_of(structures)
    atoms = ((numbers < 1) | (numbers > _LAST_ELEMENT)).any(1).nonzero()[:, 0]
    if not len(atoms):
        return structures
    is_kept = torch.ones(len(structures), dtype=torch.bool)
    is_kept[torch.bucketize(atoms, structures.ptr, right=True) - 1] = False
    cause = f"the model has features only for the elements 1 to {_LAST_ELEMENT}."
    skipped = [Remark(name, f"{name}: {cause}") for name in structures[~is_kept].ids]
    more = f" So are {len(skipped) - 1:,} more." if len(skipped) > 1 else ""
    warnings.warn(f"{skipped[0].id} is skipped, as {cause}{more}", stacklevel=2)
    report = replace(structures.report, skipped=[*structures.report.skipped, *skipped])
    return structures[is_kept].replace(report=report)


def check_elements(structures: Structures) -> None:
    numbers = elements_of(structures).numpy(force=True)
    if numbers.size and (numbers.min() < 1 or numbers.max() > _LAST_ELEMENT):
        place = tuple(np.argwhere((numbers < 1) | (numbers > _LAST_ELEMENT))[0].tolist())
        raise StructureError(
            f"Structure {owner_of(structures, place[0])} has an atom of number {numbers[place]}, "
            f"but the model has features only for 1 to {_LAST_ELEMENT}. "
            "Give the atom its element, or leave the structure out, as --errors skip does in the commands.",
            index=structure_of_atom(structures, place[0]),
        )
