"""XYZ, plain and extended, and the dialect of QM9."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice, takewhile
from typing import Any

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import (
    ASK_FOR_ELEMENTS,
    MINUS_SIGNS,
    NUMBER_PATTERN,
    TAG_NAMES,
    File,
    Parse,
    check_size,
    excerpt,
    garbled,
    is_garbled,
    is_number,
    naming_errors,
    to_float,
    to_floats,
    truncated,
)
from lazygraph.labels import CHARGE_AND_SPIN, POSITIONS, is_total, usual_name
from lazygraph.report import LabelFault, LabelNote
from lazygraph.structures.elements import NUMBERS, atomic_numbers
from lazygraph.structures.frames import NO_CELL, NOT_PERIODIC, PERIODIC, Columns, Frame
from lazygraph.structures.objects import ID_KEYS, ase_site_species, charge_labels, find_id, structure_labels
from lazygraph.structures.ragged import Integers
from lazygraph.units import is_unit

_PLAIN_LAYOUT = "species:S:1:pos:R:3"
# In any case, as GPUMD takes them.
_COLUMN_NAMES = {"pos": "pos", "positions": "pos", "species": "species", "symbols": "species", "numbers": "Z"}
_TWO_INTEGERS = re.compile(r"\s*([-+]?\d)\s+([1-9])\s*", re.ASCII)
_BOOKKEEPING = ("move_mask",)
_UNIT_KEY = re.compile(r"(.+)[-_]units?", re.IGNORECASE)
_LENGTHS = ("pos", "position", "positions", "coordinates", "length", "distance", "lattice", "cell")

# In the order and under the names of QM9's readme. Frequencies, SMILES and InChI follow the atoms.
_QM9_COMMENT = re.compile(r"gdb\s+\d+((?:\s+\S+){15})\s*")
_QM9_LABELS = ("A", "B", "C", "mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "U0", "U", "H", "G", "Cv")
_QM9_LAYOUT = _PLAIN_LAYOUT + ":charges:R:1"
_QM9_TRAILER = 3

_INTEGER = re.compile(r"[-+]?\d{1,18}", re.ASCII)
_BOOLEANS = {"t": True, "true": True, "f": False, "false": False}

_QUOTED = r'"(?:[^"\\]|\\.)*"' + r"|'[^']*'"
_BRACKETED = r"\{[^{}]*\}|\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
# People also part the pairs with commas and semicolons.
_PARTED = rf"{NUMBER_PATTERN}(?=[;,|][A-Za-z_]\w*\s*=)"
# Spaces may surround the equals sign, but in `a= b=1` the value of a is empty.
_PAIR = re.compile(
    rf"({_QUOTED}|[^\s=;,|][^\s=]*)(?:\s*=(?:\s+(?!\w+=))?({_QUOTED}|{_BRACKETED}|{_PARTED}|\S*))?"
)
_CHARGE_OR_SPIN = re.compile(
    r"\b(charge|spin|mult|multiplicity)\s*:\s*([-+]?\d+(?:\.\d+)?)(?![^\s,;])", re.IGNORECASE
)
# As xtb writes it, in hartree. Other programs use other units.
_ENERGY_IN_PROSE = re.compile(r"\benergy\s*:\s*[-+\u2212]?\d", re.IGNORECASE)
_UNREAD_ENERGY = LabelNote(
    "the number after `energy:` in a comment is not read, as its unit is unknown. "
    "Write `energy=` instead, and give its unit in `units`.",
    "energy",
)
_PROSE = re.compile(r"(?!(?:t|f|true|false|nan|inf|infinity)\b)[a-z]", re.IGNORECASE)
_ONE_WORD = re.compile(r"""[^"'{\[,]+,?""")
_NOT_FINITE = ("nan", "-nan", "inf", "-inf", "infinity", "-infinity")
_LAYOUT_KEYS = ("lattice", "pbc", "properties")
# Atomic units, which are no one unit. `load` asks for the right one.
_ATOMIC_UNITS = ("au", "a.u.", "a.u")


