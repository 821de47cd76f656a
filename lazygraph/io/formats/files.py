"""A file on disk or in an archive, read through its compression and within a size limit."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

import numpy as np

from lazygraph.io.formats.parsing import LimitError, decode

# About four million atoms of XYZ. A file may hold any number of structures of this size.
MAX_STRUCTURE_BYTES = 256 * 2**20
MAX_STRUCTURE_LINES = 5_000_000
# The cells of a table, or the values in one record of JSON or Parquet. Each takes up to 70 bytes in Python.
MAX_VALUES = 20_000_000
# A larger file of many structures is read in pieces, and must be in UTF-8.
MAX_DECODED_BYTES = 8 * 2**20
_PIECE = 2**16

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def split_compression(name: str) -> tuple[str, str]:
    """Return, say, ("a.cif", ".gz") for "a.cif.gz" and ("a.cif", "") for "a.cif"."""
    stem, dot, extension = name.rpartition(".")
    suffix = (dot + extension).lower()
    return (stem, suffix) if suffix in _DECOMPRESSORS else (name, "")


@dataclass(slots=True)
class File:
    """A file on disk or in an archive. It meters what is read for each structure, against the limits."""

    name: str
    location: str  # What a message calls it.
    size: int
    open_raw: Callable[[], IO[bytes]]
    path: str | None = None  # None within an archive.
    bytes_pending: int = 0  # Read since the last whole structure.
    lines_pending: int = 0

    @staticmethod
    def on_disk(name: str, location: str, path: str) -> File:
        try:
            size = os.stat(path).st_size  # noqa: PTH116 - a Path for each file takes as long as reading it
        except OSError:
            size = 0  # Opening it gives the reason.
        return File(name, location, size, partial(io.FileIO, path), path)

    def portable(self) -> File:
        """Return a file that another process can open, which takes a copy of an archive's member."""
        if self.path is not None:
            return self
        with self.open_raw() as raw:
            return replace(self, open_raw=partial(io.BytesIO, raw.read()))

    def restart_meter(self) -> int:
        """Begin another structure, and return the bytes that the last one took."""
        size, self.bytes_pending, self.lines_pending = self.bytes_pending, 0, 0
        return size

    @contextmanager
    def _unpacked(self) -> Iterator[IO[bytes]]:
        self.restart_meter()
        decompress = _DECOMPRESSORS.get(split_compression(self.name)[1], nullcontext)
        with self.open_raw() as raw, decompress(raw) as stream:
            yield stream

    @contextmanager
    def binary(self) -> Iterator[io.BufferedReader]:
        with self._unpacked() as stream:
            yield io.BufferedReader(_Metered(stream, self), buffer_size=_PIECE)

    @contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        with self._unpacked() as stream:
            head = stream.read(MAX_DECODED_BYTES)
            if len(head) < MAX_DECODED_BYTES:
                head = decode(head).encode()
            data = io.BufferedReader(_Metered(stream, self, head), buffer_size=_PIECE)
            yield io.TextIOWrapper(data, "utf-8-sig")

    def head(self) -> bytes:
        """Return its first bytes, which may show its format."""
        with self._unpacked() as stream:
            return stream.read(MAX_DECODED_BYTES)

    @contextmanager
    def plain_path(self, is_limited: bool = True) -> Iterator[str]:
        """Yield the path of the file or of an unpacked copy, for libraries that open files by path."""
        if self.path is not None and not split_compression(self.name)[1]:
            yield self.path
            return
        with TemporaryDirectory(prefix="lazygraph-") as scratch:
            path = Path(scratch, "unpacked")
            with self.binary() if is_limited else self._unpacked() as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield str(path)

    def read_text(self) -> str:
        """Return the whole text, with Unix's line ends."""
        check_size(size=self.size)
        if split_compression(self.name)[1] or self.size > MAX_STRUCTURE_LINES:
            with self.binary() as stream:
                data = b"".join(iter(partial(stream.read, _PIECE), b""))
        else:
            # It is within both limits, and the meter would take longer than the reading.
            with self.open_raw() as raw:
                data = raw.read()
        text = decode(data)
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text

    def pieces(self) -> Iterator[str]:
        """Yield its text in pieces of whole lines."""
        with self.text() as stream:
            while piece := stream.read(_PIECE) + stream.readline():
                yield piece

    def sections(self, mark: str, is_end: Callable[[str], bool]) -> Iterator[tuple[str, str]]:
        """Yield the text above each line that `is_end`, with that line, and last what is left, with "".

        Every such line must hold `mark`. Text without it is not cut into lines, which is most of the work.
        """
        above: list[str] = []
        for piece in self.pieces():
            for text in io.StringIO(piece) if mark in piece else [piece]:
                if mark in text and is_end(text):
                    yield "".join(above), text
                    above = []
                else:
                    above.append(text)
        yield "".join(above), ""


def check_size(size: int = 0, lines: int = 0, values: int = 0) -> None:
    """Raise if so many bytes, lines or values are too much to read at once."""
    if size > MAX_STRUCTURE_BYTES or lines > MAX_STRUCTURE_LINES or values > MAX_VALUES:
        raise LimitError(
            f"more than {MAX_STRUCTURE_BYTES // 2**20} MiB, {MAX_STRUCTURE_LINES:,} lines or {MAX_VALUES:,} "
            "values would have to be read at once, which is the limit. Unpack or split the file."
        )


class _Metered(io.RawIOBase):
    """Stops a small compressed file from unpacking into all of memory."""

    def __init__(self, stream: IO[bytes], file: File, head: bytes = b"") -> None:
        self._head = io.BytesIO(head)
        self._stream = stream
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._stream.read(len(buffer))
        self._file.bytes_pending += len(data)
        codes = np.frombuffer(data, np.uint8)  # NumPy counts several times as fast as `bytes.count`.
        self._file.lines_pending += max(int(np.count_nonzero(codes == end)) for end in b"\n\r")
        check_size(size=self._file.bytes_pending, lines=self._file.lines_pending)
        buffer[: len(data)] = data
        return len(data)
