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
from lazygraph.io.formats.atom_names import guess_elements
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse, parse_now
from lazygraph.io.formats.text import truncated

# Until 1996 columns 73 to 80 held the entry's code and a line number, where the element now stands.
_OLD_LAYOUT = re.compile(r"^(?:ATOM  |HETATM).{66}\w{4}[ \d]{3}\d$", re.MULTILINE)
_OLD_WIDTH = 72
_ATOM_LINES = ("ATOM", "HETATM")
_SHORTEST_ATOM = 54
# Not HG or HE, as many programs start every hydrogen's name there.
_TWO_LETTERS = re.compile(r"[A-GI-Z].. ")
_MISPLACED = re.compile(r"[A-Za-z][ \d]. ")
# Without any one of these gemmi finds no atoms.
_MMCIF_COLUMNS = tuple(
    f"_atom_site.{name}"
    for name in ("id", "label_atom_id", "label_alt_id", "label_comp_id", "label_asym_id", "auth_seq_id")
)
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


def is_mmcif(block: Any) -> bool:
    """Tell the block of a macromolecule from that of a crystal with Cartesian coordinates."""
    has = block.find_values
    return bool(
        has("_atom_site.Cartn_x") and (has("_atom_site.label_alt_id") or has("_atom_site.pdbx_PDB_model_num"))
    )


def split_mmcif(block: Any) -> Iterator[Parse]:
    table = block.find_mmcif_category("_atom_site.")
    table.ensure_loop()
    if missing := [tag for tag in _MMCIF_COLUMNS if not block.find_values(tag)]:
        table.loop.add_columns(missing, ".")
    structure = gemmi.make_structure_from_block(block)
    _check_count(table.loop.length(), sum(model.count_atom_sites() for model in structure))
    yield from (parse_now(from_model, structure, model) for model in structure)


def _check_count(listed: int, read: int) -> None:
    if read < listed:
        raise StructureError(f"{listed} atoms are listed, but only {read} can be read. Write the file again.")


def parse_pdb(text: str) -> Frame:
    width = _OLD_WIDTH if _OLD_LAYOUT.search(text) else None
    lines, notes = _name_elements([line[:width] for line in text.split("\n")])
    structure = gemmi.read_pdb_string("\n".join(lines))
    # gemmi passes over the line after a NUL, which a crash can leave in a file.
    _check_count(sum(line.startswith(_ATOM_LINES) for line in lines), structure[0].count_atom_sites())
    frame = from_model(structure, structure[0])
    frame.notes += notes
    return frame


def _name_elements(lines: list[str]) -> tuple[list[str], tuple[str, ...]]:
    """Fill in the column of elements where it is empty, as gemmi would take the ion " NA " for nitrogen."""
    bare = {
        row: line
        for row, line in enumerate(lines)
        if line.startswith(_ATOM_LINES) and not line[76:78].strip().isalpha() and len(line) >= _SHORTEST_ATOM
    }
    names = [line[12:16] for line in bare.values()]
    # By the standard only a symbol of two letters starts a short name in column 13, but not all follow it.
    if any(name[0] == " " for name in names) and not any(map(_MISPLACED.match, names)):
        names = [name.capitalize() if _TWO_LETTERS.match(name) else name for name in names]
    residues = [line[17:21].strip() for line in bare.values()]
    symbols, notes = guess_elements(
        [name.strip() for name in names], residues, [line[17:27] for line in bare.values()]
    )
    for (row, line), symbol in zip(bare.items(), symbols, strict=True):
        lines[row] = f"{line[:76]:76}{symbol.upper():>2}" if symbol else ""
    return lines, notes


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