@dataclass(slots=True)
class _Comment:
    """What the second line of a frame says."""

    values: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)  # Lattice, pbc and Properties, in lower case.
    tags: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def split(file: File, elements: Mapping[int, int]) -> Iterator[Parse]:
    with file.text() as stream:
        line_number, line = 1, next(stream, "")
        while line:
            if not line.strip():
                line_number, line = line_number + 1, next(stream, "")
                continue
            count = _atom_count(line, line_number)
            comment, lines = next(stream, ""), list(islice(stream, count))
            if len(lines) < count:
                raise truncated(f"line {line_number} announces {count} atoms, but {len(lines)} follow")
            is_unended = lines and not lines[-1].endswith("\n")
            if is_unended and len(lines[-1].split()) < max(4, len(lines[0].split())):
                raise truncated(f"the last line, {excerpt(lines[-1])}, lacks columns")
            first_line = line_number + 2
            line_number = first_line + count
            if _QM9_COMMENT.fullmatch(comment):
                line_number += _skip_qm9_trailer(stream)
            vectors: list[str] = []
            line = next(stream, "")
            while line.lstrip().startswith("VEC") and len(vectors) <= 3:
                vectors.append(line)
                line = next(stream, "")
            line_number += len(vectors)
            yield partial(_parse_frame, comment, "".join(lines), vectors, first_line, elements)


def _atom_count(line: str, line_number: int) -> int:
    words = line.split()
    if not _INTEGER.fullmatch(words[0]) or int(words[0]) < 0 or any(map(is_number, words[1:2])):
        raise StructureError(
            f"line {line_number} is {excerpt(line)}, where a number of atoms should start a frame. "
            "Check the count of the frame before, and the file's format."
        )
    check_size(lines=int(words[0]))
    return int(words[0])


def _skip_qm9_trailer(stream: Iterator[str]) -> int:
    trailer = list(islice(stream, _QM9_TRAILER))
    if trailer and "InChI" not in trailer[-1] and "".join(trailer).strip():
        raise StructureError("a QM9 frame must end with its frequencies, SMILES and InChI. Restore them.")
    return len(trailer)


def _parse_frame(
    line: str, body: str, vectors: list[str], first_line: int, elements: Mapping[int, int]
) -> Frame:
    comment = _parse_comment(line)
    with naming_errors(find_id(comment.values)):
        frame = _parse_atoms(comment, body, first_line, elements, is_lammps="Timestep" in line)
        _take_units(frame)
        if vectors:
            frame.cell, frame.pbc = _parse_vectors(vectors)
    frame.properties |= _charge_and_multiplicity(line, frame.numbers)
    return frame


def _parse_atoms(
    comment: _Comment, body: str, first_line: int, elements: Mapping[int, int], is_lammps: bool
) -> Frame:
    rows = [line.split() for line in body.removesuffix("\n").split("\n")] if body else []
    layout = comment.layout.get("properties")
    columns, is_whole, faults = _parse_columns(rows, layout or _PLAIN_LAYOUT, first_line)
    if layout and not is_whole:
        raise StructureError(
            f"the atoms from line {first_line} have more columns than {layout}. Name them all."
        )
    if "pos" not in columns or not {"species", "Z"} & columns.keys():
        raise StructureError(f"Properties={layout} lacks species or pos. Add both.")

    numbers = _parse_elements(columns, elements, is_lammps)
    positions = columns.pop("pos").astype(np.float64, copy=False).reshape(len(rows), 3)
    notes = (*faults, *comment.notes)
    if not is_whole:
        # GAMESS puts the nuclear charge before the coordinates, and others an index.
        if any(np.array_equal(positions[:, 0], column) for column in (numbers, np.arange(1, len(rows) + 1))):
            raise StructureError(
                f"the second column from line {first_line} seems to be no coordinate. "
                "Name the columns, as in Properties=species:S:1:index:R:1:pos:R:3."
            )
        notes += ("columns after x, y and z are left out. Name them in Properties= to keep them.",)
    site_species = ase_site_species(comment.values, columns.pop("spacegroup_kinds", None))
    cell, pbc = _parse_cell(comment.layout.get("lattice"), comment.layout.get("pbc"))
    return Frame(
        numbers,
        positions,
        cell,
        pbc,
        id=find_id(comment.values),
        properties=structure_labels(comment.values),
        atom_properties={name: values for name, values in columns.items() if values.dtype != object},
        notes=notes,
        tags=comment.tags,
        site_species=site_species,
        units=comment.units,
    )


