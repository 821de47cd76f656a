"""Rows that spread a structure over several columns, as Parquet files do."""

from typing import Any, NamedTuple

import numpy as np

from lazygraph.convert.frames import NO_CELL, PERIODIC, Frame
from lazygraph.errors import StructureError
from lazygraph.structures.elements import atomic_numbers


class FlatLayout(NamedTuple):
    """The names of the columns. Positions are Cartesian."""

    symbols: str
    positions: str
    cell: str
    pbc: str


_MATPES = FlatLayout("species", "positions", "lattice", "pbc")
_OPTIMADE = FlatLayout("species_at_sites", "cartesian_site_positions", "lattice_vectors", "dimension_types")


def flat_layout(row: dict[str, Any]) -> FlatLayout | None:
    if _MATPES.positions in row and all(name in row for name in _MATPES):
        return _MATPES
    return _OPTIMADE if _OPTIMADE.positions in row and all(name in row for name in _OPTIMADE[:3]) else None


def from_flat_row(layout: FlatLayout, row: dict[str, Any]) -> Frame:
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
    positions = np.array(list(positions), np.float64)  # pandas gives nested lists as arrays of arrays.
    if positions.size != 3 * len(numbers) or positions.shape[1:] not in ((), (3,)):
        raise StructureError(
            f"{layout.positions!r} has shape {positions.shape}, for {len(numbers)} atoms. Give each three."
        )
    cell = NO_CELL if cell is None else np.array(list(cell), np.float64).reshape(3, 3)
    return Frame(numbers, positions.reshape(-1, 3), cell, periodic)
