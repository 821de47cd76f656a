"""The groups of structures that must stay in one set: identical ones, and the frames of one material.

A grouping is an array that gives each structure the row of its group's first member.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from lazygraph.builder import GraphBuilder
from lazygraph.errors import StructureError
from lazygraph.labels import SOURCE_FILE
from lazygraph.rules import Nearest
from lazygraph.structures import Structures
from lazygraph.structures.elements import MAIN_OCCUPANT, SYMBOLS, occupants
from lazygraph.structures.ragged import Integers

Fingerprints = NDArray[np.float32]

# The tags under which data sets name the material of a frame.
_MATERIAL_TAGS = ("mp_id", "mat_id", "material_id", "material", "parent_id", "group")
_FRAME_OF_FILE = re.compile(r"(.+)@\d+")

# In Å. Fingerprints this close are those of one structure, in files that round differently.
_TOLERANCE = 2e-3
# So many neighbors reach the third shell, which tells fcc from hcp. The cutoff hides a molecule's box.
_NEIGHBORS = Nearest(32, cutoff=8.0, ties="cut", symmetric=False)
# An atom's distances are sorted, and averaged in shells that start at these ranks.
_SHELLS = np.array([0, 1, 2, 4, 6, 8, 12, 20])
# Two arbitrary numbers for each element. Runs save fingerprints, so these must never change.
_CODES = np.random.RandomState(0).uniform(0.5, 1.5, (len(SYMBOLS), 2))
# With this factor, one other atom among thousands exceeds the tolerance.
_COMPOSITION_SCALE = 500.0
_COMPOSITION = slice(_CODES.shape[1])
WIDTH = _CODES.shape[1] + 3 * (len(_SHELLS) + _CODES.shape[1])
_ATOMS_AT_ONCE = 20_000


def fingerprints_of(structures: Structures, rows: Integers) -> Fingerprints:
    """Return (len(rows), WIDTH) numbers that do not depend on the cell, its orientation or the atoms' order.

    They are continuous: none changes by much more than an atom moves.
    """
    builder = GraphBuilder(_NEIGHBORS, device="cpu")
    chunks = np.cumsum(structures.num_atoms.numpy()[rows]) // _ATOMS_AT_ONCE
    parts = np.split(rows, np.flatnonzero(np.diff(chunks)) + 1)
    return np.concatenate([_fingerprints(structures[part], builder) for part in parts])


def _fingerprints(structures: Structures, builder: GraphBuilder) -> Fingerprints:
    numbers, sizes = structures.numbers.numpy(), structures.num_atoms.numpy()
    codes = _CODES[numbers]
    if MAIN_OCCUPANT in structures.atom_properties:
        elements, shares = (values.numpy() for values in occupants(structures))
        codes = (_CODES[elements] * shares[..., None]).sum(1)
    environments = _environments(structures.replace(properties={}, atom_properties={}), codes, builder)

    # A mean alone would hide a defect, and tell too little of the frames of a large cell.
    owners = np.repeat(np.arange(len(structures)), sizes)
    order = np.lexsort([numbers, owners])
    starts = np.flatnonzero(np.diff(owners[order] * len(SYMBOLS) + numbers[order], prepend=-1))
    environments, counts = environments[order], np.diff(starts, append=len(order))[:, None]
    of_elements = np.hstack(
        [
            np.minimum.reduceat(environments, starts),
            np.maximum.reduceat(environments, starts),
            np.add.reduceat(environments, starts) / counts,
        ]
    )
    first_atoms = order[starts]
    of_elements *= _CODES[numbers[first_atoms], :1]
    compositions = _COMPOSITION_SCALE * _means(codes, owners, len(structures))
    geometries = _means(of_elements, owners[first_atoms], len(structures))
    return np.hstack([compositions, geometries]).astype(np.float32)


def _environments(structures: Structures, codes: NDArray[np.float64], builder: GraphBuilder) -> np.ndarray:
    """Return a row for each atom: the mean distance of each shell, and a sum over its neighbors' codes."""
    graph = builder(structures)
    (centres, neighbors), lengths = graph.edge_index.numpy(), graph.distances.double().numpy()
    degrees = np.bincount(centres, minlength=len(codes))
    distances = np.full((len(codes), _NEIGHBORS.k), _NEIGHBORS.cutoff)
    distances[np.arange(_NEIGHBORS.k) < degrees[:, None]] = lengths
    distances.sort(1)
    shells = np.add.reduceat(distances, _SHELLS, 1) / np.diff(_SHELLS, append=_NEIGHBORS.k)
    # The last neighbor has no weight, so it does not matter which one wins a tie.
    weights = (distances[centres, -1] - lengths) / _NEIGHBORS.k
    chemistry = [np.bincount(centres, weights * column[neighbors], len(codes)) for column in codes.T]
    return np.column_stack([shells, *chemistry])


