"""Arrays that grow a block at a time, as `.npy` files on disk or in memory."""

import io
import mmap
import sys
from collections.abc import Callable
from math import prod
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

from lazygraph.errors import StoreError
from lazygraph.report import Remark, Report
from lazygraph.structures.core import Structures, from_block
from lazygraph.structures.frames import Block, Columns, nan_dtype, uneven_property
from lazygraph.structures.ids import Ids, empty_texts
from lazygraph.structures.ragged import Integers

NewFile = Callable[[], IO[bytes]]

_PIECE_BYTES = 2**22
_PIECE_STRUCTURES = 4096
# Without it Linux refuses a copy-on-write map that is larger than memory. Python names it from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def map_array(file: IO[bytes], dtype: np.dtype[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Map the rest of a file copy-on-write, as a write to a read-only mapped tensor ends the process."""
    if isinstance(file, io.BytesIO):
        buffer: Any = file.getbuffer()
    else:
        buffer = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return np.frombuffer(buffer, dtype, prod(shape), file.tell()).reshape(shape)


class Column:
    """One growing array, whose type widens to hold what is appended."""

    def __init__(self, new_file: NewFile, dtype: DTypeLike, row_shape: tuple[int, ...] = ()) -> None:
        self._new_file = new_file
        self.row_shape = row_shape
        self._start(np.dtype(dtype))

    def append(self, values: NDArray[Any]) -> None:
        self._widen(np.result_type(self.dtype, values.dtype))
        self.file.write(np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data)
        self.rows += len(values)

    def pad(self, rows: int) -> None:
        """Append NaN until there are `rows`."""
        while self.rows < rows:
            count = min(rows - self.rows, self._rows_per_piece())
            self.append(np.full((count, *self.row_shape), np.nan, nan_dtype(self.dtype)))

    def finish(self, rows: int = 0) -> NDArray[Any]:
        """Return the array, padded to `rows`."""
        self.pad(rows)
        # NumPy leaves room in a header for the number of rows to grow.
        self._write_header()
        self.file.flush()
        return map_array(self.file, self.dtype, (self.rows, *self.row_shape))

    def _start(self, dtype: np.dtype[Any]) -> None:
        self.file, self.dtype, self.rows = self._new_file(), dtype.newbyteorder("<"), 0
        self._write_header()

    def _write_header(self) -> None:
        self.file.seek(0)
        header = {"descr": self.dtype.str, "fortran_order": False, "shape": (self.rows, *self.row_shape)}
        npy.write_array_header_1_0(self.file, header)

    def _widen(self, dtype: np.dtype[Any]) -> None:
        if dtype != self.dtype:
            narrow = self.finish()
            self._start(dtype)
            for start in range(0, len(narrow), self._rows_per_piece()):
                self.append(narrow[start : start + self._rows_per_piece()])

    def _rows_per_piece(self) -> int:
        return 1 + _PIECE_BYTES // max(1, self.dtype.itemsize * prod(self.row_shape))


