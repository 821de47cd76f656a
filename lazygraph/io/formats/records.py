"""Records: dicts with a structure under one key, and an id, labels and text under others."""

import io
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.datasets import PublicSet, recognize
from lazygraph.io.formats.fields import Fields, Schema
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse, Parsed, as_structure_error, failing_as, parse_now
from lazygraph.structures.elements import NUMBERS, atomic_numbers
from lazygraph.structures.frames import NO_CELL, PERIODIC, Frame
from lazygraph.structures.objects import (
    ID_KEYS,
    charge_labels,
    converter_for,
    find_id,
    from_pymatgen,
    site_labels,
    structure_labels,
    text_items,
    with_nested,
)

_STRUCTURE_KEYS = ("atoms", "structure", "cif")
# The key for a row's entry in pandas' index, under the name that pyarrow gives it.
INDEX = "__index_level_0__"

# Matbench's, and that of pymatgen's entries.
_OTHER_IDS = ("mbid", "entry_id")
# Keys that hold a file's records and say nothing of them.
CONTAINERS = ("data", "entries", "frames", "records", "samples", "structure", "structures", "atoms")
# Most fields are of these types, and are ruled out first.
_PLAIN_TYPES = {list, float, int, str}
_CIF_ITEM = re.compile(r"\s_(?:cell|atom_site|symmetry|space_group)[_.]")
# Whether an array has a row for each atom shows best across records of different sizes.
_RECORDS_COMPARED = 64
_ATOMS_COMPARED = 50_000

_PLAIN_SPECIES = {symbol: [{"element": symbol, "occu": 1}] for symbol in NUMBERS if symbol != "X"}


class _FlatLayout(NamedTuple):
    """The columns that hold a structure in a row of Parquet. Positions are Cartesian."""

    symbols: str
    positions: str
    cell: str
    pbc: str


_MATPES = _FlatLayout("species", "positions", "lattice", "pbc")
_OPTIMADE = _FlatLayout("species_at_sites", "cartesian_site_positions", "lattice_vectors", "dimension_types")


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
    if _flat_layout(value) or any(map(is_structure_field, value.values())):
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
    return record | {key: nested, "atoms" if key == "structure" else "structure": nested.pop(name)}


def to_frame(structure: Any) -> Frame:
    """Convert an object or its dict, leaving any disorder to be resolved later."""
    return (converter_for(structure) or _from_pymatgen_dict)(structure)


def split_records(values: Iterable[Any], may_change: bool = False) -> Iterator[Parse]:
    """Yield a call for each dict or `RawRecord`. Those that `may_change`, as in a generator, are copied."""
    records = (
        _Record(value if isinstance(value, RawRecord) else RawRecord(value), may_change) for value in values
    )
    schema = Schema()
    while group := _next_group(records):
        atom_names = schema.settle([record.fields for record in group])
        yield from (partial(record.to_frame, atom_names) for record in group)


class _Record:
    """A record, taken apart into its structure, its id and its other fields."""

    def __init__(self, found: RawRecord, may_change: bool) -> None:
        value = found.value if isinstance(found.value, dict) else {}
        record = dict(as_record(found.value) or _lift_structure(value) or value)
        public_set = found.public_set or recognize(record, found.path)
        self._parse, num_atoms = _take_structure(record, may_change)
        if isinstance(found.value, StructureError):
            self._parse = Parsed(found.value)
        self.id = _take_id(record, found, public_set)
        group = found.path[0] if len(found.path) > 1 else None
        if isinstance(group, str) and group not in CONTAINERS:
            record.setdefault(public_set.group, group)
        for name in public_set.unused:
            record.pop(name, None)
        self.fields = Fields(record, num_atoms, public_set)
        self.fields.notes.extend(found.notes)
        if may_change:
            self.fields.labels.update({name: values.copy() for name, values in self.fields.labels.items()})

    def to_frame(self, atom_names: frozenset[str]) -> Frame:
        with failing_as(self.id), as_structure_error():
            frame = self._parse()
            for name, values in self.fields.labels.items():
                labels = frame.atom_properties if name in atom_names else frame.properties
                # What was nested never replaces a label of the structure itself.
                holder = self.fields.nested.get(name) if name in labels else None
                labels[name if holder is None else f"{holder}_{name}"] = values
            if np.shape(frame.atom_properties.get("forces", ())) == (frame.positions.size,):
                frame.atom_properties["forces"] = frame.atom_properties["forces"].reshape(-1, 3)
            frame.tags |= self.fields.texts
            frame.notes += tuple(self.fields.notes)
            self.fields.public_set.convert(frame)
        frame.id = self.id or frame.id
        return frame


def _take_structure(record: dict[str, Any], may_change: bool) -> tuple[Parse, int]:
    """Remove the structure from `record`. Return the call that parses it, and its number of atoms."""
    structures = {key: record.pop(key) for key, member in list(record.items()) if is_convertible(member)}
    layout = _flat_layout(record)
    if layout and not structures:
        row = {name: record.pop(name, None) for name in {*layout, "species"}}
        symbols = row[layout.symbols]
        count = len(symbols) if isinstance(symbols, list | tuple | np.ndarray) else 0
        return partial(_from_flat_row, layout, deepcopy(row) if may_change else row), count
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


