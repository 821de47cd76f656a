"""Many structures as flat arrays: both the dataset and the batch."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.utils.data import Dataset

from lazygraph.common.torch_versions import is_compiling
from lazygraph.errors import StructureError
from lazygraph.labels import TARGET
from lazygraph.report import Report, conversions_of, join_provenances, provenance_of
from lazygraph.structures.elements import occupant_columns, refuse_mixed, structure_of_atom
from lazygraph.structures.frames import Block, Frame, as_array, as_numeric, stack
from lazygraph.structures.ids import Ids, Tags, as_tags, join_tags
from lazygraph.structures.objects import converter_for, ordered_frame, to_atoms
from lazygraph.structures.ragged import join_ptrs, resolve_index, select_rows

if TYPE_CHECKING:
    import ase

GEOMETRY = ("numbers", "positions", "cell", "pbc", "ptr")
FIELDS = (*GEOMETRY, "ids", "properties", "atom_properties", "report", "tags")  # In the order of `__init__`.
# The fields that can be replaced without changing the number of structures or atoms.
_VALUE_FIELDS = ("positions", "cell", "pbc", "properties", "atom_properties")
_INT64, _FLOAT64, _BOOL = np.dtype(np.int64), np.dtype(np.float64), np.dtype(bool)
# That of a single object without one of its own.
_FIRST_ID = Ids.from_text("0")

Converted = TypeVar("Converted", Frame, "Structures")


class Structures(Dataset["Structures"]):
    """B structures with N atoms in all.

    Attributes:
        numbers: (N,) int64 atomic numbers. A mixed site has that of its main element.
        positions: (N, 3) float64, Cartesian, in Å.
        cell: (B, 3, 3) float64, in Å, with the vectors as rows.
        pbc: (B, 3) bool, true for a periodic axis.
        ptr: (B + 1,) int64. Structure `b` owns the atoms `ptr[b]:ptr[b + 1]`.
        ids: B texts; by default "0", "1" and so on.
        properties: name -> a tensor with a row for each structure.
        atom_properties: name -> a tensor with a row for each atom. `occupant_0` and so on describe
            mixed sites.
        report: what `load` reduced and skipped, and why.
        tags: name -> B texts, such as a formula or a split. A structure that lacks the tag has "".

    A slice, a mask or a list of indices gives a `Structures`, and an integer gives one of length 1.
    Indexing always copies, because a view sent from a worker would take its whole storage along.
    """

    numbers: Tensor
    positions: Tensor
    cell: Tensor
    pbc: Tensor
    ptr: Tensor
    ids: Ids
    properties: dict[str, Tensor]
    atom_properties: dict[str, Tensor]
    report: Report
    tags: Tags
    # For each store that the values come from, a call that raises if it is damaged.
    _origins: tuple[Callable[[], None], ...] = ()
    # The fields of the `Provenance` with which `load` read them, if it did.
    _reading: dict[str, Any] | None = None

    def __init__(
        self,
        numbers: Any,
        positions: Any,
        cell: Any,
        pbc: Any,
        ptr: Any,
        ids: Iterable[object] | None = None,
        properties: Mapping[str, Any] | None = None,
        atom_properties: Mapping[str, Any] | None = None,
        report: Report | None = None,
        tags: Mapping[str, Iterable[object]] | None = None,
    ) -> None:
        self.numbers = as_field("numbers", numbers, torch.int64, (None,))
        self.ptr = as_field("ptr", ptr, torch.int64, (None,))
        num_structures = len(self.ptr) - 1
        if not is_compiling():  # A compiler cannot read it, and the search refuses a bad one too.
            _check_ptr(self.ptr, len(self.numbers))
        self._set_values(positions, cell, pbc, properties, atom_properties)
        self.ids = Ids.from_texts(range(num_structures) if ids is None else ids)
        if not is_compiling() and len(self.ids) != num_structures:
            raise StructureError(
                f"There are {len(self.ids)} ids for {num_structures} structures. Give one each."
            )
        self.report = Report() if report is None else report
        self.tags = as_tags(tags, num_structures)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).setdefault("tags", {})  # Older pickles have none.

    @staticmethod
    def from_objects(items: Any) -> Structures:
        """Gather structures as they are, without reduction.

        `items` is one, or an iterable of: ASE `Atoms`, pymatgen `Structure` or `Molecule`, JARVIS `Atoms`
        or its dict, `Structures`, or a pair of any of these and its target.
        """
        return gather_objects(items)

    @property
    def device(self) -> torch.device:
        return self.positions.device

    @property
    def num_atoms(self) -> Tensor:
        """(B,) the number of atoms in each structure."""
        return self.ptr.diff()

    def __len__(self) -> int:
        return self.ptr.shape[0] - 1

    def __getitem__(self, index: Any) -> Structures:
        items = resolve_index(index.numpy(force=True) if isinstance(index, Tensor) else index, len(self))
        atom_rows, ptr = select_rows(self.ptr.numpy(force=True), items)
        atoms, rows = from_numpy(atom_rows), from_numpy(items.copy())
        return unchecked(
            numbers=_take(self.numbers, atoms),
            positions=_take(self.positions, atoms),
            cell=_take(self.cell, rows),
            pbc=_take(self.pbc, rows),
            ptr=from_numpy(ptr).to(self.ptr.device),
            ids=self.ids.take(items),
            properties={name: _take(values, rows) for name, values in self.properties.items()},
            atom_properties={name: _take(values, atoms) for name, values in self.atom_properties.items()},
            report=Report(),
            tags={name: texts.take(items) for name, texts in self.tags.items()},
            _origins=self._origins,
            _reading=self._reading,
        )

    def __getitems__(self, indices: Sequence[int]) -> Structures:
        """Let a `DataLoader` fetch a batch in one gather."""
        return self[indices]

    def __iter__(self) -> Iterator[Structures]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: Structures) -> Structures:  # type: ignore[override]
        return concatenate([self, other]) if isinstance(other, Structures) else NotImplemented

    def __repr__(self) -> str:
        parts = [f"{len(self):,} structures", f"{len(self.numbers):,} atoms"]
        for kind in ("properties", "atom_properties", "tags"):
            if getattr(self, kind):
                parts.append(f"{kind}={list(getattr(self, kind))}")
        return f"Structures({', '.join(parts)})"

    def replace(self, **fields: Any) -> Structures:
        """Return structures with the given fields changed and the others shared.

        New `atom_properties` do not take the occupants from mixed sites, unless `numbers` is new too.
        """
        if "atom_properties" in fields and "numbers" not in fields:
            labels = fields["atom_properties"] or {}
            if not occupant_columns(labels):
                fields["atom_properties"] = {**labels, **occupant_columns(self.atom_properties)}
        kept = {name: getattr(self, name) for name in FIELDS}
        if is_compiling():
            return Structures(**{**kept, **fields})
        if not fields or not all(name in _VALUE_FIELDS for name in fields):
            structures = Structures(**kept | fields)
        else:
            # Checking `ptr` again would wait for a GPU.
            structures = unchecked(**kept)
            structures._set_values(**{name: fields.get(name, kept[name]) for name in _VALUE_FIELDS})
        structures._origins, structures._reading = self._origins, self._reading
        return structures

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Structures:
        """Return the structures with their tensors on `device`."""
        return self._map_tensors(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Structures:
        return self._map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a store, which `lazygraph.load(path)` opens memory-mapped."""
        from lazygraph.io.store import save  # The store builds on this module.

        save(self, path)

    def to_ase(self) -> list[ase.Atoms]:
        """Return an ASE `Atoms` for each structure, with its id, properties and tags."""
        refuse_mixed(self, "ASE")
        return [to_atoms(frame.copy()) for frame in to_block(self).frames()]

    def _set_values(self, positions: Any, cell: Any, pbc: Any, properties: Any, atom_properties: Any) -> None:
        num_atoms, num_structures = self.numbers.shape[0], self.ptr.shape[0] - 1
        self.positions = as_field("positions", positions, torch.float64, (num_atoms, 3))
        self.cell = as_field("cell", cell, torch.float64, (num_structures, 3, 3))
        self.pbc = as_field("pbc", pbc, torch.bool, (num_structures, 3))
        self.properties = _as_properties(properties, num_structures, "structure")
        self.atom_properties = _as_properties(atom_properties, num_atoms, "atom")

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> Structures:
        return unchecked(
            **{name: change(getattr(self, name)) for name in GEOMETRY},
            ids=self.ids,
            properties={name: change(values) for name, values in self.properties.items()},
            atom_properties={name: change(values) for name, values in self.atom_properties.items()},
            report=self.report,
            tags=dict(self.tags),
            _origins=self._origins,
            _reading=self._reading,
        )


