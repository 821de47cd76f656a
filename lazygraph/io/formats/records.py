"""Records: dicts with a structure under one key, and an id and labels under others."""

import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from functools import partial
from itertools import islice
from math import isnan
from typing import Any

from lazygraph.convert.frames import TARGET, Frame
from lazygraph.convert.toolkits import ATOM_RESULTS, converter_for, find_id, from_pymatgen, structure_labels
from lazygraph.errors import StructureError
from lazygraph.io.cleanup.disorder import from_any_pymatgen
from lazygraph.io.formats.parsing import Parse, Parsed, failing_as, parse_now
from lazygraph.io.formats.text import is_number, to_float

# ALIGNN's "stresses" is the cell's, unlike ASE's.
_OF_THE_STRUCTURE = re.compile(rf"stress|virial|dipole|^{TARGET}$", re.IGNORECASE)
_OF_THE_ATOMS = re.compile(r"force|atomwise|magmom|charges", re.IGNORECASE)
# Whether an array has a row for each atom shows best across records of different sizes.
_RECORDS_COMPARED = 64


def is_convertible(value: Any) -> bool:
    """Tell whether `to_frame` takes `value`."""
    has_sites = isinstance(value, dict) and isinstance(value.get("sites"), list)
    return (has_sites and ("lattice" in value or "@class" in value)) or converter_for(value) is not None


def as_record(value: Any) -> dict[str, Any] | None:
    """Return `value` as a record, or None if it neither is nor holds a structure."""
    if is_convertible(value):
        return {"structure": value}
    return value if isinstance(value, dict) and any(map(is_convertible, value.values())) else None


def to_frame(structure: Any) -> Frame:
    """Convert an object or its dict, leaving any disorder to be resolved later."""
    converter = converter_for(structure)
    if converter is None:
        from pymatgen.core import Molecule, Structure

        return from_any_pymatgen((Structure if "lattice" in structure else Molecule).from_dict(structure))
    return from_any_pymatgen(structure) if converter is from_pymatgen else converter(structure)


def split_records(values: Iterable[Any], may_change: bool = False) -> Iterator[Parse]:
    """Yield a call for each record. Those that `may_change`, as a generator's do, are copied first."""
    values = iter(values)
    per_atom: dict[str, bool] = {}
    while group := [_Record(value, may_change) for value in islice(values, _RECORDS_COMPARED)]:
        for name in {name for record in group for name in record.labels} - per_atom.keys():
            per_atom[name] = _is_per_atom(name, [record for record in group if name in record.labels])
        atom_names = frozenset(name for name, decided in per_atom.items() if decided)
        yield from (partial(record.to_frame, atom_names) for record in group)


class _Record:
    def __init__(self, value: Any, may_change: bool) -> None:
        record = as_record(value) or (value if isinstance(value, dict) else {})
        keys = [key for key, member in record.items() if is_convertible(member)]
        self.id = find_id(record)
        self.labels = structure_labels({key: _label(record[key]) for key in record if key not in keys})
        if may_change:
            self.labels = {name: values.copy() for name, values in self.labels.items()}
        chosen = keys if len(keys) == 1 else [key for key in keys if key in ("atoms", "structure")]
        structure = record[chosen[0]] if len(chosen) == 1 else None
        self.num_atoms = 0 if structure is None else count_atoms(structure)
        self._parse: Parse
        if structure is None:
            found = f"several structures, {keys}" if keys else "no structure"
            cause = f'it holds {found}. Put the one to load under "atoms" or "structure".'
            self._parse = Parsed(StructureError(cause))
        elif isinstance(structure, dict):  # Unlike an object, it can wait for a worker.
            self._parse = partial(to_frame, deepcopy(structure) if may_change else structure)
        else:
            self._parse = parse_now(lambda: to_frame(structure).copy())

    def to_frame(self, atom_names: frozenset[str]) -> Frame:
        with failing_as(self.id):
            frame = self._parse()
            for name, values in self.labels.items():
                is_per_atom = name in atom_names
                if is_per_atom and values.shape[:1] != frame.numbers.shape:
                    raise StructureError(
                        f"{name!r} has shape {values.shape}, for {len(frame.numbers)} atoms. Give each a row."
                    )
                (frame.atom_properties if is_per_atom else frame.properties)[name] = values
        frame.id = self.id or frame.id
        return frame


def _label(value: Any) -> Any:
    """JARVIS keeps some numbers as text, and marks a missing array by an empty one; pandas, by NaN."""
    if isinstance(value, float) and isnan(value):
        return None
    if isinstance(value, str) and is_number(value):
        return to_float(value)
    return None if isinstance(value, list) and not value else value


def count_atoms(structure: Any) -> int:
    if isinstance(structure, dict):
        return len(structure.get("sites") or structure.get("elements") or ())
    return structure.num_atoms if hasattr(structure, "lattice_mat") else len(structure)


def _is_per_atom(name: str, records: list[_Record]) -> bool:
    shapes = [record.labels[name].shape for record in records]
    if _OF_THE_STRUCTURE.search(name) or not any(shapes):
        return False
    if name in ATOM_RESULTS:
        return True
    if any(shape[:1] != (record.num_atoms,) for shape, record in zip(shapes, records, strict=True)):
        return False
    is_vector_field = shapes[0][1:] == (3,) and shapes[0] != (3, 3)
    return len(set(shapes)) > 1 or is_vector_field or bool(_OF_THE_ATOMS.search(name))
