"""XYZ, plain and extended, and the dialect of QM9."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import numpy as np

from lazygraph.convert.frames import NO_CELL, OPEN, PERIODIC, Columns, Frame
from lazygraph.convert.toolkits import ID_KEYS, doubt_occupancy, find_id, structure_labels
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import MAX_STRUCTURE_LINES, File
from lazygraph.io.formats.parsing import Parse, failing_as
from lazygraph.io.formats.text import excerpt, is_number, to_float, to_floats, truncated
from lazygraph.structures.elements import atomic_numbers
from lazygraph.structures.ragged import Integers

_QUOTED = r'"(?:[^"\\]|\\.)*"' + r"|'[^']*'"
_BRACKETED = r"\{[^{}]*\}|\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
# Spaces may surround the equals sign, but in `a= b=1` the value of a is empty.
_PAIR = re.compile(rf"({_QUOTED}|[^\s=]+)(?:\s*=(?:\s+(?!\w+=))?({_QUOTED}|{_BRACKETED}|\S*))?")
_INTEGER = re.compile(r"[-+]?\d{1,18}", re.ASCII)
_BOOLEANS = {"t": True, "true": True, "f": False, "false": False}
_NOT_FINITE = ("nan", "-nan", "inf", "-inf")
_LAYOUT_KEYS = ("lattice", "pbc", "properties")
_PLAIN_LAYOUT = "species:S:1:pos:R:3"
_COLUMN_NAMES = {"positions": "pos", "numbers": "Z", "symbols": "species", "charge": "charges"}
_BOOKKEEPING = ("move_mask", "spacegroup_kinds")

# In the order and under the names of QM9's readme. Frequencies, SMILES and InChI follow the atoms.
_QM9_COMMENT = re.compile(r"gdb\s+\d+((?:\s+\S+){15})\s*")
_QM9_LABELS = ("A", "B", "C", "mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "U0", "U", "H", "G", "Cv")
_QM9_LAYOUT = _PLAIN_LAYOUT + ":charges:R:1"
_QM9_TRAILER = 3


def split(file: File) -> Iterator[Parse]:
    with file.text() as stream:
        line_number = 0
        for line in stream:
            line_number += 1
            if not line.strip():
                continue
            count = _atom_count(line, line_number)
            comment, lines = next(stream, ""), list(islice(stream, count))
            if len(lines) < count:
                raise truncated(f"line {line_number} announces {count} atoms, but {len(lines)} follow")
            if (
                lines
                and not lines[-1].endswith("\n")
                and len(lines[-1].split()) < max(4, len(lines[0].split()))
            ):
                raise truncated(f"the last line, {excerpt(lines[-1])}, lacks columns")
            yield partial(parse_frame, comment, "".join(lines), line_number + 2)
            line_number += 1 + count
            if _QM9_COMMENT.fullmatch(comment):
                line_number += _skip_qm9_trailer(stream)


def _atom_count(line: str, line_number: int) -> int:
    words = line.split()
    if not _INTEGER.fullmatch(words[0]) or int(words[0]) < 0 or any(map(is_number, words[1:2])):
        raise StructureError(
            f"line {line_number} is {excerpt(line)}, where a number of atoms should start a frame. "
            "Check the count of the frame before, and the file's format."
        )
    if (count := int(words[0])) > MAX_STRUCTURE_LINES:
        raise StructureError(
            f"line {line_number} announces {count:,} atoms, and the limit is {MAX_STRUCTURE_LINES:,} lines "
            "for a structure. Correct the count, or split the structure."
        )
    return count


def _skip_qm9_trailer(stream: Iterator[str]) -> int:
    trailer = list(islice(stream, _QM9_TRAILER))
    if trailer and "InChI" not in trailer[-1] and "".join(trailer).strip():
        raise StructureError("a QM9 frame must end with its frequencies, SMILES and InChI. Restore them.")
    return len(trailer)


def parse_frame(comment: str, body: str, first_line: int) -> Frame:
    info = _parse_comment(comment)
    with failing_as(find_id(info)):
        return _parse_atoms(info, body, first_line)


def _parse_atoms(info: dict[str, Any], body: str, first_line: int) -> Frame:
    rows = [line.split() for line in body.removesuffix("\n").split("\n")] if body else []
    layout = info.pop("properties", None)
    columns, is_whole = _parse_columns(rows, layout or _PLAIN_LAYOUT, first_line)
    if layout and not is_whole:
        raise StructureError(
            f"the atoms from line {first_line} have more columns than {layout}. Name them all."
        )
    if "pos" not in columns or not {"species", "Z"} & columns.keys():
        raise StructureError(f"Properties={layout} lacks species or pos. Add both.")

    species, numbers = columns.pop("species", None), columns.pop("Z", None)
    cell, pbc = _parse_cell(info.pop("lattice", None), info.pop("pbc", None))
    notes = doubt_occupancy(info)
    if not is_whole:
        notes += ("columns after x, y and z are left out. Name them in Properties= to keep them.",)
    return Frame(
        _parse_species(species.tolist()) if species is not None else np.asarray(numbers, dtype=np.int64),
        columns.pop("pos").astype(np.float64, copy=False).reshape(len(rows), 3),
        cell,
        pbc,
        find_id(info),
        structure_labels(info),
        {name: values for name, values in columns.items() if values.dtype != object},
        notes=notes,
    )


def _parse_comment(comment: str) -> dict[str, Any]:
    if qm9 := _QM9_COMMENT.fullmatch(comment):
        return dict(zip(_QM9_LABELS, to_floats(qm9[1].split()), strict=True)) | {"properties": _QM9_LAYOUT}
    if "=" not in comment:
        return {}
    info: dict[str, Any] = {}
    for key, text in _PAIR.findall(comment):
        key, text = _unquote(key), _unquote(text)
        if key.lower() in _LAYOUT_KEYS and text:
            info[key.lower()] = text if key.lower() == "properties" else _parse_value(text)
        elif text:
            info[key] = text.replace('\\"', '"') if key in ID_KEYS else _parse_value(text)
    if np.shape(info.get("virial", 0)) == (9,):
        info["virial"] = np.reshape(info["virial"], (3, 3), order="F")
    return info


def _unquote(text: str) -> str:
    return text[1:-1] if text[:1] in ("'", '"') and text[-1] == text[0] else text


def _parse_value(text: str) -> Any:
    """Return a number, a boolean or an array of either; else the text."""
    if is_number(text):
        return int(text) if _INTEGER.fullmatch(text) else to_float(text)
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
    if (num_rows := text.count("[") - 1) > 0:
        return np.reshape(values, (num_rows, -1))
    return values[0] if len(values) == 1 else values or text


def _parse_cell(lattice: Any, pbc: Any) -> tuple[Any, Any]:
    if lattice is not None and np.size(lattice) != 9:
        raise StructureError(f"Lattice is {excerpt(str(lattice))}. Give nine numbers between double quotes.")
    if pbc is not None and (isinstance(pbc, str) or np.shape(pbc) not in ((), (3,))):
        raise StructureError(f'pbc is {excerpt(str(pbc))}. Give three flags, as in pbc="T T F".')
    cell = NO_CELL if lattice is None else np.array(lattice, dtype=np.float64).reshape(3, 3)
    if pbc is None:
        return cell, PERIODIC if cell.any() else OPEN
    return cell, np.full(3, pbc, dtype=bool)


@lru_cache(maxsize=64)
def _parse_layout(layout: str) -> list[tuple[str, str, int]]:
    if not re.fullmatch(r"(?:[^:]+:[SRIL]:[1-9]\d*(?::|$))+", layout):
        raise StructureError(f"Properties is {excerpt(layout)}. Write it as in {_PLAIN_LAYOUT}.")
    words = layout.split(":")
    return [
        (_COLUMN_NAMES.get(name, name), kind, int(width))
        for name, kind, width in zip(words[::3], words[1::3], words[2::3], strict=False)
    ]


def _parse_columns(rows: list[list[str]], layout: str, first_line: int) -> tuple[Columns, bool]:
    """Return the columns that `layout` names, and whether those are all."""
    fields = _parse_layout(layout)
    total = sum(width for _, _, width in fields)
    is_whole = all(len(row) == total for row in rows)
    if not is_whole:
        for line, row in enumerate(rows, first_line):
            if len(row) < total:
                raise StructureError(f"line {line} has {len(row)} columns, not {total}. Complete it.")
        rows = [row[:total] for row in rows]
    cells = np.array(rows, dtype=object).reshape(len(rows), total)
    columns, start = {}, 0
    for name, kind, width in fields:
        if name not in _BOOKKEEPING:
            columns[name] = _convert(cells[:, start] if width == 1 else cells[:, start : start + width], kind)
        start += width
    return columns, is_whole


def _convert(cells: Any, kind: str) -> Any:
    if kind == "L":
        return np.vectorize(lambda cell: _BOOLEANS[cell.lower()], otypes=[bool])(cells)
    return cells if kind == "S" else cells.astype(np.int64) if kind == "I" else to_floats(cells)


def _parse_species(words: list[str]) -> Integers:
    """Read symbols, numbered symbols such as C12, or atomic numbers."""
    if all(map(str.isdecimal, words)):
        return np.array(words, dtype=np.int64)
    return atomic_numbers([word.rstrip("0123456789") or word for word in words])
