"""CIF and mmCIF: a structure for each data block with a cell or atoms. It may import what `formats` may."""

from collections.abc import Iterator
from functools import partial

import gemmi
import numpy as np

from lazygraph.convert.frames import NO_CELL, OPEN, PERIODIC, Floats, Frame
from lazygraph.convert.toolkits import FULL
from lazygraph.errors import StructureError
from lazygraph.io.cleanup.disorder import Occupancy, PartialFrame
from lazygraph.io.formats import pdb
from lazygraph.io.formats.cif.block import CifBlock
from lazygraph.io.formats.cif.formula import Formula, count_elements, parse_formula
from lazygraph.io.formats.cif.moments import MOMENTS, is_magnetic, parse_magnetic
from lazygraph.io.formats.cif.sites import Sites, read_sites
from lazygraph.io.formats.cif.space_groups import possible_settings
from lazygraph.io.formats.cif.syntax import parse_document
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse
from lazygraph.io.formats.symmetry import Atoms, expand
from lazygraph.io.formats.text import excerpt

_COORDINATES = ("_atom_site_fract_x", "_atom_site_cartn_x")
# The Pauling File names its blocks so. It repeats one crystal in several cells, some without the atoms.
_PAULING = "sm_"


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
        elif is_magnetic(block):
            yield partial(_parse_magnetic_block, block, raw.as_string())
        elif block.column("_cell_length_a", *_COORDINATES):
            yield partial(_parse_block, block, notes)
            notes = ()


def _parse_block(block: CifBlock, notes: tuple[str, ...]) -> Frame:
    if num_dummies := block.drop_dummy_sites():
        notes += (f"{num_dummies} sites are flagged as dummies, and are left out.",)
    if block.column(MOMENTS):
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
        frame = Frame(sites.numbers, sites.coordinates, NO_CELL, OPEN)
    frame.notes = notes + formula.check(count_elements(frame.numbers, sites.shares[rows]), _is_oblique(frame))
    if (sites.shares >= FULL).all() and firsts.tolist() == list(range(len(firsts))):
        return frame
    return PartialFrame.of(frame, Occupancy(firsts, sites.shares[rows], [sites.labels[row] for row in rows]))


def _parse_magnetic_block(block: CifBlock, text: str) -> Frame:
    frame = parse_magnetic(text)
    shares = frame.occupancy.shares if isinstance(frame, PartialFrame) else None
    # Z often counts the formula units of the parent's cell, of which a magnetic cell holds several.
    frame.notes += Formula(_formula(block).counts, 0).check(count_elements(frame.numbers, shares), False)
    return frame


def _formula(block: CifBlock) -> Formula:
    counts = parse_formula(block.text("_chemical_formula_sum"))
    return Formula(counts, block.number("_cell_formula_units_z", 0))


def _is_oblique(frame: Frame) -> bool:
    return any(abs(frame.cell[row, column]) > 1e-6 for row, column in ((1, 0), (2, 0), (2, 1)))


def _fill_cell(block: CifBlock, sites: Sites, cell: Floats, formula: Formula) -> Atoms:
    """Apply the symmetry. Where the file leaves that open, its formula or its multiplicities must decide."""
    settings, doubt = possible_settings(block, cell)
    fractions = sites.coordinates if sites.is_fractional else sites.coordinates @ np.linalg.inv(cell)
    options = [
        expand(fractions, sites.numbers, sites.shares >= FULL, setting.rotations, setting.translations, cell)
        for setting in settings
    ]
    if not doubt:
        return options[0]
    # Some programs list every atom beside the name of the group, which then adds none.
    for setting, atoms in zip(settings, options, strict=True):
        is_larger = len(setting.rotations) > len(settings[0].rotations)
        if is_larger and len(set(atoms.sites)) == len(set(options[0].sites)):
            return options[0]

    def agrees(atoms: Atoms) -> bool:
        counts = np.bincount(atoms.rows, minlength=len(sites.numbers))
        if sites.multiplicities and sites.multiplicities != list(map(str, counts)):
            return False
        return formula.fits(count_elements(sites.numbers[atoms.rows], sites.shares[atoms.rows]))

    agreeing = [atoms for atoms in options if agrees(atoms)]
    states_size = sites.multiplicities or (formula.counts and formula.units)
    if len(agreeing) == 1 and (len(options) > 1 or states_size):
        return agreeing[0]
    raise StructureError(doubt)


def _cell(block: CifBlock) -> Floats | None:
    lengths, angles = block.cell_parameters()
    if not any(lengths):
        return None
    if min(lengths) > 0 and min(angles) > 0 and max(angles) < 180:
        unit_cell = gemmi.UnitCell(*lengths, *angles)
        if unit_cell.volume > 0:
            return np.array(unit_cell.orth.mat.tolist()).T
    raise StructureError(f"no cell has the lengths {lengths} and the angles {angles}. Correct them.")
