"""Sorting the fields of records, however nested, into tags, properties and atom properties."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import date
from math import isnan
from typing import Any

import numpy as np

from lazygraph.io.formats.datasets import PublicSet
from lazygraph.io.formats.parsing import FAILURE, MISSING_WORDS, TAGS, is_number, to_float
from lazygraph.labels import ATOM_LABELS, TARGET
from lazygraph.report import LabelNote
from lazygraph.structures.frames import Columns, as_numeric
from lazygraph.structures.objects import ID_KEYS, structure_labels

# These say again what the structure is, or are the settings of a pymatgen entry.
_NO_LABELS = ("composition", "composition_reduced", "parameters", "energy_adjustments")
# ALIGNN's "stresses" is the cell's, unlike ASE's.
_OF_THE_STRUCTURE = re.compile(rf"stress|virial|dipole|^{TARGET}$", re.IGNORECASE)
_OF_THE_ATOMS = re.compile(r"force|atomwise|magmom|charges|spins", re.IGNORECASE)
# More are the keys of a mapping, such as one from temperatures to values, and might never end.
_MOST_NESTED = 64


class Fields:
    """The numbers and texts of one record."""

    def __init__(self, record: dict[str, Any], num_atoms: int, public_set: PublicSet) -> None:
        self.num_atoms, self.public_set = num_atoms, public_set
        self.texts: dict[str, str] = {}
        self.nested: dict[str, str] = {}  # For each field that was nested, the record's own key that held it.
        self.notes: list[str] = []
        labels = {}
        for name, path, value in _named_leaves(record):
            if _is_missing(value):
                continue
            if len(path) > 1:
                self.nested[name] = path[0]
            if isinstance(value, str | date):
                self.texts[name] = str(value)
                continue
            array = as_numbers(value)
            if array is not None:
                labels[name] = array
            elif isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
                self.texts[name] = " ".join(value)
            elif has_number(value):
                cause = "is no array of numbers, so it is left out. Give it rows of one length to keep it."
                self.notes.append(LabelNote(f"{name!r} {cause}", name))
        self.labels: Columns = structure_labels(labels)


class Schema:
    """Whether each field of a source is text, a label or a per-atom label. Its first records decide."""

    def __init__(self) -> None:
        self._is_per_atom: dict[str, bool] = {}
        self._is_text: dict[str, bool] = {}
        self._worded: set[str] = set()
        self._nested: set[str] = set()

    def settle(self, group: list[Fields]) -> frozenset[str]:
        """Turn the numerals of these records into labels, and return the names of their per-atom labels."""
        for fields in group:
            self._limit_nested(fields)
        for name, texts in _by_name([fields.texts for fields in group]).items():
            # A failure may stand among numbers as well as among words.
            texts = [text for text in texts if text not in MISSING_WORDS and not FAILURE.fullmatch(text)]
            if texts and name not in self._is_text:
                has_numbers = name in self._is_per_atom or any(name in fields.labels for fields in group)
                is_worded = 2 * sum(map(is_number, texts)) < len(texts) and not has_numbers
                self._is_text[name] = is_worded or name in (*ID_KEYS, *group[0].public_set.texts)
        for fields in group:
            self._read_texts(fields)
        labelled = _by_name([dict.fromkeys(fields.labels, fields) for fields in group])
        for name in labelled.keys() - self._is_per_atom.keys():
            self._is_per_atom[name] = _is_per_atom(name, labelled[name])
        for name in sorted(self._worded & self._is_per_atom.keys()):
            self._worded.remove(name)
            holder = next((fields for fields in group if name in fields.texts), group[0])
            note = f"{name!r} holds a word among numbers. The label is NaN there, and the word is a tag."
            holder.notes.append(LabelNote(note, name))
        return frozenset(name for name in labelled if self._is_per_atom[name])

    def _read_texts(self, fields: Fields) -> None:
        """Turn numerals into labels, as JARVIS keeps some as text. A word among numbers stays a tag."""
        for name, text in list(fields.texts.items()):
            is_text = self._is_text.get(name)
            if text in MISSING_WORDS and not is_text:
                del fields.texts[name]
            elif is_number(text) and (not is_text or ("." in text and name not in ID_KEYS)):
                fields.labels[name] = np.array(to_float(text))
                if name not in TAGS and not is_text:
                    del fields.texts[name]
            elif name not in TAGS:
                self._worded.add(name)

    def _limit_nested(self, fields: Fields) -> None:
        """Drop the nested fields beyond the limit, with a note."""
        for name, holder in fields.nested.items():
            if len(self._nested) < _MOST_NESTED:
                self._nested.add(name)
            elif name not in self._nested:
                fields.labels.pop(name, None)
                fields.texts.pop(name, None)
                note = (
                    f"only {_MOST_NESTED} nested fields are kept, so some under {holder!r} are left out. "
                    "Move those that you need to the top of each record."
                )
                if note not in fields.notes[-1:]:
                    fields.notes.append(LabelNote(note, holder))


def _is_missing(value: Any) -> bool:
    """Tell whether a field has no value. JARVIS marks that by an empty list, and pandas by NaN."""
    return value is None or (isinstance(value, float) and isnan(value)) or (type(value) is list and not value)


def _by_name(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns


def _is_per_atom(name: str, group: list[Fields]) -> bool:
    """Tell from its name, and from its shapes in `group`, whether a label has a row for each atom."""
    shapes = [fields.labels[name].shape for fields in group]
    if any(shapes) and name in group[0].public_set.per_atom:
        return True
    if _OF_THE_STRUCTURE.search(name) or name in group[0].public_set.per_spin or not any(shapes):
        return False
    if name in ATOM_LABELS:
        return True
    if any(shape[:1] != (fields.num_atoms,) for shape, fields in zip(shapes, group, strict=True)):
        return False
    is_vector_field = shapes[0][1:] == (3,) and shapes[0] != (3, 3)
    return len(set(shapes)) > 1 or is_vector_field or bool(_OF_THE_ATOMS.search(name))


def flatten(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `record` and of the dicts in it, each under its innermost key."""
    return {name: value for name, _, value in _named_leaves(record)}


