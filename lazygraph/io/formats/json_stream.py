"""JSON, a value at a time. ijson refuses NaN and Infinity, which Python writes for labels."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import IO, Any

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import LimitError, check_size, excerpt

Key = str | int

# In characters. A value up to this long is decoded at once.
_WINDOW = 2**18
# A cut within a word, such as -Infinity, is reported at the start of the word.
_LONGEST_WORD = 16
_SPACE = re.compile(r"\s*")
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{}]')
_UNLESS_MARK = bytes(set(range(256)) - set(b'[]{}"'))
_AS_STEP = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")


def _as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dict, or raise if a key repeats: Python would keep its last value."""
    members = dict(pairs)
    if len(members) < len(pairs):
        raise _repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_as_dict)


def read_lines(lines: Iterable[str]) -> Iterator[Any]:
    """Yield the value on each line, or what is wrong with the line. A file that is cut short is refused."""
    for number, line in enumerate(lines, 1):
        try:
            check_size(values=line.count(","))
            if not line.isspace():
                yield _DECODER.decode(line.rstrip("\n"))
        except json.JSONDecodeError as error:
            fault = _invalid(error.msg, line[error.pos :], number, error.colno)
            if not line.endswith("\n") and line.startswith("{") and not line.endswith("}"):
                raise fault from error
            yield fault
        except (StructureError, RecursionError) as error:
            yield StructureError(f"line {number}: {error}")


class JsonStream:
    """Reads a window of a file at a time. A value that goes beyond the window is left `Unread`."""

    def __init__(self, stream: IO[str], head: str = "") -> None:
        self._stream = stream
        self._text = head
        self._at = 0
        self._line = self._column = 1  # Where `_text` begins in the file.
        self._has_ended = False
        # Of the large values that begin near the start of another, by their place in `_text`.
        self._outlines: dict[int, Any] = {}

    def peek(self) -> str:
        """Return the next character that is no space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._has_ended or len(self._text) - self._at >= _WINDOW:
                return self._text[self._at : self._at + 1]
            more = self._stream.read(_WINDOW)
            self._extend([more])
            self._has_ended = not more

    def value(self) -> Any:
        """Return the next value. If that is `Unread`, it must be read before the one after it."""
        self.peek()
        return Unread(self) if self._at in self._outlines else self._decode(may_be_cut=not self._has_ended)

    def whole_value(self) -> Any:
        """Return the next value. Its end is found first, so that one beyond the limits is refused quickly."""
        pieces, brackets = [self._text[self._at :]], _Brackets()
        while pieces[-1] and not brackets.close_in(pieces[-1]):
            pieces.append(self._stream.read(_WINDOW))
        self._extend(pieces[1:])
        pieces.clear()
        return self._decode(may_be_cut=False)

    def remaining_values(self) -> Iterator[Any]:
        """Yield each value up to the end of the file, whole."""
        while self.peek():
            yield read_whole(self.value())

    def members(self) -> Iterator[tuple[Key, Any]]:
        """Enter a dict or a list, and yield its keys or positions with their values."""
        closer = "}" if self.peek() == "{" else "]"
        self._at += 1
        position, keys = 0, set()
        while self.peek() != closer:
            if position:
                self._expect(",")
            key = position
            if closer == "}":
                if self.peek() != '"':
                    raise self._invalid("Expecting a key", self._at)
                key = read_whole(self.value())
                if key in keys:
                    raise _repeated(str(key))
                keys.add(key)
                self._expect(":")
            yield key, self.value()
            position += 1
        self._at += 1

    def outline(self) -> Any:
        """Return the start of the next value, as if it ended there, without moving on."""
        if self._at in self._outlines:
            return self._outlines[self._at]
        openers, end = [], self._at
        for token in _STRING_OR_BRACKET.finditer(self._text, self._at, self._at + _WINDOW):
            if token[0] in "[{":
                openers.append(token.start())
            elif token[0] in "]}":
                openers.pop()
            else:
                continue
            end = token.end()
        closers = ("]" if self._text[at] == "[" else "}" for at in reversed(openers))
        whole = inner = json.loads(self._text[self._at : end] + "".join(closers) or "null")
        for at in openers[1:]:
            if at - self._at < _WINDOW // 8:
                inner = next(reversed(inner.values() if isinstance(inner, dict) else inner))
                self._outlines[at] = inner
        return whole

    def _decode(self, may_be_cut: bool) -> Any:
        try:
            value, self._at = _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_WORD
            if may_be_cut and is_cut:
                return Unread(self)
            raise self._invalid(error.msg, error.pos) from error
        except RecursionError:
            raise too_deep() from None
        return value

    def _extend(self, pieces: list[str]) -> None:
        """Forget the text that has been decoded, and add more."""
        self._line, self._column = self._place(self._at)
        self._outlines.clear()
        self._text, self._at = "".join([self._text[self._at :], *pieces]), 0

    def _place(self, at: int) -> tuple[int, int]:
        newline = self._text.rfind("\n", 0, at)
        if newline < 0:
            return self._line, self._column + at
        return self._line + self._text.count("\n", 0, at), at - newline

    def _expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(f"Expecting {mark!r}", self._at)
        self._at += 1

    def _invalid(self, cause: str, at: int) -> StructureError:
        return _invalid(cause, self._text[at : at + 100], *self._place(at))


class Unread:
    """A value that is still in the file."""

    def __init__(self, reader: JsonStream) -> None:
        self.reader = reader

    @cached_property
    def outline(self) -> Any:
        return self.reader.outline()


def read_whole(value: Any) -> Any:
    """Return `value`, read to its end if it is still in the file."""
    return value.reader.whole_value() if isinstance(value, Unread) else value


def outline(value: Any) -> Any:
    """Return `value`, or its start if it is still in the file."""
    return value.outline if isinstance(value, Unread) else value


def members(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the keys and values of a dict, or the positions and items of a list."""
    if isinstance(value, Unread):
        return value.reader.members()
    return iter(value.items()) if isinstance(value, dict) else enumerate(value)


class _Brackets:
    """Follows brackets and quotes through the pieces of one value, many times faster than decoding it."""

    def __init__(self) -> None:
        self._depth = self._commas = 0
        self._is_quoted = False
        self._escape = b""

    def close_in(self, piece: str) -> bool:
        """Tell whether the value ends in this piece."""
        data = self._escape + piece.encode("latin-1", "replace")
        self._commas += data.count(b",")
        check_size(values=self._commas)
        if b"\\" in data:
            data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if data.endswith(b"\\") else b""
        steps = np.frombuffer(data.translate(_AS_STEP, _UNLESS_MARK), np.int8)
        if not len(steps):
            return False
        quoted: Any = self._is_quoted
        if not steps.all():
            quoted = np.logical_xor.accumulate(steps == 0) ^ quoted
        depths = (steps * np.logical_not(quoted)).cumsum(dtype=np.int32) + self._depth
        self._depth, self._is_quoted = int(depths[-1]), bool(np.ravel(quoted)[-1])
        return bool(((depths == 0) & np.logical_not(quoted)).any())


def too_deep() -> LimitError:
    return LimitError("its lists and dicts are nested too deeply. Write a record on each line.")


def _repeated(key: str) -> StructureError:
    return StructureError(f"a dict has the key {excerpt(key)} twice. Keep one, or give each its own.")


def _invalid(cause: str, rest: str, line: int, column: int) -> StructureError:
    found = excerpt(rest, 20) if rest.strip() else "its end"
    return StructureError(
        f"line {line}, column {column} is not valid JSON, or is cut short "
        f"({cause.removesuffix(' at')} at {found}). Correct it."
    )
