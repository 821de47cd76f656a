"""LAMMPS's data files and text dumps, through ASE, which would take type 1 for hydrogen."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from ase.data import atomic_masses
from ase.io.lammpsdata import read_lammps_data
from ase.io.lammpsrun import read_lammps_dump_text

from lazygraph.convert.frames import Frame
from lazygraph.convert.toolkits import from_ase
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse
from lazygraph.io.formats.text import excerpt, to_float, truncated
from lazygraph.report import Remark
from lazygraph.structures.elements import NUMBERS, SYMBOLS

_ATOM_COUNT = re.compile(r"^[ \t]*(\d+)[ \t]+atoms\b", re.MULTILINE)
_BOX = re.compile(r"\d\.?[ \t]+(?:xlo[ \t]+xhi|avec)\b")
_SECTION = re.compile(r"^[ \t]*([A-Z][A-Za-z]+(?:13)?(?: [A-Z][a-z]+)*)[ \t]*(?:#(.*))?\n", re.MULTILINE)
_UNITS = re.compile(r"(?:ITEM: UNITS\s|\bunits =)\s*(\w+)")
# The styles that ASE reads, and the column in which each has the type.
_TYPE_COLUMNS = {"atomic": 1, "charge": 1, "full": 2, "molecular": 2, "bond": 2, "angle": 2}
_STEP = "ITEM: TIMESTEP"
_ATOMS = re.compile(r"^ITEM: ATOMS(.*)\n", re.MULTILINE)
_NAME_TYPES = "Add a Masses section or Atom Type Labels to a data file, or the column `element` to a dump."


def recognize(text: str) -> str | None:
    """Return the format of a file that starts with `text`, as neither has a usual extension."""
    if text.lstrip().startswith("ITEM: "):
        return "lammps-dump-text"
    return "lammps-data" if _ATOM_COUNT.search(text) and _BOX.search(text) else None


def split_data(file: File) -> Iterator[Parse]:
    if (text := file.read_text()).strip():
        yield partial(_parse_data, text)


def _parse_data(text: str) -> Frame:
    title, _, text = text.partition("\n")
    header, *parts = _SECTION.split(text + "\n")
    comments = dict(zip(parts[::3], parts[1::3], strict=True))
    bodies = dict(zip(parts[::3], parts[2::3], strict=True))
    if not recognize(header) or not (atoms := [words for words, _ in _rows(bodies.get("Atoms", ""))]):
        raise StructureError(
            "a LAMMPS data file needs a count of atoms, a box and an Atoms section. Add them."
        )
    if len(atoms) != (count := int(_ATOM_COUNT.findall(header)[0])):
        raise StructureError(
            f"{count} atoms are declared, but {len(atoms)} are listed. Check that it is whole."
        )

    labels = {words[0]: words[1] for words, _ in _rows(bodies.pop("Atom Type Labels", ""))}
    type_of = {label: kind for kind, label in labels.items()}
    masses, names = {}, {}
    for (kind, mass, *_), comment in _rows(bodies.get("Masses", "")):
        masses[type_of.get(kind, kind)], names[type_of.get(kind, kind)] = mass, comment
    style = _atom_style(comments["Atoms"] or "", atoms)
    column = _TYPE_COLUMNS[style]
    for words in atoms:
        words[column] = type_of.get(words[column], words[column])
    units = _units(title)
    numbers, notes = _elements({words[column] for words in atoms}, masses, names | labels, units)

    # ASE mixes up the atoms' labels when it sorts them, so it gets only numbers.
    bodies["Atoms"] = "".join(" ".join(words) + "\n" for words in atoms)
    bodies["Masses"] = "".join(f"{kind} {mass}\n" for kind, mass in masses.items())
    sections = "".join(
        f"{name}\n\n{bodies[name]}\n" for name in ("Masses", "Atoms", "Velocities") if name in bodies
    )
    by_type = {int(kind): number for kind, number in numbers.items()}
    read = read_lammps_data(io.StringIO(f"\n{header}{sections}"), by_type, units=units, atom_style=style)
    read.info.clear()
    return _frame(read, notes, units)


def _rows(body: str) -> list[tuple[list[str], str]]:
    """Return the words and the comment of each line."""
    lines = (line.partition("#") for line in body.split("\n"))
    return [(words, comment.strip()) for text, _, comment in lines if (words := text.split())]


def _atom_style(comment: str, atoms: list[list[str]]) -> str:
    stated = re.split(r"[\s/]", comment.strip())[0]
    if stated in _TYPE_COLUMNS:
        return stated
    # Three image flags may follow. Of the styles with six columns, only one has no integer in the third.
    width = len(atoms[0]) - 3 * (len(atoms[0]) > 7)
    is_charge = width == 6 and any(re.match(r"[-+]|\d*\.", words[2]) for words in atoms)
    is_full = width == 7 and not any("." in words[2] for words in atoms)
    # One word is the name of a style, and several are a remark.
    if len(comment.split()) != 1 and (width == 5 or is_charge or is_full):
        return "atomic" if width == 5 else "charge" if is_charge else "full"
    raise StructureError(
        f"the atom style is {excerpt(stated) if stated else 'not stated'}. "
        f'Write one of {", ".join(_TYPE_COLUMNS)}, and name it as in "Atoms # charge".'
    )


def split_dump(file: File) -> Iterator[Parse]:
    sections = file.sections(_STEP, lambda line: line.startswith(_STEP))
    # Only the first frame states the units.
    units = _units(next(sections)[0])
    for text, _ in sections:
        count, columns = re.search(r"ITEM: NUMBER OF ATOMS\s+(\d+)", text), _ATOMS.search(text)
        rows = text[columns.end() :].partition("ITEM:")[0].strip() if columns else ""
        if not count or not columns or rows.count("\n") + bool(rows) != int(count[1]):
            raise truncated(
                f"step {excerpt(text.partition('ITEM')[0])} does not list as many atoms as it declares"
            )
        yield partial(_parse_dump, text[: columns.start()], columns[1].split(), rows, units)


def _parse_dump(header: str, columns: list[str], rows: str, units: str) -> Frame:
    if not "".join(columns).isprintable():
        raise StructureError(f"the columns {columns} hold a control character. Remove it.")
    table = [line.split() for line in rows.split("\n")]
    if odd := next((words for words in table if len(words) != len(columns)), None):
        raise StructureError(
            f"the line {excerpt(' '.join(odd))} lacks or exceeds the columns {columns}. Correct it."
        )
    cells = dict(zip(columns, zip(*table, strict=True), strict=False))
    types = cells.get("type", ())
    names = cells.pop("element", ()) or cells.pop("typelabel", ()) or types
    notes: tuple[str, ...] = ()
    # Unless `dump_modify element` names them, LAMMPS writes C for every type.
    if set(names) == {"C"} and len(set(types)) > 1:
        notes = (
            "every atom type is called C, which is LAMMPS's default. Name them with dump_modify element.",
        )
    kinds = list(zip(names or [""] * len(table), cells.get("mass", [""] * len(table)), strict=True))
    keys = {
        kind: kind[0] if len(set(kinds)) == len(set(names)) else " ".join(kind).strip() for kind in set(kinds)
    }
    numbers, doubts = _elements(
        set(keys.values()),
        {key: mass for (_, mass), key in keys.items() if mass},
        {key: name.capitalize() if "element" in columns else name for (name, _), key in keys.items()},
        units,
    )
    cells = {name: values for name, values in cells.items() if name != "typelabel"}
    if not all(map(str.isdecimal, types)):
        del cells["type"]
    cells["element"] = tuple(SYMBOLS[numbers[keys[kind]]] for kind in kinds)
    body = "\n".join(map(" ".join, zip(*cells.values(), strict=True)))
    text = f"{_STEP}\n{header}ITEM: ATOMS {' '.join(cells)}\n{body}\n"
    return _frame(read_lammps_dump_text(io.StringIO(text), units=units), doubts or notes, units)


def from_binary_dump(atoms: Any) -> Frame:
    if "type" not in atoms.arrays or (atoms.arrays["type"] == atoms.numbers).all():
        raise StructureError("a binary dump names no elements. Write a text dump with the column `element`.")
    return _frame(
        atoms, ("elements are guessed from the masses. Write a text dump that names them.",), "metal"
    )


def _units(text: str) -> str:
    units = found[1] if (found := _UNITS.search(text)) else "metal"
    if units == "lj":
        raise StructureError("its units are lj, which give no lengths in Å. Write it in metal or real units.")
    return units


def _frame(atoms: Any, notes: tuple[str, ...], units: str) -> Frame:
    frame = from_ase(atoms)
    # Beside forces ASE puts an energy of 0, which no dump holds.
    frame.properties.pop("energy", None)
    frame.notes += notes
    if units != "metal" and "forces" in frame.atom_properties:
        frame.converted += (Remark("forces", f"converted from LAMMPS's {units} units to eV/Å."),)
    return frame


def _elements(
    types: set[str], masses: dict[str, str], names: dict[str, str], units: str
) -> tuple[dict[str, int], tuple[str, ...]]:
    """Return each type's atomic number, from its mass or its name, and any doubts."""
    # Potentials that ignore the masses are often given 1 for all.
    if units in ("si", "cgs", "micro", "nano") or all(to_float(mass) == 1 for mass in masses.values()):
        masses = {}
    numbers, unsure = {}, []
    for kind in sorted(types):
        named = NUMBERS.get(re.split("[^A-Za-z]", names.get(kind, ""))[0], 0)
        nearest, is_sure = _element_of_mass(masses[kind]) if kind in masses else (0, False)
        # A force field's Ho may be a hydroxyl's hydrogen, so a mass that fits another element wins.
        numbers[kind] = nearest if is_sure or not named else named
        if not numbers[kind]:
            what = (
                f"a mass of {masses[kind]}, which is no element's" if kind in masses else "no element or mass"
            )
            raise StructureError(f"atom type {kind} has {what}. {_NAME_TYPES}")
        if not (is_sure or named) or (named and SYMBOLS[named][0] != SYMBOLS[numbers[kind]][0]):
            unsure.append(f"{masses[kind]} as {SYMBOLS[nearest]}")
    if not unsure:
        return numbers, ()
    return numbers, (f"elements are guessed from masses: {', '.join(unsure)}. Give each type its element's.",)


def _element_of_mass(text: str) -> tuple[int, bool]:
    """Return the nearest element, or 0, and whether it alone fits the digits given."""
    mass = to_float(text)
    offsets = np.abs(atomic_masses[1:] - mass)
    rounding = next((0.5 / 10**digits for digits in (0, 1) if mass == round(mass, digits)), 0)
    # Tables of masses differ by up to 5 parts in 10,000. The CH2 of a united-atom model is 14 from nitrogen.
    fitting = offsets <= max(rounding, 5e-4 * mass, 0.005)
    nearest = int(offsets.argmin()) + 1
    is_isotope = abs(mass - 2.014) < 0.005
    return (1, True) if is_isotope else (nearest * bool(offsets.min() < 0.5), int(fitting.sum()) == 1)
