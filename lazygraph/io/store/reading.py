"""Opening a store memory-mapped."""

import json
import mmap
import os
import re
from contextlib import suppress
from functools import cached_property
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.typing import NDArray

from lazygraph.common.files import raise_if_of_machine
from lazygraph.errors import StoreError
from lazygraph.io.store.columns import map_array
from lazygraph.io.store.manifest import ArrayEntry, Manifest, checksum, damaged, is_store, read_manifest
from lazygraph.io.store.verifying import Origin
from lazygraph.report import Reduction, Remark, Report
from lazygraph.structures import GEOMETRY, Structures
from lazygraph.structures.core import FIELDS, from_block
from lazygraph.structures.elements import is_occupant
from lazygraph.structures.frames import Block
from lazygraph.structures.ids import Ids

_PIECE = 2**17


class StoredStructures(Structures):
    """Structures mapped from a store. They pickle as its path, so workers and ranks share its pages."""

    def __init__(self, path: Path, manifest: Manifest, arrays: dict[str, NDArray[Any]]) -> None:
        geometry: dict[str, Any] = {name: arrays[name] for name in GEOMETRY}
        block = Block(
            ids=Ids(arrays["ids"], arrays["ids_ptr"]),
            properties={name: arrays[array] for name, array in manifest.properties.items()},
            atom_properties={name: arrays[array] for name, array in manifest.atom_properties.items()},
            tags={name: Ids(arrays[array], arrays[f"{array}_ptr"]) for name, array in manifest.tags.items()},
            origins=(Origin(str(path), manifest.digest),),
            **geometry,
        )
        # Tensors made in inference mode do not count their changes.
        with torch.inference_mode(False):
            vars(self).update(vars(from_block(block, Report())))
        del self.report
        self._path, self._manifest, self._arrays = path, manifest, arrays
        # What an older store does not record shows in its report, and in ALIGNN's name for an energy.
        unrecorded: dict[str, Any] = {"reduced": _was_reduced(manifest, arrays["report"])}
        if "total_energy" in manifest.properties:
            unrecorded["of_alignn"] = ["total_energy"]
        self._reading = unrecorded | (manifest.reading or {})
        self._as_opened = self._state()

    @cached_property
    def report(self) -> Report:  # type: ignore[override]
        """The report, which is decoded at first use, as it may list millions of reductions."""
        try:
            data = json.loads(self._arrays["report"].tobytes())
            report = Report(**{kind: data[kind] for kind in vars(Report()) if kind in data})
            report.reduced = [Reduction(*entry[:3]) for entry in report.reduced]
            for remarks in (report.skipped, report.warnings, report.converted):
                remarks[:] = [Remark(*entry[:2]) for entry in remarks]
        except (ValueError, TypeError, RecursionError) as error:
            raise damaged(self._path, f"its report cannot be read ({error})") from error
        return report

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The store may be gone, and a new tensor from inference mode has no version.
        with suppress(StoreError, RuntimeError):
            arrays = self._arrays.values()
            is_same = self._state() == self._as_opened and not any(map(_was_written_to, arrays))
            if is_same and read_manifest(self._path).digest == self._manifest.digest:
                return _reopen, (str(self._path), self._manifest.digest)
        # The path no longer stands for these structures, so their values must travel.
        state = {"_origins": self._origins, "_reading": self._reading}
        return Structures, tuple(getattr(self, name) for name in FIELDS), state

    def _state(self) -> list[tuple[str, int, int, Any]]:
        """Return what changes if a field is replaced or written to. Holding the values keeps ids unique."""
        fields = [(name, getattr(self, name)) for name in FIELDS if name != "report"]
        for kind in ("properties", "atom_properties", "tags"):
            fields += [(f"{kind}/{name}", value) for name, value in getattr(self, kind).items()]
        return [(name, id(value), getattr(value, "_version", 0), value) for name, value in fields]


def _was_reduced(manifest: Manifest, report: NDArray[np.uint8]) -> bool:
    """Tell whether a store that does not record it may hold reduced cells, without decoding its report."""
    if re.match(rb'\{\s*"reduced":\s*\[\s*\[', report[:64].tobytes()):
        return True
    # A slice that was saved has lost its report.
    is_primitive = bool(manifest.reading and manifest.reading.get("primitive"))
    return is_primitive and manifest.source is None and all(map(is_occupant, manifest.atom_properties))


def _was_written_to(array: NDArray[Any]) -> bool:
    """Ask Linux whether a map was written to, since torch does not see writes through NumPy.

    Otherwise spawned workers would get the old labels in silence. Comparing would read the whole store.
    """
    first = array.ctypes.data // mmap.PAGESIZE
    last = (array.ctypes.data + array.nbytes - 1) // mmap.PAGESIZE
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            pages = np.frombuffer(os.pread(pagemap.fileno(), 8 * (last - first + 1), 8 * first), np.uint64)
    except OSError:
        return False
    # The top bits mean present, swapped, and backed by a file.
    return bool(np.isin(pages >> np.uint64(61), (0b100, 0b010)).any())


