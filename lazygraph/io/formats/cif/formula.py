"""The formula that a CIF states, against the atoms that it lists."""

import re
from collections import defaultdict
from math import isclose

import numpy as np

from lazygraph.convert.frames import Floats
from lazygraph.structures.elements import NUMBERS, SYMBOLS
from lazygraph.structures.ragged import Integers

_TERM = re.compile(r"([A-Z][a-z]?|\(|\))(\d+\.?\d*|\.\d+)?")
# Formulas and occupancies are rounded to about two decimals.
_ROUNDING = 0.02
# A primitive cell holds a half, a third or a quarter of the Z formula units of a centred one.
_CENTRINGS = (1, 2, 3, 4)


def parse_formula(text: str) -> dict[int, float]:
    """Return atomic number -> count, or nothing for a text that is no plain formula."""
    if _TERM.sub("", text).strip():
        return {}
    counts: dict[int, float] = defaultdict(float)
    factors = [1.0]
    # From the right, as a bracket's multiplier follows it.
    for symbol, count in reversed(_TERM.findall(text)):
        amount = float(count or 1) * factors[-1]
        if symbol == ")":
            factors.append(amount)
        elif symbol == "(" and len(factors) > 1:
            factors.pop()
        elif symbol in NUMBERS:
            counts[NUMBERS[symbol]] += amount
        else:
            return {}
    return {number: count for number, count in reversed(counts.items()) if count}


def formula_mismatch(
    stated: dict[int, float], formula_units: float, numbers: Integers, shares: Floats, is_strict: bool = False
) -> tuple[str, ...]:
    """Return a note unless the atoms, weighted by their `shares`, are a fitting multiple of `stated`.

    With `is_strict`, a cell must hold exactly the stated number of formula units.
    """
    if not stated:
        return ()
    found = {number: count for number, count in enumerate(np.bincount(numbers, shares).tolist()) if count}
    multiple = sum(found.values()) / sum(stated.values())
    fits = all(
        isclose(
            found.get(number, 0),
            multiple * stated.get(number, 0),
            rel_tol=_ROUNDING,
            abs_tol=_ROUNDING * multiple,
        )
        for number in found.keys() | stated.keys()
    )
    # Without Z a cell may hold any number of formula units, but less than one shows that atoms are missing.
    if fits and (formula_units or multiple < 1):
        # pymatgen states the whole cell's formula, whatever Z is.
        expected = [1.0, *((formula_units or 1) / centring for centring in _CENTRINGS)]
        expected = [formula_units or 1] if is_strict else expected
        fits = any(isclose(multiple, units, rel_tol=_ROUNDING) for units in expected)
    if fits:
        return ()
    units = f" with Z = {formula_units:g}" if formula_units else ""
    return (f"the atoms make {_spell(found)}, but the stated formula is {_spell(stated)}{units}.",)


def _spell(counts: dict[int, float]) -> str:
    return " ".join(sorted(f"{SYMBOLS[number]}{round(count, 3):g}" for number, count in counts.items()))
