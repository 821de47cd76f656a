"""The unit of reading: a file, or one structure, with the id and the labels that await it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import chain, islice

from lazygraph._frames import Columns
from lazygraph._printable import printable
from lazygraph.errors import StructureError
from lazygraph.io.formats import split_file
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import Failure, NoStructureError, Parse, as_structure_error


class Naming(Enum):
    GIVEN = auto()  # The entry's id stands.
    FILE = auto()  # It stands for a file's only structure. Each of several goes by its own, if it has one.
    OWN = auto()  # The structure's own id comes first.


@dataclass(slots=True)
class Entry:
    content: File | Parse
    id: str
    naming: Naming
    location: str = ""
    rank: int = 0  # The result is sorted by it, and entries of equal rank stay in order.
    labels: Columns = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    size: int = 0  # In bytes, roughly.
    is_optional: bool = False  # Whether it was merely found, and may turn out to be no structure.
    is_final: bool = False  # Whether it comes from a store, and stays as it is.

    def describe(self, name: str) -> str:
        if not self.location:
            return printable(f"Structure {name}")
        is_redundant = not name or f"/{self.location}".endswith(f"/{name}")
        return printable(self.location if is_redundant else f"{name} ({self.location})")


def broken(name: str, location: str, cause: str) -> Entry:
    """Return an entry that fails in its turn, so that errors come in the same order with any workers."""
    return Entry(Failure(StructureError(cause)), name, Naming.GIVEN, location)


def unpack(entry: Entry, format: str | None, check_first: bool) -> Iterator[Entry]:
    """Yield an entry for each structure of a file, and last a failing one if the file breaks off.

    With `check_first`, a file that breaks off yields nothing else, at the price of reading it twice.
    """
    if not isinstance(entry.content, File):
        yield entry
        return
    try:
        with as_structure_error():
            if check_first:
                for _ in split_file(entry.content, format):
                    pass
            yield from _name_each(entry, split_file(entry.content, format))
    except StructureError as error:
        yield _broken_off(entry, error)


def unpack_whole(entry: Entry, format: str | None) -> list[Entry]:
    """Like `unpack` with `check_first`, in one pass, for a file that fits in memory."""
    if not isinstance(entry.content, File):
        return [entry]
    try:
        with as_structure_error():
            return list(_name_each(entry, split_file(entry.content, format)))
    except StructureError as error:
        return [_broken_off(entry, error)]


def _broken_off(entry: Entry, error: StructureError) -> Entry:
    # Only a file that was merely found may turn out to hold something else.
    if not (entry.is_optional and isinstance(error, NoStructureError)):
        error = StructureError(str(error))
    return replace(entry, content=Failure(error), naming=Naming.GIVEN, size=0)


def _name_each(entry: Entry, parses: Iterator[tuple[Parse, int]]) -> Iterator[Entry]:
    first = list(islice(parses, 2))
    for index, (parse, size) in enumerate(chain(first, parses)):
        part = replace(entry, content=parse, size=size)
        if len(first) > 1 and entry.naming is not Naming.GIVEN:
            part.id, part.naming = f"{entry.id}@{index}", Naming.OWN
        elif index == 1:
            part.notes = ("the file holds several structures, and all take the labels of its row.",)
        yield part
