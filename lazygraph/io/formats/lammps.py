"""LAMMPS's data files and text dumps, through ASE, which would take type 1 for hydrogen."""

import io
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase.data import atomic_masses
from ase.io.lammpsdata import read_lammps_data
from ase.io.lammpsrun import read_lammps_dump_text

from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import ASK_FOR_ELEMENTS, File, Parse, excerpt, to_float, truncated
from lazygraph.report import Remark
from lazygraph.structures.elements import NUMBERS, SYMBOLS
from lazygraph.structures.frames import Frame
from lazygraph.structures.objects import from_ase

_ATOM_COUNT = re.compile(r"^[ \t]*(\d+)[ \t]+atoms\b", re.MULTILINE)
_BOX = re.compile(r"\d\.?[ \t]+(?:xlo[ \t]+xhi|avec)\b")
_SECTION = re.compile(r"^[ \t]*([A-Z][A-Za-z]+(?:13)?(?: [A-Z][a-z]+)*)[ \t]*(?:#(.*))?\n", re.MULTILINE)
_UNITS = re.compile(r"(?:ITEM: UNITS\s|\bunits =)\s*(\w+)")
# The styles that ASE reads, and the column in which each has the type.
_TYPE_COLUMNS = {"atomic": 1, "charge": 1, "full": 2, "molecular": 2, "bond": 2, "angle": 2}
_STEP = "ITEM: TIMESTEP"
_ATOMS = re.compile(r"^ITEM: ATOMS(.*)\n", re.MULTILINE)
_COUNT = re.compile(r"ITEM: NUMBER OF ATOMS\s+(\d+)\s+ITEM: BOX BOUNDS.*(?: [pfsm]{2}){3}")
# All that may stand before a step.
_PREAMBLE = re.compile(r"\s*(?:ITEM: (?:UNITS|TIME)\s+\S+\s*)*")
_DEUTERIUM = 2.014


class _AtomType(NamedTuple):
    """What a file says of some of its atoms. Any of these may be empty."""

    type: str
    name: str
    mass: str


def recognize(text: str) -> str | None:
    """Return the format of a file that starts with `text`, as neither has a usual extension."""
    if "ITEM: NUMBER OF ATOMS" in text or text.lstrip().startswith("ITEM: "):
        return "lammps-dump-text"
    return "lammps-data" if _ATOM_COUNT.search(text) and _BOX.search(text) else None


def split_data(file: File, elements: Mapping[int, int]) -> Iterator[Parse]:
    text = file.read_text()
    if text.strip():
        yield partial(_parse_data, text, elements)


def _parse_data(text: str, elements: Mapping[int, int]) -> Frame:
    title, _, text = text.partition("\n")
    header, *parts = _SECTION.split(text + "\n")
    comments = dict(zip(parts[::3], parts[1::3], strict=True))
    bodies = dict(zip(parts[::3], parts[2::3], strict=True))
    atoms = [words for words, _ in _rows(bodies.get("Atoms", ""))]
    if not recognize(header) or not atoms:
        raise StructureError(
            "a LAMMPS data file needs a count of atoms, a box and an Atoms section. Add them."
        )
    count = int(_ATOM_COUNT.findall(header)[0])
    if len(atoms) != count:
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
    units = _unit_style(title)
    types = sorted({words[column] for words in atoms})
    kinds = [_AtomType(kind, labels.get(kind) or names.get(kind, ""), masses.get(kind, "")) for kind in types]
    by_type = {int(kind.type): number for kind, number in _find_elements(kinds, elements, units).items()}

    # ASE mixes up the atoms' labels when it sorts them, so it gets only numbers.
    bodies["Atoms"] = "".join(" ".join(words) + "\n" for words in atoms)
    bodies["Masses"] = "".join(f"{kind} {mass}\n" for kind, mass in masses.items())
    sections = "".join(
        f"{name}\n\n{bodies[name]}\n" for name in ("Masses", "Atoms", "Velocities") if name in bodies
    )
    read = read_lammps_data(io.StringIO(f"\n{header}{sections}"), by_type, units=units, atom_style=style)
    read.info.clear()
    return _to_frame(read, units)


def _rows(body: str) -> list[tuple[list[str], str]]:
    """Return the words and the comment of each line."""
    lines = (line.partition("#") for line in body.split("\n"))
    return [(text.split(), comment.strip()) for text, _, comment in lines if text.strip()]


def _atom_style(comment: str, atoms: list[list[str]]) -> str:
    """Return the style that the comment after `Atoms` names, or else the one that the columns show."""
    stated = re.split(r"[\s/]", comment.strip())[0]
    if stated in _TYPE_COLUMNS:
        return stated
    # Three image flags may follow. Of the styles with six columns, only one has no integer in the third.
    width = len(atoms[0])
    if width > 7:
        width -= 3
    if len(comment.split()) != 1:  # One word is the name of a style, and several are a remark.
        if width == 5:
            return "atomic"
        if width == 6 and any(re.match(r"[-+]|\d*\.", words[2]) for words in atoms):
            return "charge"
        if width == 7 and not any("." in words[2] for words in atoms):
            return "full"
    raise StructureError(
        f"the atom style is {excerpt(stated) if stated else 'not stated'}. "
        f'Write one of {", ".join(_TYPE_COLUMNS)}, and name it as in "Atoms # charge".'
    )


