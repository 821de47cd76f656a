"""The rows of a CSV or TSV file, and the numbers in its cells, as spreadsheets of any country save them."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from lazygraph.errors import StructureError
from lazygraph.io.formats.text import decode as decode_text
from lazygraph.io.formats.text import is_number, to_float

Row = tuple[int, list[str]]  # The line on which it ends, and its cells.

# On a tie the earlier wins: "cu;0,5" has two cells with either a semicolon or a comma.
_DELIMITERS = "\t;,| "
_ROWS_SAMPLED = 200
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


def decode(data: bytes) -> str:
    text = decode_text(data)
    if "\0" in text:
        raise StructureError("this is not text. Save the table as CSV.")
    return text


def find_delimiter(text: str) -> str:
    """Return the delimiter under which most rows hold a number after their first cell."""

    def score(delimiter: str) -> int:
        try:
            rows = list(islice(_all_rows(text[: 2**17], delimiter), _ROWS_SAMPLED))
        except csv.Error:
            return 0
        return sum(any(map(looks_numeric, cells[1:])) for _, cells in rows)

    scores = {delimiter: score(delimiter) for delimiter in _DELIMITERS}
    # A spoiled label or two must not hand the table to the next delimiter.
    best = max(scores.values())
    present = [delimiter for delimiter in _DELIMITERS[:-1] if delimiter in text]
    good = [delimiter for delimiter in _DELIMITERS if 2 * scores[delimiter] > best]
    return (good or present or [","])[0]


def read_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank, with their cells stripped."""
    line = 0
    try:
        for next_line, cells in _all_rows(f"{text}\n{_END}", delimiter):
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


def _all_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        yield reader.line_num, [_unwrap(cell.strip(_PADDING)) for cell in cells]


def _unwrap(cell: str) -> str:
    # ="007" is how programs keep Excel from dropping the zeros.
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def looks_numeric(cell: str) -> bool:
    return is_number(cell) or _NUMERIC.fullmatch(cell) is not None


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that the unambiguous cells show."""
    marks: set[str] = set()
    for cell in cells:
        if ("." in cell or "," in cell) and looks_numeric(cell):
            cell = cell.translate(_SPELLINGS)
            if grouped := _GROUPED.fullmatch(cell):
                marks.update((grouped[3] or "")[:1])
            else:
                marks.add("," if "," in cell else ".")
    return marks


def parse_number(cell: str, marks: set[str], delimiter: str) -> float:
    """Return the number in `cell`, whose column has these decimal `marks`, or raise `ValueError`."""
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
