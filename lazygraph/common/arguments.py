"""Checks of the arguments of rules and builders. A bad argument is a `ValueError`."""

import math
from numbers import Integral, Real


def check_length(name: str, value: object, *, allow_zero: bool = False) -> None:
    if isinstance(value, Real) and not isinstance(value, bool):
        length = float(value)
        if math.isfinite(length) and (length > 0 or (allow_zero and length == 0)):
            return
    bound = "zero or more" if allow_zero else "above zero"
    raise ValueError(f"{name} is {value!r}, but must be a finite length in Å, {bound}.")


def check_whole_number(name: str, value: object, *, lowest: int = 1, highest: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or not lowest <= int(value) <= highest:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {lowest} to {highest:,}.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")
