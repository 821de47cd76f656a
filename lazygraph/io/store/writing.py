"""Writing a store beside its place, and moving it there once it is whole."""

from __future__ import annotations

import io
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from lazygraph._frames import Block
from lazygraph.errors import StoreError
from lazygraph.io.store.columns import BlockWriter, Column
from lazygraph.io.store.manifest import NAME, ArrayEntry, Manifest, checksum, is_newer, is_store
from lazygraph.report import Report
from lazygraph.structures import Structures

# Each mapped array holds a file open, two while it is written, and the usual limit is 1,024.
MOST_PROPERTIES = 256
_OWN_FILES = (
    r"manifest\.json|(numbers|positions|cell|pbc|ptr|ids|ids_ptr|report|(atom_)?property_\d+)\.npy|\..*"
)


def save(structures: Structures, path: str | os.PathLike[str]) -> None:
    with drafting(path) as draft:
        writer = draft.writer()
        writer.append(Block.from_structures(structures))
        draft.publish(writer, structures.report, fingerprint=None)


@contextmanager
def drafting(path: str | os.PathLike[str]) -> Iterator[Draft]:
    """Hold the lock of the store at `path`, and leave nothing of a draft that is not published."""
    from filelock import FileLock

    path = Path(path).expanduser().resolve()
    with ExitStack() as stack:
        with _failing_as_store_error(path):
            _check_replaceable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(_beside(path, "lock")))
        draft = Draft(path)
        stack.callback(draft.discard)
        yield draft


class _DraftFile(io.FileIO):
    """Tells a failure to write the store from an `OSError` of the source that is being read meanwhile."""

    def __init__(self, path: Path, store: Path) -> None:
        self._store = store
        with _failing_as_store_error(store):
            super().__init__(path, "w+")

    def write(self, data: Any) -> int:
        with _failing_as_store_error(self._store):
            return super().write(data)


class Draft:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._folder = _beside(path, "partial")
        self._files: list[IO[bytes]] = []

    def writer(self) -> BlockWriter:
        self.discard()  # What a killed writer left.
        with _failing_as_store_error(self._path):
            self._folder.mkdir()
        return BlockWriter(self._new_file, MOST_PROPERTIES)

    def publish(self, writer: BlockWriter, report: Report, fingerprint: str | None) -> None:
        with _failing_as_store_error(self._path):
            self._move_into_place(self._complete(writer, report, fingerprint))

    def discard(self) -> None:
        for file in self._files:
            with suppress(OSError, StoreError):  # On a full disk, closing fails as writing did.
                file.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _complete(self, writer: BlockWriter, report: Report, fingerprint: str | None) -> Path:
        block = writer.to_block()
        properties = {name: f"property_{i}" for i, name in enumerate(writer.properties)}
        atom_properties = {name: f"atom_property_{i}" for i, name in enumerate(writer.atom_properties)}
        columns = writer.fields | {"report": self._report_column(report)}
        columns |= {array: writer.properties[name] for name, array in properties.items()}
        columns |= {array: writer.atom_properties[name] for name, array in atom_properties.items()}

        folder = self._folder / "store"
        folder.mkdir()
        arrays = {name: _seal(column, folder / f"{name}.npy") for name, column in columns.items()}
        manifest = Manifest(
            len(block.cell), len(block.numbers), fingerprint, properties, atom_properties, arrays
        )
        with (folder / NAME).open("w", encoding="ascii") as file:
            file.write(manifest.to_json())
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(folder)
        return folder

    def _new_file(self) -> IO[bytes]:
        self._files.append(io.BufferedRandom(_DraftFile(self._folder / str(len(self._files)), self._path)))
        return self._files[-1]

    def _report_column(self, report: Report) -> Column:
        column = Column(self._new_file, np.uint8)
        column.append(np.frombuffer(json.dumps(vars(report), separators=(",", ":")).encode(), np.uint8))
        column.finish()
        return column

    def _move_into_place(self, folder: Path) -> None:
        """A folder cannot be renamed over another, so for a moment there is no store; never a mixed one."""
        _check_replaceable(self._path)
        old = self._folder / "old"
        if self._path.exists():
            self._path.rename(old)
        try:
            folder.rename(self._path)
        except BaseException:
            if old.exists() and not self._path.exists():
                old.rename(self._path)
            raise
        _sync_folder(self._path.parent)


def _seal(column: Column, path: Path) -> ArrayEntry:
    os.fsync(column.file.fileno())
    Path(column.file.name).rename(path)
    shape = [column.rows, *column.row_shape]
    return ArrayEntry(column.dtype.str, shape, path.stat().st_size, checksum(column.file))


def _check_replaceable(path: Path) -> None:
    """Only a store or an empty folder may be replaced, and only if nothing else would go with it."""
    if not path.exists():
        return
    if not path.is_dir() or (any(path.iterdir()) and not is_store(path)):
        raise StoreError(f"{path} exists and is not a store, so it is left as it is. Choose another path.")
    if is_newer(path):
        raise StoreError(
            f"{path} is a store of a newer lazygraph, so it is left as it is. Choose another path."
        )
    for entry in sorted(path.iterdir()):
        if entry.is_dir() or not re.fullmatch(_OWN_FILES, entry.name):
            raise StoreError(
                f"The store {path} also holds {entry.name!r}, which would be lost. Move that away."
            )


@contextmanager
def _failing_as_store_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"The store {path} cannot be written: {error}. Free some space, or choose another path."
        ) from error


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder.
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
