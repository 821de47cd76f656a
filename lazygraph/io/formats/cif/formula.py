"""The formula that a CIF states, against the atoms that it lists."""

import re
from collections import defaultdict
from math import isclose
from typing import NamedTuple

import numpy as np

from lazygraph.convert.frames import Floats
from lazygraph.errors import StructureError
from lazygraph.structures.elements import NUMBERS, SYMBOLS
from lazygraph.structures.ragged import Integers

_TERM = re.compile(r"([A-Z][a-z]?|\(|\))(\d+\.?\d*|\.\d+)?")
# Formulas and occupancies are rounded to about two decimals.
_ROUNDING = 0.02
# A primitive cell holds a half, a third or a quarter of the Z formula units of a centred one.
_CENTRINGS = (1, 2, 3, 4)
_HYDROGEN = 1

Counts = dict[int, float]  # By atomic number.


class Formula(NamedTuple):
    counts: Counts  # Empty if the file states no plain formula.
    units: float  # Z, or 0.

    def fits(self, found: Counts, may_be_primitive: bool = False) -> bool:
        """Tell whether the atoms of a cell, hydrogen aside, make the stated number of formula units."""
        stated = _without_hydrogen(self.counts)
        if not stated:
            return True
        multiple = _multiple(_without_hydrogen(found), stated)
        # Without Z a cell may hold any number of formula units, but less than one shows missing atoms.
        if not self.units and multiple >= 1:
            return True
        expected = [(self.units or 1) / centring for centring in (_CENTRINGS if may_be_primitive else (1,))]
        # pymatgen and JARVIS state the whole cell's formula, and Z is then a factor of its counts.
        if self.units and all(round(count, 2) % self.units == 0 for count in stated.values()):
            expected.append(1)
        return any(isclose(multiple, units, rel_tol=_ROUNDING) for units in expected)

    def check(self, found: Counts, may_be_primitive: bool) -> tuple[str, ...]:
        """Refuse atoms that contradict it. X-rays often miss hydrogen, so that gives only a note."""
        fits = self.fits(found, may_be_primitive)
        if fits and (not self.counts or _multiple(found, self.counts)):
            return ()
        units = f" with Z = {self.units:g}" if self.units else ""
        mismatch = f"the atoms make {_spell(found)}, but the stated formula is {_spell(self.counts)}{units}."
        if not fits:
            raise StructureError(
                f"{mismatch} Correct the sites or, if they are right, _chemical_formula_sum."
            )
        return (mismatch,)


def parse_formula(text: str) -> Counts:
    """Return the counts, or none for a text that is no plain formula."""
    if _TERM.sub("", text).strip():
        return {}
    counts: Counts = defaultdict(float)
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


def count_elements(numbers: Integers, shares: Floats | None = None) -> Counts:
    return {number: count for number, count in enumerate(np.bincount(numbers, shares).tolist()) if count}


def _without_hydrogen(counts: Counts) -> Counts:
    return {number: count for number, count in counts.items() if number != _HYDROGEN}


def _multiple(found: Counts, stated: Counts) -> float:
    """Return how many times `found` holds `stated`, or 0 if their proportions differ."""
    if found == stated:  # As in most files that programs write.
        return 1
    multiple = sum(found.values()) / sum(stated.values())
    for number in found.keys() | stated.keys():
        expected = multiple * stated.get(number, 0)
        if not isclose(found.get(number, 0), expected, rel_tol=_ROUNDING, abs_tol=_ROUNDING * multiple):
            return 0
    return multiple


def _spell(counts: Counts) -> str:
    return " ".join(sorted(f"{SYMBOLS[number]}{round(count, 3):g}" for number, count in counts.items()))
