"""Writing a store beside its place, and moving it there once it is whole."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import IO

import numpy as np

from lazygraph.common.files import replacing
from lazygraph.errors import StoreError
from lazygraph.io.store.columns import BlockWriter, Column
from lazygraph.io.store.manifest import (
    MANIFEST_FILE,
    ArrayEntry,
    Manifest,
    checksum,
    is_newer,
    is_store,
    read_manifest,
)
from lazygraph.io.store.reading import open_store
from lazygraph.io.store.verifying import verify
from lazygraph.report import Report, warning_lines
from lazygraph.structures import Structures
from lazygraph.structures.core import to_block
from lazygraph.structures.frames import Block
from lazygraph.structures.ragged import Integers

# Each mapped array holds a file open, two while it is written, and the usual limit is 1,024.
_MAX_PROPERTIES = 256
_OWN_FILES = (
    r"manifest\.json|(numbers|positions|cell|pbc|ptr|(ids|tag_\d+)(_ptr)?|report|(atom_)?property_\d+)\.npy"
)
# A warning may quote an id of any length, but a manifest must stay small.
_LONGEST_WARNING = 10_000
# NFS gives such a name to a deleted file that is still open.
_DELETED_ON_NFS = r"\.nfs[0-9A-Fa-f]{8,}"


def save(structures: Structures, path: str | os.PathLike[str]) -> None:
    """Write `structures` as a store at `path`."""
    with open_draft(path, fingerprint=None) as draft:
        draft.append(to_block(structures))
        draft.reading = structures._reading
        if draft.extra_tags:
            raise StoreError(f"{draft.no_room_for(next(iter(draft.extra_tags)))} Keep fewer tags.")
        draft.publish(structures.report)


def retire_if_damaged(path: Path, source: str) -> str | None:
    """Verify any store at `path`. A damaged one stays but is never reused, and a note is returned.

    If it is its own `source`, there is nothing to pack it from, and the damage is raised.
    """
    path = path.expanduser().resolve()
    if not is_store(path):
        return None
    try:
        verify(path)
    except StoreError:
        if is_newer(path) or Path(os.path.expanduser(source)).resolve() == path:  # noqa: PTH111
            raise
        with open_draft(path, fingerprint=None) as draft:
            draft.remove_fingerprint()
        return f"The store {path} is damaged, so it is packed again."
    return None


@contextmanager
def open_draft(path: str | os.PathLike[str], fingerprint: str | None) -> Iterator[Draft]:
    """Hold the lock of the store at `path`, and leave nothing of a draft that is not published."""
    from filelock import FileLock

    path = Path(path).expanduser().resolve()
    with ExitStack() as resources:
        with _failing_as_store_error(path):
            _check_replaceable(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            resources.enter_context(FileLock(path.with_name(f".{path.name}.lock")))
            folder = path.with_name(f".{path.name}.partial")
            shutil.rmtree(folder, ignore_errors=True)  # What a killed writer left.
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            folder.mkdir()
            draft = Draft(path, folder, fingerprint, resources)
        yield draft


class Draft(BlockWriter):
    """Writes its arrays into `folder`, and publishes them as the store at `path`."""

    def __init__(self, path: Path, folder: Path, fingerprint: str | None, resources: ExitStack) -> None:
        self._path, self._folder, self._fingerprint, self._resources = path, folder, fingerprint, resources
        self._numbers = count()
        super().__init__(self._open_file, _MAX_PROPERTIES)

    def append(self, block: Block) -> None:
        with _failing_as_store_error(self._path):
            super().append(block)

    def reorder(self, order: Integers) -> None:
        with _failing_as_store_error(self._path):
            super().reorder(order)

    def publish(self, report: Report) -> None:
        with _failing_as_store_error(self._path):
            self._move_into_place(self._complete(report))

    def remove_fingerprint(self) -> None:
        """Take the fingerprint from the store that this draft would replace."""
        try:
            manifest = replace(read_manifest(self._path), source=None)
        except StoreError:
            return  # Nor will it open.
        with (
            _failing_as_store_error(self._path),
            replacing(self._path / MANIFEST_FILE, partial=self._folder / MANIFEST_FILE) as file,
        ):
            file.write(manifest.to_json())

    def to_structures(self, report: Report) -> Structures:
        self.publish(report)
        return open_store(self._path)

    def _complete(self, report: Report) -> Path:
        """Give the arrays their names, write the manifest, and return the folder of the new store."""
        block = self._finish()
        properties = {name: f"property_{i}" for i, name in enumerate(self.properties)}
        atom_properties = {name: f"atom_property_{i}" for i, name in enumerate(self.atom_properties)}
        tags = {name: f"tag_{i}" for i, name in enumerate(self.tags)}
        columns = self.fields | {"ids": self.ids.data, "ids_ptr": self.ids.ptr}
        for name, array in tags.items():
            columns |= {array: self.tags[name].data, f"{array}_ptr": self.tags[name].ptr}
        columns["report"] = Column(self._open_file, np.uint8)
        text = json.dumps(vars(report), separators=(",", ":"))
        columns["report"].append(np.frombuffer(text.encode(), np.uint8))
        columns["report"].finish()
        columns |= {array: self.properties[name] for name, array in properties.items()}
        columns |= {array: self.atom_properties[name] for name, array in atom_properties.items()}

        folder = self._folder / "store"
        folder.mkdir()
        manifest = Manifest(
            structures=len(self),
            atoms=len(block.numbers),
            source=self._fingerprint,
            properties=properties,
            atom_properties=atom_properties,
            arrays={name: _finish_file(column, folder / f"{name}.npy") for name, column in columns.items()},
            tags=tags,
            warnings=[line[:_LONGEST_WARNING] for line in warning_lines(report)],
            reading=self.reading,
        )
        with replacing(folder / MANIFEST_FILE) as file:
            file.write(manifest.to_json())
        for hidden in self._path.glob(".*"):
            if not hidden.is_dir() and not re.fullmatch(_DELETED_ON_NFS, hidden.name):
                shutil.copy2(hidden, folder, follow_symlinks=False)
        _sync_folder(folder)
        return folder

    def _open_file(self) -> IO[bytes]:
        file = (self._folder / str(next(self._numbers))).open("w+b")
        self._resources.callback(_close, file)
        return file

    def _move_into_place(self, folder: Path) -> None:
        """Put `folder` in the old store's place. For a moment there is no store, but never a mixed one."""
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


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing fails as writing did.
        file.close()


def _finish_file(column: Column, path: Path) -> ArrayEntry:
    """Flush a finished column, move its file to `path`, and return its entry in the manifest."""
    os.fsync(column.file.fileno())
    Path(column.file.name).rename(path)
    shape = [column.rows, *column.row_shape]
    return ArrayEntry(column.dtype.str, shape, path.stat().st_size, checksum(column.file))


def _check_replaceable(path: Path) -> None:
    """Raise unless `path` is free, an empty folder, or a store that holds nothing else.

    Hidden files, which desktops leave unasked, are no obstacle: they are copied into the new store.
    """
    if not path.exists():
        return
    if not path.is_dir() or (any(path.iterdir()) and not is_store(path)):
        raise StoreError(f"{path} exists and is not a store, so it is left as it is. Choose another path.")
    if is_newer(path):
        raise StoreError(
            f"{path} is a store of a newer lazygraph, so it is left as it is. Choose another path."
        )
    for entry in sorted(path.iterdir()):
        if entry.is_dir() or not (entry.name.startswith(".") or re.fullmatch(_OWN_FILES, entry.name)):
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


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        # Some network file systems cannot sync a folder.
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
