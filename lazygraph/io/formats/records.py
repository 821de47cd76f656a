"""Records: dicts with a structure under one key, and an id, labels and text under others, however nested."""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import deepcopy
from datetime import date
from functools import partial
from math import isnan
from typing import Any, NamedTuple

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import (
    FAILURE,
    MISSING_WORDS,
    TAG_NAMES,
    File,
    Parse,
    Parsed,
    as_structure_error,
    in_groups,
    is_number,
    naming_errors,
    parse_now,
    to_float,
)
from lazygraph.io.formats.public_sets import PublicSet, flat_layout, from_flat_row, recognize
from lazygraph.labels import ATOM_LABELS, TARGET
from lazygraph.report import LabelNote
from lazygraph.structures.frames import Columns, Frame, as_numeric
from lazygraph.structures.objects import (
    ID_KEYS,
    converter_for,
    find_id,
    from_pymatgen_dict,
    structure_labels,
)

_STRUCTURE_KEYS = ("atoms", "structure", "cif")
# The key for a row's entry in pandas' index, under the name that pyarrow gives it.
INDEX_KEY = "__index_level_0__"

# Matbench's, and that of pymatgen's entries.
_OTHER_IDS = ("mbid", "entry_id")
# Keys that hold a file's records and say nothing of them.
CONTAINER_KEYS = ("data", "entries", "frames", "records", "samples", "structure", "structures", "atoms")
# Most fields are of these types, and are ruled out first.
_PLAIN_TYPES = {list, float, int, str}
_CIF_ITEM = re.compile(r"\s_(?:cell|atom_site|symmetry|space_group)[_.]")
# Whether an array has a row for each atom shows best across records of different sizes.
_RECORDS_COMPARED = 64
_ATOMS_COMPARED = 50_000
# These say again what the structure is, or are the settings of a pymatgen entry.
_NO_LABELS = ("composition", "composition_reduced", "parameters", "energy_adjustments")
# ALIGNN's "stresses" is the cell's, unlike ASE's.
_OF_THE_STRUCTURE = re.compile(rf"stress|virial|dipole|^{TARGET}$", re.IGNORECASE)
_OF_THE_ATOMS = re.compile(r"force|atomwise|magmom|charges|spins", re.IGNORECASE)
# More are the keys of a mapping, such as one from temperatures to values, and might never end.
_MAX_NESTED = 64


class RawRecord(NamedTuple):
    """A record, with what the file around it says."""

    value: Any  # Or the error that stands in its place.
    path: tuple[str | int, ...] = ()  # The keys and positions that lead to it.
    has_index: bool = False  # Whether its key is a row of pandas' index, which may be a mere number.
    public_set: PublicSet | None = None  # Where the format shows it, and not the record.
    notes: tuple[str, ...] = ()


def is_convertible(value: Any) -> bool:
    """Tell whether `to_frame` takes `value`."""
    if type(value) in _PLAIN_TYPES:
        return False
    has_sites = isinstance(value, dict) and isinstance(value.get("sites"), list)
    return (has_sites and ("lattice" in value or "@class" in value)) or converter_for(value) is not None


def is_cif(value: Any) -> bool:
    """Tell whether `value` is the text of a CIF, be it cut short."""
    return isinstance(value, str) and "\n" in value and _CIF_ITEM.search(value) is not None


def is_structure_field(value: Any) -> bool:
    """Tell whether a field of a record is a structure: an object, its dict or the text of a CIF."""
    return is_cif(value) if isinstance(value, str) else is_convertible(value)


def like_json(value: Any) -> Any:
    """Return a cell of Parquet as JSON has it. Its dicts have null for each key that only others have."""
    if isinstance(value, np.ndarray) and (value.dtype == object or not value.size):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: like_json(member) for key, member in value.items() if member is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | np.ndarray):
        return [like_json(member) for member in value]
    return value


def as_record(value: Any) -> dict[str, Any] | None:
    """Return `value` as a record, or None if it neither is nor holds a structure."""
    if is_structure_field(value):
        return {"structure": value}
    if not isinstance(value, dict):
        return None
    if flat_layout(value) or any(map(is_structure_field, value.values())):
        return value
    has_id = any(isinstance(value.get(key), str | int) for key in ID_KEYS)
    return _lift_structure(value) if has_id else None


def _lift_structure(record: dict[str, Any]) -> dict[str, Any] | None:
    """Return `record` with the structure of its one nested record, such as a pymatgen entry, as its own."""
    places = [
        (key, name)
        for key, member in record.items()
        if isinstance(member, dict)
        for name, inner in member.items()
        if is_convertible(inner)
    ]
    if len(places) != 1:
        return None
    [(key, name)] = places
    nested = dict(record[key])
    structure = nested.pop(name)
    free_key = "atoms" if key == "structure" else "structure"
    return record | {key: nested, free_key: structure}


