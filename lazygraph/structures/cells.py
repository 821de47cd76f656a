"""Cells for models that know only crystals, and take fractional coordinates. All tensors are float64."""

import torch
from torch import Tensor

from lazygraph.structures.core import Structures

# In Å, the box in which ALIGNN puts a molecule.
BOX_LENGTH = 500.0
# In Å³. A smaller cell has an open axis whose vector is zero, or lies in the plane of the others.
_LEAST_VOLUME = 1e-6


def complete_cells(structures: Structures, length: float = BOX_LENGTH) -> Tensor:
    """Return (B, 3, 3) cells that span space: open axes that do not become normals of `length` Å."""
    if structures.pbc.numpy(force=True).all():
        return structures.cell
    cell, periodic = structures.cell, structures.pbc.unsqueeze(2)
    # The last right singular vectors are normal to the periodic vectors.
    normals = torch.linalg.svd((cell.detach() * periodic).nan_to_num(0, 0, 0)).Vh
    normals = normals.gather(1, (3 - (~periodic).cumsum(1)).clamp(max=2).expand(-1, 3, 3))
    normals = torch.where(periodic.any(1, keepdim=True), normals, torch.eye(3).to(cell))
    spans_space = volumes(cell).nan_to_num(0, 0, 0) > _LEAST_VOLUME
    return torch.where(periodic | spans_space.view(-1, 1, 1), cell, length * normals)


def with_periodic_axes(structures: Structures) -> Structures:
    """Return the structures as ALIGNN sees them: periodic on every axis, with a molecule in a large box."""
    if structures.pbc.all():
        return structures
    is_periodic = structures.pbc.any(1).view(-1, 1, 1)
    without_boxes = structures.replace(cell=torch.where(is_periodic, structures.cell, 0))
    return structures.replace(cell=complete_cells(without_boxes), pbc=torch.ones_like(structures.pbc))


def volumes(cell: Tensor) -> Tensor:
    """Return (B,) in Å³."""
    return torch.linalg.det(cell).abs()


def fractions_in(structures: Structures, cell: Tensor) -> Tensor:
    """Return the (N, 3) fractional coordinates of the atoms in `cell`, not wrapped."""
    # A singular cell is left for the builder to refuse, which names the structure.
    inverse = torch.linalg.inv_ex(cell).inverse
    inverses = inverse.repeat_interleave(structures.num_atoms, 0, output_size=len(structures.numbers))
    return torch.bmm(structures.positions.unsqueeze(1), inverses).squeeze(1)
