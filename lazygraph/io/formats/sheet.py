"""The cells and columns of any kind of table, and how its header, its row of units and its ids are found."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import compress
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats import strip_extension
from lazygraph.io.formats.parsing import FAILURE, MINUS_SIGNS, excerpt, is_number, to_float
from lazygraph.labels import TARGET
from lazygraph.structures.frames import Floats
from lazygraph.structures.ids import is_empty
from lazygraph.structures.objects import ID_KEYS
from lazygraph.units import is_unit

_BOOLEANS = {"true": 1.0, "false": 0.0}
# What spreadsheets and pandas write for a number that they do not have.
_NO_VALUE = re.compile(r"[-+]?(?:nan|inf|infinity)|n/?a|null|none|<na>|#\S+|-+|\?", re.IGNORECASE)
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

NamesFile = Callable[[str], bool]

# So many rows show where the data begins, and which column has the ids.
TOP_ROWS = 50
_ID_HEADING = re.compile(
    r"#?\s*(?:(?:.*[\s_-]|j|mp|mb|mol|cif)?id|(?:file|cif|structure)?[\s_-]?name|file|path|cif|structure)s?",
    re.IGNORECASE,
)
_USUAL_ID_HEADINGS = (*ID_KEYS, "file", "filename")


class StoredNumber(str):
    """A cell that was stored as a number, so that no country's marks apply to it."""

    __slots__ = ()


def _is_scalar(value: object) -> bool:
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
        return StoredNumber(str(value).removesuffix(".0"))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def is_numeral(cell: str) -> bool:
    """Tell whether `cell` is one number in some country."""
    return is_number(cell.replace(",", ".")) or _GROUPED.fullmatch(cell.translate(MINUS_SIGNS)) is not None


def is_meant_as_number(cell: str) -> bool:
    return is_numeral(cell) or cell.lower() in _BOOLEANS or _QUANTITY.fullmatch(cell) is not None


def holds_text(cells: Sequence[str]) -> bool:
    """Tell a column of text from one of numbers, in which a word is a fault."""
    counts = Counter(cells)
    words = [cell for cell in counts if cell and not (is_meant_as_number(cell) or _NO_VALUE.fullmatch(cell))]
    if not words:
        return False
    numbers = list(filter(is_meant_as_number, counts))
    if len(words) <= _FEW_WORDS and any(re.search(_DECIMAL, cell) for cell in numbers):
        return False
    return sum(counts[cell] for cell in words) > sum(counts[cell] for cell in numbers)


def _decimal_marks(cells: Iterable[str]) -> set[str]:
    """Return the decimal marks that the unambiguous cells show."""
    marks: set[str] = set()
    for cell in cells:
        if ("." in cell or "," in cell) and not isinstance(cell, StoredNumber) and is_numeral(cell):
            grouped = _GROUPED.fullmatch(cell.translate(MINUS_SIGNS))
            if grouped:
                marks.update((grouped[3] or "")[:1])
            else:
                marks.add("," if "," in cell else ".")
    return marks


def _parse_number(cell: str, marks: set[str], separator: str) -> float:
    """Return the number in `cell`, whose column has these decimal `marks`, or raise `ValueError`."""
    if isinstance(cell, StoredNumber):
        return float(cell)
    if cell.startswith("="):
        raise ValueError("is a formula without a result. Open the table in a spreadsheet, and save it again")
    cell = cell.translate(MINUS_SIGNS)
    if _AMBIGUOUS.fullmatch(cell):
        # Spreadsheets write semicolons where the comma is taken.
        comma_is_decimal = "." not in marks and ("," in marks or separator == ";")
        is_decimal = comma_is_decimal if "," in cell else "," not in marks
        if not is_decimal:
            raise ValueError("could be a decimal or a thousand. Use decimal points, and no separators")
    elif grouped := _GROUPED.fullmatch(cell):
        cell = grouped[1].replace(grouped["gap"], "") + (grouped[3] or "")
    cell = cell.replace(",", ".")
    if not is_number(cell):
        raise ValueError("is not a number. Correct it")
    return to_float(cell)