def concatenate(parts: Sequence[Structures]) -> Structures:
    """Join one or more `Structures`. A property that only some have is NaN for the rest, and a tag empty."""
    ptrs = [part.ptr.numpy(force=True) for part in parts]
    reading = parts[0]._reading
    if any(part._reading != reading for part in parts):
        reading = join_provenances(list(map(provenance_of, parts)))._asdict()
    return unchecked(
        **{
            name: torch.cat([getattr(part, name) for part in parts])
            for name in ("numbers", "positions", "cell", "pbc")
        },
        ptr=from_numpy(join_ptrs(ptrs)).to(parts[0].ptr.device),
        ids=Ids.concatenate([part.ids for part in parts]),
        properties=_join_properties([(part.properties, len(part)) for part in parts]),
        atom_properties=_join_properties([(part.atom_properties, part.numbers.shape[0]) for part in parts]),
        report=Report(),
        tags=join_tags([(part.tags, len(part)) for part in parts]),
        _origins=tuple({origin: None for part in parts for origin in part._origins}),
        _reading=reading,
    )


def owner_of(structures: Structures, atom: int) -> str:
    """Return the id of the structure that holds `atom`."""
    return structures.ids[structure_of_atom(structures, atom)]


def to_block(structures: Structures) -> Block:
    """Return the same arrays in NumPy."""
    return Block(
        **{name: getattr(structures, name).numpy(force=True) for name in GEOMETRY},
        ids=structures.ids,
        properties={name: as_array(values) for name, values in structures.properties.items()},
        atom_properties={name: as_array(values) for name, values in structures.atom_properties.items()},
        tags=dict(structures.tags),
        converted=tuple(conversions_of(structures)),
        origins=structures._origins,
    )


