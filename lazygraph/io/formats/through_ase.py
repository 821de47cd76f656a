"""ASE's trajectories and databases, and whatever else it reads."""

import io
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.db
import ase.io
from ase.io.formats import UnknownFileTypeError, filetype, ioformats
from ase.io.trajectory import read_traj

from lazygraph.convert.frames import Frame, as_numeric
from lazygraph.convert.toolkits import PER_ATOM_DATA, from_ase
from lazygraph.errors import StructureError
from lazygraph.io.formats import gro, lammps, poscar, vasp, xyz
from lazygraph.io.formats.fields import flatten
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import Parse, parse_now
from lazygraph.io.formats.text import decode
from lazygraph.labels import POSITIONS

# ASE alone would misread or refuse common files of these formats.
_READERS = {
    "gromacs": gro.split,
    "vasp-out": vasp.split_outcar,
    "vasp-xdatcar": poscar.split_xdatcar,
    "vasp-xml": vasp.split_vasprun,
}
# These may number their atom types, and take `load`'s `elements`.
_TYPED_READERS = {
    "extxyz": xyz.split,
    "lammps-data": lammps.split_data,
    "lammps-dump-text": lammps.split_dump,
}
_HEADER_LENGTH = 2**16
_XML_OPENING = 200
_DATABASES = ("db", "json", "aselmdb")


def split(file: File, format: str | None, elements: Mapping[int, int] | None = None) -> Iterator[Parse]:
    # ASE would write a new database into an empty file.
    if not (head := file.head()):
        return
    format = format or _guess_format(file.name, head)
    if format == "lammps-dump-binary":  # ASE would assume what its columns are.
        raise StructureError("it is a binary dump. Convert it to text with LAMMPS's binary2txt.")
    if format in _TYPED_READERS:
        parses = _TYPED_READERS[format](file, elements or {})
    else:
        parses = _READERS[format](file) if format in _READERS else _split(file, format, head)
    is_empty = True
    for parse in parses:
        is_empty = False
        yield parse
    if is_empty and format not in (*_DATABASES, "traj"):
        raise StructureError(
            f"read as {format}, it holds no atoms. If it is of another format, pass format=."
        )


def _split(file: File, format: str, head: bytes) -> Iterator[Parse]:
    text = decode(head)
    is_readable = ioformats[format].isbinary or "\0" in text or text.encode() == head
    with file.plain_path() if is_readable else _copy_in_utf8(file) as path:
        if format in _DATABASES:
            database = ase.db.connect(path, type=format, use_lock_file=False, serial=True)
            units = _stated_units(database.metadata)
            yield from (parse_now(_from_row, row, units) for row in database.select())
        else:
            yield from (parse_now(from_ase, atoms) for atoms in _read(path, format))


def _read(path: str, format: str) -> Iterator[Any]:
    if format == "traj":
        with _WithinSize(io.FileIO(path)) as stream:
            yield from read_traj(stream, slice(None))
    else:
        yield from ase.io.iread(path, ":", format, parallel=False, do_not_split_by_at_sign=True)


def _stated_units(metadata: Mapping[str, Any]) -> dict[str, str]:
    """Return the units that SchNetPack keeps in a database's metadata."""
    units = {POSITIONS: metadata.get("_distance_unit"), **(metadata.get("_property_unit_dict") or {})}
    return {name: str(unit) for name, unit in units.items() if unit}


def _from_row(row: Any, units: dict[str, str]) -> Frame:
    atoms = row.toatoms()
    fields = row.data | row.key_value_pairs
    # ASE keeps a CIF's partial occupancies in a dict, which is no label.
    atoms.info = flatten(fields | {"occupancy": None}) | {"occupancy": fields.get("occupancy")}
    for name in PER_ATOM_DATA:
        values = as_numeric(atoms.info.get(name))
        if values is not None and values.shape[:1] == (len(atoms),):
            atoms.arrays[name] = values
            del atoms.info[name]
    frame = from_ase(atoms)
    frame.units |= units
    return frame


class _WithinSize(io.BufferedReader):
    """A damaged length would ask for more than the file holds, and pass for a lack of memory."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, os.fstat(self.fileno()).st_size))


def _guess_format(name: str, head: bytes) -> str:
    """Some formats show in the name alone, as OUTCAR does, and others in the first bytes."""
    text = io.StringIO(decode(head[:_HEADER_LENGTH]), newline=None).read()
    if "\0" not in text:
        if format := lammps.recognize(text):
            return format
        if "<modeling>" in text[:_XML_OPENING]:
            return "vasp-xml"
        head = text.encode()
    sample = io.BytesIO(head)
    # ASE asks whether the name is a folder, or the address of a server.
    sample.name = f"{os.devnull}/{split_compression(name)[0]}"
    for read in (True, False):
        with suppress(UnknownFileTypeError):
            if (format := filetype(sample, read=read, guess=False)) in ioformats:
                return format
    raise StructureError('its name and content show no known format. Pass one, as in format="poscar".')


@contextmanager
def _copy_in_utf8(file: File) -> Iterator[str]:
    """Yield the path of a copy, as ASE opens files by their path and expects UTF-8."""
    with TemporaryDirectory(prefix="lazygraph-") as scratch:
        copy = Path(scratch, "decoded")
        with file.text() as stream, copy.open("w", encoding="utf-8") as target:
            shutil.copyfileobj(stream, target)
        yield str(copy)
