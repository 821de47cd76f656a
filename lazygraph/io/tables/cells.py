"""What the cells of a table hold: text, nothing, or a number as a spreadsheet of any country saves it."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from os import PathLike

import numpy as np

from lazygraph.io.formats.text import MINUS_SIGNS, is_number, to_float

BOOLEANS = {"true": 1.0, "false": 0.0}
# What spreadsheets and pandas write for a number that they do not have.
NO_VALUE = re.compile(r"[-+]?(?:nan|inf|infinity)|n/?a|null|none|<na>|#\S+|-+|\?", re.IGNORECASE)
# Unlike an infinity or #DIV/0!, these only say that there is no value.
_MISSING = re.compile(r"|[-+]?nan|#?n/?a|null|none|<na>|[-–\N{EM DASH}]+|\?", re.IGNORECASE)
_PADDING = " \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"

_GROUPED = re.compile(
    r"([-+]?[1-9]\d{0,2}(?P<gap>[.,\s'\N{RIGHT SINGLE QUOTATION MARK}])\d{3}(?:(?P=gap)\d{3})*)"
    r"((?!(?P=gap))[.,]\d+)?"
)
# 1,234 and 1.234 are each a thousand in some countries.
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

_WHOLE = r"[-+\N{MINUS SIGN}–]?\d+"
_DECIMAL = rf"{_WHOLE}[.,]\d+(?:[eE][-+]?\d+)?"
_EITHER = rf"(?:{_DECIMAL}|{_WHOLE})"
_COMMON_UNIT = r"(?:%|(?:[mk]?eV|[kMG]?Pa|K|Å|nm|kJ|kcal|Ha|Ry)\b\S*)"
# Cells that are meant as numbers, and must fail as such. Dates, DOIs and names such as 2H-MoS2 are not.
_QUANTITY = re.compile(
    "|".join(
        (
            rf"{_DECIMAL} ?[^\W\d_]+(?:/\S+)?",  # 3.2 μB
            rf"{_EITHER}\s?{_COMMON_UNIT}",  # 300K
            rf"[<>≤≥~≈$€£]=? ?{_EITHER}",  # <0.1
            rf"{_EITHER}(?:\(\d+\)|\*+| ?(?:±|\+/?-) ?{_EITHER})",  # 3.2(1)
            rf"\({_DECIMAL}\)|{_DECIMAL}-|'{_EITHER}",  # A bookkeeper's minus, and Excel's mark of text.
            r"=[A-Z(].*",  # A formula that was never calculated.
        )
    )
)
# Such as "failed" and "timeout", which may fill most of a column of results.
_FEW_WORDS = 2


class Exact(str):
    """A cell that was stored as a number, so that no country's marks apply to it."""

    __slots__ = ()


def is_empty(value: object) -> bool:
    """pandas marks an empty cell with None, NaN or a value of its own."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_scalar(value: object) -> bool:
    kinds = (str, bytes, Real, Decimal, np.generic, date, time, timedelta, PathLike)
    return isinstance(value, kinds) or is_empty(value)


def as_cell(value: object) -> str:
    """Return a value of any kind of table as a tidy CSV file would have it."""
    if isinstance(value, str):
        text = value.strip(_PADDING)
        # ="007" is how programs keep Excel from dropping the zeros.
        return text[2:-1] if text.startswith('="') and text.endswith('"') else text
    if is_empty(value):
        return ""
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, Real | Decimal) and not isinstance(value, bool):
        return Exact(str(value).removesuffix(".0"))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def is_numeral(cell: str) -> bool:
    """Tell whether `cell` is one number in some country."""
    return is_number(cell.replace(",", ".")) or _GROUPED.fullmatch(cell.translate(MINUS_SIGNS)) is not None


def is_meant_as_number(cell: str) -> bool:
    return is_numeral(cell) or cell.lower() in BOOLEANS or _QUANTITY.fullmatch(cell) is not None


def holds_text(cells: Sequence[str]) -> bool:
    """Tell a column of text from one of numbers, in which a word is a fault."""
    counts = Counter(cells)
    words = [cell for cell in counts if cell and not (is_meant_as_number(cell) or NO_VALUE.fullmatch(cell))]
    if not words:
        return False
    numbers = list(filter(is_meant_as_number, counts))
    if len(words) <= _FEW_WORDS and any(re.search(_DECIMAL, cell) for cell in numbers):
        return False
    return sum(counts[cell] for cell in words) > sum(counts[cell] for cell in numbers)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that the unambiguous cells show."""
    marks: set[str] = set()
    for cell in cells:
        if ("." in cell or "," in cell) and not isinstance(cell, Exact) and is_numeral(cell):
            if grouped := _GROUPED.fullmatch(cell.translate(MINUS_SIGNS)):
                marks.update((grouped[3] or "")[:1])
            else:
                marks.add("," if "," in cell else ".")
    return marks


def parse_number(cell: str, marks: set[str], separator: str) -> float:
    """Return the number in `cell`, whose column has these decimal `marks`, or raise `ValueError`."""
    if isinstance(cell, Exact):
        return float(cell)
    if cell.startswith("="):
        raise ValueError("is a formula without a result. Open the table in a spreadsheet, and save it again")
    cell = cell.translate(MINUS_SIGNS)
    if _AMBIGUOUS.fullmatch(cell):
        # Spreadsheets write semicolons where the comma is taken.
        comma_is_decimal = "." not in marks and ("," in marks or separator == ";")
        if not (comma_is_decimal if "," in cell else "," not in marks):
            raise ValueError("could be a decimal or a thousand. Use decimal points, and no separators")
    elif grouped := _GROUPED.fullmatch(cell):
        cell = grouped[1].replace(grouped["gap"], "") + (grouped[3] or "")
    cell = cell.replace(",", ".")
    if not is_number(cell):
        raise ValueError("is not a number. Correct it")
    return to_float(cell)
