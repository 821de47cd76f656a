"""Magnetic CIFs, through pymatgen: their operations also turn the moments, which gemmi does not do."""

from typing import Any

import gemmi
import numpy as np

from lazygraph.convert.frames import Frame
from lazygraph.convert.toolkits import FULL, from_pymatgen
from lazygraph.io.cleanup.disorder import SAME_SITE, Occupancy, PartialFrame
from lazygraph.io.formats.cif.block import CifBlock
from lazygraph.io.formats.cif.space_groups import group_name, listed_triplets
from lazygraph.io.formats.symmetry import first_within, wrap

MOMENTS = "_atom_site_moment_crystalaxis_x"


def is_magnetic(block: CifBlock) -> bool:
    """pymatgen writes moments without magnetic operations, and beside moments applies no others."""
    if block.column("_space_group_symop_magn_operation_xyz"):
        return True
    if not block.column(MOMENTS):
        return False
    triplets = listed_triplets(block)
    return len(triplets) == 1 if triplets else group_name(block).replace(" ", "") in ("", "1", "P1")


def parse_magnetic(text: str) -> Frame:
    block = CifBlock(gemmi.cif.read_string(text, check_level=0)[0])
    shares = block.numbers("_atom_site_occupancy", default=1.0)
    if (shares >= FULL).all():
        return from_pymatgen(_parse(text, check_cif=True))
    # pymatgen refuses moments on a shared site, so it gets each partial row alone.
    whole = np.flatnonzero(shares >= FULL).tolist()
    layers = [[row] for row, share in enumerate(shares) if 0 < share < FULL]
    layers = [whole, *layers] if whole else layers
    parts = [from_pymatgen(_parse(_with_rows(text, set(rows)), check_cif=False)) for rows in layers]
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
    return PartialFrame.of(frame, Occupancy(sites, shares[rows], [labels[row] for row in rows]))


def _parse(text: str, check_cif: bool) -> Any:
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
