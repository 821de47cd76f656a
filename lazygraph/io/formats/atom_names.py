"""Elements from the names that force fields give atoms, for files that have nothing better."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import gemmi

from lazygraph.errors import StructureError
from lazygraph.io.formats.text import excerpt
from lazygraph.structures.elements import SYMBOLS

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
_ORGANIC = ("H", "C", "N", "O", "P", "S")
_SELDOM_ORGANIC = ("Cl", "Si", "Se", "Cu")
# No force field gives these names to carbon, boron, fluorine or sulfur.
_PLAIN_NAMES = ("CL", "BR", "FE", "SI")


def elements_of_names(
    names: Sequence[str], residues: Sequence[str], residue_ids: Sequence[object]
) -> tuple[list[str], tuple[str, ...]]:
    """Return a symbol for each atom, or "" for a virtual site, and a note that counts those."""
    sizes = Counter(residue_ids)
    symbols = [
        _element(name, residue, sizes[residue_id] == 1)
        for name, residue, residue_id in zip(names, residues, residue_ids, strict=True)
    ]
    if "" in symbols:
        return symbols, (f"{symbols.count('')} virtual sites are no atoms, and are left out.",)
    return symbols, ()


@lru_cache(maxsize=4096)
def _element(name: str, residue: str, is_alone: bool) -> str:
    letters = re.split("[^A-Za-z]", name.lstrip("0123456789"))[0]
    short, long = (
        start if start in SYMBOLS[1:] else "" for start in (letters[:1].upper(), letters[:2].capitalize())
    )
    if letters in _VIRTUAL and not is_alone and (residue in _RESIDUES or residue == "HOH"):
        return ""
    if letters == long and long:
        return long
    known = gemmi.find_tabulated_residue(residue)
    is_biological = residue in _RESIDUES or (known and (known.is_standard() or known.is_water()))
    if is_biological and (short in _ORGANIC or letters[:1] == "D") and letters != "SE":
        return short or "H"
    if is_alone and letters in _CHARMM_IONS:
        return _CHARMM_IONS[letters]
    if known and known.is_amino_acid() and short in _ORGANIC and long not in _SELDOM_ORGANIC:
        return short
    if long and len(letters) <= 2 and (is_alone or letters == residue.rstrip("+-0123456789")):
        return long
    if letters in _PLAIN_NAMES:
        return long
    if short and (long == short or (short in _ORGANIC and not long)):
        return short
    if long and not short and len(letters) == 2:
        return long
    if letters == "D":
        return "H"
    fault = f"may be {short} or {long}" if short and long else "has no known element"
    raise StructureError(
        f"atom {excerpt(name)} of residue {excerpt(residue)} {fault}. "
        "Spell its element as in 'Ca1' or 'C1', or use a PDB file with a column of elements."
    )