def _parse_elements(columns: Columns, elements: Mapping[int, int], is_lammps: bool) -> Integers:
    """Take the elements out of `columns`. Atomic numbers come first, as species may be names such as CA."""
    species = list(map(str, columns.pop("species", np.empty(0)).tolist()))
    if not species or ("Z" in columns and columns["Z"].ndim == 1 and not (columns["Z"] % 1).any()):
        numbers = columns.pop("Z", np.empty(0)).astype(np.int64)
        for name, number in dict.fromkeys(zip(species, numbers.tolist(), strict=False)):
            if NUMBERS.get(name, number) != number:
                raise StructureError(f"an atom has the species {name} but Z = {number}. Correct one of them.")
        return numbers
    if not all(map(str.isdecimal, species)):
        # Symbols may be numbered, as in C12.
        return atomic_numbers([word.rstrip("0123456789") or word for word in species])
    # Numbers are atomic numbers, unless LAMMPS wrote them or they count from 1 as its types do.
    types = list(map(int, species))
    count_from_one = max(types) > 1 and max(types) == len(set(types))
    if not (elements or is_lammps or count_from_one):
        return np.array(types, np.int64)
    unnamed = set(types) - elements.keys()
    if unnamed:
        raise StructureError(f"nothing tells which element atom type '{min(unnamed)}' is. {ASK_FOR_ELEMENTS}")
    return np.array([elements[kind] for kind in types], np.int64)


def _take_units(frame: Frame) -> None:
    """Move tags such as energy-unit=Ha to the frame's units, where they also reach REF_energy."""
    keys = [(found[0], found[1]) for found in map(_UNIT_KEY.fullmatch, frame.tags) if found]
    if not keys:
        return
    labels = frame.properties.keys() | frame.atom_properties.keys()
    by_stem = defaultdict(list)
    for name in labels:
        by_stem[usual_name(name).removesuffix("s")].append(name)
    for key, stem in keys:
        unit, names = frame.tags[key], by_stem[stem.lower().removesuffix("s")]
        if stem in labels:
            frame.units[stem] = unit
        elif stem.lower() in _LENGTHS and not names:
            if frame.units.setdefault(POSITIONS, unit) != unit:
                raise StructureError("the cell and the positions have different units. Write both in one.")
        elif not names:
            continue
        for name in names:
            frame.units.setdefault(name, unit)
        del frame.tags[key]


def _charge_and_multiplicity(line: str, numbers: Integers) -> Columns:
    """Return the labels of a comment such as `0 1`, if they fit the count of electrons."""
    found = _TWO_INTEGERS.fullmatch(line)
    if found:
        charge, multiplicity = int(found[1]), int(found[2])
        if (numbers.sum() - charge + multiplicity) % 2:
            return charge_labels(charge, multiplicity)
    return {}


def _parse_vectors(lines: list[str]) -> tuple[Any, Any]:
    rows = [line.split() for line in lines]
    if len(rows) > 3 or any(row[0] != f"VEC{axis}" or len(row) != 4 for axis, row in enumerate(rows, 1)):
        raise StructureError(
            "the lines of the cell must be VEC1 to VEC3, with three numbers each. Correct them."
        )
    cell = np.zeros((3, 3))
    cell[: len(rows)] = to_floats([row[1:] for row in rows])
    return cell, np.arange(3) < len(rows)


def _parse_cell(lattice: Any, pbc: Any) -> tuple[Any, Any]:
    if lattice is not None and np.size(lattice) != 9:
        raise StructureError(f"Lattice is {excerpt(str(lattice))}. Give nine numbers between double quotes.")
    if pbc is not None and (isinstance(pbc, str) or np.shape(pbc) not in ((), (3,))):
        raise StructureError(f'pbc is {excerpt(str(pbc))}. Give three flags, as in pbc="T T F".')
    cell = NO_CELL if lattice is None else np.array(lattice, dtype=np.float64).reshape(3, 3)
    if pbc is None:
        return cell, PERIODIC if cell.any() else NOT_PERIODIC
    return cell, np.full(3, pbc, dtype=bool)