def to_frame(structure: Any) -> Frame:
    """Convert an object or its dict, leaving any disorder to be resolved later."""
    return (converter_for(structure) or from_pymatgen_dict)(structure)


def split_records(raw_records: Iterable[RawRecord], may_change: bool = False) -> Iterator[Parse]:
    """Yield a call for each record. Those that `may_change`, as in a generator, are copied."""
    records = (_Record(raw, may_change) for raw in raw_records)
    schema = _Schema()
    for group in in_groups(records, lambda record: record.num_atoms, _RECORDS_COMPARED, _ATOMS_COMPARED):
        atom_names = schema.classify(group)
        yield from (partial(record.to_frame, atom_names) for record in group)


class _Record:
    """A record, taken apart into its structure, its id, its labels and its texts."""

    def __init__(self, raw: RawRecord, may_change: bool) -> None:
        value = raw.value if isinstance(raw.value, dict) else {}
        fields = dict(as_record(raw.value) or _lift_structure(value) or value)
        self.public_set = raw.public_set or recognize(fields, raw.path)
        self._parse, self.num_atoms = _take_structure(fields, may_change)
        if isinstance(raw.value, StructureError):
            self._parse = Parsed(raw.value)
        self.id = _take_id(fields, raw, self.public_set)
        group = raw.path[0] if len(raw.path) > 1 else None
        if isinstance(group, str) and group not in CONTAINER_KEYS:
            fields.setdefault(self.public_set.group, group)
        for name in self.public_set.unused:
            fields.pop(name, None)

        self.texts: dict[str, str] = {}
        self.nested: dict[str, str] = {}  # For each field that was nested, the record's own key that held it.
        self.notes: list[str] = []
        self.labels = self._sort_fields(fields)
        self.notes += raw.notes
        if may_change:
            self.labels = {name: values.copy() for name, values in self.labels.items()}

    def _sort_fields(self, fields: dict[str, Any]) -> Columns:
        """Return the fields that hold numbers, and keep those that hold text."""
        labels = {}
        for name, path, value in _named_leaves(fields):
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
        return structure_labels(labels)

    def to_frame(self, atom_names: frozenset[str]) -> Frame:
        with naming_errors(self.id), as_structure_error():
            frame = self._parse()
            for name, values in self.labels.items():
                labels = frame.atom_properties if name in atom_names else frame.properties
                # What was nested never replaces a label of the structure itself.
                is_taken = name in labels and name in self.nested
                labels[f"{self.nested[name]}_{name}" if is_taken else name] = values
            if np.shape(frame.atom_properties.get("forces", ())) == (frame.positions.size,):
                frame.atom_properties["forces"] = frame.atom_properties["forces"].reshape(-1, 3)
            frame.tags |= self.texts
            frame.notes += tuple(self.notes)
            self.public_set.convert(frame)
        frame.id = self.id or frame.id
        return frame


def _take_structure(record: dict[str, Any], may_change: bool) -> tuple[Parse, int]:
    """Remove the structure from `record`. Return the call that parses it, and its number of atoms."""
    structures = {key: record.pop(key) for key, member in list(record.items()) if is_convertible(member)}
    layout = flat_layout(record)
    if layout and not structures:
        row = {name: record.pop(name, None) for name in {*layout, "species"}}
        symbols = row[layout.symbols]
        count = len(symbols) if isinstance(symbols, list | tuple | np.ndarray) else 0
        return partial(from_flat_row, layout, deepcopy(row) if may_change else row), count
    if not structures:  # Beside an object or its dict, a CIF is only text.
        structures = {key: record.pop(key) for key, member in list(record.items()) if is_cif(member)}
    keys = list(structures)
    chosen = keys if len(keys) == 1 else [key for key in keys if key in _STRUCTURE_KEYS]
    if len(chosen) != 1:
        found = f"several structures, {keys}" if keys else "no structure"
        error = StructureError(f'it holds {found}. Put the one to load under "atoms" or "structure".')
        return Parsed(error), 0
    structure = structures[chosen[0]]
    if isinstance(structure, str):
        return partial(_from_cif_text, structure), 0
    if isinstance(structure, dict):  # Unlike an object, it can wait for a worker.
        return partial(to_frame, deepcopy(structure) if may_change else structure), count_atoms(structure)
    return parse_now(lambda: to_frame(structure).copy()), count_atoms(structure)


def _take_id(record: dict[str, Any], raw: RawRecord, public_set: PublicSet) -> str | None:
    """Return the record's id. Any other name that it has stays in it, to become a tag."""
    key = _key_of(raw.path)
    index = record.pop(INDEX_KEY, key if raw.has_index else None)
    candidates = [
        public_set.take_id(record),
        record.get("id"),
        None if raw.has_index else key,
        find_id(record),
        *(record.get(name) for name in _OTHER_IDS if index is None or str(index).isdigit()),
        index,
    ]
    chosen = next((str(name) for name in candidates if name is not None), None)
    if index is not None and not str(index).isdigit() and str(index) != chosen:
        record.setdefault("index", str(index))
    for name in ID_KEYS:
        value = record.pop(name, None)
        if value is not None and str(value) != chosen:
            record[f"own_{name}" if name == "id" else name] = str(value)
    return chosen


