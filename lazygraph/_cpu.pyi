from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lazygraph.engine.job import Capacity, FlatRule
from lazygraph.engine.limits import Limits
from lazygraph.engine.symmetry import Reduction

def simd_levels() -> list[str]: ...
def find_classes(reduction: Reduction, threads: int, /) -> None: ...
def write_classes(reduction: Reduction, threads: int, /) -> None: ...
def fractions(
    addresses: tuple[int, ...], num_structures: int, num_atoms: int, steps_per_unit: float, /
) -> tuple[Tensor, Tensor]: ...
def forward_shifts(
    shifts: int, edge_index: int, added: int, by_atom: bool, num_edges: int, float64: bool, /
) -> Tensor: ...
def cartesian_shifts(
    shifts: int,
    cell: int,
    edges_of_each: int,
    out: int,
    num_structures: int,
    num_edges: int,
    float64: bool,
) -> Tensor: ...
def pack_batches(
    sizes: NDArray[np.int64],
    budgets: NDArray[np.int64],
    weights: NDArray[np.float32],
    queue: NDArray[np.int64],
    num_batches: int,
    batch_of: NDArray[np.int64],
    /,
) -> bool: ...
def expand(
    name: str,
    size: int,
    constants: tuple[float, ...],
    address: int,
    rows: int,
    float64: bool,
    simd: str,
    threads: int,
    /,
) -> Any: ...
def gate_forward(gating: Any, y: Any, out: Any, sums: Any, simd: str, threads: int) -> None: ...
def gate_backward(
    gating: Any,
    dout: Any,
    dsums: Any,
    dnorm: Any,
    dnodes: Any,
    dweights: Any,
    tdnodes: Any,
    simd: str,
    threads: int,
) -> None: ...
def update_forward(update: Any, x: Any, out: Any, simd: str, threads: int) -> None: ...
def update_backward(
    update: Any, dout: Any, dnorm: Any, down: Any, dsums: Any, tdown: Any, simd: str, threads: int
) -> None: ...
def build(
    addresses: tuple[int, ...],
    num_structures: int,
    num_atoms: int,
    rule: FlatRule,
    pair_cutoffs: Tensor | None,
    limits: Limits,
    stage: int,
    capacity: Capacity | None,
    float64: bool,
    int64: bool,
    simd: str,
    threads: int,
) -> dict[str, Tensor] | tuple[int, int, int, int]: ...
