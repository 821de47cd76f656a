"""ASE's trajectories and databases, and whatever else it reads."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ase.db
import ase.io
from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from lazygraph.convert.frames import as_numeric
from lazygraph.convert.toolkits import from_ase
from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import Parse, parse_now

_DATABASES = ("db", "json", "aselmdb")
# A row's `data` does not say what belongs to the atoms.
_PER_ATOM_DATA = ("forces", "charges", "magmoms")


def split(file: File, format: str | None) -> Iterator[Parse]:
    with _plain_path(file) as path:
        # ASE would write a new database into an empty file.
        if Path(path).stat().st_size:
            for atoms in _read(path, format or _guess_format(file, path)):
                yield parse_now(from_ase, atoms)


def _read(path: str, format: str) -> Iterator[Any]:
    if format not in _DATABASES:
        yield from ase.io.iread(path, ":", format, parallel=False, do_not_split_by_at_sign=True)
        return
    for row in ase.db.connect(path, type=format, use_lock_file=False, serial=True).select():
        atoms = row.toatoms()
        atoms.info = row.data | row.key_value_pairs
        for name in _PER_ATOM_DATA:
            values = as_numeric(atoms.info.get(name))
            if values is not None and values.shape[:1] == (len(atoms),):
                atoms.arrays[name] = values
                del atoms.info[name]
        yield atoms


def _guess_format(file: File, path: str) -> str:
    # Some formats show in the name alone, as OUTCAR does, and others in the first bytes.
    for candidate, read in ((path, True), (split_compression(file.name)[0], False)):
        try:
            format = filetype(candidate, read=read, guess=False)
        except UnknownFileTypeError:
            continue
        if format in ioformats:
            return format
    raise StructureError('its name and content show no known format. Pass one, as in format="poscar".')


@contextmanager
def _plain_path(file: File) -> Iterator[str]:
    """ASE seeks and opens by path, so unpack into a scratch file, never under the member's own name."""
    if file.path is not None and not split_compression(file.name)[1]:
        yield file.path
        return
    with TemporaryDirectory(prefix="lazygraph-") as scratch:
        path = Path(scratch, "unpacked")
        with file.binary() as stream, path.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        yield str(path)
