"""`Collate`: structures in, the batch that MACE's models and losses take out."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.adapters._mace_cells import padded_cells
from lazygraph.adapters._mace_fields import add_defaults, read_fields, with_reference_labels
from lazygraph.adapters._potentials import PotentialCollate, read_elements
from lazygraph.adapters.pinning import pinnable
from lazygraph.common.extras import needs_extra
from lazygraph.errors import StructureError
from lazygraph.graph import Graph
from lazygraph.structures import Structures

__all__ = ["Collate", "attach"]


class Collate(PotentialCollate):
    """Builds the `Batch` that MACE's `AtomicData` and `DataLoader` give.

    Call it on anything that a `GraphBuilder` takes. It is picklable. A label that a structure lacks is zero,
    and so is its weight.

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
        if heads is not None and (isinstance(heads, str) or not 0 < len(set(heads)) == len(heads)):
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
        structures, labels = self._read(with_reference_labels(items))
        fields, of_atoms = read_fields(structures, labels)
        fields["head"] = structures.ptr.new_tensor(self._head_indices(structures))
        if self._type_weights:
            kinds = structures.tags.get("config_type", [""] * len(structures))
            factors = [self._type_weights.get(kind or "Default", 1.0) for kind in kinds]
            fields["weight"] = structures.positions.new_tensor(factors) * fields.get("weight", 1.0)
        padded = copy.copy(structures)
        padded.cell = padded_cells(structures, self._cutoff)
        normals = torch.linalg.cross(padded.cell.roll(-1, 1), padded.cell.roll(1, 1))
        fields["volume"] = (padded.cell[:, 0] * normals[:, 0]).sum(1)
        fields["rcell"] = (normals * (2 * torch.pi / fields["volume"]).view(-1, 1, 1)).nan_to_num(0, 0, 0)
        graph = self._build(padded, fields, of_atoms)
        add_defaults(graph)
        return pinnable(_as_batch(graph, self._types(graph), len(self._elements)), graph.device)

    def _head_indices(self, structures: Structures) -> list[int]:
        if self._head is not None:
            return [self._heads.index(self._head)] * len(structures)
        names = list(structures.tags.get("head", [""] * len(structures)))
        if not self._heads:
            if len(found := sorted(set(names) - {""})) > 1:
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
    # MACE has no use for the vectors, so their memory takes the result.
    tensors = graph.shifts, graph.cell.contiguous(), graph.num_edges, graph.vectors
    shifts, cell, num_edges, out = (tensor.data_ptr() for tensor in tensors)
    sizes = graph.num_structures, len(graph.shifts)
    units = _cpu.cartesian_shifts(shifts, cell, num_edges, out, *sizes, graph.cell.dtype is torch.float64)
    return units, graph.vectors


def _as_batch(graph: Graph, types: Tensor, num_types: int) -> Any:
    """Return what `Batch.from_data_list` would, without making the single graphs."""
    count = graph.num_structures
    num_atoms, num_edges = torch.stack([graph.num_atoms, graph.num_edges]).tolist()
    is_native = graph.shifts.is_cpu and graph.vectors.dtype in (torch.float32, torch.float64)
    unit_shifts, shifts = _shifts_natively(graph) if is_native else _shifts(graph)
    of_atoms = graph.atom_properties | {
        "positions": graph.positions,
        "atomic_numbers": graph.numbers,
        "node_attrs": graph.cell.new_zeros(len(types), num_types).scatter_(1, types.unsqueeze(1), 1),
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
    scalars = [name for name, values in of_structures.items() if values.dim() == 1]
    vars(batch).update(
        __num_graphs__=count,
        __num_nodes_list__=num_atoms,
        __slices__=slices,
        __cumsum__=dict.fromkeys(slices, [0] * (count + 1)) | {"edge_index": slices["positions"]},
        __cat_dims__=dict.fromkeys(slices, 0) | dict.fromkeys(scalars) | {"edge_index": -1},
    )
    return batch


def _batch_class() -> Any:
    with needs_extra("mace"):
        from mace.tools.torch_geometric import Batch
    return Batch
