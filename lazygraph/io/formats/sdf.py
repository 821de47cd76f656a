"""MDL's SDF and MOL, V2000 and V3000. Data fields that hold one number become properties, and text tags."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, takewhile

from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import (
    MISSING_WORDS,
    File,
    Parse,
    excerpt,
    garbled,
    is_garbled,
    is_number,
    to_float,
    to_floats,
    truncated,
)
from lazygraph.structures.elements import atomic_numbers
from lazygraph.structures.frames import NO_CELL, NOT_PERIODIC, Floats, Frame
from lazygraph.structures.objects import ID_KEYS, charge_labels, find_id, structure_labels

_COUNTS_LINE = 3
_END = "$$$$"
# Up to the first letter of the symbol, and up to the order of the bond.
_ATOM_WIDTH, _BOND_WIDTH = 32, 9
_NO_VALUE = (*MISSING_WORDS, "-", "none", "NONE", "NULL", "NAN")
_DATA_FIELD = re.compile(r"^>[^<\n]*<([^>\n]+)>.*\n(.+)(?:\n\s*$|\Z)", re.MULTILINE)
_V2000_ATOM = re.compile(r"(?!M  |[>AGV] ).{31} ?[^\s\d]")
_V3000_COUNT = re.compile(r"^M  V30 COUNTS +(\d+)", re.MULTILINE)
_V3000_CHARGE = re.compile(r" CHG=([-+]?\d+)")
_CHARGE_LINE = re.compile(r"^M  CHG(.*)", re.MULTILINE)
# What the codes in a V2000 atom's line stand for.
_CHARGE_CODES = {"1": 3, "2": 2, "3": 1, "5": -1, "6": -2, "7": -3}


def split(file: File) -> Iterator[Parse]:
    records = _records(file)
    first = list(islice(records, 2))
    for record in chain(first, records):
        # Titles tell the molecules of one file apart. A lone molecule goes by its file's name.
        yield partial(_parse_record, record, title_is_id=len(first) > 1)


def _records(file: File) -> Iterator[str]:
    for index, (record, end) in enumerate(file.sections(_END, lambda line: line.startswith(_END))):
        # After other molecules, a missing end shows that more may be lost.
        if end or "\nM  END" in record or (index == 0 and _is_complete(record)):
            yield record
        elif record.strip():
            raise truncated('the last molecule lacks its "M  END"')


def _is_complete(record: str) -> bool:
    """Tell whether a molecule has all the atoms and bonds that it counts."""
    counts, *lines = record.split("\n")[_COUNTS_LINE:] or [""]
    if "V3000" in counts:
        return "M  V30 END CTAB" in record
    if not (counts[:3].strip().isdecimal() and counts[3:6].strip().isdecimal()):
        return False
    widths = [_ATOM_WIDTH] * int(counts[:3]) + [_BOND_WIDTH] * int(counts[3:6])
    # A last line may be cut within its symbol, as from Cl to C.
    if len(lines) == len(widths) and widths[-1:] == [_ATOM_WIDTH]:
        widths[-1] += 1
    return len(lines) >= len(widths) and all(
        len(line) >= width for line, width in zip(lines, widths, strict=False)
    )


def _parse_record(record: str, title_is_id: bool) -> Frame:
    lines = record.split("\n")
    counts = lines[_COUNTS_LINE] if len(lines) > _COUNTS_LINE else ""
    stated = _V3000_COUNT.search(record) if "V3000" in counts else None
    if stated:
        # A line that ends in a hyphen goes on in the next.
        block = record.replace("-\nM  V30 ", "").partition("BEGIN ATOM")[2].partition("M  V30 END ATOM")[0]
        count, atoms = int(stated[1]), [line.split()[3:7] for line in block.strip().splitlines()]
        charges = _V3000_CHARGE.findall(block)
    elif counts[:3].strip().isdecimal():
        # The columns are fixed, and large coordinates touch.
        count, atom_lines = int(counts[:3]), list(takewhile(_V2000_ATOM.match, lines[_COUNTS_LINE + 1 :]))
        atoms = [[line[31:34].strip(), line[:10], line[10:20], line[20:30]] for line in atom_lines]
        # Lines of charges, with a count and then pairs of atom and charge, supersede the codes.
        charges = [word for line in _CHARGE_LINE.findall(record) for word in line.split()[2::2]]
        charges = charges or [_CHARGE_CODES.get(line[36:39].strip(), 0) for line in atom_lines]
    else:
        raise StructureError(f"line 4 of the molecule is {excerpt(counts)}. It must count atoms and bonds.")
    atoms = [atom for atom in atoms if len(atom) == 4]
    if len(atoms) != count:
        raise StructureError(f"the molecule counts {count} atoms, but lists {len(atoms)}. Correct it.")
    positions = to_floats([atom[1:] for atom in atoms]).reshape(count, 3)
    if _is_drawing(lines[1], positions):
        raise StructureError(
            "its coordinates are a 2D drawing, not a geometry. Use a 3D conformer or, if the molecule "
            "really has these flat coordinates, write 3D in columns 21 and 22 of its second line."
        )
    fields = {name: text.strip() for name, text in _DATA_FIELD.findall(record)}
    numbers = {name: to_float(text) for name, text in fields.items() if is_number(text)}
    title = lines[0].strip() if title_is_id else ""
    return Frame(
        atomic_numbers(atom[0] for atom in atoms),
        positions,
        NO_CELL,
        NOT_PERIODIC,
        id=find_id(fields) or title or None,
        properties=charge_labels(sum(map(int, charges))) | structure_labels(numbers),
        notes=tuple(garbled(name, text) for name, text in fields.items() if is_garbled(text)),
        tags={
            name: text
            for name, text in fields.items()
            if name not in numbers and name not in ID_KEYS and text not in _NO_VALUE
        },
    )


def _is_drawing(header: str, positions: Floats) -> bool:
    """Tell a drawing from a flat molecule. Up to three atoms are flat in any geometry."""
    if len(positions) < 2 or positions[:, 2].any():
        return False
    return "2D" in header or not positions.any() or ("3D" not in header and len(positions) > 3)
