"""PDB and mmCIF, through gemmi: the atoms as listed, and a structure for each model."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import gemmi
import numpy as np

from lazygraph.convert.frames import NO_CELL, OPEN, PERIODIC, Frame
from lazygraph.convert.toolkits import FULL
from lazygraph.errors import StructureError
from lazygraph.io.cleanup.disorder import Occupancy, PartialFrame
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse
from lazygraph.io.formats.text import truncated

# Until 1996 columns 73 to 80 held the entry's code and a line number, where the element now stands.
_OLD_LAYOUT = re.compile(r"^(?:ATOM  |HETATM).{66}\w{4}[ \d]{3}\d$", re.MULTILINE)
_OLD_WIDTH = 72
_ATOM_LINES = ("ATOM", "HETATM")
# A record starts in the first column. Blanks, control characters or a terminal's colours before it hide it.
_HIDDEN_ATOM = re.compile(r"^(?:\x1b\[[\d;]*m|[\x00\t \ufeff])+(?:ATOM  |HETATM)[ \d]{4}\d", re.MULTILINE)


def split(file: File) -> Iterator[Parse]:
    # A trajectory ends each frame with ENDMDL or END, and may give each a cell of its own.
    cell_line = ""
    for text, is_ended in file.sections("END", lambda line: line[:6].strip() in ("END", "ENDMDL")):
        if hidden := _HIDDEN_ATOM.search(text):
            raise StructureError(f"the line {hidden[0]!r} has characters before its record. Remove them.")
        lines = io.StringIO(text).readlines()
        if not is_ended and any(line.startswith("MODEL") for line in lines):
            raise truncated("the last MODEL lacks its ENDMDL")
        cell_line = next((line for line in reversed(lines) if line.startswith("CRYST1")), cell_line)
        if any(line.startswith(_ATOM_LINES) for line in lines):
            kept = (line for line in lines if line.startswith((*_ATOM_LINES, "SCALE")))
            yield partial(parse_pdb, cell_line + "".join(kept))


def parse_pdb(text: str) -> Frame:
    structure = gemmi.read_pdb_string(text, max_line_length=_OLD_WIDTH if _OLD_LAYOUT.search(text) else 0)
    # gemmi passes over the line after a NUL, which a crash can leave in a file.
    listed = sum(line.startswith(_ATOM_LINES) for line in text.split("\n"))
    if (read := structure[0].count_atom_sites()) < listed:
        raise StructureError(f"{listed} atoms are listed, but only {read} can be read. Write the file again.")
    return from_model(structure, structure[0])


def from_model(structure: Any, model: Any) -> Frame:
    """Convert one model of a `gemmi.Structure`."""
    places = list(model.all())
    # gemmi groups the atoms by residue. Serial numbers restore the file's order, unless they wrap.
    if len({place.atom.serial for place in places}) == len(places):
        places.sort(key=lambda place: place.atom.serial)
    atoms = [place.atom for place in places]
    numbers = np.array([atom.element.atomic_number for atom in atoms], dtype=np.int64)
    if not numbers.all():
        raise StructureError(f"atom {places[int(numbers.argmin())]} has no known element. Give its symbol.")
    positions = np.array([atom.pos.tolist() for atom in atoms]).reshape(-1, 3)

    frame = Frame(numbers, positions, NO_CELL, OPEN)
    if structure.cell.is_crystal() and structure.cell.volume > 0:
        frame.cell, frame.pbc = np.array(structure.cell.orth.mat.tolist()).T, PERIODIC
        if structure.spacegroup_hm.replace(" ", "") not in ("", "P1"):
            frame.notes = (
                f"the atoms are as listed, not expanded by space group {structure.spacegroup_hm}.",
            )

    shares = np.array([atom.occ for atom in atoms], dtype=np.float64)
    # Simulation codes write 0 for every atom.
    if not shares.any() or (shares >= FULL).all():
        return frame
    first_at: dict[Any, int] = {}
    sites = [first_at.setdefault(_site_key(place, row), row) for row, place in enumerate(places)]
    return PartialFrame.of(frame, Occupancy(np.array(sites), shares, [str(place) for place in places]))


def _site_key(place: Any, row: int) -> Any:
    """The alternate locations of an atom compete for one site."""
    return (place.chain.name, str(place.residue.seqid), place.atom.name) if place.atom.has_altloc() else row
