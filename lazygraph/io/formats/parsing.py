"""A picklable call that parses one structure, and the ways in which it fails."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from lazygraph._frames import Frame
from lazygraph.errors import StructureError

Parse = Callable[[], Frame]


class NoStructureError(StructureError):
    """A file is sound but holds something else, as a `config.json` does."""


class KnownStructureError(StructureError):
    """A structure is broken, but its id could be read."""

    id: str


@contextmanager
def as_structure_error() -> Iterator[None]:
    """The libraries that parse files fail with every kind of exception."""
    try:
        yield
    except StructureError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise StructureError(
            f"it cannot be read ({cause}). Check that it is whole, and its format."
        ) from error


@contextmanager
def failing_as(structure_id: str | None) -> Iterator[None]:
    """Attach an id to the errors within."""
    try:
        yield
    except StructureError as error:
        if structure_id is None:
            raise
        known = KnownStructureError(str(error))
        known.id = structure_id
        raise known from error


@dataclass(frozen=True)
class Failure:
    """A `Parse` that is known to fail, and does so in its turn."""

    error: StructureError

    def __call__(self) -> NoReturn:
        raise self.error


def parse_now(parse: Callable[..., Frame], *arguments: Any) -> Parse:
    """Parse what cannot be sent to another process, and keep a failure for the call to raise."""
    try:
        return partial(_deliver, parse(*arguments))
    except StructureError as error:
        return Failure(error)


def _deliver(frame: Frame) -> Frame:
    return frame
