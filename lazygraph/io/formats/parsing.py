"""What all readers share: the file and its limits, the call that parses a structure, and numbers in text."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, TypeVar

import numpy as np

from lazygraph.common.files import raise_if_of_machine
from lazygraph.errors import StructureError
from lazygraph.report import LabelFault
from lazygraph.structures.frames import Floats, Frame

Item = TypeVar("Item")
Parse = Callable[[], Frame]

# About four million atoms of XYZ. A file may hold any number of structures of this size.
MAX_STRUCTURE_BYTES = 256 * 2**20
MAX_STRUCTURE_LINES = 5_000_000
# The cells of a table, or the values in one record of JSON or Parquet. Each takes up to 70 bytes in Python.
MAX_VALUES = 20_000_000
# A larger file of many structures is read in pieces, and must be in UTF-8.
MAX_DECODED_BYTES = 8 * 2**20
_PIECE = 2**16

_DECOMPRESSORS: dict[str, Callable[[IO[bytes]], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

# These are tags even where they look like a number or a flag, as in config_type=F for fluorine.
TAG_NAMES = ("config_type", "head", "split", "formula", "date", "doi")
ASK_FOR_ELEMENTS = 'Name the elements of types 1, 2 and so on, as in elements=["Si", "O"].'
# What stands for a value that is not known. Case matters, as Na is sodium.
MISSING_WORDS = ("", "na", "NA", "n/a", "N/A", "nan", "NaN", "None", "null")
# What scripts write in place of a result.
FAILURE = re.compile(
    r"fail(?:ed|ure)?|err(?:or)?|crash(?:ed)?|time[ _-]?out|timed[ _-]out|(?:un|not[ _-]?)converged|missing"
    r"|pending|running|skipped|unknown|tbd|todo|\*+",
    re.IGNORECASE,
)
# Fortran writes 1.0D-3, and Mathematica, which made QM9's files, 1.0*^-3.
_EXPONENT = re.compile(r"(?<=[\d.])(?:[dD]|\*\^)(?=[-+]?\d)")
# Text that has passed through a word processor or a PDF has these for a minus.
MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_SIGN = "[-+\N{MINUS SIGN}\N{EN DASH}]?"
NUMBER_PATTERN = rf"{_SIGN}(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:(?:[eEdD]|\*\^){_SIGN}[0-9]+)?"
_NUMBER = re.compile(NUMBER_PATTERN)
# A decimal comma, digits in groups, or the stars that Fortran prints for a number too wide for its field.
_GROUPED = r"-?\d{1,3}(?:(?:,\d{3})+\.|(?:\.\d{3})+,)\d+"
_GARBLED = re.compile(rf"{_SIGN}\d+,\d+(?:[eE]{_SIGN}\d+)?|{_GROUPED}|[-\d.]*\*{{3}}[-*\d.]*")


class NoStructureError(StructureError):
    """A file is sound but holds something else, as a `config.json` does."""


class LeftOutError(StructureError):
    """A step of a run is unusable. It is skipped and reported, whatever `errors` says."""


class LimitError(StructureError):
    """A file is past one of the stated limits, which hold for every reader."""


@contextmanager
def as_structure_error() -> Iterator[None]:
    """Turn whatever a parsing library raises into a `StructureError`, unless the machine failed."""
    handled = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        raise_if_of_machine(error, handled)
        if isinstance(error, StructureError):
            raise
        if isinstance(error, UnicodeDecodeError):
            raise StructureError(
                f"the byte {error.object[error.start]:#04x} is not UTF-8. Save the file as UTF-8."
            ) from error
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise StructureError(
            f"it cannot be read ({cause}). Check that it is whole, and its format."
        ) from error


@contextmanager
def naming_errors(structure_id: str | None) -> Iterator[None]:
    """Give an error raised in the block the id of its structure, if that could be read."""
    try:
        yield
    except StructureError as error:
        if structure_id is not None:
            vars(error)["structure_id"] = structure_id
        raise


@dataclass(frozen=True)
class Parsed:
    """A `Parse` whose result is known. An error waits for its turn, which no number of workers changes."""

    result: Frame | StructureError

    def __call__(self) -> Frame:
        if isinstance(self.result, StructureError):
            raise self.result
        return self.result


def parse_now(parse: Callable[..., Frame], *arguments: Any) -> Parsed:
    """Call `parse` at once, for what cannot be sent to another process. Keep its result or error."""
    try:
        return Parsed(parse(*arguments))
    except StructureError as error:
        return Parsed(error)


def in_groups(
    items: Iterable[Item], size_of: Callable[[Item], int], max_items: int, full_size: int
) -> Iterator[list[Item]]:
    """Yield the items in lists, each of which ends once it has `max_items` or reaches `full_size`."""
    group: list[Item] = []
    size = 0
    for item in items:
        group.append(item)
        size += size_of(item)
        if len(group) == max_items or size >= full_size:
            yield group
            group, size = [], 0
    if group:
        yield group


def split_compression(name: str) -> tuple[str, str]:
    """Return, say, ("a.cif", ".gz") for "a.cif.gz" and ("a.cif", "") for "a.cif"."""
    stem, dot, extension = name.rpartition(".")
    suffix = (dot + extension).lower()
    return (stem, suffix) if suffix in _DECOMPRESSORS else (name, "")


@dataclass(slots=True)
class File:
    """A file on disk or in an archive. It counts what is read for each structure, against the limits."""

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
        return File(name, location, size, open_raw=partial(io.FileIO, path), path=path)

    def portable(self) -> File:
        """Return a file that another process can open, which takes a copy of an archive's member."""
        if self.path is not None:
            return self
        with self.open_raw() as raw:
            return replace(self, open_raw=partial(io.BytesIO, raw.read()))

    def restart_count(self) -> int:
        """Begin another structure, and return the bytes that the last one took."""
        size, self.bytes_pending, self.lines_pending = self.bytes_pending, 0, 0
        return size

    @contextmanager
    def _unpacked(self) -> Iterator[IO[bytes]]:
        self.restart_count()
        decompress = _DECOMPRESSORS.get(split_compression(self.name)[1], nullcontext)
        with self.open_raw() as raw, decompress(raw) as stream:
            yield stream

    @contextmanager
    def binary(self) -> Iterator[io.BufferedReader]:
        with self._unpacked() as stream:
            yield io.BufferedReader(_LimitedStream(stream, self), buffer_size=_PIECE)

    @contextmanager
    def text(self) -> Iterator[io.TextIOWrapper]:
        with self._unpacked() as stream:
            head = stream.read(MAX_DECODED_BYTES)
            if len(head) < MAX_DECODED_BYTES:
                head = decode(head).encode()
            data = io.BufferedReader(_LimitedStream(stream, self, head), buffer_size=_PIECE)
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
            source = self.binary() if is_limited else self._unpacked()
            with source as stream, path.open("wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield str(path)

    def read_text(self) -> str:
        """Return the whole text, with Unix's line ends."""
        check_size(size=self.size)
        if split_compression(self.name)[1] or self.size > MAX_STRUCTURE_LINES:
            with self.binary() as stream:
                data = b"".join(iter(partial(stream.read, _PIECE), b""))
        else:
            # It is within both limits, and counting would take longer than the reading.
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
            parts = io.StringIO(piece) if mark in piece else [piece]
            for text in parts:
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


class _LimitedStream(io.RawIOBase):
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


def decode(data: bytes) -> str:
    """Return text in UTF-8, in Windows' code page as Excel saves it, or with a byte-order mark."""
    from bs4.dammit import UnicodeDammit

    if not data:  # Some releases of the library would return "b''".
        return ""
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_garbled(text: str) -> bool:
    """Tell whether `text` was meant to be numbers, but one of them cannot be read."""
    if "," not in text and "*" not in text:
        return False
    spoiled = [word for word in text.split() if not is_number(word)]
    return bool(spoiled) and all(map(_GARBLED.fullmatch, spoiled))


def garbled(name: str, text: str) -> LabelFault:
    """Return the fault of a label that was meant to be a number."""
    return LabelFault(
        f"{name} is {excerpt(text)}, which is no number. Write it in full with a decimal point, "
        "or choose the other labels with labels=.",
        name,
    )


def to_float(text: str) -> float:
    if not text.isascii():
        text = text.translate(MINUS_SIGNS)
    has_odd_exponent = "*" in text or "d" in text.lower()
    try:
        return float(_EXPONENT.sub("e", text) if has_odd_exponent else text)
    except ValueError:
        raise StructureError(f"{excerpt(text)} stands where a number should. Correct it.") from None


def to_floats(texts: Sequence[Any]) -> Floats:
    """Convert texts, or rows of them that are equally long."""
    try:
        return np.array(texts, dtype=np.float64)
    except ValueError:
        return np.vectorize(to_float, otypes=[np.float64])(np.array(texts, dtype=object))


def excerpt(text: str, length: int = 40) -> str:
    """Quote the start of a user's text, with control characters escaped."""
    text = text.strip()
    return repr(text if len(text) <= length else text[:length] + "...")


def truncated(what: str) -> StructureError:
    return StructureError(f"{what}, so the file seems to be cut short. Copy or write it again.")