def from_block(block: Block, report: Report) -> Structures:
    """Return the same arrays in torch."""
    return unchecked(
        **{name: from_numpy(getattr(block, name)) for name in GEOMETRY},
        ids=block.ids,
        properties={name: from_numpy(values) for name, values in block.properties.items()},
        atom_properties={name: from_numpy(values) for name, values in block.atom_properties.items()},
        report=report,
        tags=block.tags,
        _origins=block.origins,
    )


def from_frame(frame: Frame) -> Structures:
    """Return a copy of one structure. This is several times as fast as `stack`, which dynamics needs."""
    structures = unchecked()
    structures.numbers = from_numpy(frame.numbers.astype(_INT64, "C", "same_kind"))
    structures.positions = from_numpy(frame.positions.astype(_FLOAT64, "C", "same_kind"))
    structures.cell = from_numpy(frame.cell[None].astype(_FLOAT64, "C"))
    structures.pbc = from_numpy(frame.pbc[None].astype(_BOOL))
    structures.ptr = from_numpy(np.array((0, len(frame.numbers)), _INT64))
    structures.ids = _FIRST_ID if frame.id == "0" else Ids.from_text(str(frame.id))
    structures.properties, structures.atom_properties, structures.tags = {}, {}, {}
    # Unlike a copy, joining gives the byte order that torch needs.
    for name, row in frame.properties.items():
        structures.properties[name] = from_numpy(np.concatenate([row[None]]))
    for name, rows in frame.atom_properties.items():
        structures.atom_properties[name] = from_numpy(np.concatenate([rows]))
    for name, text in frame.tags.items():
        structures.tags[name] = Ids.from_text(str(text))
    structures.report = Report()
    return structures


def gather_objects(items: Any, positions: Iterable[int] | None = None) -> Structures:
    """Return one structure, a pair of one and its target, or an iterable of those, as `Structures`.

    `positions` are the items' places in a larger dataset, which name those without an id.
    """
    if isinstance(items, Structures):
        return items
    converter = converter_for(items)
    if converter and positions is None:
        return from_frame(ordered_frame(converter, items, 0))
    if converter or _is_pair(items) or isinstance(items, str | dict) or not isinstance(items, Iterable):
        items = [items]
    may_change = not isinstance(items, list | tuple)
    numbered = enumerate(items) if positions is None else zip(positions, items, strict=True)
    parts: list[Structures] = []
    frames: list[Frame] = []
    for position, item in numbered:
        converted = _convert(item, position)
        if isinstance(converted, Frame):
            frames.append(converted.copy() if may_change else converted)
            continue
        if frames:
            parts.append(_from_frames(frames))
            frames = []
        parts.append(converted)
    if frames or not parts:
        parts.append(_from_frames(frames))
    return parts[0] if len(parts) == 1 else concatenate(parts)


def is_structure(item: Any) -> bool:
    return isinstance(item, Structures) or converter_for(item) is not None


def with_target(structure: Converted, target: Any) -> Converted:
    """Return the structure with the property `target`."""
    values = as_numeric(target)
    if values is None:
        name = structure.id if isinstance(structure, Frame) else ", ".join(structure.ids[:3])
        raise StructureError(
            f"Structure {name} has the target {target!r}. Give a number or an array of them."
        )
    if isinstance(structure, Frame):
        structure.properties[TARGET] = values
        return structure
    rows = torch.tensor(values[None] if len(structure) == 1 else values, device=structure.device)
    return structure.replace(properties=structure.properties | {TARGET: rows})


