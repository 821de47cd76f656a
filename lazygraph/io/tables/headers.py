"""Where a table's data begins, whether a header stands above it, and which column has the ids."""

import re
from collections.abc import Callable

from lazygraph.convert.toolkits import ID_KEYS
from lazygraph.io.formats import strip_extension
from lazygraph.io.tables.columns import is_meant_as_number
from lazygraph.io.tables.spreadsheet import BOOLEANS, NO_VALUE, looks_numeric

NamesFile = Callable[[str], bool]
Rows = list[list[str]]

_ID_HEADING = re.compile(
    r"#?\s*(?:(?:.*[\s_-]|j|mp|mol|cif)?id|(?:file|cif|structure)?[\s_-]?name|file|path|cif|structure)s?",
    re.IGNORECASE,
)

# What scripts write in place of a result.
_FAILURE = re.compile(
    r"fail(?:ed|ure)?|err(?:or)?|crash(?:ed)?|time[ _-]?out|timed[ _-]out|(?:un|not[ _-]?)converged|missing"
    r"|pending|running|skipped|unknown|tbd|todo|\*+",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"\d+")


def is_id_heading(cell: str) -> bool:
    return _ID_HEADING.fullmatch(cell) is not None


def is_index_heading(cell: str) -> bool:
    """pandas writes its index without a heading, and gives it a new one each time that it reads it back."""
    return re.fullmatch(r"(?:Unnamed: 0(?:\.\d+)*)?", cell) is not None


def find_header(rows: Rows, names_file: NamesFile) -> tuple[list[str] | None, int]:
    """Return the header, if there is one, and the index of the first row of data. Other rows are titles."""
    above_files = next((rows[:index] for index, cells in enumerate(rows) if names_file(cells[0])), rows)
    has_labels = any(len(cells) > 1 for cells in rows)
    # The id's heading marks a header even if numbers, such as temperatures, head the labels.
    for index, cells in enumerate(above_files):
        if is_id_heading(cells[0]) and any(cells[1:]) == has_labels:
            return cells, index + 1 + any(map(_is_units, rows[index + 1 : index + 2]))
    if not has_labels:
        return None, 0
    start = next(
        (
            index
            for index, cells in enumerate(above_files)
            if cells[0] and (_has_values(cells) or _is_spoiled_data(cells, rows[index + 1 :]))
        ),
        len(above_files) if len(above_files) < len(rows) else 1,
    )
    above = [cells for cells in rows[:start] if any(cells[1:])]
    if len(above) > 1 and _is_units(above[-1]) and all(above[-2][: len(above[-1])]):
        above.pop()
    return above[-1] if above else None, start


def _is_units(cells: list[str]) -> bool:
    return not cells[0] and not any(map(looks_numeric, cells))


def _is_spoiled_data(cells: list[str], below: Rows) -> bool:
    """Tell a row of data that has neither a file nor a number from a header or a title."""
    name, labels = cells[0], list(filter(None, cells[1:]))
    if strip_extension(name) != name and (labels or " " not in name) and not name.startswith("#"):
        return True
    if labels and all(map(_is_spoiled_label, labels)):
        return True
    # Ids such as mp-12 and mp-345 differ only in their digits.
    pattern = _DIGITS.sub("0", name)
    is_numbered = len(cells) > 1 and "0" in pattern
    return is_numbered and any(_DIGITS.sub("0", other[0]) == pattern for other in below)


def _is_spoiled_label(cell: str) -> bool:
    """3.2 eV is one, but 300K may head a column."""
    return bool(_FAILURE.fullmatch(cell) or (is_meant_as_number(cell) and re.search(r"\d[.,]\d", cell)))


def _has_values(cells: list[str]) -> bool:
    return any(cells[1:]) and (
        looks_numeric(cells[0])
        or any(
            looks_numeric(cell) or NO_VALUE.fullmatch(cell) or cell.lower() in BOOLEANS for cell in cells[1:]
        )
    )


def find_id_column(header: list[str], rows: Rows, names_file: NamesFile) -> int:
    """It is the first, unless that names no file or only counts the rows, and another is a better one."""
    columns = [[cells[index] for cells in rows if index < len(cells)] for index in range(len(header))]
    is_numeric = [all(map(looks_numeric, cells)) for cells in columns]
    has_files = [any(map(names_file, cells)) for cells in columns]
    if has_files[0] and not is_numeric[0]:
        return 0
    if has_files[0] and not is_index_heading(header[0]):
        # Where files are numbered, a count of the rows names them too, but not the right ones.
        better = (
            index
            for index, cells in enumerate(columns[1:], 1)
            if has_files[index]
            and is_id_heading(header[index])
            and len(set(cells)) == len(cells)
            and not (is_numeric[index] and is_id_heading(header[0]))
        )
        return next(better, 0)
    for index in range(1, len(header)):
        if has_files[index] and (is_id_heading(header[index]) or not is_numeric[index]):
            return index
    headed = [index for index, name in enumerate(header) if is_id_heading(name)]
    if is_numeric[0]:
        return headed[0] if headed else 0
    is_unique = [len(set(cells)) == len(cells) for cells in columns]
    if is_unique[0]:
        # It could hold the ids, and yields only to the usual name for them.
        usual = (
            index for index in headed if not index or (header[index] in ID_KEYS and not is_numeric[index])
        )
        return next(usual, 0)
    # A text that repeats, such as a split, cannot be the id.
    distinct = [index for index in range(len(header)) if is_unique[index] and not is_numeric[index]]
    return next(iter(headed or distinct), 0)
