"""`Collate`: structures in, the batch that MACE's models and losses take out."""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.adapters.base import (
    PotentialCollate,
    atom_types,
    pinnable,
    read_elements,
    with_matrix_property,
)
from lazygraph.errors import StructureError, needs_extra
from lazygraph.graph import Graph
from lazygraph.labels import LAYOUTS, REFERENCE_PREFIX
from lazygraph.structures import Structures

__all__ = ["Collate", "attach"]

# What is left of an axis below this length is rounding, and no direction.
_DEGENERATE = 1e-8


class _Field(NamedTuple):
    """A label, weight or further input in MACE's batch, which has every one whether it is given or not.

    Attributes:
        names: the properties that may give it, in order of preference.
        shape: of a row.
        default: its value where no property gives it.
    """

    names: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()
    default: float = 0.0
    per_atom: bool = False


# Each has a weight, which is zero where the label is missing. An option names each of the first three.
_LABELS = {
    "energy": _Field(),
    "forces": _Field(shape=(3,), per_atom=True),
    "stress": _Field(shape=(3, 3)),
    "virials": _Field(("REF_virials", "virials", "virial"), (3, 3)),
    "dipole": _Field(("REF_dipole", "dipole"), (3,)),
    "polarizability": _Field(("REF_polarizability", "polarizability"), (3, 3)),
    "charges": _Field(("REF_charges", "charges"), per_atom=True),
    "magforces": _Field(("REF_magforces",), (3,), per_atom=True),
}
_WEIGHTS = {
    f"{kind}_weight": _Field(shape=label.shape if kind in ("dipole", "polarizability") else ())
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
    "density_coefficients": _Field(shape=(1,), per_atom=True),
}
_FIELDS = _LABELS | _WEIGHTS | _OTHERS


