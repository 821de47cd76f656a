"""The second line of an XYZ frame: the pairs of extended XYZ, or a plain comment that may look like them."""

import json
import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from lazygraph.convert.toolkits import ID_KEYS
from lazygraph.io.formats.parsing import garbled
from lazygraph.io.formats.text import MINUS_SIGNS, NUMBER, TAGS, excerpt, is_garbled, is_number, to_float
from lazygraph.labels import CHARGE_AND_SPIN, is_total
from lazygraph.report import LabelFault, LabelNote
from lazygraph.units import is_unit

INTEGER = re.compile(r"[-+]?\d{1,18}", re.ASCII)
BOOLEANS = {"t": True, "true": True, "f": False, "false": False}

_QUOTED = r'"(?:[^"\\]|\\.)*"' + r"|'[^']*'"
_BRACKETED = r"\{[^{}]*\}|\[(?:[^\[\]]|\[[^\[\]]*\])*\]"
# People also part the pairs with commas and semicolons.
_PARTED = rf"{NUMBER}(?=[;,|][A-Za-z_]\w*\s*=)"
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
class Comment:
    values: dict[str, Any] = field(default_factory=dict)
    layout: dict[str, Any] = field(default_factory=dict)  # Lattice, pbc and Properties, in lower case.
    tags: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def parse_comment(line: str) -> Comment:
    comment = Comment()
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
                text = " ".join([text, *takewhile(lambda word: word.lower() in BOOLEANS, rest)])
            comment.layout[key.lower()] = text if key.lower() == "properties" else _parse_value(text)
        else:
            _add(
                comment,
                key,
                text if text != written else text.rstrip(";,"),
                text != written,
                rest,
                is_extended,
            )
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


def _add(comment: Comment, key: str, text: str, is_quoted: bool, rest: list[str], is_extended: bool) -> None:
    quantity = key.rpartition("_")[2].lower()
    has_unit = is_total(quantity) or quantity == "stress"
    is_label = has_unit or key.lower() in CHARGE_AND_SPIN
    # In quotes, "4,4" is a list to ASE.
    is_list = is_quoted and not is_label and " " not in text and "*" not in text
    if key not in TAGS and not is_list and is_garbled(text):
        comment.notes.append(garbled(key, text))
        return
    value = _parse_value(text)
    if isinstance(value, str):
        comment.tags[key] = _unescape(value)
        if is_label and ("_" not in key or not is_quoted):
            comment.notes.append(f"{key} is {excerpt(text)}, which is no number, so it is kept as a tag.")
        return
    comment.values[key] = value
    if key in TAGS:
        comment.tags[key] = text
    elif isinstance(value, dict) and key != "occupancy":
        comment.tags[key] = json.dumps(value)
        _lift(value, comment.values)
    elif rest:
        following = rest[0].strip("()[],;")
        if is_number(following) and (is_label or is_extended):
            fault = f"several numbers follow {key}=. Put a list between double quotes."
            comment.notes.append(LabelFault(fault, key))
        elif has_unit and (is_unit(following) or following.lower() in _ATOMIC_UNITS):
            comment.units[key] = following


def _lift(nested: dict[str, Any], values: dict[str, Any]) -> None:
    """Keep nested labels under their innermost key, unless it is taken."""
    for key, value in nested.items():
        if isinstance(value, dict):
            _lift(value, values)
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
        return int(text) if INTEGER.fullmatch(text) else to_float(text)
    if _PROSE.match(text):
        return text
    if text.startswith("_JSON "):
        return json.loads(re.sub(r"\\(.)", r"\1", text.removeprefix("_JSON ")))
    words = re.findall(r"[^\s,{}\[\]]+", text)
    values: list[Any]
    if all(map(INTEGER.fullmatch, words)):
        values = [int(word) for word in words]
    elif all(is_number(word) or word.lower() in _NOT_FINITE for word in words):
        values = [to_float(word) for word in words]
    elif all(word.lower() in BOOLEANS for word in words):
        values = [BOOLEANS[word.lower()] for word in words]
    else:
        return text
    if (num_rows := text.count("[") - 1) > 0:
        return np.reshape(values, (num_rows, -1))
    return values[0] if len(values) == 1 else values or text
