"""Where a JSON value has its structures. Each question can also be asked of an outline."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from lazygraph.io.formats._json_text import Key, Large, load, members
from lazygraph.io.formats.records import STRUCTURE_KEYS, as_record, is_convertible

_NAMES_STRUCTURES = re.compile(r"(\w+_)?(structures?|atoms|molecules?)", re.IGNORECASE)


def values_of(value: Any) -> Collection[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def holds_structure(value: Any) -> bool:
    if isinstance(value, dict) and as_record(value):
        return True
    inner = values_of(value)
    return not {dict, list}.isdisjoint(map(type, inner)) and any(map(holds_structure, inner))


def is_column(key: Key, value: Any) -> bool:
    """Tell whether `value` is a list or a dict of structures without labels."""
    inner = values_of(value)
    count = sum(map(is_convertible, inner))
    if not count or isinstance(value, list):
        return bool(count)
    if any(name in value for name in STRUCTURE_KEYS) or is_convertible(value):
        return False
    has_no_label = all(cell is None or isinstance(cell, dict) for cell in inner)
    return has_no_label and (count > 1 or _NAMES_STRUCTURES.fullmatch(str(key)) is not None)


def is_record(key: Key, value: Any) -> bool:
    return as_record(value) is not None and not is_column(key, value)


def is_row(value: Any) -> bool:
    """Tell whether `value` is a list of a structure and its labels."""
    if not isinstance(value, list):
        return False
    count = sum(as_record(cell) is not None for cell in value)
    return count > 0 and (count == 1 or not all(cell is None or isinstance(cell, dict) for cell in value))


def opened_members(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the members of `value`, of which only those with many structures may stay `Large`."""
    for key, member in members(value):
        stays = (
            isinstance(member, Large)
            and holds_structure(member.outline)
            and not is_record(key, member.outline)
            and not (isinstance(key, int) and is_row(member.outline))
        )
        yield key, member if stays else load(member)
