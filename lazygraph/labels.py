"""What a label's name says: its shape, its unit and sign, and whether it grows with the cell.

Energies are totals in eV, forces are in eV/Å, and a stress is a (3, 3) tensor in eV/Å³, positive under
tension. A virial is minus the stress times the volume, in eV.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygraph.units import DIMENSIONLESS, ENERGY, FORCE, LENGTH, PRESSURE, Powers, Unit, parse_unit

__all__: list[str] = []

# ALIGNN's name for a label that has none, as in a table without a header.
TARGET = "target"
# The name under which the unit of the positions and the cell is given.
POSITIONS = "positions"
# The tag that names the file of each frame, where a source has several files of frames.
SOURCE_FILE = "source_file"
# Molecules bring these with them, so they do not compete with a user's only label.
CHARGE_AND_SPIN = ("charge", "spin")
# The labels that have a row for each atom, under ASE's names.
ATOM_LABELS = ("forces", "energies", "stresses", "charges", "magmoms", "born_effective_charges")
# The Cartesian vectors and tensors among the names of ASE, pymatgen and extended XYZ.
CARTESIAN = """
    forces force momenta velocities dipole polarization magmom magmoms initial_magmoms
    stress stresses virial virials dielectric_tensor born_effective_charges
""".split()

# Where each entry of a symmetric tensor stands in Voigt's order: xx, yy, zz, yz, xz, xy.
VOIGT = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])
VOIGT_ROWS, VOIGT_COLUMNS = (0, 1, 2, 1, 0, 0), (0, 1, 2, 2, 2, 1)

# VASP prints a stress in kbar, and positive under compression.
VASP_STRESS = "-kbar"
# ASE's value (CODATA 2014), which ALIGNN, CHGNet and matgl use too.
GPA_PER_EV_PER_CUBIC_ANGSTROM = 160.21766208


class Layout(NamedTuple):
    """Where a label is in a `Structures`, and the shape of one of its rows."""

    table: str
    shape: tuple[int, ...]


LAYOUTS = {
    "energy": Layout("properties", ()),
    "stress": Layout("properties", (3, 3)),
    "forces": Layout("atom_properties", (3,)),
    "magmoms": Layout("atom_properties", ()),
    "charges": Layout("atom_properties", ()),
}
# The names under which files for GAP, NEP and DeePMD hold a label.
OTHER_NAMES = {"forces": ("force",), "stress": ("virial", "virials")}
# MACE's files mark the labels to learn with this, as in REF_energy.
REFERENCE_PREFIX = "REF_"

# The energies of a whole cell, in ASE, MPtrj and Alexandria. "total_energy" is not among them, because in
# ALIGNN's files it is that of one atom.
_TOTAL_ENERGIES = (
    "energy",
    "free_energy",
    "uncorrected_total_energy",
    "corrected_total_energy",
    "energy_total",
)
_VIRIALS = ("virial", "virials")
# What the labels of these names measure, with an example of a unit.
_DIMENSIONS: dict[str, tuple[Powers, str]] = {
    POSITIONS: (LENGTH, "bohr"),
    **dict.fromkeys((*_TOTAL_ENERGIES, *_VIRIALS, "energies"), (ENERGY, "hartree")),
    **dict.fromkeys(("forces", "force"), (FORCE, "hartree/bohr")),
    "stress": (PRESSURE, "GPa"),
}
_REFERENCE = re.compile(r"^(?:ref|dft)_")
# "copper_atoms" and "upper_site" are not per atom.
_PER_ATOM = re.compile(r"(?:(?<!p)(?<!su)per|/)[\s_-]*(?:atom|site)|_pa$", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# A label with one of these words in its name is the same for every cell of a crystal.
_INTENSIVE_WORDS = """
    gap bandgap homo lumo cbm vbm efermi hull ehull modulus moduli vrh poisson hardness stress stresses
    pressure density temperature tc conductivity dielectric refractive seebeck spacegroup spg
""".split()
# Beside one of those, they leave the matter open: "gap_energy" is a total, as the potential GAP predicts it.
_EXTENSIVE_WORDS = """
    energy enthalpy virial virials force forces volume mass moment magnetization magnetisation magmom charge
    entropy heat at states dos total sum count num number n atoms cell
