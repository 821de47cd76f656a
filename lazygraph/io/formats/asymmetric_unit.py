"""From the asymmetric unit of a crystal to every atom in its cell."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from lazygraph.io.formats.parsing import LimitError
from lazygraph.structures.elements import SAME_SITE
from lazygraph.structures.frames import Floats
from lazygraph.structures.ragged import Integers

# Images of one whole atom that come this close, in Å, differ by rounding: half the shortest bond.
SAME_ATOM = 0.37
MAX_IMAGES = 5_000_000
# How much an operation may stretch its cell: about a degree in an angle, or a percent in a length.
MAX_STRETCH = 0.02
# Up to here, trying every pair is quicker than building a tree.
_FEW_POINTS = 80


class CellAtoms(NamedTuple):
    """For each atom of the cell: its row in the file, the first atom on its site, and where it is."""

    rows: Integers
    sites: Integers
    fractions: Floats


def stretch(rotations: Floats, cell: Floats) -> float:
    """Return the largest relative change that one of the rotations makes to the cell's metric."""
    metric = cell @ cell.T
    scale = np.sqrt(np.outer(metric.diagonal(), metric.diagonal()))
    return (np.abs(rotations.transpose(0, 2, 1) @ metric @ rotations - metric) / scale).max()


def expand(
    fractions: Floats,
    numbers: Integers,
    is_whole: NDArray[np.bool_],
    rotations: Floats,
    translations: Floats,
    cell: Floats,
) -> CellAtoms:
    """Apply the operations to each row, and keep each atom once."""
    if len(fractions) * len(rotations) > MAX_IMAGES:
        raise LimitError(
            f"{len(fractions):,} sites and {len(rotations):,} operations make more than the limit of "
            f"{MAX_IMAGES:,} images. Write the structure in P 1."
        )
    orbits = wrap((fractions @ rotations.transpose(0, 2, 1)).transpose(1, 0, 2) + translations)
    if len(rotations) > 1:
        merged = [
            _merge_images(orbit, cell, SAME_ATOM if whole else SAME_SITE)
            for orbit, whole in zip(orbits, is_whole, strict=True)
        ]
        rows, images = np.arange(len(merged)).repeat([len(orbit) for orbit in merged]), np.concatenate(merged)
    else:
        rows, images = np.arange(len(orbits)), orbits[:, 0]
    sites = first_within(images, cell, SAME_SITE)
    is_shared = sites != np.arange(len(sites))
    if not is_shared.any():
        return CellAtoms(rows, sites, images)
    # Some programs list every atom of the cell, and the operations as well.
    keep = ~(is_shared & (numbers[rows] == numbers[rows[sites]]) & is_whole[rows] & is_whole[rows[sites]])
    return CellAtoms(rows[keep], (keep.cumsum() - 1)[sites[keep]], images[keep])


def _merge_images(orbit: Floats, cell: Floats, distance: float) -> Floats:
    """Replace coinciding images by their mean, which turns 0.3333 into the special position it means."""
    first = first_within(orbit, cell, distance)
    offsets = orbit - orbit[first]
    sums = np.zeros_like(orbit)
    np.add.at(sums, first, offsets - offsets.round())
    kept, counts = np.unique(first, return_counts=True)
    return wrap(orbit[kept] + sums[kept] / counts[:, None])


def first_within(fractions: Floats, cell: Floats, distance: float) -> Integers:
    """Return for each wrapped point the first of those that it reaches in steps of `distance` Å."""
    first = np.arange(len(fractions))
    earlier, later = _candidate_pairs(fractions, cell, distance)
    offsets = fractions.take(later, axis=0) - fractions.take(earlier, axis=0)
    vectors = (offsets - np.rint(offsets)) @ cell
    close = np.einsum("ij,ij->i", vectors, vectors) <= distance**2
    if close.any():
        np.minimum.at(first, later[close], earlier[close])
        while (first != first[first]).any():
            first = first[first]
    return first


def _candidate_pairs(fractions: Floats, cell: Floats, distance: float) -> Integers:
    if len(fractions) <= _FEW_POINTS:
        return _all_pairs(len(fractions))
    reach = distance * np.linalg.norm(np.linalg.inv(cell), axis=0).max()
    if len(fractions) ** 2 <= 2 * MAX_IMAGES:
        return cKDTree(fractions, boxsize=1.0).query_pairs(reach, p=np.inf, output_type="ndarray").T
    # The pairs in a pile of points grow as its square, so each copy is paired only with its first.
    _, firsts, pile = np.unique(fractions.round(6), axis=0, return_index=True, return_inverse=True)
    tree = cKDTree(fractions[firsts], boxsize=1.0)
    if tree.count_neighbors(tree, reach, p=np.inf) - len(firsts) > 2 * MAX_IMAGES:
        raise LimitError(f"more than {MAX_IMAGES:,} pairs of atoms overlap. Check the cell and the sites.")
    pairs = np.sort(firsts[tree.query_pairs(reach, p=np.inf, output_type="ndarray")]).T
    return np.hstack([pairs, [firsts[pile.ravel()], np.arange(len(fractions))]])


@lru_cache(maxsize=_FEW_POINTS)
def _all_pairs(count: int) -> Integers:
    return np.array(np.triu_indices(count, 1))


def wrap(fractions: Floats) -> Floats:
    # The first remainder of a tiny negative number rounds up to 1.
    return fractions % 1.0 % 1.0