def _reopen(path: str, digest: str) -> StoredStructures:
    """Open the store of a pickle. Pickles name this function and its module, so neither may move."""
    structures = open_store(path)
    if structures._manifest.digest != digest:
        raise StoreError(f"The store {path} was replaced after these structures were pickled. Load it again.")
    return structures


def open_store(path: str | os.PathLike[str]) -> StoredStructures:
    """Map a store, having checked all that takes no reading of its atoms."""
    path = Path(path).expanduser().resolve()
    if not is_store(path):
        raise StoreError(f"There is no store at {path}. Check the path, or pack one there.")
    while True:
        manifest = read_manifest(path)
        try:
            _check_layout(path, manifest)
            arrays = {name: _open_array(path, name, manifest) for name in manifest.arrays}
        except StoreError:
            if read_manifest(path) == manifest:
                raise
        else:
            # If the store was replaced meanwhile, the arrays may be a mix of both.
            if read_manifest(path) == manifest:
                return StoredStructures(path, manifest, arrays)


def _check_layout(path: Path, manifest: Manifest) -> None:
    """Raise unless the manifest lists each array with the type and shape that it must have."""
    structures, atoms, arrays = manifest.structures, manifest.atoms, manifest.arrays
    try:
        wanted = [
            ("numbers", "<i8", [atoms]),
            ("positions", "<f8", [atoms, 3]),
            ("cell", "<f8", [structures, 3, 3]),
            ("pbc", "|b1", [structures, 3]),
            ("ptr", "<i8", [structures + 1]),
            ("report", "|u1", arrays["report"].shape[:1] or [0]),
        ]
        for name in ("ids", *manifest.tags.values()):
            wanted += [(name, "|u1", arrays[name].shape[:1] or [0]), (f"{name}_ptr", "<i8", [structures + 1])]
        for names, rows in ((manifest.properties, structures), (manifest.atom_properties, atoms)):
            wanted += [(name, arrays[name].dtype, [rows, *arrays[name].shape[1:]]) for name in names.values()]
        for name, *layout in wanted:
            found = [arrays[name].dtype, arrays[name].shape]
            if found != layout:
                raise damaged(path, f"{name}.npy is listed as {found}, but must be {layout}")
    except (KeyError, TypeError) as error:
        raise damaged(path, f"its manifest is incomplete ({error!r})") from error


def _open_array(path: Path, name: str, manifest: Manifest) -> NDArray[Any]:
    """Map an array, having checked its header, and the content of offsets and texts."""
    try:
        with (path / f"{name}.npy").open("rb") as file:
            dtype, shape = _check_header(file, manifest.arrays[name])
            array = map_array(file, dtype, shape)
            texts = name.removesuffix("_ptr")
            if name == "ptr":
                _check_offsets(file, manifest.atoms)
            elif texts in ("ids", *manifest.tags.values()):
                if name != texts:
                    _check_offsets(file, manifest.arrays[texts].shape[0])
                # Damaged text would fail wherever it is first decoded, or name another structure.
                if checksum(file) != manifest.arrays[name].sha256:
                    raise ValueError("it does not match its checksum")
    # NumPy parses a header as Python, which fails in many ways.
    except Exception as error:
        raise_if_of_machine(error)
        raise damaged(path, f"{name}.npy cannot be used ({error})") from error
    return array


def _check_header(file: IO[bytes], entry: ArrayEntry) -> tuple[np.dtype[Any], tuple[int, ...]]:
    size = os.fstat(file.fileno()).st_size
    if size != entry.bytes:
        raise ValueError(f"it has {size} bytes, not {entry.bytes}")
    if npy.read_magic(file) != (1, 0):
        raise ValueError("it is not in version 1.0 of NumPy's format")
    shape, is_fortran, dtype = npy.read_array_header_1_0(file)
    if (dtype.str, list(shape)) != (entry.dtype, entry.shape) or is_fortran:
        raise ValueError(f"it holds {dtype.str} {list(shape)}, not {entry.dtype} {entry.shape}")
    if dtype.kind not in "biufc" or not dtype.isnative or file.tell() + prod(shape) * dtype.itemsize != size:
        raise ValueError(f"it is no whole array of little-endian numbers, but {dtype.str} {list(shape)}")
    return dtype, shape


def _check_offsets(file: IO[bytes], end: int) -> None:
    """Raise unless they rise from 0 to `end`. Reading the map instead would keep its pages resident."""
    last = None
    while piece := file.read(8 * _PIECE):
        offsets = np.frombuffer(piece, np.int64)
        starts_well = offsets[0] == 0 if last is None else offsets[0] >= last
        if not starts_well or (offsets[1:] < offsets[:-1]).any():
            raise ValueError("its offsets do not rise from 0")
        last = offsets[-1]
    if last != end:
        raise ValueError(f"its offsets end at {last}, not at {end}")