""".split()


@lru_cache(maxsize=1024)
def usual_name(name: str) -> str:
    """Return "energy" for "Energy", and for "REF_energy", as files for MACE and GAP mark a reference."""
    return _REFERENCE.sub("", name.lower())


def is_total_energy(name: str) -> bool:
    return usual_name(name) in _TOTAL_ENERGIES


def is_total(name: str) -> bool:
    """Tell whether the label is known to be proportional to the number of atoms in the cell."""
    return is_total_energy(name) or usual_name(name) in _VIRIALS


def is_per_atom(name: str) -> bool:
    """Tell whether the name says that the label was divided by the number of atoms."""
    return _PER_ATOM.search(name) is not None


@lru_cache(maxsize=1024)
def is_intensive(name: str) -> bool:
    """Tell whether the label is plainly the same for every cell of a crystal.

    ALIGNN's unnamed target counts as such, because ALIGNN reduces the crystals that carry it.
    """
    if name == TARGET or is_per_atom(name):
        return True
    words = [word.lower() for word in _WORD.findall(name)]
    if set(words).isdisjoint(_INTENSIVE_WORDS):
        return False
    # As the last word, these say what is meant, as in "energy_gap".
    return words[-1] in ("gap", "hull", "density", "stress") or set(words).isdisjoint(_EXTENSIVE_WORDS)


def likely_targets(names: Collection[str]) -> list[str]:
    """Return the labels among which a target that the user did not name is sought."""
    return [name for name in names if name not in CHARGE_AND_SPIN] or list(names)


def as_tensor(values: Any, row_axes: int = 0) -> Any:
    """Return (..., 3, 3) for nine numbers or Voigt's six, in an array or a tensor. Other shapes stay."""
    rows, shape = values.shape[:row_axes], tuple(values.shape[row_axes:])
    if shape == (6,):
        return values[..., VOIGT]
    return values.reshape(*rows, 3, 3) if shape == (9,) else values


def as_voigt(tensor: Any) -> Any:
    """Return the six numbers of the symmetric part of (..., 3, 3), in an array or a tensor."""
    return (tensor[..., VOIGT_ROWS, VOIGT_COLUMNS] + tensor[..., VOIGT_COLUMNS, VOIGT_ROWS]) / 2


def in_usual_shape(name: str, values: NDArray[Any], row_axes: int = 0) -> NDArray[Any]:
    """Return a "stress" or a "virial" as (3, 3). Programs differ on the order of a virial's six numbers."""
    if name == "stress":
        return as_tensor(values, row_axes)
    if name == "virial" and values.shape[row_axes:] == (9,):
        # Extended XYZ lists a virial by columns.
        return np.ascontiguousarray(as_tensor(values, row_axes).swapaxes(-1, -2))
    return values


def unit_of(name: str, given: object) -> Unit:
    """Return the unit of a label from its text or its factor. Raise `ValueError` if it does not fit."""
    unit = parse_unit(given)
    powers, example = _DIMENSIONS.get(usual_name(name), (None, ""))
    if powers is not None and (unit.factor is None or unit.powers not in (DIMENSIONLESS, powers)):
        raise ValueError(f"it measures something else. Give one such as {example!r}")
    if name == POSITIONS and unit.factor is not None and unit.factor < 0:
        raise ValueError(f"it would multiply the lengths by {unit.factor:g}. Give their real unit")
    return unit


@lru_cache(maxsize=1024)
def stated_unit(name: str, text: str) -> Unit:
    """Return the unit that a file states for a label. Its factor is None if the label stays in that unit.

    Energies, lengths, forces and dipoles become eV and Å. A pressure becomes eV/Å³ only if it is a stress,
    since nobody wants a modulus in that unit.
    """
    unit = unit_of(name, text)
    if usual_name(name) in _DIMENSIONS or (unit.powers == PRESSURE and "stress" in name.lower()):
        return unit
    return unit if unit.is_atomic else unit._replace(factor=None)
