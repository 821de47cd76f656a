"""CIF and mmCIF: a structure for each data block that has a cell or atoms."""

import re
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import gemmi
import numpy as np

from lazygraph.convert.frames import NO_CELL, OPEN, PERIODIC, Frame
from lazygraph.convert.toolkits import FULL
from lazygraph.errors import StructureError
from lazygraph.io.cleanup.disorder import Occupancy, PartialFrame, from_any_pymatgen
from lazygraph.io.formats import pdb
from lazygraph.io.formats._cif_block import CifBlock, parse_document
from lazygraph.io.formats._formula import formula_mismatch, parse_formula
from lazygraph.io.formats._symmetry import doubt_fit, expand, group_symbols, listed_triplets, operations
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse, parse_now
from lazygraph.io.formats.text import excerpt
from lazygraph.structures.elements import NUMBERS
from lazygraph.structures.ragged import Integers

_LAST_IN_CRYSTALS = NUMBERS["Bk"]
_MOMENTS = "_atom_site_moment_crystalaxis_x"


def split(file: File) -> Iterator[Parse]:
    for raw in parse_document(file.read_text()):
        if raw.find_values("_atom_site.Cartn_x") and raw.find_values("_atom_site.label_alt_id"):
            structure = gemmi.make_structure_from_block(raw)
            yield from (parse_now(pdb.from_model, structure, model) for model in structure)
            continue
        block = CifBlock(raw)
        if _is_magnetic(block):
            yield partial(_parse_magnetic, raw.as_string())
        elif block.column("_cell_length_a", "_atom_site_fract_x", "_atom_site_cartn_x"):
            yield partial(_parse_block, block)


def _is_magnetic(block: CifBlock) -> bool:
    """pymatgen writes moments without magnetic operations, and beside moments applies no others."""
    if block.column("_space_group_symop_magn_operation_xyz"):
        return True
    if not block.column(_MOMENTS):
        return False
    triplets, (hall, name) = listed_triplets(block), group_symbols(block)
    return len(triplets) == 1 if triplets else (hall or name).replace(" ", "") in ("", "1", "P1")


def _parse_magnetic(text: str) -> Frame:
    """Magnetic operations also turn the moments, which gemmi does not do."""
    from pymatgen.io.cif import CifParser

    return from_any_pymatgen(CifParser.from_str(text).parse_structures(primitive=False, on_error="raise")[0])


def _parse_block(block: CifBlock) -> Frame:
    num_dummies = block.drop_dummy_sites()
    formula = parse_formula(block.text("_chemical_formula_sum"))
    symbols = block.texts("_atom_site_type_symbol")
    labels = block.texts("_atom_site_label") or symbols
    known = frozenset(formula)
    numbers = [
        _element(symbol) if symbol else _element(label, known)
        for symbol, label in zip(symbols or [""] * len(labels), labels, strict=True)
    ]
    frame = _fill_cell(block, np.array(numbers, dtype=np.int64), labels)
    if num_dummies:
        frame.notes += (f"{num_dummies} sites are flagged as dummies, and are left out.",)
    if block.column(_MOMENTS):
        frame.notes += ("the magnetic moments are left out. List the magnetic operations to keep them.",)
    shares = frame.occupancy.shares if isinstance(frame, PartialFrame) else None
    frame.notes += formula_mismatch(formula, block.number("_cell_formula_units_z", 0), frame.numbers, shares)
    return frame


def _fill_cell(block: CifBlock, numbers: Integers, labels: list[str]) -> Frame:
    unit_cell = _unit_cell(block)
    is_fractional = bool(block.column("_atom_site_fract_x"))
    axes = [block.numbers(f"_atom_site_{'fract' if is_fractional else 'cartn'}_{axis}") for axis in "xyz"]
    if not len(numbers) or any(len(values) != len(numbers) for values in axes):
        raise StructureError("there are no atoms with an element and three coordinates. List the sites.")
    coordinates = np.array(axes).T
    shares = block.numbers("_atom_site_occupancy", default=1.0)
    shares = shares if len(shares) else np.ones(len(numbers))
    is_whole = shares >= FULL

    if unit_cell is not None:
        cell = np.array(unit_cell.orth.mat.tolist()).T
        rotations, translations, notes = operations(block, unit_cell)
        fractions = coordinates if is_fractional else coordinates @ np.linalg.inv(cell)
        rows, sites, fractions = expand(fractions, numbers, is_whole, rotations, translations, cell)
        frame = Frame(
            numbers[rows], fractions @ cell, cell, PERIODIC, notes=notes + doubt_fit(rotations, cell)
        )
    elif is_fractional:
        raise StructureError("there are fractional coordinates but no cell. Add its lengths and angles.")
    else:
        rows = sites = np.arange(len(numbers))
        frame = Frame(numbers, coordinates, NO_CELL, OPEN)
    if is_whole.all() and sites.tolist() == list(range(len(sites))):
        return frame
    return PartialFrame.of(frame, Occupancy(sites, shares[rows], [labels[row] for row in rows]))


def _unit_cell(block: CifBlock) -> Any:
    # The CIF dictionary gives angles a default of 90 degrees, and lengths none.
    lengths = [block.number(f"_cell_length_{axis}", 0.0) for axis in "abc"]
    angles = [block.number(f"_cell_angle_{angle}", 90.0) for angle in ("alpha", "beta", "gamma")]
    if not any(lengths):
        return None
    if min(lengths) > 0 and min(angles) > 0 and max(angles) < 180:
        unit_cell = gemmi.UnitCell(*lengths, *angles)
        if unit_cell.volume > 0:
            return unit_cell
    raise StructureError(f"no cell has the lengths {lengths} and the angles {angles}. Correct them.")


@lru_cache(maxsize=4096)
def _element(name: str, in_formula: frozenset[int] = frozenset()) -> int:
    """Return the element of a type symbol or a label: Fe3+, CA, Ca1, C12A, OW, Wat."""
    letters = re.split("[^A-Za-z]", name)[0].capitalize()
    if letters.startswith("Wat"):
        return NUMBERS["O"]
    # T is a zeolite's tetrahedral site and X is unknown.
    long, short = (
        0 if start in ("T", "X") else NUMBERS.get(start, 0) for start in (letters[:2], letters[:1])
    )
    # HO1 may be holmium or a hydroxyl's hydrogen, and NO3 is hardly nobelium.
    is_doubtful = long not in in_formula and (short in in_formula or long > _LAST_IN_CRYSTALS)
    prefers_short = is_doubtful and name[:2].isupper()
    if long or short:
        return (short or long) if prefers_short else (long or short)
    raise StructureError(f"site {excerpt(name)} names no element. Give it an _atom_site_type_symbol.")
