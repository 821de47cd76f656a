"""The errors that lazygraph raises. Each names the structure or file, the value and the remedy."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch.utils.data import get_worker_info

# A `DataLoader` sends only the text of a worker's error, and makes a new error of that.
_SENT_INDEX = re.compile(r"\ACaught .* \(index (\d+)\)\s*\Z", re.DOTALL)


class LazygraphError(Exception):
    """The base of every error that lazygraph raises on bad data.

    Attributes:
        index: the place of the refused structure among those of the call. None if no single one is at fault.
    """

    index: int | None = None

    def __init__(self, *args: object, index: int | None = None, **others: object) -> None:
        super().__init__(*args, **others)  # A subclass may be an ImportError too.
        if index is None and args and (sent := _SENT_INDEX.match(str(args[0]))):
            index = int(sent[1])
        self.index = index

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Without one, dask's tblib rebuilds an error through `__new__`, which a MemoryError refuses.
        return super().__reduce__()

    def __str__(self) -> str:
        is_sent = self.index is not None and get_worker_info() is not None
        return super().__str__() + (f" (index {self.index})" if is_sent else "")


class StructureError(LazygraphError, ValueError):
    """A structure, or the file that holds it, is broken."""


class GraphTooLargeError(LazygraphError, MemoryError):
    """A graph would have too many neighbors an atom, or take too much memory."""


class StoreError(LazygraphError):
    """A store cannot be written or opened."""


@contextmanager
def taken_from(places: Sequence[int]) -> Iterator[None]:
    """For work on the structures at `places` of a larger set, in which a refusal's `index` then counts."""
    try:
        yield
    except LazygraphError as error:
        if error.index is not None:
            error.index = places[error.index]
        raise
