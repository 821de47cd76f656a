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

from lazygraph.errors import StructureError
from lazygraph.io.formats.text import decode, decoding, find_encoding

# About four million atoms of XYZ. A file may hold any number of structures of this size.
MAX_STRUCTURE_BYTES = 256 * 2**20
MAX_STRUCTURE_LINES = 5_000_000
_PIECE = 2**16
_ENCODING_SAMPLE = 2**20
# gzip unpacks to at most 1,032 times its size, so a smaller file is within the limit.
_MEASURED_FROM_BYTES = MAX_STRUCTURE_BYTES // 1032

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def split_compression(name: str) -> tuple[str, str]:
    """Return, say, ("a.cif", ".gz") for "a.cif.gz" and ("a.cif", "") for "a.cif"."""
    stem, dot, extension = name.rpartition(".")
    suffix = (dot + extension).lower()
    return (stem, suffix) if suffix in _DECOMPRESSORS else (name, "")


@dataclass(slots=True)
class File:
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
            head = stream.read(_ENCODING_SAMPLE)
            encoding, start = find_encoding(_whole_characters(head))
            data = io.BufferedReader(_Metered(stream, self, head[start:]), buffer_size=_PIECE)
            with decoding(encoding):
                yield io.TextIOWrapper(data, encoding)

    def head(self) -> bytes:
        """Return the bytes that decide its encoding."""
        with self._unpacked() as stream:
            return _whole_characters(stream.read(_ENCODING_SAMPLE))

    @contextmanager
    def plain_path(self, is_limited: bool = True) -> Iterator[str]:
        """For libraries that seek and open by path. A copy never has the member's own name."""
        if self.path is not None and not split_compression(self.name)[1]:
            yield self.path
            return
        with TemporaryDirectory(prefix="lazygraph-") as scratch:
            path = Path(scratch, "unpacked")
            with self.binary() if is_limited else self._unpacked() as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield str(path)

    def read_text(self) -> str:
        if split_compression(self.name)[1]:
            if self.path is not None and self.size > _MEASURED_FROM_BYTES:
                # Unpacking it without keeping it finds one too large several times sooner.
                with self.binary() as data:
                    while data.read(_PIECE):
                        pass
            with self.text() as stream:
                return stream.read()
        # Its size is known, so it needs no meter, which would take longer than the reading.
        if self.size > MAX_STRUCTURE_BYTES:
            raise _too_large()
        with self.open_raw() as raw:
            text = decode(raw.read())
        return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text

    def sections(self, mark: str, is_end: Callable[[str], bool]) -> Iterator[tuple[str, bool]]:
        """Yield the text above each line that `is_end`, with True, and last what is left, with False.

        Every such line must hold `mark`. Text without it is not cut into lines, which is most of the work.
        """
        pieces: list[str] = []
        with self.text() as stream:
            while text := stream.read(_PIECE) + stream.readline():
                if mark not in text:
                    pieces.append(text)
                    continue
                for line in io.StringIO(text):
                    if is_end(line):
                        yield "".join(pieces), True
                        pieces = []
                    else:
                        pieces.append(line)
        yield "".join(pieces), False


def _too_large() -> StructureError:
    return StructureError(
        f"more than {MAX_STRUCTURE_BYTES // 2**20} MiB or {MAX_STRUCTURE_LINES:,} lines would have "
        "to be read at once, which is the limit. Unpack or split the file."
    )


def _whole_characters(head: bytes) -> bytes:
    """A sample that ends within a character would not pass for UTF-8 or UTF-16."""
    if len(head) < _ENCODING_SAMPLE:
        return head
    return head[: next((end for end in range(len(head), 0, -4) if head[end - 4 : end].isascii()), None)]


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
        if self._file.bytes_pending > MAX_STRUCTURE_BYTES or self._file.lines_pending > MAX_STRUCTURE_LINES:
            raise _too_large()
        buffer[: len(data)] = data
        return len(data)
