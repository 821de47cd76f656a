"""The symmetry operations that a CIF lists, or that its space group's name, number and setting stand for."""

import re
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any, NamedTuple

import gemmi
import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.asymmetric_unit import MAX_STRETCH, stretch
from lazygraph.io.formats.cif.block import CifBlock
from lazygraph.io.formats.parsing import excerpt
from lazygraph.structures.frames import Floats

_SHIFT = re.compile(r"(?:^|[-+])(?:\d*\.\d+|\d+(?:/[1-9]\d*)?)(?=[-+]|$)")
# What follows a name: ":2", the S, Z, H and R of ICSD, the O2 of the Pauling File, or words.
_SUFFIX = re.compile(r"(?:: ?(\S+)|\(?(?:o|origin(?: choice)? ?)([12])\)?|([szhr]))$")
_ICSD_ORIGINS = {"s": "1", "z": "2"}
_NUMBER_AFTER_NAME = re.compile(r" (?:\((?:no\.? ?|#)?\d+\)|#\d+)$")
# The axes that a full symbol names before its planes: P 21/n 21/m 21/a, F 41/d -3 2/m, R -3 2/c.
_IMPLIED_AXES = re.compile(r"(?<=[a-z])21?/|4[12]?/(?=[a-z]-?3)|(?<=3)2/|(?<=31)2/")
# A code of International Tables: an origin, then a unique axis and a cell choice, or an order of axes.
_CODE = re.compile(r"([12hr]?)(?:(-?)([abc])([123]?)|((?:-?[abc]){3}))?")
_NAME_TAGS = ("_space_group_name_h-m_alt", "_symmetry_space_group_name_h-m", "_space_group_name_h-m_full")
_HALL_TAGS = ("_space_group_name_hall", "_symmetry_space_group_name_hall")
_NUMBER_TAGS = ("_space_group_it_number", "_symmetry_int_tables_number")
_SWAPS = {"a": "-acb", "b": "c-ba", "c": "ba-c"}


class Setting(NamedTuple):
    """(S, 3, 3) rotations and (S, 3) translations of fractional coordinates."""

    rotations: Floats
    translations: Floats
    name: str = ""  # That of its space group, unless the file itself gives the operations.
    number: int = 0


def listed_triplets(block: CifBlock) -> tuple[str, ...]:
    return tuple(block.texts("_space_group_symop_operation_xyz", "_symmetry_equiv_pos_as_xyz"))


def group_name(block: CifBlock) -> str:
    """Return the space group's name, or else its number, or else its Hall symbol."""
    return block.text(*_NAME_TAGS) or block.text(*_NUMBER_TAGS, "_space_group_name_h-m_ref", *_HALL_TAGS)


def possible_settings(block: CifBlock, cell: Floats) -> tuple[list[Setting], str]:
    """Return what the file may mean, and the error to give if nothing else in it tells which."""
    triplets, name = listed_triplets(block), group_name(block)
    code = block.text("_space_group_it_coordinate_system_code", "_symmetry_space_group_setting")
    # A name settles all but the origin, so a code that means nothing does no harm beside it.
    code = code if name.isdecimal() or _CODE.fullmatch(code.lower()) else ""
    hall = _hall_settings(block.text(*_HALL_TAGS))
    named = hall or _named_settings(name, code)
    if triplets or not name:
        return _listed_settings(block, cell, triplets or ("x,y,z",), named)

    number = "" if hall else block.text(*_NUMBER_TAGS)
    if number.isdecimal() and number != name and not (named and named[0].number == int(number)):
        fault = f"is not number {number}, which the file gives too" if named else "is unknown"
        settings = _best_fits(named + _all_settings(number), cell)
        return settings, f"space group {excerpt(name)} {fault}. Correct its name, or list its operations."
    if not named:
        setting = f" in the setting {excerpt(code)}" if code else ""
        raise StructureError(f"space group {excerpt(name)}{setting} is unknown. List its operations.")
    fitting = _best_fits(named, cell)
    if not fitting:
        raise _contradiction(f"space group {excerpt(name)}", block)
    first = fitting[0]
    origins = [setting for setting in fitting if setting.name == first.name]
    if len(origins) > 1:
        return origins, (
            f"space group {first.name} has two origins, and the file does not say which it uses. "
            f"Name it '{first.name} :1' or '{first.name} :2', or list its operations."
        )
    if name.isdecimal() and not code and first.name != named[0].name:
        return _best_fits(_all_settings(name), cell), (
            f"the cell is not in the standard setting of space group {name}. "
            f"Name the group in full, as in '{first.name}', or list its operations."
        )
    return origins, ""


def _listed_settings(
    block: CifBlock, cell: Floats, triplets: tuple[str, ...], named: list[Setting]
) -> tuple[list[Setting], str]:
    """Return the listed operations and, if they are too few for the group that is named, its settings."""
    listed = Setting(*_matrices(triplets))
    if not _best_fits([listed], cell):
        raise _contradiction("the symmetry operations", block)
    if all(len(triplets) >= len(setting.rotations) for setting in named):
        return [listed], ""
    fitting = _best_fits(named, cell)
    # The operations of a primitive cell lack the centring that the name has.
    needed = fitting[0].rotations if fitting else np.unique(named[0].rotations, axis=0)
    if len(triplets) >= len(needed):
        return [listed], ""
    return [listed, *fitting], (
        f"the {len(triplets)} symmetry operations listed do not make space group "
        f"{excerpt(group_name(block))}. Remove them or, if every atom is listed, name the group 'P 1'."
    )


