"""Whether each field is a tag, a property or an atom property. The first records that have it decide."""

import re
from typing import NamedTuple

import numpy as np

from lazygraph.convert.toolkits import ID_KEYS
from lazygraph.io.formats._fields import Fields
from lazygraph.io.formats.sets.published import PublicSet
from lazygraph.io.formats.text import TAGS, is_number, to_float
from lazygraph.labels import ATOM_LABELS, TARGET
from lazygraph.report import LabelNote

# ALIGNN's "stresses" is the cell's, unlike ASE's.
_OF_THE_STRUCTURE = re.compile(rf"stress|virial|dipole|^{TARGET}$", re.IGNORECASE)
_OF_THE_ATOMS = re.compile(r"force|atomwise|magmom|charges|spins", re.IGNORECASE)
_MISSING = ("", "na", "NA", "n/a", "N/A", "nan", "NaN", "None", "null")
# More are the keys of a mapping, such as one from temperatures to values, and might never end.
_MOST_NESTED = 64


class Sample(NamedTuple):
    fields: Fields
    num_atoms: int
    public_set: PublicSet


class Kinds:
    def __init__(self) -> None:
        self._is_per_atom: dict[str, bool] = {}
        self._is_text: dict[str, bool] = {}
        self._nested: set[str] = set()

    def settle(self, samples: list[Sample]) -> frozenset[str]:
        """Turn the numerals of these records into labels, and return the names of all per-atom labels."""
        group = [sample.fields for sample in samples]
        known_texts = (*ID_KEYS, *samples[0].public_set.texts)
        for fields in group:
            self._limit_nested(fields)
        for name in {name for fields in group for name in fields.texts} - self._is_text.keys():
            if texts := [text for fields in group if (text := fields.texts.get(name, "")) not in _MISSING]:
                has_numbers = name in self._is_per_atom or any(name in fields.labels for fields in group)
                is_worded = 2 * sum(map(is_number, texts)) < len(texts)
                self._is_text[name] = name in known_texts or (is_worded and not has_numbers)
        for fields in group:
            self._read_numerals(fields)
        for name in {name for fields in group for name in fields.labels} - self._is_per_atom.keys():
            self._is_per_atom[name] = _is_per_atom(
                name, [one for one in samples if name in one.fields.labels]
            )
        return frozenset(name for name, decided in self._is_per_atom.items() if decided)

    def _read_numerals(self, fields: Fields) -> None:
        """JARVIS keeps some numbers as text. A word among numbers stays a tag, so that it is not lost."""
        for name in [name for name in fields.texts if not self._is_text.get(name)]:
            if fields.texts[name] in _MISSING:
                del fields.texts[name]
            elif is_number(fields.texts[name]):
                text = fields.texts[name] if name in TAGS else fields.texts.pop(name)
                fields.labels[name] = np.array(to_float(text))
            elif name not in TAGS:
                note = f"{name!r} holds a word among numbers. The label is NaN there, and the word is a tag."
                fields.notes.append(LabelNote(note, name))

    def _limit_nested(self, fields: Fields) -> None:
        for name, holder in fields.nested.items():
            if name in self._nested or not (name in fields.labels or name in fields.texts):
                continue
            if len(self._nested) < _MOST_NESTED:
                self._nested.add(name)
                continue
            fields.labels.pop(name, None)
            fields.texts.pop(name, None)
            note = (
                f"only {_MOST_NESTED} nested fields are kept, so some under {holder!r} are left out. "
                "Move those that you need to the top of each record."
            )
            if note not in fields.notes:
                fields.notes.append(LabelNote(note, holder))


def _is_per_atom(name: str, samples: list[Sample]) -> bool:
    shapes = [sample.fields.labels[name].shape for sample in samples]
    if any(shapes) and name in samples[0].public_set.per_atom:
        return True
    if _OF_THE_STRUCTURE.search(name) or not any(shapes):
        return False
    if name in ATOM_LABELS:
        return True
    if any(shape[:1] != (sample.num_atoms,) for shape, sample in zip(shapes, samples, strict=True)):
        return False
    is_vector_field = shapes[0][1:] == (3,) and shapes[0] != (3, 3)
    return len(set(shapes)) > 1 or is_vector_field or bool(_OF_THE_ATOMS.search(name))
