"""ASE's trajectories and databases, among them the LMDB files of OMat24 and OMol25, and all else it reads."""

import io
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.db
import ase.io
from ase.io.formats import UnknownFileTypeError, filetype, ioformats
from ase.io.trajectory import read_traj

from lazygraph.errors import StructureError, needs_extra
from lazygraph.io.formats import lammps
from lazygraph.io.formats.parsing import File, Parse, decode, parse_now, split_compression, truncated
from lazygraph.io.formats.public_sets import recognize_fair
from lazygraph.io.formats.records import RawRecord, flatten, split_records
from lazygraph.labels import POSITIONS
from lazygraph.structures.frames import Frame, as_numeric
from lazygraph.structures.objects import PER_ATOM_DATA, from_ase

_HEADER_LENGTH = 2**16
_XML_OPENING = 200
_DATABASES = ("db", "json", "aselmdb")

# The mapped pages count as the process's memory until the file is closed. Opening lists every id.
_MIN_ROWS_PER_OPENING = 1024
_MAX_OPENINGS = 500


def split(file: File, format: str) -> Iterator[Parse]:
    """Yield a call for each structure that ASE reads from `file`."""
    if format == "lammps-dump-binary":  # ASE would assume what its columns are.
        raise StructureError("it is a binary dump. Convert it to text with LAMMPS's binary2txt.")
    head = file.head()
    if not head:  # ASE would write a new database into an empty file.
        return
    is_readable = ioformats[format].isbinary or not _is_other_encoding(head)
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
    """A file that reads no more than it holds. A damaged length would pass for a lack of memory."""

    def read(self, size: int | None = -1) -> bytes:
        return super().read(size and min(size, os.fstat(self.fileno()).st_size))


def guess_format(file: File) -> str:
    """Return the format that shows in the file's first bytes or, as for an OUTCAR, in its name."""
    head = file.head()
    if not head:
        raise StructureError("the file is empty. Write it again.")
    text = io.StringIO(decode(head[:_HEADER_LENGTH]), newline=None).read()
    if "\0" not in text:
        format = lammps.recognize(text)
        if format:
            return format
        if "<modeling>" in text[:_XML_OPENING]:
            return "vasp-xml"
        head = text.encode()
    sample = io.BytesIO(head)
    # ASE asks whether the name is a folder, or the address of a server.
    sample.name = f"{os.devnull}/{split_compression(file.name)[0]}"
    for read in (True, False):
        with suppress(UnknownFileTypeError):
            format = filetype(sample, read=read, guess=False)
            if format in ioformats:
                return format
    raise StructureError('its name and content show no known format. Pass one, as in format="poscar".')


def _is_other_encoding(head: bytes) -> bool:
    """Tell whether a file starts with text that is not in plain UTF-8."""
    text = decode(head)
    return "\0" not in text and text.encode() != head


@contextmanager
def _copy_in_utf8(file: File) -> Iterator[str]:
    """Yield the path of a copy, as ASE opens files by their path and expects UTF-8."""
    with TemporaryDirectory(prefix="lazygraph-") as scratch:
        copy = Path(scratch, "decoded")
        with file.text() as stream, copy.open("w", encoding="utf-8") as target:
            shutil.copyfileobj(stream, target)
        yield str(copy)


def split_aselmdb(file: File) -> Iterator[Parse]:
    with needs_extra("aselmdb"):
        from ase_db_backends.aselmdb import LMDBDatabase
    with file.plain_path(is_limited=False) as path:
        if not Path(path).stat().st_size:
            return
        with TemporaryDirectory(prefix="lazygraph-") as scratch:
            # LMDB opens a file only once in a process, under whatever name.
            readable = shutil.copy(path, scratch) if _is_lmdb_open(path) else path
            yield from split_records(map(_lmdb_record, _lmdb_rows(LMDBDatabase, readable)))


def _is_lmdb_open(path: str) -> bool:
    import lmdb

    try:
        lmdb.open(path, subdir=False, readonly=True, lock=False).close()
    except lmdb.Error as error:
        return "already open" in str(error)
    return False


def _lmdb_rows(connect: Any, path: str) -> Iterator[Any]:
    done, count = 0, 1
    _check_lmdb_length(path)
    while done < count:
        with closing(connect(path, use_lock_file=False, readonly=True)) as database:
            count = len(database.ids)
            ids = database.ids[done : done + max(_MIN_ROWS_PER_OPENING, count // _MAX_OPENINGS)]
            yield from map(database.get, ids)
        done += len(ids)


def _check_lmdb_length(path: str) -> None:
    """Raise if the file is cut short. To read a mapped page beyond its end would end the process."""
    import lmdb

    with lmdb.open(path, subdir=False, readonly=True, lock=False) as environment:
        expected = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    size = Path(path).stat().st_size
    if size < expected:
        raise truncated(f"it has {size:,} of {expected:,} bytes")


def _lmdb_record(row: Any) -> RawRecord:
    fields = row.data | row.key_value_pairs
    # The calculator's results come first, as in ASE's other databases.
    fields = {
        f"data_{name}" if name in ("energy", "forces", "stress") and name in row else name: value
        for name, value in fields.items()
    }
    return RawRecord(fields | {"atoms": row.toatoms()}, public_set=recognize_fair(fields))
