"""The rows of a CSV or TSV file, and the numbers in its cells, as spreadsheets of any country save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from os import PathLike

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.files import MAX_STRUCTURE_BYTES
from lazygraph.io.formats.text import decode as decode_text
from lazygraph.io.formats.text import is_number, to_float

Row = tuple[int, list[str]]  # The line on which it ends, and its cells.

_PADDING = " \t\n\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{ZERO WIDTH NO-BREAK SPACE}"
_END = "end-of-table"

BOOLEANS = {"true": 1.0, "false": 0.0}
# What spreadsheets and pandas write for a number that they do not have.
NO_VALUE = re.compile(r"[-+]?(?:nan|inf|infinity)|n/?a|null|none|<na>|#\S+|-+|\?", re.IGNORECASE)

_SPELLINGS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-"})
_NUMERIC = re.compile(r"[-+\N{MINUS SIGN}\N{EN DASH}]?[.,]?\d[\d.,eE+\-\s'\N{RIGHT SINGLE QUOTATION MARK}]*")
_GROUPED = re.compile(
    r"([-+]?[1-9]\d{0,2}(?P<gap>[.,\s'\N{RIGHT SINGLE QUOTATION MARK}])\d{3}(?:(?P=gap)\d{3})*)"
    r"((?!(?P=gap))[.,]\d+)?"
)
# 1,234 and 1.234 are each a thousand in some countries.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class Exact(str):
    """A cell that was stored as a number, so that no country's marks apply to it."""

    __slots__ = ()


def decode(data: bytes) -> str:
    text = decode_text(data)
    if "\0" in text:
        raise StructureError("this is not text. Save the table as CSV, .xlsx or .parquet.")
    return text


@contextmanager
def long_cells() -> Iterator[None]:
    """A column may hold whole CIFs, which exceed the limit that `csv` keeps for the process."""
    usual = csv.field_size_limit(MAX_STRUCTURE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def read_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank, with their cells stripped."""
    line = 0
    try:
        for next_line, cells in split_rows(f"{text}\n{_END}", delimiter):
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(f"\n{_END}"):
                break
            line = next_line
            if any(cells):
                yield line, cells
    except csv.Error:
        pass
    raise StructureError(f"a quote on line {line + 1} is never closed. Close or remove it.")


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [_unwrap(cell.strip(_PADDING)) for cell in cells]


def _unwrap(cell: str) -> str:
    # ="007" is how programs keep Excel from dropping the zeros.
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def is_empty(value: object) -> bool:
    """pandas marks an empty cell with None, NaN or a value of its own."""
    if isinstance(value, float | np.floating):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def is_scalar(value: object) -> bool:
    kinds = (str, bytes, Real, Decimal, np.generic, date, time, timedelta, PathLike)
    return is_empty(value) or isinstance(value, kinds)


def as_cell(value: object) -> str:
    """Return a value of a workbook, a DataFrame or a Parquet file as a CSV file would have it."""
    if is_empty(value):
        return ""
    if isinstance(value, datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, Real | Decimal) and not isinstance(value, bool):
        return Exact(str(value).removesuffix(".0"))
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
    return text.strip(_PADDING)


def is_plain_number(cell: str) -> bool:
    """Tell whether `cell` is one number in some country. Unlike `looks_numeric`, it takes no date."""
    if is_number(cell):
        return True
    cell = cell.translate(_SPELLINGS)
    return is_number(cell.replace(",", ".")) or _GROUPED.fullmatch(cell) is not None


def looks_numeric(cell: str) -> bool:
    return is_number(cell) or _NUMERIC.fullmatch(cell) is not None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that the unambiguous cells show."""
    marks: set[str] = set()
    for cell in cells:
        if ("." in cell or "," in cell) and not isinstance(cell, Exact) and is_plain_number(cell):
            cell = cell.translate(_SPELLINGS)
            if grouped := _GROUPED.fullmatch(cell):
                marks.update((grouped[3] or "")[:1])
            else:
                marks.add("," if "," in cell else ".")
    return marks


def parse_number(cell: str, marks: set[str], delimiter: str) -> float:
    """Return the number in `cell`, whose column has these decimal `marks`, or raise `ValueError`."""
    if isinstance(cell, Exact):
        return float(cell)
    if cell.startswith("="):
        raise ValueError("is a formula without a result. Open the table in a spreadsheet, and save it again")
    cell = cell.translate(_SPELLINGS)
    if _EITHER.fullmatch(cell):
        # Spreadsheets write semicolons where the comma is taken.
        comma_is_decimal = "." not in marks and ("," in marks or delimiter == ";")
        if not (comma_is_decimal if "," in cell else "," not in marks):
            raise ValueError("could be a decimal or a thousand. Use decimal points, and no separators")
    elif grouped := _GROUPED.fullmatch(cell):
        cell = grouped[1].replace(grouped["gap"], "") + (grouped[3] or "")
    if not is_number(cell := cell.replace(",", ".")):
        raise ValueError("is not a number. Correct it")
    return to_float(cell)
