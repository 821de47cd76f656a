"""A quick test, on many crystals at once, for which of them could have a smaller cell.

pymatgen reduces a cell only if one vector takes every atom to within 2 tolerances of another of its element,
on each axis. That vector carries any chosen atom next to another, so the exact vector between those two
does the same within 4 tolerances. Testing all such vectors on any atoms can therefore pass a crystal
that does not reduce, but never fail one that does. A few atoms rule out most crystals. A supercell with a
defect takes a look at all of them.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lazygraph.convert.frames import Floats, Frame
from lazygraph.structures.elements import SYMBOLS
from lazygraph.structures.ragged import ptr_from_sizes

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
        flags[index] = _any_moves_all(vectors[crystal == index], atoms, cells[index], tolerance)
    return flags


def _any_moves_all(vectors: Floats, points: Floats, cell: Floats, tolerance: float) -> bool:
    """Tell whether one of the `vectors` takes each of a crystal's `points` next to another."""
    from scipy.spatial import cKDTree

    # In units of the reach along each axis, so that a point lands if it comes within 1 of another.
    scale = np.append(np.linalg.norm(cell, axis=1) / (_SLACK * tolerance), 2)
    box = scale * [1, 1, 1, points[:, 3].max() + 2]
    points, vectors = points * scale % box, np.pad(vectors, ((0, 0), (0, 1))) * scale
    tree = cKDTree(points, boxsize=box)

    def lands(moved: Floats) -> NDArray[np.bool_]:
        return tree.query(moved, p=np.inf, distance_upper_bound=1.5)[0] <= 1

    while len(vectors):
        if (landed := lands(points + vectors[0])).all():
            return True
        # This atom is out of place, or lands on a vacancy. Either trips most other vectors too.
        stray = points[landed.argmin()]
        hole, vectors = stray + vectors[0], vectors[1:][lands(stray + vectors[1:])]
        # Where no atom is near, the tree answers with one past the last, and any atom will do.
        facing = tree.query(hole - vectors, p=np.inf, distance_upper_bound=2)[1] % len(points)
        vectors = vectors[lands(points[facing] + vectors)]
    return False
