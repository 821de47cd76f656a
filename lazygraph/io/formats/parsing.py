"""What all readers share: the call that parses one structure, its errors, and numbers in text."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazygraph.common.files import raise_if_of_machine
from lazygraph.errors import StructureError
from lazygraph.report import LabelFault
from lazygraph.structures.frames import Floats, Frame

Parse = Callable[[], Frame]

# These are tags even where they look like a number or a flag, as in config_type=F for fluorine.
TAGS = ("config_type", "head", "split", "formula", "date", "doi")
NAME_TYPES = 'Name the elements of types 1, 2 and so on, as in elements=["Si", "O"].'
# What stands for a value that is not known. Case matters, as Na is sodium.
MISSING_WORDS = ("", "na", "NA", "n/a", "N/A", "nan", "NaN", "None", "null")
# What scripts write in place of a result.
FAILURE = re.compile(
    r"fail(?:ed|ure)?|err(?:or)?|crash(?:ed)?|time[ _-]?out|timed[ _-]out|(?:un|not[ _-]?)converged|missing"
    r"|pending|running|skipped|unknown|tbd|todo|\*+",
    re.IGNORECASE,
)
# Fortran writes 1.0D-3, and Mathematica, which made QM9's files, 1.0*^-3.
_EXPONENT = re.compile(r"(?<=[\d.])(?:[dD]|\*\^)(?=[-+]?\d)")
# Text that has passed through a word processor or a PDF has these for a minus.
MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_SIGN = "[-+\N{MINUS SIGN}\N{EN DASH}]?"
NUMBER = rf"{_SIGN}(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:(?:[eEdD]|\*\^){_SIGN}[0-9]+)?"
_NUMBER = re.compile(NUMBER)
# A decimal comma, digits in groups, or the stars that Fortran prints for a number too wide for its field.
_GROUPED = r"-?\d{1,3}(?:(?:,\d{3})+\.|(?:\.\d{3})+,)\d+"
_GARBLED = re.compile(rf"{_SIGN}\d+,\d+(?:[eE]{_SIGN}\d+)?|{_GROUPED}|[-\d.]*\*{{3}}[-*\d.]*")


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
    """Turn whatever a parsing library raises into a `StructureError`, unless the machine failed."""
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
    """Give an error raised in the block the id of its structure, if that could be read."""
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
    """Call `parse` at once, for what cannot be sent to another process. Keep its result or error."""
    try:
        return Parsed(parse(*arguments))
    except StructureError as error:
        return Parsed(error)


def decode(data: bytes) -> str:
    """Return text in UTF-8, in Windows' code page as Excel saves it, or with a byte-order mark."""
    from bs4.dammit import UnicodeDammit

    if not data:  # Some releases of the library would return "b''".
        return ""
    return UnicodeDammit(data, user_encodings=["utf-8", "windows-1252", "latin-1"]).unicode_markup or ""


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_garbled(text: str) -> bool:
    """Tell whether `text` was meant to be numbers, but one of them cannot be read."""
    if "," not in text and "*" not in text:
        return False
    spoiled = [word for word in text.split() if not is_number(word)]
    return bool(spoiled) and all(map(_GARBLED.fullmatch, spoiled))


def to_float(text: str) -> float:
    if not text.isascii():
        text = text.translate(MINUS_SIGNS)
    try:
        return float(_EXPONENT.sub("e", text) if "*" in text or "d" in text.lower() else text)
    except ValueError:
        raise StructureError(f"{excerpt(text)} stands where a number should. Correct it.") from None


def to_floats(texts: Sequence[Any]) -> Floats:
    """Convert texts, or rows of them that are equally long."""
    try:
        return np.array(texts, dtype=np.float64)
    except ValueError:
        return np.vectorize(to_float, otypes=[np.float64])(np.array(texts, dtype=object))


def excerpt(text: str, length: int = 40) -> str:
    """Quote the start of a user's text, with control characters escaped."""
    text = text.strip()
    return repr(text if len(text) <= length else text[:length] + "...")


def truncated(what: str) -> StructureError:
    return StructureError(f"{what}, so the file seems to be cut short. Copy or write it again.")
