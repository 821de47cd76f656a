"""The elements, and mixed sites: those that several elements share, or that are partly empty.

The atom properties `occupant_0`, `occupant_1` and so on list a mixed site's occupants, largest share first. A
row is an atomic number and its occupancy, or NaN where a site has no such occupant. A site without any is a
whole atom, so joining ordered structures to mixed ones, and padding with zeros, need no special case.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from lazygraph.errors import StructureError
from lazygraph.structures.ragged import Integers

# Indexed by atomic number. X is ASE's placeholder atom.
SYMBOLS = """
    X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
    Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu
    Hf Ta W Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr
    Rf Db Sg Bh Hs Mt Ds Rg Cn Nh Fl Mc Lv Ts Og
""".split()

# Deuterium and tritium have symbols of their own in neutron structures.
NUMBERS = {symbol: number for number, symbol in enumerate(SYMBOLS)} | {"D": 1, "T": 1}

Values = TypeVar("Values")

_PREFIX = "occupant_"
MAIN_OCCUPANT = f"{_PREFIX}0"
# Occupancies are rounded: three thirds may add up to 0.999.
SHARE_ROUNDING = 1.5e-3
FULL_SHARE = 1 - SHARE_ROUNDING
# Rows of a file that come this close, in Å, share a site.
SAME_SITE = 0.05


def atomic_numbers(symbols: Iterable[str]) -> Integers:
    """Return the atomic number of each symbol, whatever its case."""
    try:
        return np.array([NUMBERS.get(symbol) or NUMBERS[symbol.capitalize()] for symbol in symbols], np.int64)
    except KeyError as error:
        raise StructureError(f"{error} is not an element. Give each atom its element's symbol.") from None


class HasSites(Protocol):
    """What a `Structures` and a `Graph` have in common."""

    numbers: Tensor
    ptr: Tensor
    atom_properties: dict[str, Tensor]

    @property
    def ids(self) -> Sequence[str]: ...


def symbol_of(number: int) -> str:
    """Return an element's symbol, or the number itself if it is no element's."""
    return SYMBOLS[number] if 0 <= number < len(SYMBOLS) else str(number)


def describe_shares(shares: Mapping[str, float]) -> str:
    """Return, say, "50% Fe and 50% Mg"."""
    return " and ".join(f"{100 * share:.4g}% {symbol}" for symbol, share in shares.items())


def occupant_name(rank: int) -> str:
    return f"{_PREFIX}{rank}"


def is_occupant(name: str) -> bool:
    return name.startswith(_PREFIX) and name[len(_PREFIX) :].isdigit()


def occupant_columns(atom_properties: Mapping[str, Values]) -> dict[str, Values]:
    """Return those of the atom properties that describe the sites, and are no labels."""
    if MAIN_OCCUPANT not in atom_properties:
        return {}
    return {name: values for name, values in atom_properties.items() if is_occupant(name)}


def occupants(sites: HasSites) -> tuple[Tensor, Tensor]:
    """Return each site's (N, K) elements and shares. A spare place repeats its element, with no share.

    There must be occupant columns.
    """
    numbers = sites.numbers.unsqueeze(1)
    elements, shares = _stacked_columns(sites).nan_to_num(0).unbind(2)
    elements = torch.where(shares > 0, elements.long(), numbers)
    is_whole = (shares == 0).all(1, keepdim=True)
    return elements, torch.cat([shares[:, :1] + is_whole, shares[:, 1:]], 1)


def weighted_rows(table: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """Return for each site the sum of its (N, K) `rows` of `table`, each times its share."""
    terms = zip(rows.unbind(1), shares.to(table.dtype).unsqueeze(2).unbind(1), strict=True)
    first, *others = [table.index_select(0, row) * share for row, share in terms]
    return sum(others, first)


def is_mixed(sites: HasSites) -> Tensor:
    """Return (N,) bool, true for a mixed site. There must be occupant columns."""
    return (_stacked_columns(sites)[:, :, 1] > 0).any(1)


def has_mixed_site(sites: HasSites) -> bool:
    return MAIN_OCCUPANT in sites.atom_properties and bool(is_mixed(sites).any())


def structure_of_atom(sites: HasSites, atom: int) -> int:
    """Return the index of the structure that holds the atom."""
    return int((sites.ptr <= atom).sum()) - 1


def refuse_mixed(sites: HasSites, consumer: str, remedy: str = "leave the structure out") -> None:
    """Raise unless each site has one whole atom, as `consumer` needs."""
    if not has_mixed_site(sites):
        return
    atom = int(is_mixed(sites).nonzero()[0])
    owner = structure_of_atom(sites, atom)
    listed = _stacked_columns(sites)[atom].tolist()
    shares = describe_shares({symbol_of(int(number)): share for number, share in listed if share > 0})
    raise StructureError(
        f"Structure {sites.ids[owner]}: site {atom - int(sites.ptr[owner])} is {shares}, "
        f'but {consumer} needs one element on each site. Load it with disorder="majority", or {remedy}.',
        index=owner,
    )


def _stacked_columns(sites: HasSites) -> Tensor:
    """Return the (N, K, 2) occupant columns."""
    columns = occupant_columns(sites.atom_properties)
    for name, values in columns.items():
        if values.shape[1:] != (2,):
            raise StructureError(
                f"The atom property {name!r} has rows of shape {tuple(values.shape[1:])}, but that name is "
                "kept for an atomic number and its occupancy. Rename the property."
            )
    return torch.stack(list(columns.values()), 1)
