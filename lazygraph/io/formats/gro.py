"""GROMACS's .gro files, one frame or many. ASE reads each frame, but for its elements."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import compress, islice

from ase.io.gromacs import read_gromacs

from lazygraph.convert.frames import Frame
from lazygraph.convert.toolkits import from_ase
from lazygraph.errors import StructureError
from lazygraph.io.formats.atom_names import elements_of_names
from lazygraph.io.formats.files import File, check_size
from lazygraph.io.formats.parsing import Parse
from lazygraph.io.formats.text import excerpt, is_number
from lazygraph.structures.elements import atomic_numbers


def split(file: File) -> Iterator[Parse]:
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
            yield partial(_parse_frame, lines, box.strip())


def _parse_frame(lines: list[str], box: str) -> Frame:
    # The columns widen with the precision, and ASE would cut their digits at the usual places.
    if odd := next((line for line in lines if line[24:41:8] != "..."), None):
        raise StructureError(f"the line {excerpt(odd, 60)} is not in columns of 8. Write it with 3 decimals.")
    names, residues = [line[10:15].strip() for line in lines], [line[5:10].strip() for line in lines]
    symbols, notes = elements_of_names(names, residues, [line[:10] for line in lines])
    kept = (line.rstrip() + "\n" for line in compress(lines, symbols))
    atoms = read_gromacs(io.StringIO("\n\n" + "".join(kept) + f"{box}\n"))
    velocities = atoms.get_velocities()
    atoms.numbers, atoms.pbc = atomic_numbers(filter(None, symbols)), atoms.cell.any()
    if atoms.has("momenta"):
        atoms.set_velocities(velocities)
    frame = from_ase(atoms)
    frame.notes += notes
    return frame