def _take_id(record: dict[str, Any], found: RawRecord, public_set: PublicSet) -> str | None:
    """Return the record's id. Any other name that it has stays in it, to become a tag."""
    key = _key_of(found.path)
    index = record.pop(INDEX, key if found.has_index else None)
    candidates = [
        public_set.take_id(record),
        record.get("id"),
        None if found.has_index else key,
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
    whole, last = "/".join(str(key) for key in path if key not in CONTAINERS), path[-1]
    if isinstance(last, str):
        return whole if last.isdigit() else last
    return whole if len(path) > 2 and isinstance(path[0], str) else None


def _next_group(records: Iterator[_Record]) -> list[_Record]:
    group, atoms = [], 0
    for record in records:
        group.append(record)
        atoms += record.fields.num_atoms
        if len(group) == _RECORDS_COMPARED or atoms > _ATOMS_COMPARED:
            break
    return group


def count_atoms(structure: Any) -> int:
    if isinstance(structure, dict):
        return len(structure.get("sites") or structure.get("elements") or ())
    return structure.num_atoms if hasattr(structure, "lattice_mat") else len(structure)


def _from_pymatgen_dict(structure: dict[str, Any]) -> Frame:
    try:
        frame = _plain_crystal(structure)
        if frame is not None:
            return frame
    except (AttributeError, LookupError, TypeError, ValueError):
        pass  # pymatgen reads it, or says what is wrong.
    from pymatgen.core import Molecule, Structure

    return from_pymatgen((Structure if "lattice" in structure else Molecule).from_dict(structure))


def _plain_crystal(structure: dict[str, Any]) -> Frame | None:
    """Read a crystal with a bare element on each site. pymatgen's objects take most of a large set's time."""
    sites, lattice = structure["sites"], structure["lattice"]
    symbols = [site["species"][0]["element"] for site in sites]
    if [site["species"] for site in sites] != [_PLAIN_SPECIES[symbol] for symbol in symbols]:
        return None
    rows = [site.get("properties") or {} for site in sites]
    names = dict.fromkeys(name for row in rows for name in row)
    columns = {name: [row.get(name) for row in rows] for name in names}
    if any(dict in map(type, column) for column in columns.values()):
        return None
    cell = np.array(lattice["matrix"], np.float64).reshape(3, 3)
    fractions = np.array([site["abc"] for site in sites], np.float64).reshape(len(sites), 1, 3)
    properties = structure.get("properties") or {}
    frame = Frame(
        np.array([NUMBERS[symbol] for symbol in symbols], np.int64),
        (fractions @ cell)[:, 0],  # A row at a time, which rounds as pymatgen does.
        cell,
        np.array(lattice.get("pbc") or PERIODIC, bool).reshape(3),
        find_id(properties),
        charge_labels(structure.get("charge")) | structure_labels(properties),
        site_labels(columns),
        tags=text_items(properties),
    )
    return with_nested(frame, properties)


def _flat_layout(row: dict[str, Any]) -> _FlatLayout | None:
    if _MATPES.positions in row and all(name in row for name in _MATPES):
        return _MATPES
    if _OPTIMADE.positions in row and _OPTIMADE.symbols in row and _OPTIMADE.cell in row:
        return _OPTIMADE
    return None


def _from_flat_row(layout: _FlatLayout, row: dict[str, Any]) -> Frame:
    symbols, positions, cell, pbc = (row.get(name) for name in layout)
    periodic = PERIODIC if pbc is None else np.array(pbc, bool).reshape(3)
    if symbols is None or positions is None or (cell is None and periodic.any()):
        empty = next(name for name in layout if row.get(name) is None)
        raise StructureError(f"its {empty!r} is empty. Fill it, or remove the row.")
    kinds = row.get("species") if layout == _OPTIMADE else None
    for kind in kinds if isinstance(kinds, list) else ():
        if isinstance(kind, dict) and kind.get("concentration") not in (None, [1]):
            raise StructureError(f"species {kind.get('name')!r} is partly occupied. Load it from a CIF.")
    are_numbers = np.asarray(symbols).dtype.kind in "iu"
    numbers = np.array(symbols, np.int64) if are_numbers else atomic_numbers(symbols)
    positions = np.array(positions, np.float64)
    if positions.size != 3 * len(numbers) or positions.shape[1:] not in ((), (3,)):
        raise StructureError(
            f"{layout.positions!r} has shape {positions.shape}, for {len(numbers)} atoms. Give each three."
        )
    cell = NO_CELL if cell is None else np.array(cell, np.float64).reshape(3, 3)
    return Frame(numbers, positions.reshape(-1, 3), cell, periodic)


def _from_cif_text(text: str) -> Frame:
    from lazygraph.io.formats import cif  # It needs gemmi.

    data = f"{text}\n".encode()
    parses = list(cif.split(File("cif", "cif", len(data), partial(io.BytesIO, data))))
    if len(parses) != 1:
        raise StructureError(f"its CIF holds {len(parses)} structures. Give each row a CIF of one.")
    return parses[0]()
