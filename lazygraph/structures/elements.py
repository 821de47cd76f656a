"""The symbols of the elements, so that naming one needs no chemistry library."""

from collections.abc import Iterable

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.structures.ragged import Integers

# Indexed by atomic number. X is ASE's placeholder atom.
SYMBOLS = """
    X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
    Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu
    Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr
    Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
""".split()  # noqa: SIM905

# Deuterium and tritium have symbols of their own in neutron structures.
NUMBERS = {symbol: number for number, symbol in enumerate(SYMBOLS)} | {"D": 1, "T": 1}


def atomic_numbers(symbols: Iterable[str]) -> Integers:
    """Return the atomic number of each symbol, whatever its case."""
    try:
        return np.array([NUMBERS.get(symbol) or NUMBERS[symbol.capitalize()] for symbol in symbols], np.int64)
    except KeyError as error:
        raise StructureError(f"{error} is not an element. Give each atom its element's symbol.") from None
