from typing import Any

from lazygraph.engine.job import Capacity
from lazygraph.engine.limits import Limits
from lazygraph.engine.plan import Plan

def simd_levels() -> list[str]: ...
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
def build(
    addresses: list[int],
    num_structures: int,
    num_atoms: int,
    plan: Plan,
    limits: Limits,
    stage: int,
    capacity: Capacity | None,
    float64: bool,
    int64: bool,
    simd: str,
    threads: int,
    /,
) -> dict[str, Any] | tuple[int, int, int, int]: ...
