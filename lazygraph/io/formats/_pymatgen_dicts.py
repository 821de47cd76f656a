"""Frames from the dicts of pymatgen's `Structure` and `Molecule`."""

from typing import Any

import numpy as np

from lazygraph.convert.frames import PERIODIC, Frame
from lazygraph.convert.toolkits import (
    charge_labels,
    find_id,
    from_pymatgen,
    site_labels,
    structure_labels,
    text_items,
    with_nested,
)
from lazygraph.structures.elements import NUMBERS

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
