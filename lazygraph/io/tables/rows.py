"""A table from rows of cells, as a CSV file or a sheet has them: with titles, a header or neither."""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest

from lazygraph.errors import StructureError
from lazygraph.io.formats.text import excerpt
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.tables.columns import holds_text
from lazygraph.io.tables.headers import NamesFile, find_header, find_id_column, is_index_heading
from lazygraph.io.tables.spreadsheet import Row
from lazygraph.io.tables.table import Table

ROWS_ABOVE_DATA = 50


def rows_table(
    location: str, rows: Iterator[Row], delimiter: str, names_file: NamesFile, choice: LabelChoice
) -> Table:
    """A row whose first cell passes `names_file` is never a title or a header."""
    rows = _without_margin(rows)
    top = list(islice(rows, ROWS_ABOVE_DATA))
    top_cells = [cells for _, cells in top]
    header, start = find_header(top_cells, names_file)
    # Between spaces, the mark of a commented header, as NumPy writes it, is a cell of its own.
    width = len(top_cells[start]) if start < len(top) else None
    if header and delimiter == " " and header[0] == "#" and len(header) - 1 == width:
        header = header[1:]
    lines, columns = _transpose(chain(top[start:], rows), len(header or ()))
    if not lines:
        raise StructureError("there are no rows of data. Give each structure a row with its id and labels.")
    id_column = 0 if header is None else find_id_column(header, top_cells[start:], names_file)
    table = Table(location, columns[id_column], lines, frozenset(cells[0] for cells in top_cells[:start]))

    if header is not None:
        table.fill(_named_columns(table, header, columns, id_column, choice), choice, delimiter)
        return table
    # A delimiter at the end of each row is no column, unless that leaves no labels at all.
    while len(columns) > 2 and not any(columns[-1]):
        columns.pop()
    numbered = {f"column {number}": cells for number, cells in enumerate(columns[1:], 2)}
    table.fill(numbered, choice, delimiter, is_named=False)
    return table


def _without_margin(rows: Iterator[Row]) -> Iterator[Row]:
    """Drop the empty columns to the left of a table, in which only a title may stand."""
    top = list(islice(rows, ROWS_ABOVE_DATA))
    filled = [[index for index, cell in enumerate(cells) if cell] for _, cells in top]
    margin = min((indices[0] for indices in filled if len(indices) > 1), default=0)
    if not margin:
        return chain(top, rows)
    return ((line, cells if any(cells[:margin]) else cells[margin:]) for line, cells in chain(top, rows))


def _transpose(rows: Iterable[Row], width: int) -> tuple[Sequence[int], list[list[str]]]:
    lines = array("q")
    columns: list[list[str]] = [[] for _ in range(width)]
    for line, cells in rows:
        columns += [[""] * len(lines) for _ in range(len(cells) - len(columns))]
        for index, column in enumerate(columns):
            column.append(cells[index] if index < len(cells) else "")
        lines.append(line)
    return lines, columns


def _named_columns(
    table: Table, header: list[str], columns: list[list[str]], id_column: int, choice: LabelChoice
) -> dict[str, list[str]]:
    named: dict[str, list[str]] = {}
    counts = Counter(header)
    for index, (name, cells) in enumerate(zip_longest(header, columns)):
        if index == id_column or ((name or index == 0) and is_index_heading(name)):
            continue
        if not name:
            if any(cells):
                _refuse_numbers_without_heading(table, cells, index)
                named[f"column {index + 1}"] = cells
            continue
        if counts[name] > 1 and choice.keeps(name) and not holds_text(cells):
            raise StructureError(f"{counts[name]} columns are headed {name!r}. Give each its own name.")
        named[f"{name} (column {index + 1})" if name in named else name] = cells
    return named


def _refuse_numbers_without_heading(table: Table, cells: list[str], index: int) -> None:
    """Chosen or not, they may be the decimals of the column before."""
    if not holds_text(cells):
        row = next(row for row, cell in enumerate(cells) if cell)
        raise StructureError(
            f"row {table.lines[row]}, {table.ids[row]!r}, has {excerpt(cells[row])} in column "
            f"{index + 1}, which has no heading. Name the column, or write decimals with a point."
        )