def split_dump(file: File, elements: Mapping[int, int]) -> Iterator[Parse]:
    sections = file.sections(_STEP, lambda line: line.startswith(_STEP))
    preamble, _ = next(sections)
    _check_preamble(preamble)
    units = _unit_style(preamble)  # Only the first step states them.
    for text, _ in sections:
        step, count, columns = excerpt(text.partition("ITEM")[0]), _COUNT.search(text), _ATOMS.search(text)
        if not count or not columns:
            raise truncated(f"step {step} lacks its number of atoms, its box with boundaries, or its columns")
        rows, mark, rest = text[columns.end() :].partition("ITEM:")
        rows = rows.strip()
        listed = rows.count("\n") + 1 if rows else 0
        if listed != int(count[1]):
            raise truncated(f"step {step} does not list as many atoms as it declares")
        _check_preamble(mark + rest)
        yield partial(_parse_dump, text[: columns.start()], columns[1].split(), rows, units, elements)


def _check_preamble(text: str) -> None:
    if not _PREAMBLE.fullmatch(text):
        raise StructureError(f"{excerpt(text)} stands where a line {_STEP} should begin a step. Correct it.")


def _parse_dump(header: str, columns: list[str], rows: str, units: str, elements: Mapping[int, int]) -> Frame:
    if not "".join(columns).isprintable():
        raise StructureError(f"the columns {columns} hold a control character. Remove it.")
    table = [line.split() for line in rows.split("\n")]
    odd = next((words for words in table if len(words) != len(columns)), None)
    if odd:
        raise StructureError(
            f"the line {excerpt(' '.join(odd))} lacks or exceeds the columns {columns}. Correct it."
        )
    cells = dict(zip(columns, zip(*table, strict=True), strict=False))
    blanks = ("",) * len(table)
    types = cells.get("type", ("1",) * len(table) if len(elements) == 1 else blanks)
    labels = cells.pop("typelabel", types)
    names = tuple(map(str.capitalize, cells["element"])) if "element" in cells else labels
    # Unless `dump_modify element` names them, LAMMPS writes C for every type.
    if "element" in cells and set(names) == {"C"}:
        names = labels
    kinds = list(map(_AtomType, types, names, cells.get("mass", blanks)))
    numbers = _find_elements(sorted(set(kinds)), elements, units)
    if not all(map(str.isdecimal, types)):
        cells.pop("type", None)
    cells["element"] = tuple(SYMBOLS[numbers[kind]] for kind in kinds)
    body = "\n".join(map(" ".join, zip(*cells.values(), strict=True)))
    text = f"{_STEP}\n{header}ITEM: ATOMS {' '.join(cells)}\n{body}\n"
    atoms = read_lammps_dump_text(io.StringIO(text), units=units)
    atoms.info["timestep"] = int(header.split()[0])  # ASE 3.23 drops it.
    return _to_frame(atoms, units)


def _unit_style(text: str) -> str:
    found = _UNITS.search(text)
    units = found[1] if found else "metal"
    if units == "lj":
        raise StructureError("its units are lj, which give no lengths in Å. Write it in metal or real units.")
    return units


def _to_frame(atoms: Any, units: str) -> Frame:
    frame = from_ase(atoms)
    # Beside forces ASE puts an energy of 0, which no dump holds.
    frame.properties.pop("energy", None)
    if units != "metal" and "forces" in frame.atom_properties:
        frame.converted += (Remark("forces", f"converted from LAMMPS's {units} units to eV/Å."),)
    return frame


def _find_elements(kinds: list[_AtomType], elements: Mapping[int, int], units: str) -> dict[_AtomType, int]:
    """Return the atomic number of each kind, on which its name, its mass and `elements` must agree."""
    # Potentials that ignore the masses are often given 1 for all.
    has_masses = units not in ("si", "cgs", "micro", "nano") and any(
        to_float(kind.mass) != 1 for kind in kinds if kind.mass
    )
    numbers = {}
    for kind in kinds:
        named = NUMBERS.get(re.split("[^A-Za-z]", kind.name)[0], 0)
        weighed = _element_of_mass(to_float(kind.mass)) if has_masses and kind.mass else 0
        given = elements.get(int(kind.type), 0) if kind.type.isdecimal() else 0
        # A force field's Ho may be a hydroxyl's hydrogen.
        if named and weighed and SYMBOLS[named][0] == SYMBOLS[weighed][0]:
            named = weighed
        found = {"its name": named, "its mass": weighed, "elements=": given}
        claims = [f"{SYMBOLS[number]} by {source}" for source, number in found.items() if number]
        atoms = f"atom type {excerpt(kind.type)}" if kind.type else "an atom without a column `type`"
        if not claims:
            raise StructureError(f"no name or mass tells which element {atoms} is. {ASK_FOR_ELEMENTS}")
        if len(set(found.values()) - {0}) > 1:
            raise StructureError(f"{atoms} is {' but '.join(claims)}. Correct the one that is wrong.")
        numbers[kind] = named or weighed or given
    return numbers


def _element_of_mass(mass: float) -> int:
    """Return the one element that fits the digits given, or else 0."""
    if abs(mass - _DEUTERIUM) < 0.005:
        return 1
    rounding = next((0.5 / 10**digits for digits in (0, 1) if mass == round(mass, digits)), 0)
    # Tables of masses differ by up to 5 parts in 10,000. The CH2 of a united-atom model is 14 from nitrogen.
    fitting = np.flatnonzero(np.abs(atomic_masses[1:] - mass) <= max(rounding, 5e-4 * mass, 0.005))
    return int(fitting[0]) + 1 if len(fitting) == 1 else 0
