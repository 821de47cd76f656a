"""PDB, mmCIF and GROMACS's .gro: a structure for each model, with its whole cell if it is a crystal."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import compress, islice
from typing import Any

import gemmi
import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.asymmetric_unit import MAX_STRETCH, CellAtoms, expand, first_within, stretch
from lazygraph.io.formats.parsing import File, Parse, check_size, excerpt, is_number, parse_now, truncated
from lazygraph.structures.elements import FULL_SHARE, SYMBOLS, atomic_numbers
from lazygraph.structures.frames import NO_CELL, NOT_PERIODIC, PERIODIC, Floats, Frame, Occupancy
from lazygraph.structures.objects import from_ase

# Until 1996 columns 73 to 80 held the entry's code and a line number, where the element now stands.
_OLD_LAYOUT = re.compile(r"^(?:ATOM  |HETATM).{66}\w{4}[ \d]{3}\d$", re.MULTILINE)
_OLD_WIDTH = 72
_ATOM_LINES = ("ATOM", "HETATM")
_CELL_LINES = ("CRYST1", "SCALE", "MTRIX")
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
_CELL_LINE = re.compile(r"^CRYST1.*", re.MULTILINE)
_FRAME_START = re.compile(r"^(?=MODEL|CRYST1)", re.MULTILINE)
# Whole atoms that come this close, in Å, overlap: the shortest bond is 0.74.
_OVERLAP = 0.7
_USE_P1 = "If every atom of the cell is listed, name the group P 1."

_CHARMM_IONS = {
    "LIT": "Li",
    "SOD": "Na",
    "POT": "K",
    "RUB": "Rb",
    "CES": "Cs",
    "CAL": "Ca",
    "BAR": "Ba",
    "CLA": "Cl",
}
# Water, caps and protonation states, as AMBER, CHARMM and GROMACS call them.
_RESIDUES = "SOL WAT TIP TIP3 TIP4 SPC ACE NME HID HIE HIP HSD HSE HSP CYX CYM ASH GLH LYN".split()
# The charges of four- and five-site water.
_VIRTUAL = ("M", "MW", "EP", "EPW", "LP", "OM")
_ORGANIC = ("H", "C", "N", "O", "P", "S")
_SELDOM_ORGANIC = ("Cl", "Si", "Se", "Cu")
# No force field gives these names to carbon, boron, fluorine or sulfur.
_PLAIN_NAMES = ("CL", "BR", "FE", "SI")


def split(file: File) -> Iterator[Parse]:
    # A trajectory ends each frame with ENDMDL or END, or with neither, and may give each a cell of its own.
    header: list[str] = []
    for text, end in file.sections("END", lambda line: line[:6].strip() in ("END", "ENDMDL")):
        if not text.strip():
            continue
        hidden = _HIDDEN_ATOM.search(text)
        if hidden:
            raise StructureError(f"the line {hidden[0]!r} has characters before its record. Remove them.")
        if not end and "\nMODEL" in "\n" + text:
            raise truncated("the last MODEL lacks its ENDMDL")
        # Some programs write the cell below the atoms.
        header = _CELL_LINE.findall(text)[:1] or header
        for part in _FRAME_START.split(text):
            lines = part.split("\n")
            if part.startswith("CRYST1"):
                header = [line for line in lines if line.startswith(_CELL_LINES)]
            atoms = [line for line in lines if line.startswith(_ATOM_LINES)]
            if atoms:
                yield partial(_parse_pdb, "\n".join([*header, *atoms]))


def is_mmcif(block: Any) -> bool:
    """Tell the block of a macromolecule from that of a crystal with Cartesian coordinates."""
    has = block.find_values
    return bool(
        has("_atom_site.Cartn_x") and (has("_atom_site.label_alt_id") or has("_atom_site.pdbx_PDB_model_num"))
    )


def split_mmcif(block: Any) -> Iterator[Parse]:
    table = block.find_mmcif_category("_atom_site.")
    table.ensure_loop()
    missing = [tag for tag in _MMCIF_COLUMNS if not block.find_values(tag)]
    if missing:
        table.loop.add_columns(missing, ".")
    structure = gemmi.make_structure_from_block(block)
    _check_count(table.loop.length(), sum(model.count_atom_sites() for model in structure))
    yield from (parse_now(_from_model, structure, model) for model in structure)


def _check_count(listed: int, read: int) -> None:
    if read < listed:
        raise StructureError(f"{listed} atoms are listed, but only {read} can be read. Write the file again.")


def _parse_pdb(text: str) -> Frame:
    width = _OLD_WIDTH if _OLD_LAYOUT.search(text) else None
    lines, notes = _name_elements([line[:width] for line in text.split("\n")])
    structure = gemmi.read_pdb_string("\n".join(lines))
    # gemmi passes over the line after a NUL, which a crash can leave in a file.
    _check_count(sum(line.startswith(_ATOM_LINES) for line in lines), structure[0].count_atom_sites())
    frame = _from_model(structure, structure[0])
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
    symbols, notes = _elements_of_names(
        [name.strip() for name in names], residues, [line[17:27] for line in bare.values()]
    )
    for (row, line), symbol in zip(bare.items(), symbols, strict=True):
        lines[row] = f"{line[:76]:76}{symbol.upper():>2}" if symbol else ""
    return lines, notes


def _from_model(structure: Any, model: Any) -> Frame:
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

    shares = np.array([atom.occ for atom in atoms], dtype=np.float64)
    if not shares.any():  # Simulation codes write 0 for every atom.
        shares += 1

    frame = Frame(numbers, positions, NO_CELL, NOT_PERIODIC)
    rows = sites = np.arange(len(numbers))
    if structure.cell.is_crystal() and structure.cell.volume > 0:
        frame.cell, frame.pbc = np.array(structure.cell.orth.mat.tolist()).T, PERIODIC
        if structure.spacegroup_hm.replace(" ", "") not in ("", "P1"):
            (rows, sites, fractions), shares = _fill_cell(structure, frame, shares)
            frame.numbers, frame.positions = numbers[rows], fractions @ frame.cell
        if not all(operation.given for operation in structure.ncs):
            raise StructureError(
                "the crystal has further copies of its atoms, which MTRIX records describe. "
                "List them too, as `gemmi convert --expand-ncs=new` does."
            )
    if (shares >= FULL_SHARE).all() and (sites == np.arange(len(sites))).all():
        return frame
    # The alternate locations of an atom compete for one site, in each of its images.
    first_at: dict[Any, int] = {}
    sites, images = sites.copy(), np.arange(len(rows)) - rows.searchsorted(rows)
    for index, (row, image) in enumerate(zip(rows, images, strict=True)):
        place = places[row]
        if place.atom.has_altloc():
            key = (place.chain.name, str(place.residue.seqid), place.atom.name, image)
            sites[index] = first_at.setdefault(key, sites[index])
    frame.occupancy = Occupancy(sites, shares, [str(places[row]) for row in rows])
    return frame


def _fill_cell(structure: Any, frame: Frame, shares: Floats) -> tuple[CellAtoms, Floats]:
    """Apply the space group to the listed atoms, and return all atoms of the cell with their shares."""
    name, group = excerpt(structure.spacegroup_hm), structure.find_spacegroup()
    if group is None:
        raise StructureError(f"space group {name} is unknown. Correct it. {_USE_P1}")
    matrices = np.array([operation.float_seitz() for operation in group.operations()])
    if stretch(matrices[:, :3, :3], frame.cell) > MAX_STRETCH:
        raise StructureError(f"the cell does not fit space group {name}. Correct it. {_USE_P1}")
    fractions = (frame.positions - structure.cell.orth.vec.tolist()) @ np.linalg.inv(frame.cell)
    is_whole = shares >= FULL_SHARE
    atoms = expand(fractions, frame.numbers, is_whole, matrices[:, :3, :3], matrices[:, :3, 3], frame.cell)
    whole = atoms.fractions[is_whole[atoms.rows]]
    if (first_within(whole, frame.cell, _OVERLAP) != np.arange(len(whole))).any():
        raise StructureError(f"space group {name} puts atoms on top of each other. {_USE_P1}")
    # In this format an atom on a twofold axis has the occupancy 0.5, as each of its two images adds that.
    coinciding = len(matrices) / np.bincount(atoms.rows)[atoms.rows]
    return atoms, np.minimum(shares[atoms.rows] * coinciding, 1)


def split_gro(file: File) -> Iterator[Parse]:
    with file.text() as stream:
        for title in stream:
            count = next(stream, "").strip()
            if not count and not title.strip():
                continue
            if not count.isdecimal():
                raise StructureError(
                    f"{excerpt(count)} follows the title {excerpt(title)}, where a number of atoms should. "
                    "Check that the file is whole, and the count of the frame before."
                )
            check_size(lines=int(count))
            lines, box = list(islice(stream, int(count))), next(stream, "")
            if len(box.split()) not in (3, 9) or not all(map(is_number, box.split())):
                raise StructureError(
                    f"a frame of {count} atoms does not end with its box. Check that the file is whole. "
                    "A molecule has the box 0 0 0."
                )
            yield partial(_parse_gro, lines, box.strip())


def _parse_gro(lines: list[str], box: str) -> Frame:
    """Parse a frame with ASE, but take the elements from the atoms' names."""
    from ase.io.gromacs import read_gromacs

    # The columns widen with the precision, and ASE would cut their digits at the usual places.
    odd = next((line for line in lines if line[24:41:8] != "..."), None)
    if odd:
        raise StructureError(f"the line {excerpt(odd, 60)} is not in columns of 8. Write it with 3 decimals.")
    names, residues = [line[10:15].strip() for line in lines], [line[5:10].strip() for line in lines]
    symbols, notes = _elements_of_names(names, residues, [line[:10] for line in lines])
    kept = (line.rstrip() + "\n" for line in compress(lines, symbols))
    atoms = read_gromacs(io.StringIO("\n\n" + "".join(kept) + f"{box}\n"))
    velocities = atoms.get_velocities()
    atoms.numbers, atoms.pbc = atomic_numbers(filter(None, symbols)), atoms.cell.any()
    if atoms.has("momenta"):
        atoms.set_velocities(velocities)
    frame = from_ase(atoms)
    frame.notes += notes
    return frame


