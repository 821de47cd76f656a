"""ASE's trajectories and databases, and whatever else it reads."""

import shutil
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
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
from lazygraph.io.formats.text import decoding, find_encoding

_DATABASES = ("db", "json", "aselmdb")
# A row's `data` does not say what belongs to the atoms.
_PER_ATOM_DATA = ("forces", "charges", "magmoms")


def split(file: File, format: str | None) -> Iterator[Parse]:
    with file.plain_path() as path:
        # ASE would write a new database into an empty file.
        if not Path(path).stat().st_size:
            return
        format = format or _guess_format(file, path)
        with nullcontext(path) if _is_binary(file, format) else _as_utf8(file, path) as readable:
            if not (format := format or _guess_format(file, readable)):
                raise StructureError(
                    'its name and content show no known format. Pass one, as in format="poscar".'
                )
            for atoms in _read(readable, format):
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


def _guess_format(file: File, path: str) -> str | None:
    # Some formats show in the name alone, as OUTCAR does, and others in the first bytes.
    for candidate, read in ((path, True), (split_compression(file.name)[0], False)):
        try:
            format = filetype(candidate, read=read, guess=False)
        except UnknownFileTypeError:
            continue
        if format in ioformats:
            return format
    return None


def _is_binary(file: File, format: str | None) -> bool:
    if format and ioformats[format].acceptsfd:
        return bool(ioformats[format].isbinary)
    # Of the formats that ASE opens by path, it does not say which are text. Only UTF-16 is text with NULs.
    head = file.head()
    return b"\0" in head and not head.startswith((BOM_UTF16_LE, BOM_UTF16_BE))


@contextmanager
def _as_utf8(file: File, path: str) -> Iterator[str]:
    encoding, start = find_encoding(file.head())
    if (encoding, start) == ("utf-8", 0):
        with decoding(encoding):
            yield path
        return
    with TemporaryDirectory(prefix="lazygraph-") as scratch:
        copy = Path(scratch, "decoded")
        with file.text() as stream, copy.open("w", encoding="utf-8") as target:
            shutil.copyfileobj(stream, target)
        yield str(copy)
