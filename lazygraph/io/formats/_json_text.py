"""JSON, a value at a time. ijson refuses NaN and Infinity, which Python writes for labels."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import IO, Any

import numpy as np

from lazygraph.errors import StructureError

Key = str | int

# In characters. A value up to this long is decoded at once.
_WINDOW = 2**18
# A cut within a word, such as -Infinity, is reported at the start of the word.
_LONGEST_WORD = 16
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_UNLESS_MARK = bytes(set(range(256)) - set(b'[]{}"'))
_AS_STEP = bytes.maketrans(b'[{]}"', b"\x01\x01\xff\xff\x00")


class Reader:
    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text = ""
        self._at = 0
        self._has_ended = False

    def peek(self) -> str:
        """Return the next character that is no space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._has_ended or len(self._text) - self._at >= _WINDOW:
                return self._text[self._at : self._at + 1]
            more = self._stream.read(_WINDOW)
            self._text, self._at, self._has_ended = self._text[self._at :] + more, 0, not more

    def value(self) -> Any:
        """Return the next value. If that is a `Large`, it must be read before the one after it."""
        self.peek()
        try:
            return self._decode()
        except json.JSONDecodeError as error:
            is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self._text) - _LONGEST_WORD
            if self._has_ended or not is_cut:
                raise _invalid(error.msg, self._text, error.pos) from error
            return Large(self)

    def whole_value(self) -> Any:
        """Find the value's end before decoding it, so that one beyond the size limit is refused quickly."""
        pieces, brackets = [self._text[self._at :]], _Brackets()
        while not brackets.close_in(pieces[-1]) and (more := self._stream.read(_WINDOW)):
            pieces.append(more)
        self._text, self._at = "".join(pieces), 0
        pieces.clear()
        try:
            return self._decode()
        except json.JSONDecodeError as error:
            raise _invalid(error.msg, self._text, error.pos) from error

    def rest_of_dict(self) -> Any:
        """Return the members that follow the one just read."""
        self._text, self._at = '{"":0' + self._text[self._at :], 0
        return {key: value for key, value in self.whole_value().items() if key}

    def keys(self) -> Iterator[Key]:
        """Enter a dict or a list, and stop before each of its values."""
        closer = "}" if self.peek() == "{" else "]"
        self._at += 1
        position = 0
        while self.peek() != closer:
            if position:
                self._pass(",")
            if closer == "]":
                yield position
            else:
                if self.peek() != '"':
                    raise _invalid("Expecting a key", self._text, self._at)
                key = load(self.value())
                self._pass(":")
                yield key
            position += 1
        self._at += 1

    def outline(self) -> Any:
        """Return the start of the next value, as if it ended there, without moving on."""
        return Reader(io.StringIO(self._text[self._at : self._at + _WINDOW]))._up_to_the_cut()

    def _up_to_the_cut(self) -> Any:
        opener = self.peek()
        with suppress(json.JSONDecodeError):
            return self._decode()
        if opener not in ("[", "{"):
            return None
        found = {}
        with suppress(StructureError):
            for key in self.keys():
                found[key] = self._up_to_the_cut()
        return found if opener == "{" else list(found.values())

    def _decode(self) -> Any:
        value, self._at = _DECODER.raw_decode(self._text, self._at)
        return value

    def _pass(self, mark: str) -> None:
        if self.peek() != mark:
            raise _invalid(f"Expecting {mark!r}", self._text, self._at)
        self._at += 1


class Large:
    """A value that is still in the file."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader

    @cached_property
    def outline(self) -> Any:
        return self.reader.outline()


def load(value: Any) -> Any:
    return value.reader.whole_value() if isinstance(value, Large) else value


def outline(value: Any) -> Any:
    return value.outline if isinstance(value, Large) else value


def members(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the keys and values of a dict, or the positions and items of a list."""
    if isinstance(value, Large):
        return ((key, value.reader.value()) for key in value.reader.keys())  # noqa: SIM118
    return iter(value.items()) if isinstance(value, dict) else enumerate(value)


class _Brackets:
    """Follows brackets and quotes through the pieces of one value, many times faster than decoding it."""

    def __init__(self) -> None:
        self._depth = 0
        self._is_quoted = False
        self._escape = b""

    def close_in(self, piece: str) -> bool:
        data = self._escape + piece.encode("latin-1", "replace")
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


def _invalid(cause: str, text: str, at: int) -> StructureError:
    place = repr(text[at : at + 20]) if at < len(text) else "its end"
    return StructureError(
        f"this is not valid JSON, or is cut short ({cause.removesuffix(' at')} at {place}). Correct the file."
    )