@dataclass
class Sheet:
    """A table whose labels are yet to be read. Each column is in one of the three dicts."""

    location: str
    lines: Sequence[int]  # The number by which a message calls each row.
    headings: list[str] = field(default_factory=list)  # Of all columns, from left to right.
    cells: dict[str, list[str]] = field(default_factory=dict)
    numbers: dict[str, Any] = field(default_factory=dict)  # Columns that were stored as arrays of numbers.
    objects: dict[str, list[Any]] = field(default_factory=dict)  # Columns of arrays, dicts or structures.
    units: dict[str, str] = field(default_factory=dict)
    repeated: dict[str, int] = field(default_factory=dict)  # How many columns of numbers share a heading.
    has_header: bool = True
    titles: frozenset[str] = frozenset()  # The first cells of the rows above the data.
    separator: str = ","

    def as_cells(self, name: str, stop: int | None = None) -> list[str]:
        if name in self.cells:
            return self.cells[name][:stop]
        values = self.numbers[name] if name in self.numbers else self.objects[name]
        return [as_cell(value) for value in values[:stop]]

    def is_blank(self, name: str) -> bool:
        if name in self.numbers:
            return bool(np.isnan(self.numbers[name]).all())
        return name in self.cells and not any(self.cells[name])

    def parse(self, name: str) -> tuple[Floats, dict[int, str]]:
        """Return the numbers in a column of cells, with NaN where there is none, and each bad row's fault."""
        cells = self.cells[name]
        values, faults = np.full(len(cells), np.nan), {}
        marks = _decimal_marks(cells) or self._marks
        booleans = {} if any(map(is_numeral, cells)) else _BOOLEANS
        for row, cell in enumerate(cells):
            if cell.lower() in booleans:
                values[row] = booleans[cell.lower()]
                continue
            try:
                values[row] = _parse_number(cell, marks, self.separator)
            except ValueError as error:
                if not _is_missing(cell):
                    faults[row] = f"{name} is {excerpt(cell)}, which {error}."
        return values, faults

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks of all columns but the first, whose ids may look like numbers."""
        others = [cells for cells in list(self.cells.values())[1:] if not holds_text(cells)]
        return _decimal_marks(cell for cells in others for cell in cells)


def is_id_heading(cell: str) -> bool:
    return _ID_HEADING.fullmatch(cell) is not None


def is_index_heading(cell: str) -> bool:
    """Tell whether `cell` heads pandas' index: it is empty, or what pandas made of an empty one."""
    return re.fullmatch(r"(?:Unnamed: 0(?:\.\d+)*)?", cell) is not None


def is_dataframe(value: Any) -> bool:
    return any(
        base.__module__.startswith("pandas") and base.__name__ == "NDFrame" for base in type(value).__mro__
    )


def from_dataframe(location: str, data: Any) -> Sheet:
    """Return the sheet of a DataFrame or a Series. An index of names or with a name is its first column."""
    if data.ndim == 1:
        data = data.to_frame(TARGET if data.name is None else data.name).rename_axis("id")
    if not data.columns.is_unique:
        raise StructureError(f"{location} has columns of the same name. Give each its own.")
    columns = {str(name): column for name, column in data.items()}
    if data.index.name is not None or data.index.dtype.kind not in "iu":
        heading = str(data.index.name) if is_id_heading(str(data.index.name)) else ""
        columns = {heading: data.index} | columns
    # pandas numbers the columns of a file without a header.
    has_header = not all(isinstance(name, int | np.integer) for name in data.columns)
    sheet = Sheet(location, range(len(data)), list(columns), has_header=has_header)
    for name, column in columns.items():
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biufc":
            sheet.numbers[name] = column.to_numpy()
        elif all(map(_is_scalar, column)):
            sheet.cells[name] = list(map(as_cell, column))
        else:
            sheet.objects[name] = column.tolist()
    return sheet


def from_grid(location: str, grid: Any, lines: list[int], names_file: NamesFile) -> Sheet:
    """Return the sheet of a file, given the 2D array of its cells and the number of each row."""
    rows = np.frompyfunc(as_cell, 1, 1)(grid)
    is_filled = rows.astype(bool).any(axis=1)
    rows, lines = rows[is_filled], list(compress(lines, is_filled))
    # Only a title may stand in the empty columns to the left.
    # Empty columns may stand to the left of the table.
    first_cells = [np.flatnonzero(row)[0] for row in rows[:TOP_ROWS] if np.count_nonzero(row) > 1]
    margin = min(first_cells, default=0)
    top = rows[:TOP_ROWS, margin:].tolist()
    header, start = _find_header(top, names_file)
    units = []
    if header and start + 1 < len(top) and _is_units(header, top[start], top[start + 1], names_file):
        units, start = top[start], start + 1
    if start >= len(rows):
        raise StructureError("there are no rows of data. Give each structure a row with its id and labels.")

    sheet = Sheet(location, lines[start:], has_header=bool(header))
    sheet.titles = frozenset(row[0] for row in top[:start])
    columns = rows[start:, margin:].T.tolist()
    # A separator at the end of each row is no column, unless that leaves no labels at all.
    while not header and len(columns) > 2 and not any(columns[-1]):
        columns.pop()
    for index, cells in enumerate(columns):
        name = _name_column(sheet, header, index, cells) if header else f"column {index + 1}"
        if name is not None:
            sheet.cells[name] = cells
            if units and not _is_missing(units[index]):
                sheet.units[name] = units[index]
    sheet.headings = list(sheet.cells)
    return sheet


def _name_column(sheet: Sheet, header: list[str], index: int, cells: list[str]) -> str | None:
    """Return a name that no other column has, or None if it has neither a heading nor cells."""
    name = header[index]
    if name and name in sheet.cells:
        if any(cells) and not holds_text(cells):
            sheet.repeated[name] = header.count(name)
        return f"{name} (column {index + 1})"
    if name or index == 0:
        return name
    is_text = holds_text(cells)
    for row in compress(range(len(cells)), cells):
        # Numbers here may be the decimals of the column before, and text may have been pushed here by them.
        first, *others = (column[row] for column in sheet.cells.values())
        if not is_text or re.search(r"\t-?\d+\t\d+\t", "\t".join(["", *others, ""])):
            raise StructureError(
                f"row {sheet.lines[row]}, {excerpt(first)}, has {excerpt(cells[row])} in column {index + 1}, "
                "which has no heading. Name the column, or write decimals with a point."
            )
    return f"column {index + 1}" if is_text else None


