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
from lazygraph.io.formats.cif.formula import formula_mismatch, parse_formula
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
    blank = [raw for raw, block in blocks if has_atoms and block and block.is_blank(*_COORDINATES)]
    notes = tuple(
        f"block {excerpt(raw.name)} gives no coordinates, and is left out."
        for raw in blank
        if not raw.name.startswith(_PAULING)
    )
    for raw, block in blocks:
        if block is None:
            yield from pdb.split_mmcif(raw)
        elif raw in blank:
            continue
        elif is_magnetic(block):
            yield partial(parse_magnetic, raw.as_string())
        elif block.column("_cell_length_a", *_COORDINATES):
            yield partial(_parse_block, block, notes)
            notes = ()


def _parse_block(block: CifBlock, notes: tuple[str, ...]) -> Frame:
    if num_dummies := block.drop_dummy_sites():
        notes += (f"{num_dummies} sites are flagged as dummies, and are left out.",)
    if block.column(MOMENTS):
        notes += ("the magnetic moments are left out. List the magnetic operations to keep them.",)
    formula = parse_formula(block.text("_chemical_formula_sum"))
    units = block.number("_cell_formula_units_z", 0)
    cell, sites = _cell(block), read_sites(block, frozenset(formula))

    if cell is not None:
        (rows, firsts, fractions), doubts = _fill_cell(block, sites, cell, formula, units)
        frame = Frame(sites.numbers[rows], fractions @ cell, cell, PERIODIC, notes=doubts)
    elif sites.is_fractional:
        raise StructureError("there are fractional coordinates but no cell. Add its lengths and angles.")
    else:
        rows = firsts = np.arange(len(sites.numbers))
        frame = Frame(sites.numbers, sites.coordinates, NO_CELL, OPEN)
    frame.notes += notes + formula_mismatch(formula, units, frame.numbers, sites.shares[rows])
    if (sites.shares >= FULL).all() and firsts.tolist() == list(range(len(firsts))):
        return frame
    return PartialFrame.of(frame, Occupancy(firsts, sites.shares[rows], [sites.labels[row] for row in rows]))


def _fill_cell(
    block: CifBlock, sites: Sites, cell: Floats, formula: dict[int, float], units: float
) -> tuple[Atoms, tuple[str, ...]]:
    """Apply the symmetry. Where the file leaves that open, its formula and multiplicities may decide."""
    settings, doubt = possible_settings(block, cell)
    fractions = sites.coordinates if sites.is_fractional else sites.coordinates @ np.linalg.inv(cell)
    options = [
        expand(fractions, sites.numbers, sites.shares >= FULL, setting.rotations, setting.translations, cell)
        for setting in settings
    ]
    is_listed = settings[0].group is None
    # Some programs list every atom beside the name of the group, which then adds none.
    if not doubt or (is_listed and any(len(atoms.rows) == len(options[0].rows) for atoms in options[1:])):
        return options[0], ()

    def agrees(atoms: Atoms) -> bool:
        counts = map(str, np.bincount(atoms.rows, minlength=len(sites.numbers)))
        return (not sites.multiplicities or sites.multiplicities == list(counts)) and not formula_mismatch(
            formula, units, sites.numbers[atoms.rows], sites.shares[atoms.rows], is_strict=True
        )

    agreeing = [atoms for atoms in options if agrees(atoms)]
    if len(agreeing) == 1 and (len(options) > 1 or (is_listed and formula and units)):
        return agreeing[0], ()
    return options[0], (doubt,)


def _cell(block: CifBlock) -> Floats | None:
    lengths, angles = block.cell_parameters()
    if not any(lengths):
        return None
    if min(lengths) > 0 and min(angles) > 0 and max(angles) < 180:
        unit_cell = gemmi.UnitCell(*lengths, *angles)
        if unit_cell.volume > 0:
            return np.array(unit_cell.orth.mat.tolist()).T
    raise StructureError(f"no cell has the lengths {lengths} and the angles {angles}. Correct them.")
