"""The labels, weights and further inputs in MACE's batch, which has every one whether it is given or not."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.adapters._potentials import unfold
from lazygraph.errors import StructureError
from lazygraph.graph import Graph
from lazygraph.labels import LAYOUTS, REFERENCE_PREFIX
from lazygraph.structures import Structures


class _Field(NamedTuple):
    """The properties that give it, the first first, the shape of a row, and its value where none does."""

    names: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    default: float = 0.0
    per_atom: bool = False


# Each has a weight, which is zero where the label is missing. An option names each of the first three.
_LABELS = {
    "energy": _Field(),
    "forces": _Field((), (3,), per_atom=True),
    "stress": _Field((), (3, 3)),
    "virials": _Field(("REF_virials", "virials", "virial"), (3, 3)),
    "dipole": _Field(("REF_dipole", "dipole"), (3,)),
    "polarizability": _Field(("REF_polarizability", "polarizability"), (3, 3)),
    "charges": _Field(("REF_charges", "charges"), per_atom=True),
    "magforces": _Field(("REF_magforces",), (3,), per_atom=True),
}
_WEIGHTS = {
    f"{kind}_weight": _Field((), label.shape if kind in ("dipole", "polarizability") else ())
    for kind, label in _LABELS.items()
}
_OTHERS = {
    "weight": _Field(("config_weight",), default=1.0),
    "total_charge": _Field(("total_charge", "charge")),
    "total_spin": _Field(("total_spin", "spin"), default=1.0),
    "elec_temp": _Field(("elec_temp",)),
    "fermi_level": _Field(("fermi_level",)),
    "external_field": _Field(("external_field",), (3,)),
    "magmom": _Field(("REF_magmom",), (3,), per_atom=True),
    "density_coefficients": _Field((), (1,), per_atom=True),
}
_FIELDS = _LABELS | _WEIGHTS | _OTHERS


def with_reference_labels(items: Any) -> Structures:
    """Return the structures with MACE's REF_energy, REF_forces and REF_stress where the usual are missing."""
    structures = items if isinstance(items, Structures) else Structures.from_objects(items)
    for kind in ("energy", "forces", "stress"):
        name, (table, shape) = REFERENCE_PREFIX + kind, LAYOUTS[kind]
        if name in getattr(structures, table):
            structures = copy.copy(unfold(structures, name) if kind == "stress" else structures)
            values = _read(structures, _Field((kind, name), shape, per_atom=table == "atom_properties"))
            setattr(structures, table, getattr(structures, table) | {kind: values})
    return structures


def read_fields(
    structures: Structures, labels: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the fields that the structures give, `labels` among them: those of structures, and of atoms."""
    structures = unfold(structures, "REF_virials")
    found = {name: _read(structures, field) for name, field in (_LABELS | _OTHERS).items()} | labels
    fields = {name: values for name, values in found.items() if values is not None}
    for kind in [kind for kind in _LABELS if kind in fields]:
        fields[f"{kind}_weight"] = _weights(structures, kind, fields[kind])
    fields = {
        name: values.nan_to_num(_FIELDS[name].default, torch.inf, -torch.inf)
        for name, values in fields.items()
    }
    of_atoms = {name: fields.pop(name) for name in list(fields) if _FIELDS[name].per_atom}
    return fields, of_atoms


def add_defaults(graph: Graph) -> None:
    """Give the graph the fields that its structures did not. They are made on its device."""
    levels = (graph.properties, graph.num_structures), (graph.atom_properties, len(graph.numbers))
    for name, field in _FIELDS.items():
        table, rows = levels[field.per_atom]
        if name not in table:
            table[name] = graph.cell.new_full((rows, *field.shape), field.default)


def _weights(structures: Structures, kind: str, values: Tensor) -> Tensor:
    """MACE's losses skip no NaN, and weigh whole structures. So one NaN takes a structure's label away."""
    given = _read(structures, _Field((f"config_{kind}_weight",)))
    weights = values.new_ones(len(structures)) if given is None else given.nan_to_num(1)
    if not values.is_cpu or values.sum().isnan():
        gaps = values.isnan().reshape(len(values), -1).sum(1)
        if _LABELS[kind].per_atom:
            gaps = torch.cat([gaps.new_zeros(1), gaps.cumsum(0)])[structures.ptr].diff()
        weights = weights.masked_fill(gaps > 0, 0)
    shape = _WEIGHTS[f"{kind}_weight"].shape
    return weights.repeat_interleave(math.prod(shape)).view(-1, *shape) if shape else weights


def _read(structures: Structures, field: _Field) -> Tensor | None:
    """Return in float64 the first of the field's properties, with its gaps filled from the others."""
    table = structures.atom_properties if field.per_atom else structures.properties
    result = None
    for name in filter(table.__contains__, field.names):
        if math.prod(table[name].shape[1:]) == math.prod(field.shape):
            values = table[name].double().reshape(-1, *field.shape)
            result = values if result is None else torch.where(result.isnan(), values, result)
        elif name.startswith(("REF_", "config_")):  # Other programs use the other names for other things.
            raise StructureError(
                f"The rows of {name!r} have the shape {tuple(table[name].shape[1:])} in structure "
                f"{structures.ids[0]}, but must have {field.shape}. Reshape it, or remove it."
            )
    return result
