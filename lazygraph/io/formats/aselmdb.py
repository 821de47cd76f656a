"""ASE's LMDB databases, in which Meta's FAIR publishes OMat24 and OMol25, in ASE's units."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from shutil import copy
from tempfile import TemporaryDirectory
from typing import Any

from lazygraph.common.extras import needs_extra
from lazygraph.io.formats.datasets import recognize_fair
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Parse
from lazygraph.io.formats.records import Found, split_records
from lazygraph.io.formats.text import truncated

# The mapped pages count as the process's memory until the file is closed. Opening lists every id.
_FEWEST_ROWS_AN_OPENING = 1024
_MOST_OPENINGS = 500


def split(file: File) -> Iterator[Parse]:
    with needs_extra("aselmdb"):
        from ase_db_backends.aselmdb import LMDBDatabase
    with file.plain_path(is_limited=False) as path:
        if not Path(path).stat().st_size:
            return
        with TemporaryDirectory(prefix="lazygraph-") as scratch:
            # LMDB opens a file only once in a process, under whatever name.
            readable = copy(path, scratch) if _is_open(path) else path
            yield from split_records(map(_as_record, _rows(LMDBDatabase, readable)))


def _is_open(path: str) -> bool:
    import lmdb

    try:
        lmdb.open(path, subdir=False, readonly=True, lock=False).close()
    except lmdb.Error as error:
        return "already open" in str(error)
    return False


def _rows(connect: Any, path: str) -> Iterator[Any]:
    done, count = 0, 1
    _check_length(path)
    while done < count:
        with closing(connect(path, use_lock_file=False, readonly=True)) as database:
            count = len(database.ids)
            ids = database.ids[done : done + max(_FEWEST_ROWS_AN_OPENING, count // _MOST_OPENINGS)]
            yield from map(database.get, ids)
        done += len(ids)


def _check_length(path: str) -> None:
    """To read a mapped page beyond the end of the file would end the process."""
    import lmdb

    with lmdb.open(path, subdir=False, readonly=True, lock=False) as environment:
        expected = (environment.info()["last_pgno"] + 1) * environment.stat()["psize"]
    if (size := Path(path).stat().st_size) < expected:
        raise truncated(f"it has {size:,} of {expected:,} bytes")


def _as_record(row: Any) -> Found:
    fields = row.data | row.key_value_pairs
    # The calculator's results come first, as in ASE's other databases.
    fields = {
        f"data_{name}" if name in ("energy", "forces", "stress") and name in row else name: value
        for name, value in fields.items()
    }
    return Found(fields | {"atoms": row.toatoms()}, public_set=recognize_fair(fields))
