"""Primitive cells, in the Cartesian frame of the cell that was read."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lazygraph.common.machine import raise_if_of_machine
from lazygraph.convert.frames import Frame
from lazygraph.io.cleanup.stand_ins import with_stand_ins, without_stand_ins
from lazygraph.io.cleanup.translations import may_reduce

# pymatgen's time grows with the cube of the atoms, to a second here, so spglib folds larger cells first.
_MOST_FOR_PYMATGEN = 512
# spglib's grows with their square, to about half a minute here.
MOST_ATOMS = 20_000


def reduce_frames(frames: Sequence[Frame], is_final: Sequence[bool], tolerance: float) -> list[Frame]:
    """Return `frames`, with the crystals in their primitive cells unless final or with per-atom data."""
    given, frames = frames, list(map(with_stand_ins, frames))
    reduced = list(frames)
    crystals = [
        i for i, one in enumerate(frames) if one.pbc.all() and not (one.atom_properties or is_final[i])
    ]
    for index in np.compress(may_reduce([frames[index] for index in crystals], tolerance), crystals):
        reduced[index] = _reduce_or_keep(frames[index], tolerance)
    return list(map(without_stand_ins, reduced, given))


def _reduce_or_keep(frame: Frame, tolerance: float) -> Frame:
    try:
        if len(frame.numbers) > MOST_ATOMS:
            raise ValueError(f"it has more than {MOST_ATOMS:,} atoms")
        smaller = _with_spglib(frame, tolerance) if len(frame.numbers) > _MOST_FOR_PYMATGEN else frame
        if len(smaller.numbers) <= _MOST_FOR_PYMATGEN:
            smaller = _with_pymatgen(smaller, tolerance)
    # Whatever pymatgen or spglib fails with, the cell as it was read is still right.
    except Exception as error:
        raise_if_of_machine(error)
        return replace(frame, notes=(*frame.notes, f"it looks like a supercell but is kept whole: {error}."))
    return smaller if len(smaller.numbers) < len(frame.numbers) else frame


def _with_pymatgen(frame: Frame, tolerance: float) -> Frame:
    from pymatgen.core import Structure

    with warnings.catch_warnings():
        # It warns of elements without an electronegativity, which plays no part here.
        warnings.simplefilter("ignore")
        structure = Structure(frame.cell, frame.numbers.tolist(), frame.positions, coords_are_cartesian=True)
        primitive = structure.get_primitive_structure(tolerance=tolerance)
    numbers = np.array(primitive.atomic_numbers, dtype=np.int64)
    return replace(frame, numbers=numbers, positions=primitive.cart_coords, cell=primitive.lattice.matrix)


def _with_spglib(frame: Frame, tolerance: float) -> Frame:
    import spglib

    original: Any = (frame.cell, frame.positions @ np.linalg.inv(frame.cell), frame.numbers)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        found = spglib.standardize_cell(original, to_primitive=True, no_idealize=True, symprec=tolerance)
    if found is None:
        raise ValueError("spglib found no primitive cell")
    cell, fractions, numbers = map(np.asarray, found)
    return replace(frame, numbers=numbers.astype(np.int64), positions=fractions @ cell, cell=cell)