def _is_pair(item: Any) -> bool:
    """Tell `(structure, target)` from two structures, and from a structure and a pair."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    return is_structure(item[0]) and not (is_structure(item[1]) or _is_pair(item[1]))


def _convert(item: Any, position: int) -> Frame | Structures:
    """Convert one object or pair. A `Structures` stays one."""
    if isinstance(item, Structures):
        return item
    converter = converter_for(item)
    if converter:
        return ordered_frame(converter, item, position)
    if _is_pair(item):
        structure, target = item
        converted: Any = _convert(structure, position)
        try:
            return with_target(converted, target)
        except StructureError as error:
            error.index = position
            raise
    raise TypeError(
        f"Item {position} is a {type(item).__name__}, which is no structure. Pass ASE Atoms, a pymatgen "
        "Structure or Molecule, JARVIS Atoms or its dict, Structures, or a pair of one and its target. "
        "`lazygraph.load` reads files."
    )


def _from_frames(frames: list[Frame]) -> Structures:
    if len(frames) == 1:
        return from_frame(frames[0])
    report = Report()
    block = stack(frames, report)
    for remark in report.warnings:
        warnings.warn(remark.reason, stacklevel=4)
    return from_block(block, report)


def _join_properties(parts: Sequence[tuple[dict[str, Tensor], int]]) -> dict[str, Tensor]:
    """Join the properties of several parts, each given with its number of rows."""
    joined = {}
    for name in dict.fromkeys(name for properties, _ in parts for name in properties):
        present = [properties[name] for properties, _ in parts if name in properties]
        shapes = {tuple(values.shape[1:]) for values in present}
        if len(shapes) > 1:
            raise StructureError(
                f"Property {name!r} has rows of different shapes, {sorted(shapes)}. "
                "Give it one shape, or remove it."
            )
        [shape] = shapes
        is_float = [values.is_floating_point() or values.is_complex() for values in present]
        dtype = present[0].dtype if all(is_float) else torch.float64
        pieces = []
        for properties, rows in parts:
            if name in properties:
                pieces.append(properties[name])
            elif rows:
                pieces.append(present[0].new_full((rows, *shape), torch.nan, dtype=dtype))
        if any(is_float) and not all(is_float):
            # Torch would round whole numbers to the type of the floats beside them, however narrow.
            pieces.append(present[0].new_empty((0, *shape), dtype=torch.float64))
        joined[name] = torch.cat(pieces)
    return joined


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    return tensor.index_select(0, rows if tensor.is_cpu else rows.to(tensor.device))


def unchecked(**fields: Any) -> Structures:
    """Assemble fields that are right by construction, as checking them would slow every batch."""
    structures = Structures.__new__(Structures)
    vars(structures).update(fields)
    return structures


def _as_tensor(name: str, values: Any) -> Tensor:
    """Return `values` as a tensor, with Python floats kept in float64."""
    if isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
        # Torch takes neither read-only memory, negative strides nor a foreign byte order.
        return from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))
    except (TypeError, ValueError) as error:
        raise StructureError(f"{name} must be a rectangular array of numbers: {error}") from error


def as_field(name: str, values: Any, dtype: torch.dtype, shape: tuple[int | None, ...]) -> Tensor:
    """Return `values` in `dtype`, checked against `shape`, where None admits any length."""
    tensor = _as_tensor(name, values)
    if tensor.numel() == 0 and shape[0] == 0:
        tensor = tensor.reshape([size or 0 for size in shape])
    fits = tensor.dim() == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise StructureError(f"{name} has shape {tuple(tensor.shape)}, but must have shape ({wanted}).")
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex():
        raise StructureError(f"{name} is complex. Pass real numbers.")
    converted = tensor.to(dtype)
    # Comparing waits for a GPU, so it is left to conversions that can lose something.
    can_lose = dtype is torch.bool or (tensor.is_floating_point() and not dtype.is_floating_point)
    if can_lose and not torch.equal(converted.to(tensor.dtype), tensor):
        wanted = "booleans" if dtype == torch.bool else "whole numbers"
        raise StructureError(f"{name} must hold {wanted}, but holds other values.")
    return converted


def _as_properties(properties: Mapping[str, Any] | None, rows: int, unit: str) -> dict[str, Tensor]:
    """Return `properties` as tensors that each have a row for every `unit`."""
    tensors = {name: _as_tensor(f"Property {name!r}", values) for name, values in (properties or {}).items()}
    for name, tensor in tensors.items():
        if tensor.shape[:1] != (rows,):
            raise StructureError(
                f"Property {name!r} has shape {tuple(tensor.shape)}, "
                f"but needs {rows} rows: one for each {unit}."
            )
    return tensors


def _check_ptr(ptr: Tensor, num_atoms: int) -> None:
    offsets = ptr.numpy(force=True)
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != num_atoms or (offsets[1:] < offsets[:-1]).any():
        raise StructureError(
            f"ptr is {offsets}, but must rise from 0 to the number of atoms, {num_atoms}: "
            "structure b owns the atoms ptr[b]:ptr[b + 1]."
        )
