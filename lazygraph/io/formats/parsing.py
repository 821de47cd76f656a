"""A picklable call that parses one structure, and the ways in which it fails."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lazygraph.common.files import raise_if_of_machine
from lazygraph.convert.frames import Frame
from lazygraph.errors import StructureError
from lazygraph.io.formats.text import excerpt
from lazygraph.report import LabelFault

Parse = Callable[[], Frame]


class NoStructureError(StructureError):
    """A file is sound but holds something else, as a `config.json` does."""


class LeftOutError(StructureError):
    """A step of a run is unusable. It is skipped and reported, whatever `errors` says."""


class LimitError(StructureError):
    """A file is past one of the stated limits, which hold for every reader."""


def garbled(name: str, text: str) -> LabelFault:
    """Return the fault of a label that was meant to be a number."""
    return LabelFault(
        f"{name} is {excerpt(text)}, which is no number. Write it in full with a decimal point, "
        "or choose the other labels with labels=.",
        name,
    )


@contextmanager
def as_structure_error() -> Iterator[None]:
    """The libraries that parse files fail with every kind of exception. Those of the machine pass through."""
    handled = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        raise_if_of_machine(error, handled)
        if isinstance(error, StructureError):
            raise
        if isinstance(error, UnicodeDecodeError):
            raise StructureError(
                f"the byte {error.object[error.start]:#04x} is not UTF-8. Save the file as UTF-8."
            ) from error
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise StructureError(
            f"it cannot be read ({cause}). Check that it is whole, and its format."
        ) from error


@contextmanager
def failing_as(structure_id: str | None) -> Iterator[None]:
    """Give the errors within the id of the broken structure, if that could be read."""
    try:
        yield
    except StructureError as error:
        if structure_id is not None:
            vars(error)["structure_id"] = structure_id
        raise


@dataclass(frozen=True)
class Parsed:
    """A `Parse` whose result is known. An error waits for its turn, which no number of workers changes."""

    result: Frame | StructureError

    def __call__(self) -> Frame:
        if isinstance(self.result, StructureError):
            raise self.result
        return self.result


def parse_now(parse: Callable[..., Frame], *arguments: Any) -> Parsed:
    """Parse what cannot be sent to another process."""
    try:
        return Parsed(parse(*arguments))
    except StructureError as error:
        return Parsed(error)
