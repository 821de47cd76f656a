"""The structures in records: pymatgen's dicts, columns as Parquet files have them, and the text of CIFs."""

import io
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazygraph.convert.frames import NO_CELL, PERIODIC, Frame
from lazygraph.convert.toolkits import (
    charge_labels,
    find_id,
    from_pymatgen,
    site_labels,
    structure_labels,
    text_items,
    with_nested,
)
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File
from lazygraph.structures.elements import NUMBERS, atomic_numbers

_PLAIN_SPECIES = {symbol: [{"element": symbol, "occu": 1}] for symbol in NUMBERS if symbol != "X"}


def from_pymatgen_dict(structure: dict[str, Any]) -> Frame:
    try:
        if (frame := _plain_crystal(structure)) is not None:
            return frame
    except (AttributeError, LookupError, TypeError, ValueError):
        pass  # pymatgen reads it, or says what is wrong.
    from pymatgen.core import Molecule, Structure

    return from_pymatgen((Structure if "lattice" in structure else Molecule).from_dict(structure))


def _plain_crystal(structure: dict[str, Any]) -> Frame | None:
    """Read a crystal with a bare element on each site. pymatgen's objects take most of a large set's time."""
    sites, lattice = structure["sites"], structure["lattice"]
    symbols = [site["species"][0]["element"] for site in sites]
    if [site["species"] for site in sites] != [_PLAIN_SPECIES[symbol] for symbol in symbols]:
        return None
    rows = [site.get("properties") or {} for site in sites]
    columns = {name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}}
    if any(dict in map(type, column) for column in columns.values()):
        return None
    cell = np.array(lattice["matrix"], np.float64).reshape(3, 3)
    fractions = np.array([site["abc"] for site in sites], np.float64).reshape(len(sites), 1, 3)
    properties = structure.get("properties") or {}
    frame = Frame(
        np.array([NUMBERS[symbol] for symbol in symbols], np.int64),
        (fractions @ cell)[:, 0],  # A row at a time, which rounds as pymatgen does.
        cell,
        np.array(lattice.get("pbc") or PERIODIC, bool).reshape(3),
        find_id(properties),
        charge_labels(structure.get("charge")) | structure_labels(properties),
        site_labels(columns),
        tags=text_items(properties),
    )
    return with_nested(frame, properties)


class FlatLayout(NamedTuple):
    """The names of the columns. Positions are Cartesian."""

    symbols: str
    positions: str
    cell: str
    pbc: str


_MATPES = FlatLayout("species", "positions", "lattice", "pbc")
_OPTIMADE = FlatLayout("species_at_sites", "cartesian_site_positions", "lattice_vectors", "dimension_types")


def flat_layout(row: dict[str, Any]) -> FlatLayout | None:
    if _MATPES.positions in row and all(name in row for name in _MATPES):
        return _MATPES
    return _OPTIMADE if _OPTIMADE.positions in row and all(name in row for name in _OPTIMADE[:3]) else None


def from_flat_row(layout: FlatLayout, row: dict[str, Any]) -> Frame:
    symbols, positions, cell, pbc = (row.get(name) for name in layout)
    periodic = PERIODIC if pbc is None else np.array(pbc, bool).reshape(3)
    if symbols is None or positions is None or (cell is None and periodic.any()):
        empty = next(name for name in layout if row.get(name) is None)
        raise StructureError(f"its {empty!r} is empty. Fill it, or remove the row.")
    kinds = row.get("species") if layout == _OPTIMADE else None
    for kind in kinds if isinstance(kinds, list) else ():
        if isinstance(kind, dict) and kind.get("concentration") not in (None, [1]):
            raise StructureError(f"species {kind.get('name')!r} is partly occupied. Load it from a CIF.")
    are_numbers = np.asarray(symbols).dtype.kind in "iu"
    numbers = np.array(symbols, np.int64) if are_numbers else atomic_numbers(symbols)
    positions = np.array(positions, np.float64)
    if positions.size != 3 * len(numbers) or positions.shape[1:] not in ((), (3,)):
        raise StructureError(
            f"{layout.positions!r} has shape {positions.shape}, for {len(numbers)} atoms. Give each three."
        )
    cell = NO_CELL if cell is None else np.array(cell, np.float64).reshape(3, 3)
    return Frame(numbers, positions.reshape(-1, 3), cell, periodic)


def from_cif_text(text: str) -> Frame:
    from lazygraph.io.formats import cif

    data = f"{text}\n".encode()
    parses = list(cif.split(File("cif", "cif", len(data), partial(io.BytesIO, data))))
    if len(parses) != 1:
        raise StructureError(f"its CIF holds {len(parses)} structures. Give each row a CIF of one.")
    return parses[0]()
