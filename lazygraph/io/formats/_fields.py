"""Sorting a record's fields, however nested, into numbers and text."""

from collections import Counter
from collections.abc import Iterator
from datetime import date
from math import isnan
from typing import Any, NamedTuple

import numpy as np

from lazygraph.convert.frames import Columns, as_numeric
from lazygraph.convert.toolkits import ID_KEYS, structure_labels
from lazygraph.io.formats.text import is_number
from lazygraph.report import LabelNote

# These say again what the structure is, or are the settings of a pymatgen entry.
_NO_LABELS = ("composition", "composition_reduced", "parameters", "energy_adjustments")


class Fields(NamedTuple):
    labels: Columns
    texts: dict[str, str]
    nested: dict[str, str]  # For each field that was nested, the record's own key that held it.
    notes: list[str]


def flatten(record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `record` and of the dicts in it, each under its innermost key."""
    return {name: value for name, _, value in _named_leaves(record)}


def sort_fields(record: dict[str, Any]) -> Fields:
    fields = Fields({}, {}, {}, [])
    for name, path, value in _named_leaves(record):
        if len(path) > 1:
            fields.nested[name] = path[0]
        # JARVIS marks a missing array by an empty one; pandas, by NaN.
        if (
            value is None
            or (isinstance(value, float) and isnan(value))
            or (type(value) is list and not value)
        ):
            continue
        if isinstance(value, str | date):
            fields.texts[name] = str(value)
        elif (array := _as_numbers(value)) is not None:
            fields.labels[name] = array
        elif isinstance(value, list | tuple) and all(isinstance(word, str) for word in value):
            fields.texts[name] = " ".join(value)
        elif _has_number(value):
            cause = "is no array of numbers, so it is left out. Give it rows of one length to keep it."
            fields.notes.append(LabelNote(f"{name!r} {cause}", name))
    return fields._replace(labels=structure_labels(fields.labels))


def _named_leaves(record: dict[str, Any]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """A nested field whose key is taken, or would pass for the id, goes by its whole path."""
    leaves = list(_leaves(record, ()))
    uses = Counter(path[-1] for path, _ in leaves)
    for path, value in leaves:
        yield "_".join(path) if uses[path[-1]] > 1 or path[-1] in ID_KEYS else path[-1], path, value


def _leaves(values: dict[str, Any], above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in values.items():
        path = (*above, str(key))
        if path[-1].startswith("@") or (key in _NO_LABELS and isinstance(value, dict | list)):
            continue
        if not isinstance(value, dict):
            yield path, value
        elif value.get("@module") in ("numpy", "datetime"):  # As monty writes them.
            yield path, value.get("data", value.get("string"))
        else:
            yield from _leaves(value, path)


def _as_numbers(value: Any) -> Any:
    """Within an array, null is NaN and numerals are numbers."""
    array = as_numeric(value)
    if array is not None or not isinstance(value, list | tuple | np.ndarray):
        return array
    try:
        # pandas gives a Parquet file's nested lists as arrays of arrays.
        cells = np.array(list(value), dtype=object)
        are_numbers = all(
            is_number(cell) if isinstance(cell, str) else cell is None or np.isscalar(cell)
            for cell in cells.flat
        )
        return cells.astype(np.float64) if are_numbers and cells.size else None
    except (TypeError, ValueError):
        return None


def _has_number(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | np.ndarray):
        return any(map(_has_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float | np.number)