def _find_header(rows: list[list[str]], names_file: NamesFile) -> tuple[list[str], int]:
    """Return the header, if there is one, and the index of the row below it. Rows above it are titles."""
    first_file = next((index for index, row in enumerate(rows) if names_file(row[0])), len(rows))
    has_labels = any(len(row) > 1 for row in rows)
    # The id's heading marks a header even if numbers, such as temperatures, head the labels.
    for index, row in enumerate(rows[:first_file]):
        if is_id_heading(row[0]) and any(row[1:]) == has_labels:
            return row, index + 1
    if not has_labels:
        return [], 0
    data = (index for index, row in enumerate(rows[:first_file]) if _is_data(row, rows[index + 1 :]))
    start = next(data, first_file if first_file < len(rows) else 1)
    above = [index for index in range(start) if any(rows[index][1:]) or is_unit(rows[index][0])]
    if len(above) > 1 and start < len(rows):
        header, last = rows[above[-2]], rows[above[-1]]
        spans_it = all(heading for heading, cell in zip(header, last, strict=True) if cell)
        if spans_it and _is_units(header, last, rows[start], names_file):
            return header, above[-1]
    return (rows[above[-1]] if above else []), start


def _is_data(row: list[str], below: list[list[str]]) -> bool:
    """Tell whether a row that names no file has an id like the others, or a result, be it a failure."""
    name, labels = row[0], list(filter(None, row[1:]))
    if not name or name.startswith("#"):
        return False
    if strip_extension(name) != name and (labels or " " not in name):
        return True
    # Ids such as mp-12 and mp-345 differ only in their digits.
    pattern = re.sub(r"\d+", "0", name)
    if "0" in pattern and any(re.sub(r"\d+", "0", other[0]) == pattern for other in below):
        return True
    return bool(labels) and (is_numeral(name) or any(map(_is_result, labels)))


def _is_result(cell: str) -> bool:
    """Tell whether `cell` is a number, or stands in for one. 3.2 eV does, but 300K may be a heading."""
    if is_numeral(cell) or cell.lower() in _BOOLEANS or _NO_VALUE.fullmatch(cell) or FAILURE.fullmatch(cell):
        return True
    return is_meant_as_number(cell) and re.search(r"\d[.,]\d", cell) is not None


def _is_units(header: list[str], row: list[str], below: list[str], names_file: NamesFile) -> bool:
    """Tell whether `row` has units above numbers, or words without an id. A pure number's unit may be 1."""
    if names_file(row[0]) or any(is_numeral(cell) and cell != "1" for cell in row):
        return False
    words = [
        cell for cell, under in zip(row, below, strict=True) if is_numeral(under) and not _is_missing(cell)
    ]
    if any(map(is_unit, words)) and all(is_unit(cell) or cell in ("1", row[0]) for cell in words):
        return True
    ids = [cell for cell, heading in zip(row, header, strict=True) if is_id_heading(heading)] or row[:1]
    has_words = any(cell not in ("", "1") for cell in row)
    return has_words and all(re.fullmatch(r"#?\s*(?:units?:?|-*)", cell.lower()) for cell in ids)


def find_id_column(sheet: Sheet, names_file: NamesFile) -> str:
    """Return the heading of the ids in a table of labels."""
    first = sheet.headings[0]
    if not sheet.has_header:
        return first
    top = {name: list(filter(None, sheet.as_cells(name, TOP_ROWS))) for name in sheet.headings}
    top = {name: cells for name, cells in top.items() if name not in sheet.objects or name == first}
    numeric = {name for name, cells in top.items() if all(map(is_numeral, cells))}
    distinct = {name for name, cells in top.items() if max(Counter(cells).values(), default=0) == 1}
    with_files = [name for name, cells in top.items() if any(map(names_file, cells))]
    # A label may be a whole number that happens to name a file.
    candidates = [name for name in with_files if name == first or is_id_heading(name) or name not in numeric]
    candidates = candidates or list(top)

    def evidence(name: str) -> tuple[bool, ...]:
        """Return the signs that a column holds the ids, the strongest first."""
        is_first, is_usual = name == candidates[0], name.lower() in _USUAL_ID_HEADINGS
        holds_names = name in distinct and name not in numeric
        is_headed = is_id_heading(name) and (is_first or name in distinct)
        return holds_names and (is_first or is_usual), is_usual, is_headed, holds_names

    chosen = max(candidates, key=evidence)
    if is_index_heading(chosen) and chosen in numeric:
        for name in with_files:
            if name in distinct and not is_index_heading(name) and all(map(names_file, top[name])):
                raise StructureError(
                    f'{sheet.location}: the ids could be the index or {name!r}. Head their column "id".'
                )
    return chosen
