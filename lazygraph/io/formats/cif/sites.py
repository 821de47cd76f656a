"""The rows of a CIF's loop of sites: their elements, shares and coordinates."""

import re
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lazygraph.convert.frames import Floats
from lazygraph.errors import StructureError
from lazygraph.io.formats.cif.block import CifBlock
from lazygraph.io.formats.text import excerpt
from lazygraph.structures.elements import NUMBERS
from lazygraph.structures.ragged import Integers

_LAST_IN_CRYSTALS = NUMBERS["Bk"]
# The Pauling File writes a shared site as "0.7Mo + 0.3W", and others as Mo0.7W0.3.
_SHARE_FIRST = re.compile(r"(?:^|\+)\s*(?P<share>\d*\.\d+)\s*(?P<name>[A-Z][A-Za-z]*)")
_SHARE_LAST = re.compile(r"(?P<name>[A-Z][a-z]?)(?P<share>0?\.\d+)(?=\s*[A-Z]|$)")
_UNCERTAINTY = re.compile(r"(?<=\d)\(\d+\)")
_NO_SHARES = re.compile(r"[A-Z][a-z]?\s*[/,+]\s*[A-Z]")


class Sites(NamedTuple):
    """A row for each occupant of each site of the asymmetric unit."""

    numbers: Integers
    coordinates: Floats
    is_fractional: bool
    shares: Floats
    labels: list[str]
    multiplicities: list[str]  # As the file states them, if it does.


def read_sites(block: CifBlock, in_formula: frozenset[int]) -> Sites:
    symbols = block.texts("_atom_site_type_symbol")
    labels = block.texts("_atom_site_label") or symbols
    is_fractional = bool(block.column("_atom_site_fract_x"))
    axes = [block.numbers(f"_atom_site_{'fract' if is_fractional else 'cartn'}_{axis}") for axis in "xyz"]
    if not labels or any(len(values) != len(labels) for values in axes):
        raise StructureError("there are no atoms with an element and three coordinates. List the sites.")
    occupants = [
        (row, *occupant)
        for row, (symbol, label) in enumerate(zip(symbols or [""] * len(labels), labels, strict=True))
        for occupant in (_occupants(symbol) if symbol else [(_element(label, in_formula), 1.0)])
    ]
    rows, numbers, parts = map(list, zip(*occupants, strict=True))
    shares = block.numbers("_atom_site_occupancy", default=1.0)
    stated = block.column("_atom_site_site_symmetry_multiplicity", "_atom_site_symmetry_multiplicity")
    return Sites(
        np.array(numbers, dtype=np.int64),
        np.array(axes).T[rows],
        is_fractional,
        shares[rows] * parts if len(shares) else np.array(parts),
        [labels[row] for row in rows],
        [stated[row] for row in rows] if len(stated) == len(labels) else [],
    )


@lru_cache(maxsize=4096)
def _occupants(symbol: str) -> list[tuple[int, float]]:
    """Return each element of a type symbol, with its part of the site."""
    plain = _UNCERTAINTY.sub("", symbol)
    terms = list(_SHARE_FIRST.finditer(plain)) or list(_SHARE_LAST.finditer(plain))
    if terms and not terms[0].start() and (len(terms) > 1 or not symbol[0].isalpha()):
        return [(_element(term["name"]), float(term["share"])) for term in terms]
    if _NO_SHARES.match(symbol):
        raise StructureError(
            f"site {excerpt(symbol)} has several elements. Give each a row and an occupancy."
        )
    return [(_element(symbol), 1.0)]


@lru_cache(maxsize=4096)
def _element(name: str, in_formula: frozenset[int] = frozenset()) -> int:
    """Return the element of a type symbol or a label: Fe3+, CA, Ca1, C12A, OW, Wat."""
    letters = re.split("[^A-Za-z]", name)[0].capitalize()
    if letters.startswith("Wat"):
        return NUMBERS["O"]
    # T is a zeolite's tetrahedral site and X is unknown.
    long, short = (
        0 if start in ("T", "X") else NUMBERS.get(start, 0) for start in (letters[:2], letters[:1])
    )
    # HO1 may be holmium or a hydroxyl's hydrogen, and NO3 is hardly nobelium.
    is_doubtful = long not in in_formula and (short in in_formula or long > _LAST_IN_CRYSTALS)
    prefers_short = is_doubtful and name[:2].isupper()
    if long or short:
        return (short or long) if prefers_short else (long or short)
    raise StructureError(f"site {excerpt(name)} names no element. Give it an _atom_site_type_symbol.")