def _means(values: np.ndarray, owners: Integers, count: int) -> np.ndarray:
    sums = np.column_stack([np.bincount(owners, column, count) for column in values.T])
    return sums / np.bincount(owners, minlength=count).clip(min=1)[:, None]


def group_identical(fingerprints: Fingerprints) -> Integers:
    """Group equal fingerprints, by sorting and cutting as for a k-d tree. No two are ever compared."""
    groups = np.arange(len(fingerprints))
    pending = [groups.copy()] if len(groups) else []
    while pending:
        rows = pending.pop()
        spreads = np.ptp(fingerprints[rows], axis=0)
        if spreads.max() <= _TOLERANCE:
            groups[rows] = rows.min()
            continue
        values = fingerprints[rows, spreads.argmax()]
        order = values.argsort()
        gaps = np.diff(values[order])
        cuts = np.flatnonzero(gaps > _TOLERANCE) + 1
        if not len(cuts):
            # The frames of a long trajectory leave no such gap. Cut at a wide one near the middle.
            before = np.arange(1, len(rows))
            cuts = np.argmax(gaps * np.minimum(before, len(rows) - before), keepdims=True) + 1
        pending += [part for part in np.split(rows[order], cuts) if len(part) > 1]
    return groups


def have_same_composition(first: Fingerprints, second: Fingerprints) -> NDArray[np.bool_]:
    """Compare row by row. A fingerprint of NaN, which is not known, agrees with any."""
    return ~(np.abs(first[:, _COMPOSITION] - second[:, _COMPOSITION]) > _TOLERANCE).any(1)


def group_by_name(names: Iterable[str]) -> Integers:
    """Group equal names. A structure whose name is empty stays alone."""
    firsts: dict[str, int] = {}
    return np.array([firsts.setdefault(name, row) if name else row for row, name in enumerate(names)], int)


def group_by_column(structures: Structures, rows: Integers, name: str) -> Integers:
    """Group by a tag, as `--group` does."""
    if name in structures.tags:
        return group_by_name(text.strip() for text in structures.tags[name].take(rows))
    if name != SOURCE_FILE:
        raise StructureError(
            f"--group is {name!r}, but the structures have no such column. "
            f"Name one of {sorted({*structures.tags, SOURCE_FILE})}."
        )
    # Older stores lack the tag, but number the frames that have no id.
    matches = map(_FRAME_OF_FILE.fullmatch, structures.ids.take(rows))
    return group_by_name(match[1] if match else "" for match in matches)


def usual_groupings(structures: Structures, rows: Integers) -> Iterator[tuple[str, Integers]]:
    """Yield each way in which the data says that frames belong together, with its name."""
    yield "id", group_by_name(structures.ids.take(rows))
    for tag in [*(tag for tag in structures.tags if tag.lower() in _MATERIAL_TAGS), SOURCE_FILE]:
        yield tag, group_by_column(structures, rows, tag)


def join(first: Integers, second: Integers) -> Integers:
    """Return the smallest groups that hold each group of both groupings whole."""
    groups = first
    while True:
        lowest = least_in_group(groups, second)
        if np.array_equal(lowest, groups):
            return groups
        parents = np.arange(len(groups))
        np.minimum.at(parents, groups, lowest)
        while not np.array_equal(parents[parents], parents):
            parents = parents[parents]
        groups = parents[groups]


def least_in_group(values: Integers, groups: Integers) -> Integers:
    """Return for each structure the least of the `values` in its group."""
    least = values.copy()
    np.minimum.at(least, groups, values)
    return least[groups]
