"""Primitive cells, in the Cartesian frame of the cell that was read.

pymatgen reduces them. It is slow, so a quick test of many crystals at once first rules out most, and a large
cell is first folded along its translations.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from lazygraph.common.files import raise_if_of_machine
from lazygraph.structures.core import from_frame
from lazygraph.structures.elements import SYMBOLS, is_occupant, occupants
from lazygraph.structures.frames import Floats, Frame
from lazygraph.structures.ragged import Integers, ptr_from_sizes

# pymatgen's time grows with the cube of the atoms, to a second here, so larger cells are folded first.
_MAX_ATOMS_FOR_PYMATGEN = 512
# Shares that were added up in another order differ only beyond these decimals.
_SHARE_DECIMALS = 9

# The reach of the quick test, in tolerances, and the atoms that it tries first. See `may_reduce`.
_SLACK = 4.0
_PROBES = 4
# Multiples of it spread the probes evenly over a crystal's atoms, whatever their order.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def find_reducible(frames: Sequence[Frame], tolerance: float) -> NDArray[np.bool_]:
    """Return (B,) flags: true for a crystal without per-atom labels that may have a smaller cell."""
    are_candidates = [frame.pbc.all() and all(map(is_occupant, frame.atom_properties)) for frame in frames]
    flags = np.array(are_candidates, dtype=bool)
    crystals = [_with_stand_ins(frame)[0] for frame in compress(frames, flags)]
    flags[flags] = may_reduce(crystals, tolerance)
    return flags


def to_primitive(frame: Frame, tolerance: float) -> Frame:
    """Return the primitive cell of such a crystal, or `frame` itself if that is no smaller."""
    smaller, examples = _with_stand_ins(frame)
    try:
        if len(smaller.numbers) > _MAX_ATOMS_FOR_PYMATGEN:
            smaller = _fold(smaller, tolerance)
        if len(smaller.numbers) <= _MAX_ATOMS_FOR_PYMATGEN:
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
    columns = {name: values[rows] for name, values in frame.atom_properties.items()}
    return replace(smaller, numbers=frame.numbers[rows], atom_properties=columns)


def _with_stand_ins(frame: Frame) -> tuple[Frame, Integers | None]:
    """Give each kind of mixed site a made-up element, so that a search for symmetry tells them apart.

    Return the ordered frame, and a site of each kind. A frame without mixed sites stays as it is.
    """
    if not frame.atom_properties:
        return frame, None
    elements, shares = (values.numpy() for values in occupants(from_frame(frame)))
    # A half and a half may be listed in either order.
    contents = np.sort(np.where(shares > 0, elements + 1j * shares.round(_SHARE_DECIMALS), 0), axis=1)
    _, examples, kinds = np.unique(contents, axis=0, return_index=True, return_inverse=True)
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


def may_reduce(crystals: Sequence[Frame], tolerance: float) -> NDArray[np.bool_]:
    """Return (B,) flags: false where `get_primitive_structure(tolerance)` surely changes nothing.

    pymatgen reduces a cell only if one vector takes every atom to within 2 tolerances of another of its
    element, on each axis. That vector carries any chosen atom next to another, so the exact vector between
    those two does the same within 4 tolerances. Testing all such vectors on any atoms can therefore pass a
    crystal that does not reduce, but never fail one that does. A few atoms rule out most crystals. A
    supercell with a defect takes a look at all of them.
    """
    from scipy.spatial import cKDTree

    if not crystals:
        return np.zeros(0, dtype=bool)
    sizes = np.array([len(crystal.numbers) for crystal in crystals])
    ptr, owner = ptr_from_sizes(sizes), np.arange(len(crystals)).repeat(sizes)
    numbers = np.concatenate([crystal.numbers for crystal in crystals])
    cells = np.array([crystal.cell for crystal in crystals])
    positions = np.concatenate([crystal.positions for crystal in crystals])
    fractions = np.einsum("ni,nij->nj", positions, np.linalg.inv(cells)[owner])
    reach = _SLACK * tolerance / np.linalg.norm(cells, axis=2).min(axis=1)

    # A group is the atoms of one element in one crystal.
    group = owner * len(SYMBOLS) + numbers
    counts = np.bincount(group, minlength=len(crystals) * len(SYMBOLS)).reshape(len(crystals), -1)
    formula_units = np.gcd.reduce(counts, axis=1)
    rarest = np.where(counts > 0, counts, len(numbers) + 1).argmin(axis=1)

    # The candidates lead from the first atom of the rarest element to each of its others.
    members = np.flatnonzero((numbers == rarest[owner]) & (formula_units[owner] > 1))
    anchors = members[owner[members].searchsorted(owner[members])]
    members, anchors = members[members != anchors], anchors[members != anchors]
    crystal, vectors = owner[members], fractions[members] - fractions[anchors]

    # Repeated as often as there are formula units, a translation comes back to the lattice.
    cycles = vectors * formula_units[crystal, None]
    closes = np.abs(cycles - cycles.round()).max(axis=1) <= (reach * formula_units)[crystal]
    crystal, vectors = crystal[closes], vectors[closes]

    # The group is a fourth coordinate, so that one tree serves all and groups never meet.
    relevant = np.isin(owner, crystal)
    points = np.column_stack([fractions % 1.0 % 1.0, group])
    tree = cKDTree(points[relevant], boxsize=[1.0, 1.0, 1.0, counts.size + 1.0])
    for probe in range(1, _PROBES + 1):
        if not len(crystal):
            break
        moved = points[ptr[crystal] + (probe * _GOLDEN_RATIO % 1 * sizes[crystal]).astype(np.int64)]
        moved[:, :3] += vectors
        distances, _ = tree.query(moved, p=np.inf, distance_upper_bound=2 * reach.max())
        lands = distances <= reach[crystal]
        crystal, vectors = crystal[lands], vectors[lands]
    flags = np.zeros(len(crystals), dtype=bool)
    for index in np.unique(crystal):
        atoms = points[ptr[index] : ptr[index + 1]]
        found = _first_translation(vectors[crystal == index], atoms, cells[index], _SLACK * tolerance)
        flags[index] = found is not None
    return flags


def _fold(crystal: Frame, tolerance: float) -> Frame:
    """Return the crystal in a smaller cell, for as long as a translation maps it onto itself.

    Each step at least halves the atoms, so the time is nearly proportional to their number.
    """
    from ase.geometry import minkowski_reduce
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    while True:
        numbers, cell = crystal.numbers, minkowski_reduce(crystal.cell)[0]
        fractions = crystal.positions @ np.linalg.inv(cell) % 1.0 % 1.0
        kinds, counts = np.unique(numbers, return_counts=True)
        rarest = fractions[numbers == kinds[counts.argmin()]]
        vectors = _shortest(rarest[1:] - rarest[0])
        vectors = vectors[np.linalg.norm(vectors @ cell, axis=1).argsort(kind="stable")]
        images = _first_translation(vectors, np.column_stack([fractions, numbers]), cell, 2 * tolerance)
        if images is None:
            return crystal

        # The atoms that the translation leads through become one.
        atoms = np.arange(len(numbers))
        num_orbits, orbit = connected_components(coo_array((np.ones(len(atoms)), (atoms, images))))
        order, kept = len(atoms) // num_orbits, np.unique(orbit, return_index=True)[1]
        steps = fractions[images] - fractions
        # Around an orbit the displacements cancel, so their mean is exact.
        translation = steps[0] + _shortest(steps - steps[0]).mean(axis=0)
        smaller = _lattice_with((order * translation).round().astype(np.int64), order) @ cell
        offsets = crystal.positions - crystal.positions[kept[orbit]]
        drift = _shortest(offsets @ np.linalg.inv(smaller)) @ smaller
        if order == 1 or (np.bincount(orbit) != order).any() or np.abs(drift).max() > 2 * tolerance:
            return crystal
        crystal = replace(crystal, numbers=numbers[kept], positions=crystal.positions[kept], cell=smaller)


def _shortest(fractions: Floats) -> Floats:
    """Return the images of fractional vectors that lie between -0.5 and 0.5."""
    return fractions - fractions.round()


def _lattice_with(numerators: Integers, order: int) -> Floats:
    """Return a basis of the lattice that the unit vectors span together with `numerators / order`."""
    basis, rest = [], numerators % order
    for axis, pivot in enumerate(order * np.eye(3, dtype=np.int64)):
        while rest[axis]:  # Euclid's algorithm, on whole vectors.
            pivot, rest = rest, (pivot - pivot[axis] // rest[axis] * rest) % order
        basis.append(pivot)
    return np.array(basis) / order


def _first_translation(vectors: Floats, points: Floats, cell: Floats, reach: float) -> Integers | None:
    """Return where each of a crystal's `points` goes under the first vector that takes all next to others."""
    from scipy.spatial import cKDTree

    # In units of the reach along each axis, so that a point lands if it comes within 1 of another.
    scale = np.append(np.linalg.norm(cell, axis=1) / reach, 2)
    box = scale * [1, 1, 1, points[:, 3].max() + 2]
    points, vectors = points * scale % box, np.pad(vectors, ((0, 0), (0, 1))) * scale
    tree = cKDTree(points, boxsize=box)

    def lands(moved: Floats) -> NDArray[np.bool_]:
        return tree.query(moved, p=np.inf, distance_upper_bound=1.5)[0] <= 1

    while len(vectors):
        landed = lands(points + vectors[0])
        if landed.all():
            return tree.query(points + vectors[0], p=np.inf, distance_upper_bound=1.5)[1]
        # This atom is out of place, or lands on a vacancy. Either trips most other vectors too.
        stray = points[landed.argmin()]
        hole, vectors = stray + vectors[0], vectors[1:][lands(stray + vectors[1:])]
        # Where no atom is near, the tree answers with one past the last, and any atom will do.
        facing = tree.query(hole - vectors, p=np.inf, distance_upper_bound=2)[1] % len(points)
        vectors = vectors[lands(points[facing] + vectors)]
    return None
