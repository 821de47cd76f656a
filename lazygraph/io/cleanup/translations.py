"""Translations that map a crystal onto itself: a quick test of many crystals, and folding a large one.

pymatgen reduces a cell only if one vector takes every atom to within 2 tolerances of another of its element,
on each axis. That vector carries any chosen atom next to another, so the exact vector between those two
does the same within 4 tolerances. Testing all such vectors on any atoms can therefore pass a crystal
that does not reduce, but never fail one that does. A few atoms rule out most crystals. A supercell with a
defect takes a look at all of them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lazygraph.convert.frames import Floats, Frame
from lazygraph.structures.elements import SYMBOLS
from lazygraph.structures.ragged import Integers, ptr_from_sizes

_SLACK = 4.0
_PROBES = 4
# Multiples of it spread the probes evenly over a crystal's atoms, whatever their order.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def may_reduce(crystals: Sequence[Frame], tolerance: float) -> NDArray[np.bool_]:
    """Return (B,) flags: false where `get_primitive_structure(tolerance)` surely changes nothing."""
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


def fold(crystal: Frame, tolerance: float) -> Frame:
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
        vectors = _wrapped(rarest[1:] - rarest[0])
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
        translation = steps[0] + _wrapped(steps - steps[0]).mean(axis=0)
        smaller = _lattice_with((order * translation).round().astype(np.int64), order) @ cell
        drift = (
            _wrapped((crystal.positions - crystal.positions[kept[orbit]]) @ np.linalg.inv(smaller)) @ smaller
        )
        if order == 1 or (np.bincount(orbit) != order).any() or np.abs(drift).max() > 2 * tolerance:
            return crystal
        crystal = replace(crystal, numbers=numbers[kept], positions=crystal.positions[kept], cell=smaller)


def _wrapped(fractions: Floats) -> Floats:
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
        if (landed := lands(points + vectors[0])).all():
            return tree.query(points + vectors[0], p=np.inf, distance_upper_bound=1.5)[1]
        # This atom is out of place, or lands on a vacancy. Either trips most other vectors too.
        stray = points[landed.argmin()]
        hole, vectors = stray + vectors[0], vectors[1:][lands(stray + vectors[1:])]
        # Where no atom is near, the tree answers with one past the last, and any atom will do.
        facing = tree.query(hole - vectors, p=np.inf, distance_upper_bound=2)[1] % len(points)
        vectors = vectors[lands(points[facing] + vectors)]
    return None