def _named_leaves(record: dict[str, Any]) -> list[tuple[str, tuple[str, ...], Any]]:
    """Return the name, the path and the value of each field, however nested."""
    leaves = list(_leaves(record, ()))
    if any(len(path) > 1 for _, path, _ in leaves):
        # A nested field whose key is taken, or would pass for the id, goes by its whole path.
        uses = Counter([*ID_KEYS, *(key for key, _, _ in leaves)])
        leaves = [("_".join(path) if uses[key] > 1 else key, path, value) for key, path, value in leaves]
    return leaves


def _leaves(values: dict[Any, Any], above: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    for key, value in values.items():
        key = str(key)
        if key.startswith("@") or (key in _NO_LABELS and isinstance(value, dict | list)):
            continue
        if not isinstance(value, dict):
            yield key, (*above, key), value
        elif value.get("@module") in ("numpy", "datetime"):  # As monty writes them.
            yield key, (*above, key), value.get("data", value.get("string"))
        else:
            yield from _leaves(value, (*above, key))


def as_numbers(value: Any) -> Any:
    """Return an array, or None. Within a list, null is NaN and numerals are numbers."""
    array = as_numeric(value)
    if array is not None or not isinstance(value, list | tuple | np.ndarray):
        return array
    try:
        cells = np.array(list(value), dtype=object)
        are_numbers = all(
            is_number(cell) if isinstance(cell, str) else cell is None or np.isscalar(cell)
            for cell in cells.flat
        )
        return cells.astype(np.float64) if are_numbers and cells.size else None
    except (TypeError, ValueError):
        return None


def has_number(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | np.ndarray):
        return any(map(has_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | np.number)
