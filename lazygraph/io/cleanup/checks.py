"""What makes a structure unusable, and what suggests that its lengths are not in Å."""

from itertools import compress, product
from math import ceil, hypot, prod
from operator import mul

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.cleanup.disorder import resolve_disorder
from lazygraph.report import Report
from lazygraph.structures.elements import SYMBOLS
from lazygraph.structures.frames import Frame

# Beyond this, in Å, float64 no longer tells one atom's place from the next.
_MAX_COORDINATE = 1e15
# Periodic vectors count as dependent when they span less than this share of their lengths' product.
_MIN_SPAN = 1e-9
# In Å³ an atom. Hydrogen at 400 GPa has 1.3. Caesium in nm would seem to have 0.12.
_MIN_VOLUME = 0.25
# Caesium has 117, but any cell above this is worth a look for bonds. A cell in bohr has 6.7 times its due.
_SUSPECT_VOLUME = 35.0
# Bonds stay within 1.3 times the sum of the covalent radii. In bohr they seem 1.9 times as long.
_LONGEST_BOND = 1.5
_ATOMS_PROBED = 8
_NEARBY_SHIFTS = np.array(list(product((-1, 0, 1), repeat=3)))[:, None]
# These form solids without bonds.
_NOBLE_GASES = (2, 10, 18, 36, 54, 86)


def check_frame(frame: Frame, disorder: str, report: Report, has_known_unit: bool) -> Frame:
    """Raise if `frame` could have no graph. Return it with a row for each site, and any warnings."""
    _check_geometry(frame)
    frame = resolve_disorder(frame, disorder, report)
    if frame.pbc.all() and not has_known_unit:
        frame.notes += _check_density(frame)
    return frame


def _check_geometry(frame: Frame) -> None:
    if not len(frame.numbers):
        raise StructureError("there are no atoms.")
    numbers = frame.numbers.tolist()
    for number in (min(numbers), max(numbers)):
        if not 0 <= number < len(SYMBOLS):
            raise StructureError(f"{number} is not an atomic number. Give each atom its element.")
    if not np.abs(frame.positions).max() < _MAX_COORDINATE:
        atom = int((np.abs(frame.positions) < _MAX_COORDINATE).all(axis=1).argmin())
        raise StructureError(f"atom {atom} is at {frame.positions[atom].tolist()}. Give finite lengths in Å.")
    lattice = list(compress(frame.cell.tolist(), frame.pbc.tolist()))
    if not _span(lattice) > _MIN_SPAN * prod(hypot(*vector) for vector in lattice):
        raise StructureError(
            f"the periodic cell vectors {lattice} are zero, dependent or not finite. "
            "Give a cell, or make those axes non-periodic."
        )


def _span(vectors: list[list[float]]) -> float:
    """Return the length, area or volume of up to three vectors, several times sooner than NumPy would."""
    if len(vectors) < 2:
        return hypot(*vectors[0]) if vectors else 1.0
    (ax, ay, az), (bx, by, bz), *third = vectors
    normal = (ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx)
    return abs(sum(map(mul, normal, third[0]))) if third else hypot(*normal)


def _check_density(frame: Frame) -> tuple[str, ...]:
    """Refuse a crystal that is too dense to exist. One without bonds gets a note, as it may be a gas."""
    volume = _span(frame.cell.tolist()) / len(frame.numbers)
    if volume < _MIN_VOLUME:
        raise StructureError(
            f"its density, {volume:.3g} Å³ an atom, is too high for lengths in Å. If they are in nm, pass "
            'units={"positions": "nm"}.'
        )
    if volume > _SUSPECT_VOLUME and not _is_lone_atom(frame) and not _has_bond(frame):
        return (
            f"its density, {volume:.3g} Å³ an atom, is too low for bonds. Are its lengths in bohr or pm?",
        )
    return ()


def _is_lone_atom(frame: Frame) -> bool:
    """Tell whether it is one atom in a box, as data for potentials has for a reference energy."""
    return len(frame.numbers) == 1 and not (frame.cell - np.diag(np.diag(frame.cell))).any()


def _has_bond(frame: Frame) -> bool:
    """Tell whether one of a few atoms has a neighbor within the length of a bond."""
    from ase.data import covalent_radii

    if int(frame.numbers[0]) in _NOBLE_GASES:
        return True
    radii = covalent_radii[frame.numbers]
    fractions = frame.positions @ np.linalg.inv(frame.cell)
    for atom in range(0, len(radii), ceil(len(radii) / _ATOMS_PROBED)):
        offsets = fractions - fractions[atom]
        offsets -= offsets.round()
        # In all but small or skewed cells, the rounded offset already finds the bond.
        for images in (0, _NEARBY_SHIFTS):
            distances = np.linalg.norm((offsets + images) @ frame.cell, axis=-1)
            if ((distances > 0) & (distances < _LONGEST_BOND * (radii + radii[atom]))).any():
                return True
    return False
