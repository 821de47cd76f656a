"""From the asymmetric unit of a CIF to every atom in its cell."""

from functools import lru_cache
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from lazygraph.convert.frames import Floats
from lazygraph.errors import StructureError
from lazygraph.io.cleanup.disorder import SAME_SITE
from lazygraph.io.formats._cif_block import CifBlock
from lazygraph.io.formats.text import excerpt
from lazygraph.structures.ragged import Integers

# Images of one whole atom that come this close, in Å, differ by rounding: half the shortest bond.
SAME_ATOM = 0.37
# About a degree in an angle, or a percent in a length.
_MISFIT = 0.02
MAX_IMAGES = 5_000_000
# Up to here, trying every pair is quicker than building a tree.
_FEW_POINTS = 80


def listed_triplets(block: CifBlock) -> tuple[str, ...]:
    return tuple(block.texts("_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"))


def group_symbols(block: CifBlock) -> tuple[str, str]:
    """Return the space group's Hall symbol, and its name or number."""
    name = block.text("_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m")
    name = name or block.text("_space_group_it_number", "_symmetry_int_tables_number")
    return block.text("_space_group_name_hall", "_symmetry_space_group_name_hall"), name


def operations(block: CifBlock, unit_cell: Any) -> tuple[Floats, Floats, tuple[str, ...]]:
    """Return (S, 3, 3) rotations and (S, 3) translations of fractional coordinates, and any doubts."""
    triplets, (hall, name) = listed_triplets(block), group_symbols(block)
    if triplets or not (hall or name):
        return *_matrices(triplets or ("x,y,z",)), ()
    notes: tuple[str, ...] = ()
    if hall:
        group_operations = gemmi.symops_from_hall(hall)
    else:
        origin = block.text("_space_group_it_coordinate_system_code")
        prefer = "2" if origin == "2" else "1"
        group = gemmi.find_spacegroup_by_name(name, unit_cell.alpha, unit_cell.gamma, prefer)
        if group is None:
            raise StructureError(f"space group {excerpt(name)} is unknown. List its operations.")
        if group.ext == "1" and ":" not in name and origin != "1":
            notes = (
                f"{group.hm} has two origins, and the first is assumed. List the operations to be sure.",
            )
        group_operations = group.operations()
    return *_matrices(tuple(operation.triplet() for operation in group_operations)), notes


@lru_cache(maxsize=512)
def _matrices(triplets: tuple[str, ...]) -> tuple[Floats, Floats]:
    try:
        matrices = np.array([gemmi.Op(triplet).float_seitz() for triplet in triplets])
    except RuntimeError as error:
        raise StructureError(f"a symmetry operation cannot be read ({error}). Correct it.") from error
    return matrices[:, :3, :3], matrices[:, :3, 3]


def doubt_fit(rotations: Floats, cell: Floats) -> tuple[str, ...]:
    """Return a note if an operation would stretch the cell, as those of another setting do."""
    if len(rotations) == 1:
        return ()
    metric = cell @ cell.T
    scale = np.sqrt(np.outer(metric.diagonal(), metric.diagonal()))
    if (np.abs(rotations.transpose(0, 2, 1) @ metric @ rotations - metric) <= _MISFIT * scale).all():
        return ()
    return ("the symmetry operations do not fit the cell. Check the space group's setting.",)


def expand(
    fractions: Floats,
    numbers: Integers,
    is_whole: NDArray[np.bool_],
    rotations: Floats,
    translations: Floats,
    cell: Floats,
) -> tuple[Integers, Integers, Floats]:
    """Apply the operations to R rows, and keep each atom once.

    Returns, for each atom, its row, the first atom on its site, and its fractional coordinates.
    """
    if len(fractions) * len(rotations) > MAX_IMAGES:
        raise StructureError(
            f"{len(fractions):,} sites and {len(rotations):,} operations make more than the limit of "
            f"{MAX_IMAGES:,} images. Write the structure in P 1."
        )
    orbits = _wrap((fractions @ rotations.transpose(0, 2, 1)).transpose(1, 0, 2) + translations)
    if len(rotations) > 1:
        merged = [
            _merge_images(orbit, cell, SAME_ATOM if whole else SAME_SITE)
            for orbit, whole in zip(orbits, is_whole, strict=True)
        ]
        rows, images = np.arange(len(merged)).repeat([len(orbit) for orbit in merged]), np.concatenate(merged)
    else:
        rows, images = np.arange(len(orbits)), orbits[:, 0]
    sites = _first_within(images, cell, SAME_SITE)
    is_shared = sites != np.arange(len(sites))
    if not is_shared.any():
        return rows, sites, images
    # Some programs list every atom of the cell, and the operations as well.
    keep = ~(is_shared & (numbers[rows] == numbers[rows[sites]]) & is_whole[rows] & is_whole[rows[sites]])
    return rows[keep], (keep.cumsum() - 1)[sites[keep]], images[keep]


def _merge_images(orbit: Floats, cell: Floats, distance: float) -> Floats:
    """Replace coinciding images by their mean, which turns 0.3333 into the special position it means."""
    first = _first_within(orbit, cell, distance)
    offsets = orbit - orbit[first]
    sums = np.zeros_like(orbit)
    np.add.at(sums, first, offsets - offsets.round())
    kept, counts = np.unique(first, return_counts=True)
    return _wrap(orbit[kept] + sums[kept] / counts[:, None])


def _first_within(fractions: Floats, cell: Floats, distance: float) -> Integers:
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
    return cKDTree(fractions, boxsize=1.0).query_pairs(reach, p=np.inf, output_type="ndarray").T


@lru_cache(maxsize=_FEW_POINTS)
def _all_pairs(count: int) -> Integers:
    return np.array(np.triu_indices(count, 1))


def _wrap(fractions: Floats) -> Floats:
    # The first remainder of a tiny negative number rounds up to 1.
    return fractions % 1.0 % 1.0