@lru_cache(maxsize=64)
def _parse_layout(layout: str) -> list[tuple[str, str, int]]:
    if not re.fullmatch(r"(?:[^:]+:[SRIL]:[1-9]\d*(?::|$))+", layout, re.IGNORECASE):
        raise StructureError(f"Properties is {excerpt(layout)}. Write it as in {_PLAIN_LAYOUT}.")
    words = layout.split(":")
    return [
        (_COLUMN_NAMES.get(name.lower(), "charges" if name == "charge" else name), kind.upper(), int(width))
        for name, kind, width in zip(words[::3], words[1::3], words[2::3], strict=False)
    ]


def _parse_columns(
    rows: list[list[str]], layout: str, first_line: int
) -> tuple[Columns, bool, tuple[LabelFault, ...]]:
    """Return the columns that `layout` names, whether those are all, and the faults of spoiled labels."""
    fields = _parse_layout(layout)
    total = sum(width for _, _, width in fields)
    is_whole = all(len(row) == total for row in rows)
    if not is_whole:
        for line, row in enumerate(rows, first_line):
            if len(row) < total:
                raise StructureError(f"line {line} has {len(row)} columns, not {total}. Complete it.")
        rows = [row[:total] for row in rows]
    cells = np.array(rows, dtype=object).reshape(len(rows), total)
    columns, faults, start = {}, [], 0
    for name, kind, width in fields:
        texts = cells[:, start] if width == 1 else cells[:, start : start + width]
        try:
            if name not in _BOOKKEEPING:
                columns[name] = _convert(texts, kind)
        except (StructureError, KeyError, ValueError) as error:
            if name in _COLUMN_NAMES.values():
                raise
            cause = f"a value is not of type {kind}. Correct it."
            if isinstance(error, StructureError):
                cause = str(error)
            faults.append(LabelFault(f"in the column {name!r}, {cause}", name))
        start += width
    return columns, is_whole, tuple(faults)


def _convert(cells: Any, kind: str) -> Any:
    if kind == "L":
        return np.vectorize(lambda cell: _BOOLEANS[cell.lower()], otypes=[bool])(cells)
    if kind == "I":
        return cells.astype(np.int64)
    return to_floats(cells) if kind == "R" else cells


def _parse_comment(line: str) -> _Comment:
    """Parse the pairs of extended XYZ, a plain comment that may look like them, or QM9's row of labels."""
    qm9 = _QM9_COMMENT.fullmatch(line)
    if qm9:
        labels = dict(zip(_QM9_LABELS, to_floats(qm9[1].split()), strict=True))
        return _Comment(labels, {"properties": _QM9_LAYOUT})
    comment = _Comment()
    pairs = _pairs(line) if "=" in line else []
    keys = [key.lower() for key, text, _ in pairs if key.lower() != "properties" or ":" in text.rstrip(":")]
    is_extended = "properties" in keys
    if not is_extended:
        pairs = [(key.lower(), text, []) for key, text in _CHARGE_OR_SPIN.findall(line)] + pairs
        if "energy" not in keys and _ENERGY_IN_PROSE.search(line):
            comment.notes.append(_UNREAD_ENERGY)
    for key, written, rest in pairs:
        text = _unquote(written)
        if key in ID_KEYS:
            comment.values[key] = _unescape(text)
        elif key.lower() in _LAYOUT_KEYS and _is_layout(key.lower(), written, rest, keys):
            if key.lower() == "pbc":
                text = " ".join([text, *takewhile(lambda word: word.lower() in _BOOLEANS, rest)])
            comment.layout[key.lower()] = text if key.lower() == "properties" else _parse_value(text)
        else:
            _add_pair(comment, key, written, rest, is_extended)
    if np.shape(comment.values.get("virial", 0)) == (9,):
        comment.values["virial"] = np.reshape(comment.values["virial"], (3, 3), order="F")
    return comment


