"""The errors that lazygraph raises, and the checks of arguments and optional packages.

Each message names the structure or file, the value and the remedy.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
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


class MissingExtraError(LazygraphError, ModuleNotFoundError):
    """An optional package is not installed."""


@contextmanager
def taken_from(places: Sequence[int]) -> Iterator[None]:
    """Renumber the `index` of an error in the block, whose structures lie at `places` of a larger set."""
    try:
        yield
    except LazygraphError as error:
        if error.index is not None:
            error.index = places[error.index]
        raise


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Make an import in the block that finds no package say which extra installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}, which is not installed. Run `pip install 'lazygraph[{extra}]'`.",
            name=error.name,
        ) from error


def check_length(name: str, value: object, *, allow_zero: bool = False) -> None:
    """Raise a `ValueError` unless the argument is a finite, positive number."""
    if isinstance(value, Real) and not isinstance(value, bool):
        length = float(value)
        if math.isfinite(length) and (length > 0 or (allow_zero and length == 0)):
            return
    bound = "zero or more" if allow_zero else "above zero"
    raise ValueError(f"{name} is {value!r}, but must be a finite length in Å, {bound}.")


def check_whole_number(name: str, value: object, *, lowest: int = 1, highest: int) -> None:
    """Raise a `ValueError` unless the argument is an integer from `lowest` to `highest`."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not lowest <= int(value) <= highest:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {lowest} to {highest:,}.")


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Raise a `ValueError` unless the argument is one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")
