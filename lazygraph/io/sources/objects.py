"""Entries from what is already in memory: objects, records and `Structures`."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import Any

from lazygraph.convert.frames import Block, Frame, as_numeric
from lazygraph.convert.objects import with_target
from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import as_structure_error, parse_now
from lazygraph.io.formats.records import is_convertible, split_records, to_frame
from lazygraph.io.sources.entries import Entry, Naming
from lazygraph.structures import Structures

_BYTES_AN_ATOM = 50  # As in a text file, so that objects and files make jobs of one size.


def has_target(item: Any) -> bool:
    """Tell `(structure, target)` from two items of a source, where a dict may be a structure or a record."""
    if not isinstance(item, tuple | list) or len(item) != 2:
        return False
    first, second = (isinstance(member, Structures) or is_convertible(member) for member in item)
    return first and not (second or isinstance(item[1], dict) or has_target(item[1]))


def object_entries(items: Iterable[tuple[int, Any]]) -> Iterator[Entry]:
    """Yield entries for numbered items, converting each before the next is asked for."""
    for is_record, run in groupby(items, lambda item: isinstance(item[1], dict)):
        yield from (_record_entries if is_record else _other_entries)(run)


def _record_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    start, first = next(items)
    records = chain([first], (record for _, record in items))
    for position, parse in enumerate(split_records(records, may_change=True), start):
        yield Entry(parse, str(position), Naming.OWN)


def _other_entries(items: Iterator[tuple[int, Any]]) -> Iterator[Entry]:
    for position, item in items:
        structure, *target = item if has_target(item) else (item,)
        if isinstance(item, Entry):  # A row of a DataFrame.
            yield item
        elif isinstance(structure, Structures):
            yield from stored_entries(
                with_target(structure, *target) if target else structure, is_final=False
            )
        elif is_convertible(structure):
            yield Entry(parse_now(_convert, structure, *target), str(position), Naming.OWN)
        else:
            raise TypeError(
                f"Item {position} is a {type(item).__name__}. `load` takes paths, structures of ASE, "
                "pymatgen or JARVIS, dicts that hold one, and pairs of a structure and its target."
            )


def _convert(structure: Any, *target: Any) -> Frame:
    with as_structure_error():
        frame = to_frame(structure)
    if target and as_numeric(*target) is None:
        raise StructureError(f"it has the target {target[0]!r}. Give a number or an array of them.")
    return (with_target(frame, *target) if target else frame).copy()


def stored_entries(structures: Structures, is_final: bool) -> Iterator[Entry]:
    for frame in Block.from_structures(structures).frames():
        size = _BYTES_AN_ATOM * len(frame.numbers)
        yield Entry(parse_now(frame.copy), str(frame.id), Naming.GIVEN, size=size, is_final=is_final)