def _pairs(line: str) -> list[tuple[str, str, list[str]]]:
    """Return each key, its value, and the bare words that follow a value without quotes."""
    pairs: list[tuple[str, str, list[str]]] = []
    is_open = False
    for key, text in _PAIR.findall(line):
        if text not in ("", '""', "''", '"', "'"):
            pairs.append((_unquote(key), text, []))
            is_open = text[0] not in "\"'[{"
        elif is_open:
            pairs[-1][2].append(key)
    return pairs


def _is_layout(key: str, written: str, rest: list[str], keys: list[str]) -> bool:
    """Tell a cell, its flags and the columns from prose such as `lattice = fcc` or `lattice = 4.05 Å`."""
    if key == "properties":
        return ":" in written.rstrip(":")
    text = _unquote(written)
    if key == "pbc":
        return "lattice" in keys or not _PROSE.match(text)
    if _PROSE.match(text):
        return False
    return any(map(is_number, rest[:1])) or "properties" in keys or not _ONE_WORD.fullmatch(written)


def _add_pair(comment: _Comment, key: str, written: str, rest: list[str], is_extended: bool) -> None:
    """Add a label or a tag. `rest` are the bare words after its value, which may be its unit."""
    is_quoted = _unquote(written) != written
    text = _unquote(written) if is_quoted else written.rstrip(";,")
    quantity = key.rpartition("_")[2].lower()
    has_unit = is_total(quantity) or quantity == "stress"
    is_label = has_unit or key.lower() in CHARGE_AND_SPIN
    # In quotes, "4,4" is a list to ASE.
    is_list = is_quoted and not is_label and " " not in text and "*" not in text
    if key not in TAG_NAMES and not is_list and is_garbled(text):
        comment.notes.append(garbled(key, text))
        return
    value = _parse_value(text)
    if isinstance(value, str):
        comment.tags[key] = _unescape(value)
        if is_label and ("_" not in key or not is_quoted):
            comment.notes.append(f"{key} is {excerpt(text)}, which is no number, so it is kept as a tag.")
        return
    comment.values[key] = value
    if key in TAG_NAMES:
        comment.tags[key] = text
    elif isinstance(value, dict) and key != "occupancy":
        comment.tags[key] = json.dumps(value)
        _add_nested(value, comment.values)
    elif rest:
        following = rest[0].strip("()[],;")
        if is_number(following) and (is_label or is_extended):
            fault = f"several numbers follow {key}=. Put a list between double quotes."
            comment.notes.append(LabelFault(fault, key))
        elif has_unit and (is_unit(following) or following.lower() in _ATOMIC_UNITS):
            comment.units[key] = following


def _add_nested(nested: dict[str, Any], values: dict[str, Any]) -> None:
    """Keep nested labels under their innermost key, unless it is taken."""
    for key, value in nested.items():
        if isinstance(value, dict):
            _add_nested(value, values)
        elif key not in ID_KEYS:
            values.setdefault(key, value)


def _unquote(text: str) -> str:
    return text[1:-1] if text[:1] in ("'", '"') and text[-1] == text[0] else text


def _unescape(text: str) -> str:
    return re.sub(r'\\(["\\])', r"\1", text) if "\\" in text else text


def _parse_value(text: str) -> Any:
    """Return a number, a boolean or an array of either; else the text."""
    if is_number(text):
        text = text if text.isascii() else text.translate(MINUS_SIGNS)
        return int(text) if _INTEGER.fullmatch(text) else to_float(text)
    if _PROSE.match(text):
        return text
    if text.startswith("_JSON "):
        return json.loads(re.sub(r"\\(.)", r"\1", text.removeprefix("_JSON ")))
    words = re.findall(r"[^\s,{}\[\]]+", text)
    values: list[Any]
    if all(map(_INTEGER.fullmatch, words)):
        values = [int(word) for word in words]
    elif all(is_number(word) or word.lower() in _NOT_FINITE for word in words):
        values = [to_float(word) for word in words]
    elif all(word.lower() in _BOOLEANS for word in words):
        values = [_BOOLEANS[word.lower()] for word in words]
    else:
        return text
    num_rows = text.count("[") - 1
    if num_rows > 0:
        return np.reshape(values, (num_rows, -1))
    if not values:
        return text
    return values[0] if len(values) == 1 else values
