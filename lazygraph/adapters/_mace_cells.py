"""The cells that MACE gives to molecules and slabs. It divides a slab's virial by that cell's volume."""

import numpy as np
import torch
from torch import Tensor

from lazygraph.structures import Structures

# What is left of an axis below this length is rounding, and no direction.
_DEGENERATE = 1e-8


def padded_cells(structures: Structures, cutoff: float) -> Tensor:
    """Return (B, 3, 3) cells with a new vector for each axis of a molecule, and each zero one of a slab.

    It lies along the part of its Cartesian axis that is still free. Its length is the atoms' extent, twice
    the cutoff, and 1 Å.
    """
    if structures.pbc.all():
        return structures.cell
    cell, pbc, ptr = (field.numpy(force=True) for field in (structures.cell, structures.pbc, structures.ptr))
    # Numbers that are not finite are left for the builder to refuse, which names the structure.
    positions, periodic = (
        np.nan_to_num(values, posinf=0, neginf=0)
        for values in (structures.positions.numpy(force=True), np.where(pbc[:, :, None], cell, 0))
    )
    # It projects on the directions that no vector has taken yet.
    free = np.tile(np.eye(3), (len(cell), 1, 1))
    if (is_partial := pbc.any(1) & ~pbc.all(1)).any():
        free[is_partial] -= np.linalg.pinv(periodic[is_partial]) @ periodic[is_partial]
    padded = cell.copy()
    for axis in range(3):
        candidates = free[:, [axis, 0, 1, 2]]
        lengths = np.linalg.norm(candidates, axis=2, keepdims=True)
        first = np.arange(len(cell)), (lengths[:, :, 0] > _DEGENERATE).argmax(1)
        directions = candidates[first] / lengths[first].clip(_DEGENERATE) * ~pbc[:, axis, None]
        free -= directions[:, :, None] * directions[:, None]
        heights = np.einsum("ni,ni->n", positions, directions.repeat(np.diff(ptr), 0))
        extents = np.maximum.reduceat(heights, ptr[:-1]) - np.minimum.reduceat(heights, ptr[:-1])
        is_padded = ~pbc[:, axis] & ~(pbc.any(1) & cell[:, axis].any(1))
        padded[is_padded, axis] = ((extents + 2 * cutoff + 1)[:, None] * directions)[is_padded]
    return torch.from_numpy(padded).to(structures.device)
