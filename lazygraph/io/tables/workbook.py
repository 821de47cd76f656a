"""Tables in Excel workbooks, read by openpyxl."""

import io
import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.tables.headers import NamesFile, is_id_heading
from lazygraph.io.tables.rows import ROWS_ABOVE_DATA, rows_table
from lazygraph.io.tables.spreadsheet import Row, as_cell, looks_numeric
from lazygraph.io.tables.table import Table
from lazygraph.report import Remark


def workbook_table(location: str, data: bytes, names_file: NamesFile, choice: LabelChoice) -> Table:
    """Read the first of the visible sheets that look most like a table of labels."""
    from openpyxl import load_workbook

    with warnings.catch_warnings():
        # It warns of styles and extensions that it would lose in saving.
        warnings.filterwarnings("ignore", module="openpyxl")
        with (
            closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as values,
            closing(load_workbook(io.BytesIO(data), read_only=True)) as formulas,
        ):
            names = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            if not names:
                raise StructureError("no sheet is visible. Unhide the one with the labels.")
            likeness = {name: _likeness(_rows(values[name], formulas[name]), names_file) for name in names}
            chosen = max(names, key=likeness.__getitem__)
            place = f"{location}, sheet {chosen!r}" if len(names) > 1 else location
            table = rows_table(place, _rows(values[chosen], formulas[chosen]), ",", names_file, choice)
    if others := [name for name in names if name != chosen and any(likeness[name][:-1])]:
        reason = f"only the sheet {chosen!r} is read, and not {others}. "
        reason += "For another, pass targets=pandas.read_excel(path, sheet_name=...)."
        table.notes.append(Remark(location, reason))
    return table


def _likeness(rows: Iterator[Row], names_file: NamesFile) -> tuple[bool, ...]:
    """Tell whether a sheet names files, has a heading of ids, has numbers beside other cells, has cells."""
    top = [list(filter(None, cells)) for _, cells in islice(rows, ROWS_ABOVE_DATA)]
    wide = [cells for cells in top if len(cells) > 1]
    has_numbers = any(looks_numeric(cell) for cells in wide for cell in cells)
    return (
        any(names_file(cell) for cells in top for cell in cells if not looks_numeric(cell)),
        has_numbers and any(is_id_heading(cell) for cells in wide for cell in cells),
        has_numbers,
        bool(top),
    )


def _rows(values: Any, formulas: Any) -> Iterator[Row]:
    """Yield the rows that are not blank. The two sheets are the same one, opened in two ways."""
    # The size that a sheet states may be wrong, and openpyxl would stop there.
    values.reset_dimensions()
    formulas.reset_dimensions()
    for line, pair in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        cells = list(map(_text_of, *pair))
        if any(cells):
            yield line, cells


def _text_of(cell: Any, formula: Any) -> str:
    # Programs other than spreadsheets write formulas without their results.
    if cell.value is None and formula.data_type == "f" and cell.data_type != "str":
        return str(getattr(formula.value, "text", formula.value))
    text = as_cell(cell.value)
    # A format such as 000 shows the zeros of an id that Excel took for a number.
    is_padded = text.isdigit() and set(cell.number_format) == {"0"}
    return text.zfill(len(cell.number_format)) if is_padded else text
