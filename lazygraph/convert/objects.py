"""Between `Structures` and the objects that users hold."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from lazygraph.convert.frames import Block, Frame, as_numeric, stack
from lazygraph.convert.toolkits import converter_for, refuse_fillings
from lazygraph.errors import StructureError
from lazygraph.labels import ATOM_LABELS, TARGET, as_voigt
from lazygraph.report import Report
from lazygraph.structures import Structures, concatenate
from lazygraph.structures.mixtures import occupant_columns, refuse_mixed

if TYPE_CHECKING:
    import ase

Converted = TypeVar("Converted", Frame, Structures)

_STRUCTURE_RESULTS = ("energy", "free_energy", "stress", "dipole", "magmom")


def gather_objects(items: Any, positions: Iterable[int] | None = None) -> Structures:
    """Return one structure, a pair of one and its target, or an iterable of those, as `Structures`.

    `positions` are the items' places in a larger dataset, which name those without an id.
    """
    if isinstance(items, Structures):
        return items
    if positions is None and (converter := converter_for(items)):
        return _to_frame(converter, items, 0).to_structures()
    if (
        is_structure(items)
        or is_pair(items)
        or isinstance(items, str | dict)
        or not isinstance(items, Iterable)
    ):
        items = [items]
    is_lazy = not isinstance(items, list | tuple)
    parts: list[Structures] = []
    frames: list[Frame] = []
    for position, item in enumerate(items) if positions is None else zip(positions, items, strict=True):
        converted = item if isinstance(item, Structures) else _convert(item, position)
        if isinstance(converted, Frame):
            frames.append(converted.copy() if is_lazy else converted)
        else:
            parts += [_from_frames(frames), converted] if frames else [converted]
            frames = []
    if frames or not parts:
        parts.append(_from_frames(frames))
    return parts[0] if len(parts) == 1 else concatenate(parts)


def is_structure(item: Any) -> bool:
    return isinstance(item, Structures) or converter_for(item) is not None


def is_pair(item: Any) -> bool:
    """Tell `(structure, target)` from two structures, and from a structure and a pair."""
    return (
        isinstance(item, tuple | list)
        and len(item) == 2
        and is_structure(item[0])
        and not (is_structure(item[1]) or is_pair(item[1]))
    )


def _to_frame(converter: Callable[[Any], Frame], item: Any, position: int) -> Frame:
    """`position` is the id of an object that has none."""
    try:
        frame = refuse_fillings(converter(item))
    except StructureError as error:
        raise StructureError(f"Structure {position}: {error}", index=position) from error
    if frame.id is None:
        frame.id = str(position)
    if frame.notes:
        # Only a graph may be wanted, so this is no error. One text keeps a loop from repeating it.
        warnings.warn("Atoms that changed after their labels were calculated get none of them.", stacklevel=2)
    return frame


def _convert(item: Any, position: int) -> Frame | Structures:
    """Convert one object or pair."""
    if converter := converter_for(item):
        return _to_frame(converter, item, position)
    if is_pair(item):
        structure, target = item
        converted: Any = structure if isinstance(structure, Structures) else _convert(structure, position)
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


def with_target(structure: Converted, target: Any) -> Converted:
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


def _from_frames(frames: list[Frame]) -> Structures:
    if len(frames) == 1:
        return frames[0].to_structures()
    report = Report()
    block = stack(frames, report)
    for remark in report.warnings:
        warnings.warn(remark.reason, stacklevel=4)
    report.converted += block.converted
    return block.to_structures(report)


def to_ase(structures: Structures) -> list[ase.Atoms]:
    """Return an `Atoms` for each structure, with labels where ASE's own readers put them."""
    refuse_mixed(structures, "ASE")
    # A look at one structure must not read its whole store.
    block = Block.from_structures(structures)._replace(origins=())
    return [_to_atoms(frame.copy()) for frame in block.frames()]


def _to_atoms(frame: Frame) -> ase.Atoms:
    from ase import Atoms
    from ase.calculators.singlepoint import SinglePointCalculator

    atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)
    info, arrays = frame.properties, frame.atom_properties
    for name in occupant_columns(arrays):
        del arrays[name]
    results = {key: info.pop(key) for key in _STRUCTURE_RESULTS if key in info}
    results |= {key: arrays.pop(key) for key in ATOM_LABELS if key in arrays}
    if "stress" in results and results["stress"].shape == (3, 3):
        results["stress"] = as_voigt(results["stress"])
    atoms.info = {**info, **{name: text for name, text in frame.tags.items() if text}, "id": frame.id}
    atoms.arrays = arrays | atoms.arrays
    if results:
        atoms.calc = SinglePointCalculator(atoms)
        atoms.calc.results = results
    return atoms
