"""What ALIGNN derives from a cell. All tensors are float64."""

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.convert.toolkits import JARVIS_DECIMALS
from lazygraph.engine.cpu import as_tensor
from lazygraph.engine.inputs import has_derivatives, search_inputs
from lazygraph.engine.job import CPU
from lazygraph.structures import Structures
from lazygraph.structures.cells import fractions_in


def fractional_coordinates(structures: Structures, cell: Tensor) -> Tensor:
    """Return (N, 3), not wrapped, in JARVIS's rounded lattice."""
    cell = cell.round(decimals=JARVIS_DECIMALS)
    if not cell.is_cpu or has_derivatives(cell) or has_derivatives(structures.positions):
        return fractions_in(structures, cell)
    numbers, positions, cell, _, ptr = search_inputs(
        [structures.numbers, structures.positions, cell, structures.pbc, structures.ptr], CPU
    )
    # A singular cell is left for the builder to refuse, which names the structure.
    columns = torch.linalg.inv_ex(cell).inverse.mT.contiguous()
    addresses = positions.data_ptr(), columns.data_ptr(), ptr.data_ptr()
    return as_tensor(_cpu.multiply_rows(*addresses, cell.shape[0], numbers.shape[0]))


def lengths_and_angles(cell: Tensor) -> Tensor:
    """Return (B, 6): a, b, c in Å, then alpha, beta, gamma in degrees."""
    cell = cell.round(decimals=JARVIS_DECIMALS)
    lengths = cell.norm(dim=2)
    directions = cell / lengths.unsqueeze(2)
    cosines = (directions.roll(1, 1) * directions.roll(2, 1)).sum(2)
    return torch.cat([lengths, cosines.acos().rad2deg()], 1)
