"""CIF and mmCIF: a structure for each data block with a cell or atoms."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from math import isclose
from typing import Any, NamedTuple

import gemmi
import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats import pdb
from lazygraph.io.formats.asymmetric_unit import CellAtoms, expand, first_within, wrap
from lazygraph.io.formats.cif.block import CifBlock, Sites, parse_document, read_sites
from lazygraph.io.formats.cif.space_groups import group_name, listed_triplets, possible_settings
from lazygraph.io.formats.parsing import File, Parse, excerpt
from lazygraph.structures.elements import FULL_SHARE, NUMBERS, SAME_SITE, SYMBOLS
from lazygraph.structures.frames import NO_CELL, NOT_PERIODIC, PERIODIC, Floats, Frame, Occupancy
from lazygraph.structures.objects import from_pymatgen
from lazygraph.structures.ragged import Integers

_COORDINATES = ("_atom_site_fract_x", "_atom_site_cartn_x")
# The Pauling File names its blocks so. It repeats one crystal in several cells, some without the atoms.
_PAULING = "sm_"

_MOMENTS = "_atom_site_moment_crystalaxis_x"

_TERM = re.compile(r"([A-Z][a-z]?|\(|\))(\d+\.?\d*|\.\d+)?")
# Formulas and occupancies are rounded to about two decimals.
_ROUNDING = 0.02
# A primitive cell holds a half, a third or a quarter of the Z formula units of a centred one.
_CENTRINGS = (1, 2, 3, 4)
_HYDROGEN = 1

Counts = dict[int, float]  # By atomic number.


class Formula(NamedTuple):
    """The formula that a CIF states, to check against the atoms that it lists."""

    counts: Counts  # Empty if the file states no plain formula.
    units: float  # Z, or 0.

    def fits(self, found: Counts, may_be_primitive: bool = False) -> bool:
        """Tell whether the atoms of a cell, hydrogen aside, make the stated number of formula units."""
        stated = _without_hydrogen(self.counts)
        if not stated:
            return True
        multiple = _multiple(_without_hydrogen(found), stated)
        # Without Z a cell may hold any number of formula units, but less than one shows missing atoms.
        if not self.units and multiple >= 1:
            return True
        centrings = _CENTRINGS if may_be_primitive else (1,)
        expected = [(self.units or 1) / centring for centring in centrings]
        # pymatgen and JARVIS state the whole cell's formula, and Z is then a factor of its counts.
        if self.units and all(round(count, 2) % self.units == 0 for count in stated.values()):
            expected.append(1)
        return any(isclose(multiple, units, rel_tol=_ROUNDING) for units in expected)

    def check(self, found: Counts, may_be_primitive: bool) -> tuple[str, ...]:
        """Refuse atoms that contradict it. X-rays often miss hydrogen, so that gives only a note."""
        fits = self.fits(found, may_be_primitive)
        if fits and (not self.counts or _multiple(found, self.counts)):
            return ()
        units = f" with Z = {self.units:g}" if self.units else ""
        mismatch = f"the atoms make {_spell(found)}, but the stated formula is {_spell(self.counts)}{units}."
        if not fits:
            raise StructureError(
                f"{mismatch} Correct the sites or, if they are right, _chemical_formula_sum."
            )
        return (mismatch,)


def split(file: File) -> Iterator[Parse]:
    document = parse_document(file.read_text())
    blocks = [(raw, None if pdb.is_mmcif(raw) else CifBlock(raw)) for raw in document]
    has_atoms = any(block is None or block.column(*_COORDINATES) for _, block in blocks)
    blank = [raw.name for raw, block in blocks if has_atoms and block and block.is_blank(*_COORDINATES)]
    notes = tuple(
        f"block {excerpt(name)} gives no coordinates, and is left out."
        for name in blank
        if not name.startswith(_PAULING)
    )
    for raw, block in blocks:
        if block is None:
            yield from pdb.split_mmcif(raw)
        elif has_atoms and block.is_blank(*_COORDINATES):
            continue
        elif _is_magnetic(block):
            yield partial(_parse_magnetic_block, block, raw.as_string())
        elif block.column("_cell_length_a", *_COORDINATES):
            yield partial(_parse_block, block, notes)
            notes = ()


def _parse_block(block: CifBlock, notes: tuple[str, ...]) -> Frame:
    num_dummies = block.drop_dummy_sites()
    if num_dummies:
        notes += (f"{num_dummies} sites are flagged as dummies, and are left out.",)
    if block.column(_MOMENTS):
        notes += ("the magnetic moments are left out. List the magnetic operations to keep them.",)
    formula = _formula(block)
    cell, sites = _cell(block), read_sites(block, frozenset(formula.counts))

    if cell is not None:
        rows, firsts, fractions = _fill_cell(block, sites, cell, formula)
        frame = Frame(sites.numbers[rows], fractions @ cell, cell, PERIODIC)
    elif sites.is_fractional:
        raise StructureError("there are fractional coordinates but no cell. Add its lengths and angles.")
    else:
        rows = firsts = np.arange(len(sites.numbers))
        frame = Frame(sites.numbers, sites.coordinates, NO_CELL, NOT_PERIODIC)
    found = _count_elements(frame.numbers, sites.shares[rows])
    frame.notes = notes + formula.check(found, may_be_primitive=_is_oblique(frame))
    is_ordered = (sites.shares >= FULL_SHARE).all() and firsts.tolist() == list(range(len(firsts)))
    if not is_ordered:
        frame.occupancy = Occupancy(firsts, sites.shares[rows], [sites.labels[row] for row in rows])
    return frame


def _parse_magnetic_block(block: CifBlock, text: str) -> Frame:
    frame = _through_pymatgen(text)
    shares = frame.occupancy.shares if frame.occupancy else None
    # Z often counts the formula units of the parent's cell, of which a magnetic cell holds several.
    formula = Formula(_formula(block).counts, units=0)
    frame.notes += formula.check(_count_elements(frame.numbers, shares), may_be_primitive=False)
    return frame


def _formula(block: CifBlock) -> Formula:
    counts = _parse_formula(block.text("_chemical_formula_sum"))
    return Formula(counts, block.number("_cell_formula_units_z", 0))


def _is_oblique(frame: Frame) -> bool:
    return any(abs(frame.cell[row, column]) > 1e-6 for row, column in ((1, 0), (2, 0), (2, 1)))


def _fill_cell(block: CifBlock, sites: Sites, cell: Floats, formula: Formula) -> CellAtoms:
    """Apply the symmetry. Where the file leaves that open, its formula or its multiplicities must decide."""
    settings, ambiguity = possible_settings(block, cell)
    fractions = sites.coordinates if sites.is_fractional else sites.coordinates @ np.linalg.inv(cell)
    options = [
        expand(
            fractions,
            sites.numbers,
            sites.shares >= FULL_SHARE,
            setting.rotations,
            setting.translations,
            cell,
        )
        for setting in settings
    ]
    if not ambiguity:
        return options[0]
    # Some programs list every atom beside the name of the group, which then adds none.
    for setting, atoms in zip(settings, options, strict=True):
        is_larger = len(setting.rotations) > len(settings[0].rotations)
        if is_larger and len(set(atoms.sites)) == len(set(options[0].sites)):
            return options[0]

    def agrees(atoms: CellAtoms) -> bool:
        counts = np.bincount(atoms.rows, minlength=len(sites.numbers))
        if sites.multiplicities and sites.multiplicities != list(map(str, counts)):
            return False
        return formula.fits(_count_elements(sites.numbers[atoms.rows], sites.shares[atoms.rows]))

    agreeing = [atoms for atoms in options if agrees(atoms)]
    states_size = sites.multiplicities or (formula.counts and formula.units)
    if len(agreeing) == 1 and (len(options) > 1 or states_size):
        return agreeing[0]
    raise StructureError(ambiguity)


def _cell(block: CifBlock) -> Floats | None:
    lengths, angles = block.cell_parameters()
    if not any(lengths):
        return None
    if min(lengths) > 0 and min(angles) > 0 and max(angles) < 180:
        unit_cell = gemmi.UnitCell(*lengths, *angles)
        if unit_cell.volume > 0:
            return np.array(unit_cell.orth.mat.tolist()).T
    raise StructureError(f"no cell has the lengths {lengths} and the angles {angles}. Correct them.")


def _is_magnetic(block: CifBlock) -> bool:
    """Tell whether the block has magnetic operations, or has moments and needs no operations.

    pymatgen writes moments without magnetic operations, and beside moments it applies no others.
    """
    if block.column("_space_group_symop_magn_operation_xyz"):
        return True
    if not block.column(_MOMENTS):
        return False
    triplets = listed_triplets(block)
    return len(triplets) == 1 if triplets else group_name(block).replace(" ", "") in ("", "1", "P1")


def _through_pymatgen(text: str) -> Frame:
    """Parse a magnetic CIF. Its operations also turn the moments, which gemmi does not do."""
    block = CifBlock(gemmi.cif.read_string(text, check_level=0)[0])
    shares = block.numbers("_atom_site_occupancy", default=1.0)
    if (shares >= FULL_SHARE).all():
        return from_pymatgen(_parse_with_pymatgen(text, check_cif=True))
    # pymatgen refuses moments on a shared site, so it gets each partial row alone.
    whole = np.flatnonzero(shares >= FULL_SHARE).tolist()
    layers = [[row] for row, share in enumerate(shares) if 0 < share < FULL_SHARE]
    if whole:
        layers.insert(0, whole)
    parts = [
        from_pymatgen(_parse_with_pymatgen(_with_rows(text, set(rows)), check_cif=False)) for rows in layers
    ]
    frame = Frame(
        np.concatenate([part.numbers for part in parts]),
        np.concatenate([part.positions for part in parts]),
        parts[0].cell,
        parts[0].pbc,
        atom_properties={"magmom": np.concatenate([part.atom_properties["magmom"] for part in parts])},
    )
    rows = np.repeat([rows[0] for rows in layers], [len(part.numbers) for part in parts])
    sites = first_within(wrap(frame.positions @ np.linalg.inv(frame.cell)), frame.cell, SAME_SITE)
    labels = block.texts("_atom_site_label")
    frame.occupancy = Occupancy(sites, shares[rows], [labels[row] for row in rows])
    return frame


def _parse_with_pymatgen(text: str, check_cif: bool) -> Any:
    from pymatgen.io.cif import CifParser

    parser = CifParser.from_str(text, check_cif=check_cif)
    return parser.parse_structures(primitive=False, on_error="raise")[0]


def _with_rows(text: str, rows: set[int]) -> str:
    document = gemmi.cif.read_string(text, check_level=0)
    table = document[0].find(["_atom_site_label"])
    for row in reversed(range(len(table))):
        if row not in rows:
            table.remove_row(row)
    return document.as_string()


def _parse_formula(text: str) -> Counts:
    """Return the counts, or none for a text that is no plain formula."""
    if _TERM.sub("", text).strip():
        return {}
    counts: Counts = defaultdict(float)
    factors = [1.0]
    # From the right, as a bracket's multiplier follows it.
    for symbol, count in reversed(_TERM.findall(text)):
        amount = float(count or 1) * factors[-1]
        if symbol == ")":
            factors.append(amount)
        elif symbol == "(" and len(factors) > 1:
            factors.pop()
        elif symbol in NUMBERS:
            counts[NUMBERS[symbol]] += amount
        else:
            return {}
    return {number: count for number, count in reversed(counts.items()) if count}


def _count_elements(numbers: Integers, shares: Floats | None = None) -> Counts:
    return {number: count for number, count in enumerate(np.bincount(numbers, shares).tolist()) if count}


def _without_hydrogen(counts: Counts) -> Counts:
    return {number: count for number, count in counts.items() if number != _HYDROGEN}


def _multiple(found: Counts, stated: Counts) -> float:
    """Return how many times `found` holds `stated`, or 0 if their proportions differ."""
    if found == stated:  # As in most files that programs write.
        return 1
    multiple = sum(found.values()) / sum(stated.values())
    for number in found.keys() | stated.keys():
        expected = multiple * stated.get(number, 0)
        if not isclose(found.get(number, 0), expected, rel_tol=_ROUNDING, abs_tol=_ROUNDING * multiple):
            return 0
    return multiple


def _spell(counts: Counts) -> str:
    return " ".join(sorted(f"{SYMBOLS[number]}{round(count, 3):g}" for number, count in counts.items()))
