"""VASP's OUTCAR and vasprun.xml. ASE reads them, from text that is first cleared of what would mislead it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import IO, Any, TextIO, cast

from ase.io.vasp import read_vasp_xml
from ase.io.vasp_parsers.vasp_outcar_parsers import outcarchunks

from lazygraph.convert.toolkits import from_ase
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import Parse, Parsed
from lazygraph.io.formats.text import truncated
from lazygraph.structures.elements import SYMBOLS

_UNFINISHED = "the run breaks off, and only its finished steps are read."
_PIECE = 2**16
# The rows of <atominfo>: an atom's symbol and type, and a type's count, symbol, mass, valence and potential.
_ATOM = re.compile(r"<rc>\s*<c>([^<]*)</c>\s*<c>\s*(\d+)\s*</c>\s*</rc>")
_TYPE = re.compile(r"<rc>(?:\s*<c>[^<]*</c>){4}\s*<c>([^<]*)</c>\s*</rc>")
_POTENTIAL = re.compile(r"\s*(?:(?:PAW|US|NC)\S*\s+)?([A-Z][a-z]?)(?![A-Za-z])")


def split_outcar(file: File) -> Iterator[Parse]:
    with file.text() as stream:
        lines = _OutcarLines(stream)
        yield from _noting_last((chunk.build() for chunk in outcarchunks(cast("TextIO", lines))), lines.notes)


def split_vasprun(file: File) -> Iterator[Parse]:
    with file.text() as stream:
        text = _VasprunText(stream, file)
        yield from _noting_last(read_vasp_xml(text, slice(None)), text.notes)


def _noting_last(steps: Iterable[Any], notes: Callable[[], tuple[str, ...]]) -> Iterator[Parse]:
    """What was left out is known only at the end of the file."""
    frame = None
    for atoms in steps:
        if frame is not None:
            yield Parsed(frame)
        frame = from_ase(atoms)
    if frame is None:
        raise truncated("no ionic step is finished")
    frame.notes += notes()
    yield Parsed(frame)


def _left_out(predicted: int, is_finished: bool) -> tuple[str, ...]:
    note = (
        f"{predicted:,} steps come from VASP's machine-learned force field, not from DFT, and are left out."
    )
    return (note,) * (predicted > 0) + (_UNFINISHED,) * (not is_finished)


class _OutcarLines:
    """The lines of an OUTCAR, without the blocks of the machine-learned force field."""

    # ASE would read constraints from a CONTCAR beside it, and fail with that file.
    name = f"{os.devnull}/OUTCAR"

    def __init__(self, stream: IO[str]) -> None:
        self._lines = self._filter(stream)
        self._computed = self._predicted = 0
        self._is_finished = True

    def __iter__(self) -> Iterator[str]:
        return self._lines

    def __next__(self) -> str:
        return next(self._lines)

    def notes(self) -> tuple[str, ...]:
        # While it learns, VASP also predicts each step that it computes.
        return _left_out(self._predicted - self._computed, self._is_finished)

    def _filter(self, stream: IO[str]) -> Iterator[str]:
        is_predicted = False
        for line in stream:
            if "ML" in line and ("ML FORCE on cell" in line or "(ML)" in line or "ML FREE ENERGIE" in line):
                is_predicted = True
            elif "Iteration" in line:
                is_predicted = self._is_finished = False
            if is_predicted:
                is_predicted = "ML energy" not in line
                self._predicted += not is_predicted
                continue
            if "FREE ENERGIE" in line:
                self._computed += 1
                self._is_finished = True
            yield line
        if self._predicted and not self._computed:
            raise StructureError(
                "every step comes from VASP's machine-learned force field, and none from DFT. "
                "Load the XDATCAR for the structures alone."
            )


class _VasprunText:
    """The text of a vasprun.xml, in which each atom has the element of its potential."""

    def __init__(self, stream: IO[str], file: File) -> None:
        self._stream = stream
        # Only a packed file is held to the limit on one structure: densities of states can pass it.
        self._file = file if file.path and not split_compression(file.name)[1] else None
        header = []
        for line in stream:
            header.append(line)
            if "</atominfo>" in line:
                break
        start, mark, atoms = "".join(header).partition("<atominfo>")
        self._pieces = chain([start + mark + _name_atoms(atoms)], iter(self._next_piece, ""))
        self._predicted = 0
        self._is_finished = False

    def read(self, _: int) -> str:
        piece = next(self._pieces, "")
        # The force field's steps stand outside any <calculation>.
        self._predicted += piece.count("<structure>") - piece.count("<calculation>")
        self._is_finished |= "</modeling>" in piece
        return piece

    def notes(self) -> tuple[str, ...]:
        return _left_out(self._predicted, self._is_finished)

    def _next_piece(self) -> str:
        if self._file:
            self._file.restart_meter()
        return self._stream.read(_PIECE) + self._stream.readline()


def _name_atoms(text: str) -> str:
    """VASP cuts some symbols, writing X for xenon and r for zirconium."""
    potentials = [_POTENTIAL.match(name) for name in _TYPE.findall(text)]
    symbols = {kind: found[1] for kind, found in enumerate(potentials, 1) if found and found[1] in SYMBOLS}

    def name(atom: re.Match[str]) -> str:
        symbol = symbols.get(int(atom[2]), atom[1].strip())
        if symbol not in SYMBOLS[1:]:
            raise StructureError(
                f"atom type {atom[2]} is called {symbol!r}, which is no element. Correct it."
            )
        return f"<rc><c>{symbol}</c><c>{atom[2]}</c></rc>"

    return _ATOM.sub(name, text)