def _key_of(path: tuple[str | int, ...]) -> str | None:
    """Return the id that the keys above a record give. A number is one only with those above it: mp-1/0."""
    if not path:
        return None
    whole, last = "/".join(str(key) for key in path if key not in CONTAINER_KEYS), path[-1]
    if isinstance(last, str):
        return whole if last.isdigit() else last
    return whole if len(path) > 2 and isinstance(path[0], str) else None


def count_atoms(structure: Any) -> int:
    if isinstance(structure, dict):
        return len(structure.get("sites") or structure.get("elements") or ())
    return structure.num_atoms if hasattr(structure, "lattice_mat") else len(structure)


def _from_cif_text(text: str) -> Frame:
    from lazygraph.io.formats import cif  # It needs gemmi.

    data = f"{text}\n".encode()
    parses = list(cif.split(File("cif", "cif", len(data), partial(io.BytesIO, data))))
    if len(parses) != 1:
        raise StructureError(f"its CIF holds {len(parses)} structures. Give each row a CIF of one.")
    return parses[0]()


class _Schema:
    """Whether each field of a source is text, a label or a per-atom label. Its first records decide."""

    def __init__(self) -> None:
        self._is_per_atom: dict[str, bool] = {}
        self._is_text: dict[str, bool] = {}
        self._with_words: set[str] = set()
        self._nested: set[str] = set()

    def classify(self, group: list[_Record]) -> frozenset[str]:
        """Turn the numerals of these records into labels, and return the names of their per-atom labels."""
        for record in group:
            self._limit_nested(record)
        for name, texts in _by_name([record.texts for record in group]).items():
            # A failure may stand among numbers as well as among words.
            texts = [text for text in texts if text not in MISSING_WORDS and not FAILURE.fullmatch(text)]
            if texts and name not in self._is_text:
                has_numbers = name in self._is_per_atom or any(name in record.labels for record in group)
                is_mostly_words = 2 * sum(map(is_number, texts)) < len(texts) and not has_numbers
                self._is_text[name] = is_mostly_words or name in (*ID_KEYS, *group[0].public_set.texts)
        for record in group:
            self._read_texts(record)
        labelled = _by_name([dict.fromkeys(record.labels, record) for record in group])
        for name in labelled.keys() - self._is_per_atom.keys():
            self._is_per_atom[name] = _is_per_atom(name, labelled[name])
        for name in sorted(self._with_words & self._is_per_atom.keys()):
            self._with_words.remove(name)
            holder = next((record for record in group if name in record.texts), group[0])
            note = f"{name!r} holds a word among numbers. The label is NaN there, and the word is a tag."
            holder.notes.append(LabelNote(note, name))
        return frozenset(name for name in labelled if self._is_per_atom[name])

    def _read_texts(self, record: _Record) -> None:
        """Turn numerals into labels, as JARVIS keeps some as text. A word among numbers stays a tag."""
        for name, text in list(record.texts.items()):
            is_text = self._is_text.get(name)
            if text in MISSING_WORDS and not is_text:
                del record.texts[name]
            elif is_number(text) and (not is_text or ("." in text and name not in ID_KEYS)):
                record.labels[name] = np.array(to_float(text))
                if name not in TAG_NAMES and not is_text:
                    del record.texts[name]
            elif name not in TAG_NAMES:
                self._with_words.add(name)

    def _limit_nested(self, record: _Record) -> None:
        """Drop the nested fields beyond the limit, with a note."""
        for name, holder in record.nested.items():
            if len(self._nested) < _MAX_NESTED:
                self._nested.add(name)
            elif name not in self._nested:
                record.labels.pop(name, None)
                record.texts.pop(name, None)
                note = (
                    f"only {_MAX_NESTED} nested fields are kept, so some under {holder!r} are left out. "
                    "Move those that you need to the top of each record."
                )
                if note not in record.notes[-1:]:
                    record.notes.append(LabelNote(note, holder))


def _is_missing(value: Any) -> bool:
    """Tell whether a field has no value. JARVIS marks that by an empty list, and pandas by NaN."""
    return value is None or (isinstance(value, float) and isnan(value)) or (type(value) is list and not value)


def _by_name(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return columns


def _is_per_atom(name: str, group: list[_Record]) -> bool:
    """Tell from its name, and from its shapes in `group`, whether a label has a row for each atom."""
    shapes = [record.labels[name].shape for record in group]
    if any(shapes) and name in group[0].public_set.per_atom:
        return True
    if _OF_THE_STRUCTURE.search(name) or name in group[0].public_set.per_spin or not any(shapes):
        return False
    if name in ATOM_LABELS:
        return True
    if any(shape[:1] != (record.num_atoms,) for shape, record in zip(shapes, group, strict=True)):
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
