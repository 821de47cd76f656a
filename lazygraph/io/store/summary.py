"""What a dataset holds, as plain data."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygraph.io.store import StoredStructures
from lazygraph.structures import GEOMETRY, Structures
from lazygraph.structures.core import to_block
from lazygraph.structures.elements import is_occupant, occupant_columns, symbol_of

_PIECE = 2**20
_NPY_HEADER_BYTES = 128


def summarize(structures: Structures) -> dict[str, Any]:
    """Return the counts, elements, labels and report of `structures`, ready for JSON."""
    block = to_block(structures)
    elements: Counter[int] = Counter()
    for start in range(0, len(block.numbers), _PIECE):
        numbers, counts = np.unique(block.numbers[start : start + _PIECE], return_counts=True)
        elements.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
    occupants = list(occupant_columns(block.atom_properties).values())
    for values in occupants[1:]:
        elements.update(values[values[:, -1] > 0, 0].astype(int).tolist())
    return {
        "structures": len(structures),
        "atoms": len(block.numbers),
        "periodic_axes": {
            axes: int(count) for axes, count in enumerate(np.bincount(block.pbc.sum(1))) if count
        },
        "elements": {symbol_of(number): count for number, count in elements.most_common()},
        "properties": {name: _describe(values) for name, values in block.properties.items()},
        "atom_properties": {
            name: _describe(values) for name, values in block.atom_properties.items() if not is_occupant(name)
        },
        "mixed_sites": int((occupants[0][:, -1] > 0).sum()) if occupants else 0,
        "tags": list(block.tags),
        "store_bytes": store_bytes(structures),
        "report": {kind: _plain(entries) for kind, entries in vars(structures.report).items()},
    }


def _plain(entries: Any) -> Any:
    if isinstance(entries, dict):
        return entries
    return [entry if isinstance(entry, str) else entry._asdict() for entry in entries]


def store_bytes(structures: Structures) -> int:
    """Return the size of their store, or that of the arrays which it would have."""
    if isinstance(structures, StoredStructures):
        return sum(entry.bytes for entry in structures._manifest.arrays.values())
    block = to_block(structures)
    arrays = [getattr(block, name) for name in GEOMETRY]
    arrays += [*block.properties.values(), *block.atom_properties.values()]
    arrays += [array for texts in (block.ids, *block.tags.values()) for array in (texts.data, texts.ptr)]
    return sum(_NPY_HEADER_BYTES + array.nbytes for array in arrays)


def _describe(values: NDArray[Any]) -> dict[str, Any]:
    """Give the range of the finite values, and the number of rows without any."""
    is_finite = np.isfinite(values)
    facts = {
        "dtype": values.dtype.name,
        "shape": list(values.shape[1:]),
        "missing": int((~is_finite.any(axis=tuple(range(1, values.ndim)))).sum()),
    }
    if not is_finite.any() or values.dtype.kind == "c":
        return facts | dict.fromkeys(("min", "mean", "max"))
    start = values.flat[is_finite.argmax()]
    return facts | {
        "min": float(values.min(where=is_finite, initial=start)),
        "mean": float(values.mean(where=is_finite, dtype=np.float64)),
        "max": float(values.max(where=is_finite, initial=start)),
    }
