"""VASP's files: POSCAR, CONTCAR, XDATCAR, OUTCAR and vasprun.xml.

A run gives a structure for each ionic step that was computed and converged. ASE's readers refuse a whole run
for one odd step, and do not tell whether a step converged.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, pairwise, takewhile
from math import inf
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import (
    File,
    LeftOutError,
    Parse,
    Parsed,
    excerpt,
    is_number,
    split_compression,
    to_float,
    to_floats,
    truncated,
)
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM, VASP_STRESS, as_tensor
from lazygraph.structures.elements import NUMBERS, atomic_numbers
from lazygraph.structures.frames import PERIODIC, Floats, Frame
from lazygraph.structures.ragged import Integers

_SPECIES_LINE = 5
# The first words of what VASP itself writes after the atoms.
_BLOCKS = ("lattice", "cartesian", "direct", "augmentation")
_COMMENT = re.compile("[#!].*")
# In fixed columns a minus sign can take the place of the space.
_TOUCHING = re.compile(r"-(?<=\d-)(?=\d*\.)")
_NUMERAL = r"[ \t]*[-+]?[\d.]\S*"
_REMARK = r"[ \t]*(?:[#!].*)?\n"
# A scale, three vectors, and species or counts. The velocities of a CONTCAR never look so.
_HEADER = re.compile(
    rf"\n{_NUMERAL}{_REMARK}(?:{_NUMERAL}(?:[ \t]{_NUMERAL}){{2}}{_REMARK}){{3}}"
    rf"(?=[ \t]*[A-Za-z]|(?:[ \t]*[1-9]\d*\b)+{_REMARK}[ \t]*[A-Za-z])"
)
# Until VASP 5.2 a blank line stood where "Direct configuration=" does.
_MARK = re.compile(r"\s*(?:$|direct\b|cartesian\b)", re.IGNORECASE)
_ROW = re.compile(r"\s*[-+]?[\d.]\S*\s*[-+\s][\d.]")
_SHORTEST_HEADER, _LONGEST_HEADER = 6, 1000

# VASP's default, in eV. With EDIFF = 0 every step takes NELM iterations, and is judged by this.
_DEFAULT_EDIFF = 1e-4
_POTENTIAL = re.compile(r"\s*(?:(?:PAW|US|NC)\S*\s+)?([A-Z][a-z]?)(?![A-Za-z])")

# With two spaces, this ends an ionic step. The electronic iterations write it with one.
_ENERGY = "energy  without entropy"
_FORCES = "TOTAL-FORCE"
_CELL = "direct lattice vectors"
_MOMENTS = ("magnetization (x)", "magnetization (y)", "magnetization (z)")
_LAST_COLUMN = slice(-1, None)
_PREDICTION = re.compile(r"ML FORCE on cell|TOTAL-FORCE \(eV/Angst\) \(ML\)|ML FREE ENERGIE")
# An OUTCAR lists xx, yy, zz, xy, yz, zx.
_TO_VOIGT = [0, 1, 2, 4, 5, 3]

# The rows of eigenvalues and of densities of states, which can be most of a vasprun.xml.
_TABLE_ROW = re.compile(r"<r>[^<]*</r>\s*")


def split_poscar(file: File) -> Iterator[Parse]:
    text = file.read_text()
    if "Direct configuration=" in text.partition("\n")[2]:
        yield from split_xdatcar(file)
        return
    titles = [text.rfind("\n", 0, header.start()) + 1 for header in _HEADER.finditer(text)]
    for start, end in pairwise([0, *titles, len(text)]):
        if text[start:end].strip():
            yield partial(_parse_poscar, text[start:end])


def split_xdatcar(file: File) -> Iterator[Parse]:
    """Yield a call for each frame. It is a POSCAR, whose header is repeated only if the cell changes."""
    header, count = "", 0
    above: list[str] = []
    with file.text() as stream:
        for line in stream:
            is_first_row = above and _MARK.match(above[-1]) and _ROW.match(line)
            follows_text = is_first_row and "".join(above[:-1]).strip()
            if follows_text and len(above) > _SHORTEST_HEADER:
                header = _from_title(above[:-1])
                count = sum(_species_and_counts(_poscar_rows(header))[1])
            elif follows_text or not is_first_row or not header:
                above.append(line)
                if len(above) > _LONGEST_HEADER:
                    break
                continue
            rows = [line, *islice(stream, max(0, count - 1))]
            if len(rows) < count:
                raise truncated(f"the last frame has {len(rows)} of its {count} atoms")
            yield partial(_parse_poscar, header + (above[-1].strip() or "Direct") + "\n" + "".join(rows))
            above = []
    rest = "".join(above)
    if rest.strip() or len(above) > _LONGEST_HEADER:
        raise truncated(f"no frame follows {excerpt(rest)}")


def _from_title(lines: list[str]) -> str:
    """Return a header without the blank lines that part restarted runs. The title may be blank too."""
    first = next(at for at, line in enumerate(lines) if line.strip())
    is_scale = first > 0 and first + 1 < len(lines) and _ROW.match(lines[first + 1])
    return "".join(lines[first - 1 :] if is_scale else lines[first:])


def _split_words(line: str) -> list[str]:
    return _TOUCHING.sub(" -", line).split()


def _poscar_rows(text: str) -> list[list[str]]:
    return [line.split() for line in _TOUCHING.sub(" -", _COMMENT.sub("", text)).rstrip().split("\n")]


def _parse_poscar(text: str) -> Frame:
    title = text.partition("\n")[0]
    rows = _poscar_rows(text)
    if len(rows) < _SPECIES_LINE + 3:
        raise truncated(f"there are {len(rows)} lines, too few for a POSCAR")
    lattice = _triples(rows, 2, 3)
    scale = _scale(rows[1], lattice)
    species, counts, start = _species_and_counts(rows)
    if _first_character(rows, start) == "s":  # Selective dynamics
        start += 1
    is_cartesian = _first_character(rows, start) in ("c", "k")
    start, end = start + 1, start + 1 + sum(counts)
    if len(rows) < end:
        raise truncated(f"{sum(counts)} atoms are declared, but {max(0, len(rows) - start)} are listed")
    if len(rows) > end and len(rows[end]) >= 3 and all(map(is_number, rows[end][:3])):
        raise StructureError(f"more atoms are listed than the {sum(counts)} declared. Correct the counts.")

    cell, coordinates = lattice * scale, _triples(rows, start, sum(counts))
    positions = coordinates * scale if is_cartesian else coordinates @ cell
    _check_rest(rows[end:])
    notes: tuple[str, ...] = ()
    if species:
        numbers = atomic_numbers(map(_symbol, species)).repeat(counts)
    # VASP 4 has no line of species. A row of six ends with its constraints, where F is not fluorine.
    elif all(len(row) in (4, 7) and _symbol(row[-1]) in NUMBERS for row in rows[start:end]):
        numbers = atomic_numbers(_symbol(row[-1]) for row in rows[start:end])
    else:
        numbers = _numbers_from_title(title, counts)
        notes += (f"there is no line of species, so they are taken from the title, {excerpt(title)}.",)
    if "X" in species:
        raise StructureError("the species X is no element. VASP cuts Xe to X. Write the symbol in full.")
    return Frame(numbers, positions, cell, PERIODIC, notes=notes)


def _check_rest(rows: list[list[str]]) -> None:
    """Refuse a title and a scale, or species and counts, after the atoms."""
    for words, numbers in pairwise(rows):
        is_text = words and words[0][0].isalpha() and words[0].lower() not in _BLOCKS
        is_scale = len(numbers) == 1 and is_number(numbers[0])
        if is_text and numbers and (is_scale or all(map(str.isdecimal, numbers))):
            raise StructureError(
                f"another structure seems to begin at {excerpt(' '.join(words))}, but it cannot be read. "
                "Give it a file of its own, or remove it."
            )


def _triples(rows: list[list[str]], start: int, count: int) -> Floats:
    triples = [row[:3] for row in rows[start : start + count]]
    for line, triple in enumerate(triples, start + 1):
        if len(triple) < 3:
            raise StructureError(f"line {line} is {excerpt(' '.join(triple))}. Give it three numbers.")
    return to_floats(triples).reshape(count, 3)


def _scale(words: list[str], lattice: Floats) -> Floats:
    """Return one factor, or one for each Cartesian axis. A negative one stands for the volume."""
    factors = to_floats(list(takewhile(is_number, words)))
    if len(factors) == 1 and factors[0] < 0 and np.linalg.det(lattice) != 0:
        return np.cbrt(-factors / abs(np.linalg.det(lattice)))
    if len(factors) not in (1, 3) or (factors <= 0).any():
        raise StructureError(
            f"line 2 is {excerpt(' '.join(words))}. Give a scale, three of them, or a volume."
        )
    return factors


def _species_and_counts(rows: list[list[str]]) -> tuple[list[str], list[int], int]:
    """Return both lists, each of which VASP wraps after 20 entries, and the index of the next row."""
    species: list[str] = []
    counts: list[int] = []
    index = _SPECIES_LINE
    while _first_character(rows, index).isalpha():
        species += rows[index]
        index += 1
    while _first_character(rows, index).isdigit() and rows[index][0].isdecimal():
        counts += map(int, takewhile(str.isdecimal, rows[index]))
        index += 1
    if not counts or (species and len(species) != len(counts)):
        raise StructureError(
            f"after the lattice come {len(species)} species and {len(counts)} counts. "
            "Put the elements on line 6, and a count for each on line 7."
        )
    return species, counts, index


def _first_character(rows: list[list[str]], index: int) -> str:
    return rows[index][0][0].lower() if index < len(rows) and rows[index] else ""


def _symbol(word: str) -> str:
    """Return the element of a potential's name or a site's label: Fe_pv/3a5b, H1.25, O2-."""
    return re.split(r"[^A-Za-z]", word)[0] or word


def _numbers_from_title(title: str, counts: list[int]) -> Integers:
    """Accept a symbol for each count, or a formula with the same proportions."""
    formula = re.match(r"\s*(?:[A-Z][a-z]?(?![a-z])\d*\s*)*", title)
    terms = re.findall(r"([A-Z][a-z]?)(\d*)", formula[0] if formula else "")
    if len(terms) == len(counts) and all(symbol in NUMBERS for symbol, _ in terms):
        is_list = [symbol for symbol, _ in terms] == title.split()[: len(counts)]
        ratios = {count / max(1, int(stated or 1)) for (_, stated), count in zip(terms, counts, strict=True)}
        if is_list or len(ratios) == 1:
            return atomic_numbers(symbol for symbol, _ in terms).repeat(counts)
    raise StructureError(
        f"there is no line of species, and the title, {excerpt(title)}, does not give them. "
        "Add the elements above the line of counts."
    )


class _RunSettings(NamedTuple):
    """What holds for every step."""

    numbers: Integers
    max_iterations: float  # NELM
    tolerance: float  # EDIFF, in eV
    pressure: float = 0  # PSTRESS, in kbar


def split_outcar(file: File) -> Iterator[Parse]:
    run, text, waiting = None, "", ""
    computed = predicted = 0
    for section, energies in file.sections(_ENERGY, lambda line: _ENERGY in line and line.endswith("\n")):
        if "ML energy" in energies:
            predicted += 1
            # The rest of a prediction's section is kept only if it has a part of a computed step or a header.
            if "Iteration" in section or "ions per type" in section:
                text += _PREDICTION.split(section, maxsplit=1)[0]
            file.restart_count()
            continue
        text += section + energies
        if run and waiting:
            yield partial(_parse_step, _outcar_frame, computed, run, waiting + text.partition("Iteration")[0])
            waiting = ""
        if not energies:
            break
        # Runs that are joined end to end each have a header.
        if run is None or "ions per type" in text:
            run = _outcar_run(text)
        computed += 1
        step, text = text[max(text.rfind("Iteration"), 0) :], ""
        # VASP 5.2 prints the forces below the energy.
        if _FORCES not in step and step.startswith("Iteration"):
            waiting = step
        else:
            yield partial(_parse_step, _outcar_frame, computed, run, step)
    breaks_off = "Iteration" in text and "General timing" not in text
    # While it learns, VASP also predicts each step that it computes.
    yield from _left_out(computed, predicted - computed, breaks_off)


def split_vasprun(file: File) -> Iterator[Parse]:
    run, computed, predicted, is_whole = None, 0, 0, False
    for section in _vasprun_sections(file):
        above, opening, calculation = section.rpartition("<calculation>")
        is_whole = "</modeling>" in section
        # The force field's steps stand outside any <calculation>.
        predicted += (above if opening else calculation).count("<structure>")
        if section.endswith("</calculation>"):
            run = run or _vasprun_run(above)
            computed += 1
            yield partial(_parse_step, _vasprun_frame, computed, run, opening + calculation)
    yield from _left_out(computed, predicted, breaks_off=not is_whole)


def _left_out(computed: int, predicted: int, breaks_off: bool) -> Iterator[Parse]:
    """Yield an error for each kind of step that was passed over, or raise if no step was computed."""
    if not computed and predicted > 0:
        raise StructureError(
            "every step comes from VASP's machine-learned force field, and none from DFT. "
            "Load the XDATCAR for the structures alone."
        )
    if not computed:
        raise StructureError(
            "no ionic step is finished. Check that the file is whole, and that VASP wrote it."
        )
    if predicted > 0:
        yield Parsed(
            LeftOutError(f"{predicted:,} steps come from VASP's machine-learned force field, not DFT.")
        )
    if breaks_off:
        yield Parsed(LeftOutError(f"the run breaks off after step {computed:,}."))


def _parse_step(
    parse: Callable[[_RunSettings, str], Frame], index: int, run: _RunSettings, text: str
) -> Frame:
    """Parse one step. If it is unusable, it is left out, and its run still loads."""
    try:
        frame = parse(run, text)
    except LeftOutError as error:
        raise LeftOutError(f"step {index:,} {error}") from None
    except (StructureError, ValueError, IndexError, ElementTree.ParseError) as error:
        raise LeftOutError(f"step {index:,} cannot be read: {error}") from None
    if "stress" in frame.properties:
        frame.units["stress"] = VASP_STRESS
    return frame


def _check_convergence(run: _RunSettings, iterations: int, change: float) -> None:
    """Raise unless the step converged. VASP 5 reports EDIFF as reached also when it gave up."""
    if iterations >= run.max_iterations and not change <= (run.tolerance or _DEFAULT_EDIFF):
        last = f" (its last change is {change:.2g} eV)" if change < inf else ""
        raise LeftOutError(
            f"stopped at NELM = {iterations} without converging{last}. Run it with a larger NELM to use it."
        )


def _element(*names: str) -> int:
    """Return the element of the first name that gives one, such as "PAW_PBE Zr_sv 04Jan2005"."""
    for name in names:
        found = _POTENTIAL.match(name)
        if found and NUMBERS.get(found[1]):
            return NUMBERS[found[1]]
    raise StructureError(f"an atom type is called {names[-1].strip()!r}, which is no element. Correct it.")


def _setting(pattern: str, text: str, default: float) -> float:
    found = re.search(pattern, text)
    return to_float(found[1]) if found else default


def _outcar_run(text: str) -> _RunSettings:
    # A run that broke off before its first step may stand above this one.
    above, mark, rest = text.rpartition("ions per type")
    header = above.rpartition("ions per type")[2]
    counts = [int(word) for word in rest.partition("\n")[0].split()[1:]] if mark else []
    # The header lists all potentials, and then names each again.
    potentials = re.findall(r"POTCAR:(.*)", header)[: len(counts)]
    if not counts or len(potentials) < len(counts):
        raise StructureError("its header lacks the potentials or the ions per type. Check that it is whole.")
    if sum(counts) > len(text):
        raise StructureError(f"its header counts {sum(counts):,} atoms, which it does not list. Correct it.")
    return _RunSettings(
        np.repeat([_element(name) for name in potentials], counts),
        max_iterations=_setting(r"NELM += *(\d+);", rest, inf),
        tolerance=_setting(r"EDIFF += *(\S+) +stopping", rest, _DEFAULT_EDIFF),
    )


def _outcar_frame(run: _RunSettings, text: str) -> Frame:
    """Parse a step from the line of its last electronic iteration."""
    iterations = int(_setting(r"^Iteration[\s\d*]+\( *(\d+)\)", text, 0))
    changes = re.search(r"energy-change.*: *(\S+) +\( *(\S+)\)", text)
    _check_convergence(run, iterations, np.abs(to_floats(changes.groups())).max() if changes else inf)
    if "EDIFF was not reached" in text and run.tolerance:
        raise LeftOutError("did not converge, as VASP reports.")
    above_forces = text.rpartition(_FORCES)[0]
    if _CELL not in above_forces:
        raise LeftOutError("lacks its positions or its cell. VASP prints them for every step if NWRITE is 2.")

    atoms = _rows_below(text, _FORCES, count=len(run.numbers), columns=slice(6), skipped=1)
    cell = _rows_below(above_forces, _CELL, count=3, columns=slice(3))
    frame = Frame(run.numbers, atoms[:, :3], cell, PERIODIC, atom_properties={"forces": atoms[:, 3:]})
    energies = text.rpartition("FREE ENERGIE")[2]
    for name, mark in (("energy", "energy(sigma->0) ="), ("free_energy", "TOTEN")):
        frame.properties[name] = np.array(to_float(energies.partition(mark)[2].lstrip(" =").split()[0]))
    stress = re.search(r"in kB(.*)", text)
    if stress:
        frame.properties["stress"] = as_tensor(to_floats(_split_words(stress[1]))[_TO_VOIGT])
    moment = re.search(r"number of electron.*magnetization *(\S.*)", text)
    if moment:
        frame.properties["magmom"] = to_floats(_split_words(moment[1])).squeeze()
    marks = [mark for mark in _MOMENTS if mark in text]
    if marks:
        moments = np.hstack([_rows_below(text, mark, len(atoms), _LAST_COLUMN, skipped=3) for mark in marks])
        frame.atom_properties["magmoms"] = moments if len(marks) == 3 else moments[:, 0]
    return frame


def _rows_below(text: str, mark: str, count: int, columns: slice, skipped: int = 0) -> Floats:
    """Return `columns` of the `count` rows that follow the last `mark` and `skipped` more lines."""
    lines = text.rpartition(mark)[2].split("\n", 1 + skipped + count)[1 + skipped : 1 + skipped + count]
    words = [word for line in lines for word in _split_words(line)[columns]]
    return to_floats(words).reshape(count, columns.stop or 1)


def _vasprun_sections(file: File) -> Iterator[str]:
    """Yield the text up to the end of each <calculation>, without its tables, and last what is left."""
    kept: list[str] = []
    for piece in file.pieces():
        # The tables of a plain file do not count towards the limit on one structure.
        if "<r>" in piece and file.path and not split_compression(file.name)[1]:
            file.restart_count()
        *ends, rest = _TABLE_ROW.sub("", piece).split("</calculation>")
        for end in ends:
            yield "".join([*kept, end, "</calculation>"])
            kept = []
        kept.append(rest)
    yield "".join(kept)


def _vasprun_run(header: str) -> _RunSettings:
    # Only this part is parsed as XML, because VASP copies the user's text into others without escaping it.
    listing = header.partition("<atominfo>")[2].partition("</atominfo>")[0]
    arrays = ElementTree.fromstring(f"<atominfo>{listing}</atominfo>")
    atoms, types = (arrays.findall(f"array[@name='{name}']/set/rc") for name in ("atoms", "atomtypes"))
    # VASP cuts some symbols, writing X for xenon and r for zirconium, so the potential comes first.
    potentials = {kind: row[-1].text or "" for kind, row in enumerate(types, 1)}
    numbers = [_element(potentials.get(int(kind.text or 0), ""), symbol.text or "") for symbol, kind in atoms]
    parameters = header.partition("<parameters>")[2]
    return _RunSettings(
        np.array(numbers, np.int64),
        max_iterations=_setting(r'name="NELM">([^<]*)', parameters, inf),
        tolerance=_setting(r'name="EDIFF">([^<]*)', parameters, _DEFAULT_EDIFF),
        pressure=_setting(r'name="PSTRESS">([^<]*)', parameters, 0),
    )


def _vasprun_frame(run: _RunSettings, text: str) -> Frame:
    step, count = ElementTree.fromstring(text), len(run.numbers)
    iterations = step.findall("scstep/energy")
    if not iterations or step.find("energy") is None or step.find("structure") is None:
        raise LeftOutError("lacks its energy or its structure.")
    last_two = [_energy(energies, "e_fr_energy") for energies in iterations[-2:]]
    _check_convergence(run, len(iterations), abs(last_two[1] - last_two[0]) if len(last_two) == 2 else inf)

    cell = _vectors(step, "structure/crystal/varray[@name='basis']/v").reshape(3, 3)
    fractions = _vectors(step, "structure/varray[@name='positions']/v").reshape(count, 3)
    frame = Frame(run.numbers, fractions @ cell, cell, PERIODIC)
    # A step's own free energy has the terms of van der Waals, but also PV. Its e_0_energy is wrong in VASP 5.
    work = run.pressure / 10 / GPA_PER_EV_PER_CUBIC_ANGSTROM * abs(np.linalg.det(cell))
    free_energy = _energy(step.find("energy"), "e_fr_energy") - work
    energy = free_energy + _energy(iterations[-1], "e_0_energy") - last_two[-1]
    frame.properties = {"energy": np.array(energy), "free_energy": np.array(free_energy)}
    for labels, name, path, shape in (
        (frame.atom_properties, "forces", "varray[@name='forces']/v", (count, 3)),
        (frame.atom_properties, "born_effective_charges", "array[@name='born_charges']/set/v", (count, 3, 3)),
        (frame.properties, "stress", "varray[@name='stress']/v", (3, 3)),
        (frame.properties, "dielectric_tensor", "varray[@name='dielectric_dft']/v", (3, 3)),
    ):
        if step.find(path) is not None:
            labels[name] = _vectors(step, path).reshape(shape)
    dipoles = _vectors(step, ".//dipole/v[@name='dipole']")
    if len(dipoles):
        frame.properties["dipole"] = dipoles[-1]
    return frame


def _energy(energies: Any, name: str) -> float:
    return to_float(energies.findtext(f"i[@name='{name}']", ""))


def _vectors(step: ElementTree.Element, path: str) -> Floats:
    words = [word for row in step.findall(path) for word in _split_words(row.text or "")]
    return to_floats(words).reshape(-1, 3)