class TextColumn:
    """Ids or a tag that grow."""

    def __init__(self, new_file: NewFile) -> None:
        self.data, self.ptr = Column(new_file, np.uint8), Column(new_file, np.int64)
        self.ptr.append(np.zeros(1, np.int64))

    def append(self, texts: Ids) -> None:
        self.ptr.append(texts.ptr[1:] + self.data.rows)
        self.data.append(texts.data)

    def pad(self, rows: int) -> None:
        """Append empty texts until there are `rows`."""
        while self.ptr.rows <= rows:
            self.append(empty_texts(min(rows + 1 - self.ptr.rows, _PIECE_BYTES // 8)))

    def finish(self, rows: int = 0) -> Ids:
        self.pad(rows)
        return Ids(self.data.finish(), self.ptr.finish())


class BlockWriter:
    """Joins blocks. A property that only some have is NaN for the rest, and an uneven one is left out."""

    def __init__(self, new_file: NewFile = io.BytesIO, max_properties: int | None = None) -> None:
        self._new_file = new_file
        self._max_properties = max_properties
        self.uneven: dict[str, Remark] = {}
        self.extra_tags: dict[str, None] = {}  # Those for which there was no room.
        self.reading: dict[str, Any] | None = None  # As in `Structures`.
        self._start()

    def _start(self) -> None:
        self.fields = {
            "numbers": Column(self._new_file, np.int64),
            "positions": Column(self._new_file, np.float64, (3,)),
            "cell": Column(self._new_file, np.float64, (3, 3)),
            "pbc": Column(self._new_file, np.bool_, (3,)),
            "ptr": Column(self._new_file, np.int64),
        }
        self.fields["ptr"].append(np.zeros(1, np.int64))
        self.ids = TextColumn(self._new_file)
        self.properties: dict[str, Column] = {}
        self.atom_properties: dict[str, Column] = {}
        self.tags: dict[str, TextColumn] = {}

    def __len__(self) -> int:
        return self.fields["cell"].rows

    def append(self, block: Block) -> None:
        block.verify_origins()
        num_atoms = self.fields["numbers"].rows
        self._append_properties(self.properties, block.properties, len(self), block.ids)
        self._append_properties(self.atom_properties, block.atom_properties, num_atoms, block.ids)
        for name, texts in block.tags.items():
            if name not in self.tags and name not in self.extra_tags:
                if self._has_room(arrays=2):
                    self.tags[name] = TextColumn(self._new_file)
                else:
                    self.extra_tags[name] = None
            if name in self.tags:
                self.tags[name].pad(len(self))
                self.tags[name].append(texts)
        self.fields["ptr"].append(block.ptr[1:] + num_atoms)
        self.ids.append(block.ids)
        for name in ("numbers", "positions", "cell", "pbc"):
            self.fields[name].append(getattr(block, name))

    def leave_out(self, remark: Remark) -> None:
        self.uneven.setdefault(remark.id, remark)
        self.properties.pop(remark.id, None)
        self.atom_properties.pop(remark.id, None)

    def remove(self, name: str) -> None:
        for columns in (self.properties, self.atom_properties, self.tags):
            columns.pop(name, None)

    def reorder(self, order: Integers) -> None:
        block = self._finish()
        self._start()
        for start in range(0, len(order), _PIECE_STRUCTURES):
            self.append(block.take(order[start : start + _PIECE_STRUCTURES]))

    def to_structures(self, report: Report) -> Structures:
        structures = from_block(self._finish(), report)
        structures._reading = self.reading
        return structures

    def _finish(self) -> Block:
        arrays: dict[str, Any] = {name: column.finish() for name, column in self.fields.items()}
        atoms = len(arrays["numbers"])
        return Block(
            ids=self.ids.finish(),
            tags={name: column.finish(len(self)) for name, column in self.tags.items()},
            properties={name: column.finish(len(self)) for name, column in self.properties.items()},
            atom_properties={name: column.finish(atoms) for name, column in self.atom_properties.items()},
            **arrays,
        )

    def no_room_for(self, name: str) -> str:
        return (
            f"A store holds at most {self._max_properties} properties, where a tag counts as two, and "
            f"{name!r} is extra."
        )

    def _has_room(self, arrays: int) -> bool:
        used = len(self.properties) + len(self.atom_properties) + 2 * len(self.tags)
        return self._max_properties is None or used + arrays <= self._max_properties

    def _make_room(self, name: str) -> None:
        """Make room for a property by dropping a tag, since tags come unasked, or else raise."""
        if not self._has_room(arrays=1):
            if not self.tags:
                remedy = "Keep fewer, or join them into a property with several columns."
                raise StoreError(f"{self.no_room_for(name)} {remedy}")
            self.extra_tags[self.tags.popitem()[0]] = None

    def _append_properties(self, columns: dict[str, Column], arrays: Columns, start: int, ids: Ids) -> None:
        for name, values in arrays.items():
            if name in self.uneven:
                continue
            if name not in columns:
                self._make_room(name)
                columns[name] = Column(self._new_file, values.dtype, values.shape[1:])
            if values.shape[1:] == columns[name].row_shape:
                columns[name].pad(start)
                columns[name].append(values)
            else:
                shapes = values.shape[1:], columns[name].row_shape
                self.leave_out(uneven_property(name, f"{ids[0]} or a later one", *shapes))
