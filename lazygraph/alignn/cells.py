"""What ALIGNN derives from a cell. All tensors are float64."""

import torch
from torch import Tensor

from lazygraph.convert.toolkits import JARVIS_DECIMALS
from lazygraph.structures import Structures
from lazygraph.structures.cells import fractions_in


def fractional_coordinates(structures: Structures, cell: Tensor) -> Tensor:
    """Return (N, 3), not wrapped, in JARVIS's rounded lattice."""
    return fractions_in(structures, cell.round(decimals=JARVIS_DECIMALS))


def lengths_and_angles(cell: Tensor) -> Tensor:
    """Return (B, 6): a, b, c in Å, then alpha, beta, gamma in degrees."""
    cell = cell.round(decimals=JARVIS_DECIMALS)
    lengths = cell.norm(dim=2)
    directions = cell / lengths.unsqueeze(2)
    cosines = (directions.roll(1, 1) * directions.roll(2, 1)).sum(2)
    return torch.cat([lengths, cosines.acos().rad2deg()], 1)