class Collate(PotentialCollate):
    """Builds the `Batch` that MACE's `AtomicData` and `DataLoader` give.

    Call it on anything that a `GraphBuilder` takes. It is picklable. A label that a structure lacks is zero,
    and so is its weight. Like MACE, it also reads the properties `config_weight`, `config_energy_weight` and
    so on, `virials`, `dipole`, `polarizability`, `charges`, `REF_magmom`, `REF_magforces`, `total_charge`,
    `total_spin`, `elec_temp`, `fermi_level` and `external_field`.

    Args:
        atomic_numbers, cutoff: the model's `atomic_numbers`, in its order, and its `r_max` in Å.
        heads: the model's `heads`. None is a model with one.
        head: the head of every structure. None reads each one's tag "head".
        energy, forces, stress: the properties with those labels, in eV and Å, tension positive. None leaves
            one out.
        config_type_weights: a value of the tag "config_type" -> the factor on those structures' weight.
        dtype: the model's, float64 or float32. None is torch's default.
        device, threads, max_bytes: as for `GraphBuilder`.
    """

    def __init__(
        self,
        atomic_numbers: Iterable[int],
        cutoff: float,
        *,
        heads: Sequence[str] | None = None,
        head: str | None = None,
        energy: str | None = "energy",
        forces: str | None = "forces",
        stress: str | None = "stress",
        config_type_weights: Mapping[str, float] | None = None,
        dtype: torch.dtype | None = torch.float64,
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        _batch_class()  # Refuses a missing package now, and not in a worker.
        if heads is not None and (isinstance(heads, str) or len(heads) == 0 or len(set(heads)) < len(heads)):
            raise ValueError(f"heads is {heads!r}, but must be a list of distinct names. Pass the model's.")
        if head is not None and head not in (heads or ()):
            raise ValueError(f"head is {head!r}, but heads is {heads!r}. Pass the model's, and name one.")
        self._heads, self._head = list(heads or ()), head
        self._type_weights = dict(config_type_weights or {})
        super().__init__(
            read_elements("atomic_numbers", getattr(atomic_numbers, "zs", atomic_numbers)),
            cutoff,
            {"energy": energy, "forces": forces, "stress": stress},
            dtype,
            device=device,
            threads=threads,
            max_bytes=max_bytes,
        )

    def __call__(self, items: Any) -> Any:
        structures, labels = self._read(_with_reference_labels(items))
        fields, of_atoms = _read_fields(structures, labels)
        fields["head"] = structures.ptr.new_tensor(self._head_indices(structures))
        if self._type_weights:
            kinds = structures.tags.get("config_type", [""] * len(structures))
            factors = [self._type_weights.get(kind or "Default", 1.0) for kind in kinds]
            fields["weight"] = structures.positions.new_tensor(factors) * fields.get("weight", 1.0)
        padded = copy.copy(structures)
        padded.cell = _padded_cells(structures, self._cutoff)
        normals = torch.linalg.cross(padded.cell.roll(-1, 1), padded.cell.roll(1, 1))
        fields["volume"] = (padded.cell[:, 0] * normals[:, 0]).sum(1)
        reciprocal = normals * (2 * torch.pi / fields["volume"]).view(-1, 1, 1)
        fields["rcell"] = reciprocal.nan_to_num(0, posinf=0, neginf=0)
        graph = self._build(padded, fields, of_atoms)
        _add_defaults(graph)
        return pinnable(_as_batch(graph, self._elements), graph.device)

    def _head_indices(self, structures: Structures) -> list[int]:
        """Return the place of each structure's head among the model's heads."""
        if self._head is not None:
            return [self._heads.index(self._head)] * len(structures)
        names = list(structures.tags.get("head", [""] * len(structures)))
        if not self._heads:
            found = sorted(set(names) - {""})
            if len(found) > 1:
                warnings.warn(
                    f"The structures name the heads {found}, but all go to the first. Pass heads=.",
                    stacklevel=3,
                )
            return [0] * len(structures)
        default = self._heads[0] if len(self._heads) == 1 else "Default"
        for index, name in enumerate(names):
            if (name or default) not in self._heads:
                cause = f"the head {name!r}" if name else 'no tag "head"'
                raise StructureError(
                    f"Structure {structures.ids[index]} has {cause}, but the heads are {self._heads}. "
                    "Tag it with one of those, or pass head= for all.",
                    index=index,
                )
        return [self._heads.index(name or default) for name in names]


def attach(calculator: Any) -> Any:
    """Make a `MACECalculator` run on lazygraph's graphs, built on its own device, and return it."""
    with needs_extra("mace"):
        from mace.calculators import MACECalculator
    if not isinstance(calculator, MACECalculator):
        raise TypeError(f"calculator is a {type(calculator).__name__}, but must be a MACECalculator.")
    if calculator.use_compile or calculator.pad_num_atoms or calculator.pad_num_edges:
        raise ValueError(
            "The calculator pads its graphs, which this adapter does not. Make it without compile_mode, "
            "pad_num_atoms and pad_num_edges."
        )
    collate = Collate(
        calculator.z_table.zs,
        calculator.r_max,
        heads=calculator.available_heads,
        head=calculator.head,
        dtype=getattr(torch, calculator.default_dtype),
        device=calculator.device,
    )
    vars(calculator)["_atoms_to_batch"] = partial(_batch_for, calculator, collate)  # MACE has no public hook.
    calculator.reset()
    return calculator


def _batch_for(calculator: Any, collate: Collate, atoms: Any) -> Any:
    """Return the batch of the bare atoms, with the further inputs that the calculator's keys name."""
    cell, pbc = atoms.cell.array[None], atoms.pbc[None]
    name = atoms.get_chemical_formula()
    batch = collate(Structures(atoms.numbers, atoms.positions, cell, pbc, [0, len(atoms)], [name]))
    arrays_keys = calculator.arrays_keys | {"charges": calculator.charges_key}
    for keys, source in ((calculator.info_keys, atoms.info), (arrays_keys, atoms.arrays)):
        for field, key in keys.items():
            if source.get(key) is None or isinstance(source[key], str | bytes):
                continue
            values = torch.tensor(np.asarray(source[key]), device=calculator.device)
            if batch[field] is not None:
                batch[field] = values.to(batch[field].dtype).view_as(batch[field])
            else:
                batch[field] = values.unsqueeze(-1) if values.dim() < 2 else values
    return batch


def _shifts(graph: Graph) -> tuple[Tensor, Tensor]:
    """Return the (E, 3) shifts as floats: in cells, and in Å."""
    units = graph.shifts.to(graph.cell.dtype)
    cells = graph.cell[graph.batch[graph.edge_index[0]]]
    return units, (units.unsqueeze(2) * cells).sum(1)  # A matrix product could be in TF32.


def _shifts_natively(graph: Graph) -> tuple[Tensor, Tensor]:
    """Return what `_shifts` does, in the memory of the vectors, for which MACE has no use."""
    cell = graph.cell.contiguous()
    units = _cpu.cartesian_shifts(
        shifts=graph.shifts.data_ptr(),
        cell=cell.data_ptr(),
        edges_of_each=graph.num_edges.data_ptr(),
        out=graph.vectors.data_ptr(),
        num_structures=graph.num_structures,
        num_edges=len(graph.shifts),
        float64=cell.dtype is torch.float64,
    )
    return units, graph.vectors


def _as_batch(graph: Graph, elements: tuple[int, ...]) -> Any:
    """Return what `Batch.from_data_list` would, without making the single graphs."""
    count = graph.num_structures
    num_atoms, num_edges = torch.stack([graph.num_atoms, graph.num_edges]).tolist()
    is_native = graph.shifts.is_cpu and graph.vectors.dtype in (torch.float32, torch.float64)
    unit_shifts, shifts = _shifts_natively(graph) if is_native else _shifts(graph)
    types = atom_types(graph, elements)
    of_atoms = graph.atom_properties | {
        "positions": graph.positions,
        "atomic_numbers": graph.numbers,
        "node_attrs": graph.cell.new_zeros(len(types), len(elements)).scatter_(1, types.unsqueeze(1), 1),
    }
    of_structures = graph.properties | {"pbc": graph.pbc}
    of_axes = {"cell": graph.cell.flatten(0, 1), "rcell": of_structures.pop("rcell").flatten(0, 1)}
    of_edges = {"edge_index": graph.edge_index, "shifts": shifts, "unit_shifts": unit_shifts}
    levels = [
        (of_atoms, num_atoms),
        (of_edges, num_edges),
        (of_structures, [1] * count),
        (of_axes, [3] * count),
    ]

    batch = _batch_class()(graph.batch, graph.ptr)
    slices: dict[str, list[int]] = {}
    for fields, sizes in levels:
        vars(batch).update(fields)
        starts = list(accumulate(sizes, initial=0))
        slices |= dict.fromkeys(fields, starts)
    offsets = dict.fromkeys(slices, [0] * (count + 1))
    offsets["edge_index"] = slices["positions"]
    cat_dims: dict[str, int | None] = dict.fromkeys(slices, 0)
    cat_dims["edge_index"] = -1
    for name, values in of_structures.items():
        if values.dim() == 1:  # MACE stacks single numbers.
            cat_dims[name] = None
    vars(batch).update(
        __num_graphs__=count,
        __num_nodes_list__=num_atoms,
        __slices__=slices,
        __cumsum__=offsets,
        __cat_dims__=cat_dims,
    )
    return batch


def _batch_class() -> Any:
    with needs_extra("mace"):
        from mace.tools.torch_geometric import Batch
    return Batch


def _with_reference_labels(items: Any) -> Structures:
    """Return the structures with MACE's REF_energy, REF_forces and REF_stress where the usual are missing."""
    structures = Structures.from_objects(items)
    for kind in ("energy", "forces", "stress"):
        name = REFERENCE_PREFIX + kind
        table, shape = LAYOUTS[kind]
        if name in getattr(structures, table):
            if kind == "stress":
                structures = with_matrix_property(structures, name)
            structures = copy.copy(structures)
            values = _read_field(structures, _Field((kind, name), shape, per_atom=table == "atom_properties"))
            setattr(structures, table, getattr(structures, table) | {kind: values})
    return structures


def _read_fields(
    structures: Structures, labels: dict[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return the fields that the structures give, `labels` among them: those of structures, and of atoms."""
    structures = with_matrix_property(structures, "REF_virials")
    found = {name: _read_field(structures, field) for name, field in (_LABELS | _OTHERS).items()} | labels
    given = {name: values for name, values in found.items() if values is not None}
    weights = {f"{kind}_weight": _weights(structures, kind, given[kind]) for kind in _LABELS if kind in given}
    of_structures: dict[str, Tensor] = {}
    of_atoms: dict[str, Tensor] = {}
    for name, values in (given | weights).items():
        field = _FIELDS[name]
        table = of_atoms if field.per_atom else of_structures
        table[name] = values.nan_to_num(field.default, posinf=torch.inf, neginf=-torch.inf)
    return of_structures, of_atoms


def _add_defaults(graph: Graph) -> None:
    """Give the graph the fields that its structures did not. They are made on its device."""
    for name, field in _FIELDS.items():
        table = graph.atom_properties if field.per_atom else graph.properties
        if name not in table:
            rows = len(graph.numbers) if field.per_atom else graph.num_structures
            table[name] = graph.cell.new_full((rows, *field.shape), field.default)


def _weights(structures: Structures, kind: str, values: Tensor) -> Tensor:
    """Return each structure's weight for a label. One NaN makes it zero, as MACE's losses skip none."""
    given = _read_field(structures, _Field((f"config_{kind}_weight",)))
    weights = values.new_ones(len(structures)) if given is None else given.nan_to_num(1)
    if not values.is_cpu or values.sum().isnan():
        gaps = values.isnan().reshape(len(values), -1).sum(1)
        if _LABELS[kind].per_atom:
            gaps = torch.cat([gaps.new_zeros(1), gaps.cumsum(0)])[structures.ptr].diff()
        weights = weights.masked_fill(gaps > 0, 0)
    shape = _WEIGHTS[f"{kind}_weight"].shape
    return weights.repeat_interleave(math.prod(shape)).view(-1, *shape) if shape else weights


def _read_field(structures: Structures, field: _Field) -> Tensor | None:
    """Return in float64 the first of the field's properties, with its gaps filled from the others."""
    table = structures.atom_properties if field.per_atom else structures.properties
    result = None
    for name in field.names:
        if name not in table:
            continue
        if math.prod(table[name].shape[1:]) == math.prod(field.shape):
            values = table[name].double().reshape(-1, *field.shape)
            result = values if result is None else torch.where(result.isnan(), values, result)
        elif name.startswith(("REF_", "config_")):  # Other programs use the other names for other things.
            raise StructureError(
                f"The rows of {name!r} have the shape {tuple(table[name].shape[1:])} in structure "
                f"{structures.ids[0]}, but must have {field.shape}. Reshape it, or remove it."
            )
    return result


def _padded_cells(structures: Structures, cutoff: float) -> Tensor:
    """Return (B, 3, 3) cells with a new vector for each axis of a molecule, and each zero one of a slab.

    As in MACE, which divides a slab's virial by that cell's volume, the vector lies along the part of its
    Cartesian axis that is still free. Its length is the atoms' extent, twice the cutoff, and 1 Å.
    """
    if structures.pbc.all():
        return structures.cell
    cell, pbc, ptr = (field.numpy(force=True) for field in (structures.cell, structures.pbc, structures.ptr))
    # Numbers that are not finite are left for the builder to refuse, which names the structure.
    positions = np.nan_to_num(structures.positions.numpy(force=True), posinf=0, neginf=0)
    periodic = np.nan_to_num(np.where(pbc[:, :, None], cell, 0), posinf=0, neginf=0)
    # It projects on the directions that no vector has taken yet.
    free = np.tile(np.eye(3), (len(cell), 1, 1))
    is_partial = pbc.any(1) & ~pbc.all(1)
    if is_partial.any():
        free[is_partial] -= np.linalg.pinv(periodic[is_partial]) @ periodic[is_partial]
    padded = cell.copy()
    for axis in range(3):
        candidates = free[:, [axis, 0, 1, 2]]
        lengths = np.linalg.norm(candidates, axis=2, keepdims=True)
        first = np.arange(len(cell)), (lengths[:, :, 0] > _DEGENERATE).argmax(1)
        directions = candidates[first] / lengths[first].clip(_DEGENERATE) * ~pbc[:, axis, None]
        free -= directions[:, :, None] * directions[:, None]
        heights = np.einsum("ni,ni->n", positions, directions.repeat(np.diff(ptr), 0))
        extents = np.maximum.reduceat(heights, ptr[:-1]) - np.minimum.reduceat(heights, ptr[:-1])
        keeps_vector = pbc[:, axis] | (pbc.any(1) & cell[:, axis].any(1))
        is_padded = ~keeps_vector
        padded[is_padded, axis] = ((extents + 2 * cutoff + 1)[:, None] * directions)[is_padded]
    return torch.from_numpy(padded).to(structures.device)
