"""Columns whose cells have types, as those of a DataFrame or a Parquet file do."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lazygraph.convert.frames import as_numeric, nan_dtype
from lazygraph.errors import StructureError
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.tables.spreadsheet import as_cell, is_empty, is_scalar
from lazygraph.io.tables.table import Column, Table
from lazygraph.report import Remark


def fill_typed(table: Table, columns: Mapping[str, Any], choice: LabelChoice, is_named: bool = True) -> None:
    """Give `table` columns that are arrays, or lists of any objects."""
    usable: dict[str, Column] = {}
    for name, values in columns.items():
        if (numbers := as_numeric(values)) is not None:
            usable[name] = numbers
        elif all(map(is_scalar, values)):
            usable[name] = list(map(as_cell, values))
        elif is_named and not choice.keeps(name):
            table.offered.append(name)
        elif (stacked := _stack(table, name, values)) is not None:
            usable[name] = stacked
    table.fill(usable, choice, is_named=is_named)


def _stack(table: Table, name: str, values: Sequence[Any]) -> Column | None:
    """Join arrays of one shape, with NaN for the rows that lack one."""
    arrays = {row: _as_array(value) for row, value in enumerate(values) if not _is_absent(value)}
    present = {row: array for row, array in arrays.items() if array is not None}
    if not present:
        reason = f"column {name!r} holds neither numbers nor text, and is left out."
        table.notes.append(Remark(table.location, reason))
        return None
    shape = next(iter(present.values())).shape
    for row, array in arrays.items():
        if array is None or array.shape != shape:
            raise StructureError(
                f"{name!r} is no array of shape {shape} in the row of {table.ids[row]!r}, unlike in others. "
                "Give it one shape, or leave it out of labels."
            )
    found = np.stack(list(present.values()))
    stacked = np.full((len(values), *shape), np.nan, nan_dtype(found.dtype))
    stacked[list(present)] = found
    return stacked


def _is_absent(value: Any) -> bool:
    return is_empty(value) or (
        isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) > 0 and len(value) == 0
    )


def _as_array(value: Any) -> Any:
    """pandas reads nested lists as arrays of arrays, and Parquet has nulls within lists."""
    if (array := as_numeric(value)) is not None or not isinstance(value, list | tuple | np.ndarray):
        return array
    members = [np.nan if member is None else _as_array(member) for member in value]
    return None if any(member is None for member in members) else as_numeric(members)
