"""The public data sets, each recognized by the fields of its records. They import no reader."""

from typing import Any

from lazygraph.io.formats.sets import alexandria, lemat, matpes, mptrj
from lazygraph.io.formats.sets.published import PublicSet

_NO_SET = PublicSet()


def recognize(record: dict[str, Any], path: tuple[str | int, ...]) -> PublicSet:
    """`path` has the keys and positions that lead to `record` in its file."""
    for module in (matpes, lemat, mptrj, alexandria):
        if (found := module.recognize(record, path)) is not None:
            return found
    return _NO_SET
