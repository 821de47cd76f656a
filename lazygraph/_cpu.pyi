from typing import Any

from lazygraph.engine.inputs import Addresses
from lazygraph.engine.limits import Limits
from lazygraph.engine.plan import Plan

def simd_levels() -> list[str]: ...
def build(
    addresses: Addresses,
    numbers: int,
    plan: Plan,
    limits: Limits,
    stage: int,
    float64: bool,
    int64: bool,
    simd: str,
    threads: int,
    /,
) -> dict[str, Any] | tuple[int, int, float, float]: ...