def _elements_of_names(
    names: Sequence[str], residues: Sequence[str], residue_ids: Sequence[object]
) -> tuple[list[str], tuple[str, ...]]:
    """Return a symbol for each atom, or "" for a virtual site, and a note that counts those."""
    sizes = Counter(residue_ids)
    symbols = [
        _element(name, residue, sizes[residue_id] == 1)
        for name, residue, residue_id in zip(names, residues, residue_ids, strict=True)
    ]
    if "" in symbols:
        return symbols, (f"{symbols.count('')} virtual sites are no atoms, and are left out.",)
    return symbols, ()


@lru_cache(maxsize=4096)
def _element(name: str, residue: str, is_alone: bool) -> str:
    """Return the symbol that a force field's name for an atom stands for, or "" for a virtual site."""
    letters = re.split("[^A-Za-z]", name.lstrip("0123456789"))[0]
    short, long = (
        start if start in SYMBOLS[1:] else "" for start in (letters[:1].upper(), letters[:2].capitalize())
    )
    if letters in _VIRTUAL and not is_alone and (residue in _RESIDUES or residue == "HOH"):
        return ""
    if letters == long and long:
        return long
    known = gemmi.find_tabulated_residue(residue)
    is_biological = residue in _RESIDUES or (known and (known.is_standard() or known.is_water()))
    if is_biological and (short in _ORGANIC or letters[:1] == "D") and letters != "SE":
        return short or "H"
    if is_alone and letters in _CHARMM_IONS:
        return _CHARMM_IONS[letters]
    if known and known.is_amino_acid() and short in _ORGANIC and long not in _SELDOM_ORGANIC:
        return short
    if long and len(letters) <= 2 and (is_alone or letters == residue.rstrip("+-0123456789")):
        return long
    if letters in _PLAIN_NAMES:
        return long
    if short and (long == short or (short in _ORGANIC and not long)):
        return short
    if long and not short and len(letters) == 2:
        return long
    if letters == "D":
        return "H"
    fault = f"may be {short} or {long}" if short and long else "has no known element"
    raise StructureError(
        f"atom {excerpt(name)} of residue {excerpt(residue)} {fault}. "
        "Spell its element as in 'Ca1' or 'C1', or use a PDB file with a column of elements."
    )
