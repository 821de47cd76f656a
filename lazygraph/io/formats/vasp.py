"""VASP's OUTCAR and vasprun.xml: a structure for each ionic step that was computed and converged.

ASE's readers refuse a whole run for one odd step, and do not tell whether a step converged.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from lazygraph.convert.frames import PERIODIC, Floats, Frame
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import LeftOutError, Parse, Parsed
from lazygraph.io.formats.poscar import split_words
from lazygraph.io.formats.text import to_float, to_floats
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM, VASP_STRESS, as_tensor
from lazygraph.structures.elements import NUMBERS
from lazygraph.structures.ragged import Integers

# VASP's default, in eV. With EDIFF = 0 every step takes NELM iterations, and is judged by this.
_DEFAULT_EDIFF = 1e-4
_POTENTIAL = re.compile(r"\s*(?:(?:PAW|US|NC)\S*\s+)?([A-Z][a-z]?)(?![A-Za-z])")

# With two spaces, this ends an ionic step. The electronic iterations write it with one.
_ENERGY = "energy  without entropy"
_FORCES = "TOTAL-FORCE"
_CELL = "direct lattice vectors"
_PREDICTION = re.compile(r"ML FORCE on cell|TOTAL-FORCE \(eV/Angst\) \(ML\)|ML FREE ENERGIE")
# An OUTCAR lists xx, yy, zz, xy, yz, zx.
_TO_VOIGT = [0, 1, 2, 4, 5, 3]

# The rows of eigenvalues and of densities of states, which can be most of a vasprun.xml.
_TABLE_ROW = re.compile(r"<r>[^<]*</r>\s*")


class Run(NamedTuple):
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
            file.restart_meter()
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
    # While it learns, VASP also predicts each step that it computes.
    yield from _left_out(computed, predicted - computed, "Iteration" in text and "General timing" not in text)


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
    yield from _left_out(computed, predicted, not is_whole)


def _left_out(computed: int, predicted: int, breaks_off: bool) -> Iterator[Parse]:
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


def _parse_step(parse: Callable[[Run, str], Frame], index: int, run: Run, text: str) -> Frame:
    """One unusable step does not condemn its run."""
    try:
        frame = parse(run, text)
    except LeftOutError as error:
        raise LeftOutError(f"step {index:,} {error}") from None
    except (StructureError, ValueError, IndexError, ElementTree.ParseError) as error:
        raise LeftOutError(f"step {index:,} cannot be read: {error}") from None
    if "stress" in frame.properties:
        frame.units["stress"] = VASP_STRESS
    return frame


def _check_convergence(run: Run, iterations: int, change: float) -> None:
    """VASP 5 reports that EDIFF is reached also when it has only run out of iterations."""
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


def _outcar_run(text: str) -> Run:
    # A run that broke off before its first step may stand above this one.
    *earlier, header, rest = ["", *text.split("ions per type")]
    counts = [int(word) for word in rest.partition("\n")[0].split()[1:]] if earlier else []
    # The header lists all potentials, and then names each again.
    potentials = re.findall(r"POTCAR:(.*)", header)[: len(counts)]
    if not counts or len(potentials) < len(counts):
        raise StructureError("its header lacks the potentials or the ions per type. Check that it is whole.")
    if sum(counts) > len(text):
        raise StructureError(f"its header counts {sum(counts):,} atoms, which it does not list. Correct it.")
    return Run(
        np.repeat([_element(name) for name in potentials], counts),
        _setting(r"NELM += *(\d+);", rest, inf),
        _setting(r"EDIFF += *(\S+) +stopping", rest, _DEFAULT_EDIFF),
    )


def _outcar_frame(run: Run, text: str) -> Frame:
    """Parse a step from the line of its last electronic iteration."""
    iterations = int(_setting(r"^Iteration[\s\d*]+\( *(\d+)\)", text, 0))
    changes = re.search(r"energy-change.*: *(\S+) +\( *(\S+)\)", text)
    _check_convergence(run, iterations, np.abs(to_floats(changes.groups())).max() if changes else inf)
    if "EDIFF was not reached" in text and run.tolerance:
        raise LeftOutError("did not converge, as VASP reports.")
    above_forces = text.rpartition(_FORCES)[0]
    if _CELL not in above_forces:
        raise LeftOutError("lacks its positions or its cell. VASP prints them for every step if NWRITE is 2.")

    atoms = _rows_below(text, _FORCES, 1, len(run.numbers), slice(6))
    cell = _rows_below(above_forces, _CELL, 0, 3, slice(3))
    frame = Frame(run.numbers, atoms[:, :3], cell, PERIODIC, atom_properties={"forces": atoms[:, 3:]})
    energies = text.rpartition("FREE ENERGIE")[2]
    for name, mark in (("energy", "energy(sigma->0) ="), ("free_energy", "TOTEN")):
        frame.properties[name] = np.array(to_float(energies.partition(mark)[2].lstrip(" =").split()[0]))
    if stress := re.search(r"in kB(.*)", text):
        frame.properties["stress"] = as_tensor(to_floats(split_words(stress[1]))[_TO_VOIGT])
    if moment := re.search(r"number of electron.*magnetization *(\S.*)", text):
        frame.properties["magmom"] = to_floats(split_words(moment[1])).squeeze()
    marks = [mark for mark in map("magnetization ({})".format, "xyz") if mark in text]
    if marks:
        moments = np.hstack([_rows_below(text, mark, 3, len(atoms), slice(-1, None)) for mark in marks])
        frame.atom_properties["magmoms"] = moments if len(marks) == 3 else moments[:, 0]
    return frame


def _rows_below(text: str, mark: str, skipped: int, count: int, columns: slice) -> Floats:
    """Return `columns` of the `count` rows that follow the last `mark` and `skipped` more lines."""
    lines = text.rpartition(mark)[2].split("\n", 1 + skipped + count)[1 + skipped : 1 + skipped + count]
    words = [word for line in lines for word in split_words(line)[columns]]
    return to_floats(words).reshape(count, columns.stop or 1)


def _vasprun_sections(file: File) -> Iterator[str]:
    """Yield the text up to the end of each <calculation>, without its tables, and last what is left."""
    kept: list[str] = []
    for piece in file.pieces():
        # The tables of a plain file do not count towards the limit on one structure.
        if "<r>" in piece and file.path and not split_compression(file.name)[1]:
            file.restart_meter()
        *ends, rest = _TABLE_ROW.sub("", piece).split("</calculation>")
        for end in ends:
            yield "".join([*kept, end, "</calculation>"])
            kept = []
        kept.append(rest)
    yield "".join(kept)


def _vasprun_run(header: str) -> Run:
    # Only this part is parsed as XML, because VASP copies the user's text into others without escaping it.
    listing = header.partition("<atominfo>")[2].partition("</atominfo>")[0]
    arrays = ElementTree.fromstring(f"<atominfo>{listing}</atominfo>")
    atoms, types = (arrays.findall(f"array[@name='{name}']/set/rc") for name in ("atoms", "atomtypes"))
    # VASP cuts some symbols, writing X for xenon and r for zirconium, so the potential comes first.
    potentials = {kind: row[-1].text or "" for kind, row in enumerate(types, 1)}
    numbers = [_element(potentials.get(int(kind.text or 0), ""), symbol.text or "") for symbol, kind in atoms]
    parameters = header.partition("<parameters>")[2]
    return Run(
        np.array(numbers, np.int64),
        _setting(r'name="NELM">([^<]*)', parameters, inf),
        _setting(r'name="EDIFF">([^<]*)', parameters, _DEFAULT_EDIFF),
        _setting(r'name="PSTRESS">([^<]*)', parameters, 0),
    )


def _vasprun_frame(run: Run, text: str) -> Frame:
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
    return to_floats([word for row in step.findall(path) for word in split_words(row.text or "")]).reshape(
        -1, 3
    )
