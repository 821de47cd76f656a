"""Elements from the names that force fields give atoms, for files that have nothing better."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import gemmi

from lazygraph.errors import StructureError
from lazygraph.io.formats.text import excerpt
from lazygraph.structures.elements import NUMBERS, SYMBOLS

_CHARMM_IONS = {
    "LIT": "Li",
    "SOD": "Na",
    "POT": "K",
    "RUB": "Rb",
    "CES": "Cs",
    "CAL": "Ca",
    "BAR": "Ba",
    "CLA": "Cl",
}
# Water, caps and protonation states, as AMBER, CHARMM and GROMACS call them.
_RESIDUES = "SOL WAT TIP TIP3 TIP4 SPC ACE NME HID HIE HIP HSD HSE HSP CYX CYM ASH GLH LYN".split()  # noqa: SIM905
# The charges of four- and five-site water.
_VIRTUAL = ("M", "MW", "EP", "EPW", "LP", "OM")
_ORGANIC = "HCNOPS"
_SELDOM_ORGANIC = ("Cl", "Si", "Se", "Cu")


def guess_elements(
    names: Sequence[str], residues: Sequence[str], residue_ids: Sequence[object]
) -> tuple[list[str], tuple[str, ...]]:
    """Return a symbol for each atom, or "" for a virtual site, and any doubts."""
    sizes = Counter(residue_ids)
    guesses = [
        _guess(name, residue, sizes[residue_id] == 1)
        for name, residue, residue_id in zip(names, residues, residue_ids, strict=True)
    ]
    symbols = [symbol for symbol, _ in guesses]
    notes: tuple[str, ...] = ()
    if unsure := {
        name: symbol for name, (symbol, is_sure) in zip(names, guesses, strict=True) if not is_sure
    }:
        examples = ", ".join(f"{name} as {symbol}" for name, symbol in list(unsure.items())[:5])
        notes += (f"elements are guessed from the atoms' names: {examples}. Use a file that gives them.",)
    if "" in symbols:
        notes += (f"{symbols.count('')} virtual sites are no atoms, and are left out.",)
    return symbols, notes


@lru_cache(maxsize=4096)
def _guess(name: str, residue: str, is_alone: bool) -> tuple[str, bool]:
    letters = re.split("[^A-Za-z]", name.lstrip("0123456789"))[0]
    short, long = (
        start if start in SYMBOLS[1:] else "" for start in (letters[:1].upper(), letters[:2].capitalize())
    )
    if letters in _VIRTUAL and not is_alone and (residue in _RESIDUES or residue == "HOH"):
        return "", True
    if letters == long and long:
        return long, True
    known = gemmi.find_tabulated_residue(residue)
    is_biological = residue in _RESIDUES or (known and (known.is_standard() or known.is_water()))
    if is_biological and (short in tuple(_ORGANIC) or letters[:1] == "D") and letters != "SE":
        return short or "H", True
    if is_alone and letters in _CHARMM_IONS:
        return _CHARMM_IONS[letters], True
    if known and known.is_amino_acid() and short in tuple(_ORGANIC) and long not in _SELDOM_ORGANIC:
        return short, True
    if long and len(letters) <= 2 and (is_alone or letters == residue.rstrip("+-0123456789")):
        return long, True
    if short and long and short != long:
        is_long = len(letters) == 2 and (short not in _ORGANIC or long in _SELDOM_ORGANIC)
        return long if is_long else short, False
    if short or long:
        return short or long, short in tuple(_ORGANIC) or len(letters) == len(short or long)
    if letters[:1] == "D" and letters in NUMBERS:
        return "H", True
    raise StructureError(
        f"atom {excerpt(name)} of residue {excerpt(residue)} has no known element. Give its symbol."
    )