def _contradiction(symmetry: str, block: CifBlock) -> StructureError:
    lengths, angles = block.cell_parameters()
    return StructureError(
        f"the cell, with lengths {lengths} and angles {angles}, does not fit {symmetry}. "
        "Check the order of those numbers, and the space group's setting."
    )


def _best_fits(settings: list[Setting], cell: Floats) -> list[Setting]:
    """Return the settings whose operations stretch the cell least, unless all stretch it."""
    if all(len(setting.rotations) == 1 for setting in settings):
        return settings
    misfits = [stretch(setting.rotations, cell) for setting in settings]
    limit = min(min(misfits) + 1e-9, MAX_STRETCH)
    return [setting for setting, misfit in zip(settings, misfits, strict=True) if misfit <= limit]


@lru_cache(maxsize=512)
def _hall_settings(symbol: str) -> list[Setting]:
    try:
        return [Setting(*_matrices(_triplets(gemmi.symops_from_hall(symbol))))] if symbol else []
    except RuntimeError:
        return []


def _all_settings(number: str) -> list[Setting]:
    return [_setting(group, "abc") for group in _groups_called(number)]


@lru_cache(maxsize=512)
def _named_settings(name: str, code: str) -> list[Setting]:
    """Return the settings that a space group's name or number, and its code, may stand for."""
    name, code = _NUMBER_AFTER_NAME.sub("", " ".join(name.lower().split())), code.lower()
    suffix = ""
    found = _SUFFIX.search(name)
    if found:
        name, suffix = name[: found.start()].strip(), found[found.lastindex or 0]
    elif name.endswith((" 1", " 2")) and not _groups_called(name):
        name, suffix = name[:-2], name[-1]
    groups = _groups_called(name)
    # To ICSD, an S after a group with a single origin means that the origin is moved.
    if suffix in _ICSD_ORIGINS and not any(group.ext == "1" for group in groups):
        return []
    codes = [_CODE.fullmatch(_ICSD_ORIGINS.get(text, text)) for text in (suffix, code)]
    if not groups or not codes[0] or not codes[1]:
        return []
    origin, sign, axis, choice, axes = (
        first or second or "" for first, second in zip(codes[0].groups(), codes[1].groups(), strict=True)
    )
    if {origin.upper(), groups[0].ext} <= {"1", "2"} or {origin.upper(), groups[0].ext} <= {"H", "R"}:
        groups = [group for group in groups if group.ext == origin.upper()]
    system = groups[0].crystal_system_str() if groups else ""
    if system == "monoclinic" and axis and name.isdecimal():
        groups = [group for group in groups if group.qualifier in (axis, axis + (choice or "1"))]
        return [_setting(group, _SWAPS[axis] if sign else "abc") for group in groups]
    if system == "monoclinic" and axis:
        groups = [group for group in groups if axis in group.qualifier]
    elif name.isdecimal():
        groups = [group for group in groups if group.qualifier in ("", "a", "b", "c", "a1", "b1", "c1")]
    # Only a name that is the standard one leaves the order of the axes to the code.
    is_open = system == "orthorhombic" and axes and not groups[0].qualifier
    if is_open and sorted(axes.replace("-", "")) != list("abc"):
        return []
    return [_setting(group, axes if is_open else "abc") for group in groups]


def _groups_called(name: str) -> list[Any]:
    if name.isdecimal():
        return [group for group in _table() if group.number == int(name)]
    key = re.sub(r"[\s_()]", "", name)
    # A monoclinic group's short name does not say which axis is the unique one.
    groups = [group for group in _table() if _short_monoclinic(group) == key]
    if groups:
        return groups
    if key.count("/") > 1 or "3" in key:
        key = _IMPLIED_AXES.sub("", key)
    found = gemmi.find_spacegroup_by_name(key) or gemmi.find_spacegroup_by_name(name)
    return [group for group in _table() if found and group.hm == found.hm]


def _short_monoclinic(group: Any) -> str | None:
    if not 3 <= group.number <= 15:
        return None
    return "".join(word for word in group.hm.lower().split() if word != "1")


@cache
def _table() -> list[Any]:
    return list(gemmi.spacegroup_table())


def _setting(group: Any, axes: str) -> Setting:
    """Return a group's operations. `axes` gives the new cell vectors in terms of the old: ba-c."""
    rotations, translations = _matrices(_triplets(group.operations()))
    basis = np.zeros((3, 3))
    for row, (sign, axis) in enumerate(re.findall("(-?)([abc])", axes)):
        basis[row, "abc".index(axis)] = -1 if sign else 1
    return Setting(basis @ rotations @ basis.T, translations @ basis.T, group.hm, group.number)


def _triplets(operations: Any) -> tuple[str, ...]:
    return tuple(operation.triplet() for operation in operations)


@lru_cache(maxsize=512)
def _matrices(triplets: tuple[str, ...]) -> tuple[Floats, Floats]:
    try:
        matrices = np.array([_matrix(triplet) for triplet in triplets])
    except RuntimeError as error:
        raise StructureError(f"a symmetry operation cannot be read ({error}). Correct it.") from error
    return matrices[:, :3, :3], matrices[:, :3, 3]


def _matrix(triplet: str) -> Floats:
    try:
        return np.array(gemmi.Op(triplet).float_seitz())
    except RuntimeError:
        # gemmi knows only shifts in 24ths, and a supercell has others.
        parts = "".join(triplet.split()).split(",")
        matrix = np.array(gemmi.Op(",".join(_SHIFT.sub("", part) for part in parts)).float_seitz())
        matrix[:3, 3] = [sum(map(Fraction, _SHIFT.findall(part))) for part in parts]
        return matrix
