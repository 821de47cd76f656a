"""What ALIGNN derives from a cell. All tensors are float64."""

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.engine.job import CPU
from lazygraph.engine.tensors import addresses_of, geometry_of, has_derivatives, search_inputs
from lazygraph.structures import Structures
from lazygraph.structures.cells import fractions_in, volumes
from lazygraph.structures.objects import JARVIS_DECIMALS


def fractions_and_volumes(structures: Structures) -> tuple[Tensor, Tensor]:
    """Return (N, 3) coordinates in JARVIS's rounded lattice, not wrapped, and (B,) volumes in Å³."""
    cell = structures.cell
    if not cell.is_cpu or has_derivatives(cell) or has_derivatives(structures.positions):
        return fractions_in(structures, cell.round(decimals=JARVIS_DECIMALS)), volumes(cell)
    geometry = search_inputs(geometry_of(structures), CPU)
    return _cpu.fractions(
        addresses_of(geometry), geometry[2].shape[0], geometry[0].shape[0], 10.0**JARVIS_DECIMALS
    )


def lengths_and_angles(cell: Tensor) -> Tensor:
    """Return (B, 6): a, b, c in Å, then alpha, beta, gamma in degrees."""
    cell = cell.round(decimals=JARVIS_DECIMALS)
    lengths = cell.norm(dim=2)
    directions = cell / lengths.unsqueeze(2)
    cosines = (directions.roll(1, 1) * directions.roll(2, 1)).sum(2)
    return torch.cat([lengths, cosines.acos().rad2deg()], 1)
