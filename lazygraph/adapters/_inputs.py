"""What the collate functions read from structures: geometry, elements and labels."""

import copy
import warnings
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazygraph.adapters.force_labels import find_label, warn_of_lookalikes
from lazygraph.errors import StructureError
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM, LAYOUTS, OTHER_NAMES, likely_targets
from lazygraph.structures import Structures
from lazygraph.structures.cells import complete_cells, fractions_in
from lazygraph.structures.elements import SYMBOLS, refuse_mixed


def read_structures(items: Any, elements: tuple[int, ...] | range, model: str) -> Structures:
    """Gather `items`, and refuse those that a model with the given atomic numbers cannot take."""
    structures = items if isinstance(items, Structures) else Structures.from_objects(items)
    refuse_mixed(structures, "this model")
    sizes, numbers = structures.num_atoms.numpy(force=True), structures.numbers.numpy(force=True)
    if not sizes.all():
        index = int(sizes.argmin())
        raise StructureError(
            f"Structure {structures.ids[index]} has no atoms, which {model} cannot take. Leave it out.",
            index=index,
        )
    if not (known := _admitted(elements).take(numbers + 1, mode="clip")).all():
        atom = int(known.argmin())
        number, index = int(numbers[atom]), place_of_owner(structures, atom)
        element = SYMBOLS[number] if 0 < number < len(SYMBOLS) else f"an atom of number {number}"
        raise StructureError(
            f"Structure {structures.ids[index]} has {element}, which is not among the "
            f"{len(elements)} elements of {model}. Leave the structure out, or use a model that has it.",
            index=index,
        )
    return structures


@cache
def _admitted(elements: tuple[int, ...] | range) -> np.ndarray:
    """Return a flag at each atomic number plus one. The two ends stand for the numbers of no element."""
    return np.isin(np.arange(-1, len(SYMBOLS) + 1), elements)


def place_of_owner(structures: Structures, atom: int) -> int:
    return int((structures.ptr <= atom).sum()) - 1


def builder_inputs(
    structures: Structures, labels: dict[str, Tensor | None], right_handed: bool = False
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
        if values is not None:
            getattr(inputs, LAYOUTS[kind].table if kind in LAYOUTS else "properties")[kind] = values
    if "stress" in inputs.properties:
        inputs.properties["stress"] = inputs.properties["stress"] * GPA_PER_EV_PER_CUBIC_ANGSTROM
    return inputs


def read_label(structures: Structures, kind: str, name: str | None, optional: bool = True) -> Tensor | None:
    """Return the property `name` in float64 as a label of that kind, in lazygraph's units.

    An `optional` label may be missing, but only under the name of its kind, so a misspelling is an error.
    """
    table, shape = LAYOUTS[kind]
    if name is None:
        return None
    if name == kind and kind in OTHER_NAMES:
        if (values := find_label(structures, kind)) is None:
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
    available: dict[str, Tensor] = getattr(structures, table)
    if name not in available:
        raise StructureError(
            f"{option} is {name!r}, but the {table} of structure {structures.ids[0]} and its batch are "
            f"{list(available)}. Name one of those."
        )
    return available[name]
