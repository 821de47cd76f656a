"""Numbers as simulation codes print them, and words for text that is not as it should be."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygraph.convert.frames import Floats
from lazygraph.errors import StructureError

# Fortran writes 1.0D-3, and Mathematica, which made QM9's files, 1.0*^-3.
_EXPONENT = re.compile(r"(?<=[\d.])(?:[dD]|\*\^)(?=[-+]?\d)")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:(?:[eEdD]|\*\^)[-+]?\d+)?", re.ASCII)


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def to_float(text: str) -> float:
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
