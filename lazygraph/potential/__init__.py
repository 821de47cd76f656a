"""Forces, stresses and an ASE calculator, for any callable from a `Graph` to its (B,) energies.

It may import `builder` and `graph`. ASE is imported when `Calculator` is first named.
"""

from typing import TYPE_CHECKING, Any

from lazygraph.potential.evaluation import evaluate

if TYPE_CHECKING:
    from lazygraph.potential.calculator import Calculator

__all__ = ["Calculator", "evaluate"]


def __getattr__(name: str) -> Any:
    if name != "Calculator":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lazygraph.potential.calculator import Calculator

    return Calculator
