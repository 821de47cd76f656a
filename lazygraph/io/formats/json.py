"""JSON of pymatgen, JARVIS, ALIGNN and ASE: one structure, or records in a list, a dict or lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import NoStructureError, Parse
from lazygraph.io.formats.records import as_record, split_records

_READ_AHEAD = 2**16
# A list may begin with records whose structure is missing.
_RECORDS_TRIED = 64
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def split(file: File) -> Iterator[Parse]:
    with file.text() as stream:
        values = _values(stream)
        head = list(islice(values, 1))
        first = head[0] if head else None
        if isinstance(first, dict) and "ids" in first and "nextid" in first:
            from lazygraph.io.formats import through_ase

            yield from through_ase.split(file, "json")
        elif records := _records_in(first):
            yield from split_records(chain(records, values))
        elif any(map(as_record, rest := list(islice(values, _RECORDS_TRIED)))):
            yield from split_records(chain(head, rest, values))
        elif head:
            raise NoStructureError(
                "this JSON holds no structure of pymatgen, JARVIS or ASE. Save one as they do."
            )


def _records_in(value: Any) -> list[Any]:
    """Return `value` if it is a record, else the records in its lists or under its keys."""
    if not isinstance(value, dict):
        return []
    records = {key: record for key, member in value.items() if (record := as_record(member))}
    # A record holds a structure beside its labels. A dict of ids holds several structures, or records.
    if as_record(value) and not len(records) == len(value) > 1:
        return [value]
    if records:
        # What is null, or has a record's keys but no structure, is a broken record. The rest is metadata.
        known = {name for record in records.values() for name in record}
        return [
            {"id": key} | (records.get(key) or member or {})
            for key, member in value.items()
            if key in records or member is None or (isinstance(member, dict) and known & member.keys())
        ]
    lists = [member for member in value.values() if isinstance(member, list)]
    return [record for members in lists if any(map(as_record, members)) for record in members]


def _values(stream: IO[str]) -> Iterator[Any]:
    """Yield the items of a top-level list, or the top-level values, without holding the whole text."""
    reader = _Reader(stream)
    if not reader.accept("["):
        while reader.peek():
            yield reader.value()
        return
    if not reader.accept("]"):
        yield reader.value()
        while reader.accept(","):
            yield reader.value()
        if not reader.accept("]"):
            raise _invalid("the list does not end")
    if reader.peek():
        raise _invalid("text follows the list")


class _Reader:
    """Feeds `json` a piece at a time. ijson refuses NaN and Infinity, which Python writes for labels."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Return the next character that is no space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def accept(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if not self._read_more():
                    raise _invalid(f"{error.msg} at {error.doc[error.pos : error.pos + 20]!r}") from error
            else:
                return value

    def _read_more(self) -> bool:
        """Double the unread text, so that a long value is decoded only a few times."""
        rest = self._text[self._at :]
        more = self._stream.read(max(_READ_AHEAD, len(rest)))
        self._text, self._at = rest + more, 0
        return bool(more)


def _invalid(cause: str) -> StructureError:
    return StructureError(f"this is not valid JSON, or is cut short ({cause}). Correct the file.")
