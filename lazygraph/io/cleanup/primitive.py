"""Primitive cells, in the Cartesian frame of the cell that was read."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lazygraph.common.files import raise_if_of_machine
from lazygraph.convert.frames import Frame
from lazygraph.io.cleanup.translations import fold, may_reduce
from lazygraph.structures.elements import SYMBOLS
from lazygraph.structures.mixtures import is_occupant
from lazygraph.structures.ragged import Integers

# pymatgen's time grows with the cube of the atoms, to a second here, so larger cells are folded first.
_MOST_FOR_PYMATGEN = 512
# Shares that were added up in another order differ only beyond these decimals.
_SHARE_DECIMALS = 9


def find_reducible(frames: Sequence[Frame], tolerance: float) -> NDArray[np.bool_]:
    """Return (B,) flags: true for a crystal without per-atom labels that may have a smaller cell."""
    flags = np.array(
        [frame.pbc.all() and all(map(is_occupant, frame.atom_properties)) for frame in frames], bool
    )
    crystals = [_with_stand_ins(frame)[0] for frame in compress(frames, flags)]
    flags[flags] = may_reduce(crystals, tolerance)
    return flags


def to_primitive(frame: Frame, tolerance: float) -> Frame:
    """Return the primitive cell of such a crystal, or `frame` itself if that is no smaller."""
    smaller, examples = _with_stand_ins(frame)
    try:
        if len(smaller.numbers) > _MOST_FOR_PYMATGEN:
            smaller = fold(smaller, tolerance)
        if len(smaller.numbers) <= _MOST_FOR_PYMATGEN:
            smaller = _with_pymatgen(smaller, tolerance)
    # Whatever pymatgen fails with, the cell as it was read is still right.
    except Exception as error:
        raise_if_of_machine(error)
        return replace(frame, notes=(*frame.notes, f"it looks like a supercell but is kept whole: {error}."))
    if len(smaller.numbers) == len(frame.numbers):
        return frame
    if examples is None:
        return smaller
    rows = examples[smaller.numbers - 1]
    occupants = {name: values[rows] for name, values in frame.atom_properties.items()}
    return replace(smaller, numbers=frame.numbers[rows], atom_properties=occupants)


def _with_stand_ins(frame: Frame) -> tuple[Frame, Integers | None]:
    """Give each kind of mixed site a made-up element, so that a search for symmetry tells them apart.

    Return the ordered frame, and a site of each kind. A frame without mixed sites stays as it is.
    """
    if not frame.atom_properties:
        return frame, None
    elements, shares = frame.occupants()
    # A half and a half may be listed in either order.
    fillings = np.sort(np.where(shares > 0, elements + 1j * shares.round(_SHARE_DECIMALS), 0), axis=1)
    _, examples, kinds = np.unique(fillings, axis=0, return_index=True, return_inverse=True)
    numbers = kinds.reshape(-1) + 1
    if len(examples) >= len(SYMBOLS):
        # There are too few elements. A lone atom of its kind rules out any smaller cell.
        numbers = np.where(np.arange(len(numbers)) == 0, 2, 1)
    return replace(frame, numbers=numbers, atom_properties={}), examples


def _with_pymatgen(frame: Frame, tolerance: float) -> Frame:
    from pymatgen.core import Structure

    with warnings.catch_warnings():
        # It warns of elements without an electronegativity, which plays no part here.
        warnings.simplefilter("ignore")
        structure = Structure(frame.cell, frame.numbers.tolist(), frame.positions, coords_are_cartesian=True)
        primitive = structure.get_primitive_structure(tolerance=tolerance)
    numbers = np.array(primitive.atomic_numbers, dtype=np.int64)
    return replace(frame, numbers=numbers, positions=primitive.cart_coords, cell=primitive.lattice.matrix)
