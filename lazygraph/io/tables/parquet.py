"""Tables in Parquet files, read by pyarrow."""

from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.tables.headers import NamesFile, find_id_column, is_index_heading
from lazygraph.io.tables.rows import ROWS_ABOVE_DATA
from lazygraph.io.tables.spreadsheet import as_cell
from lazygraph.io.tables.table import Table
from lazygraph.io.tables.typed import fill_typed


def parquet_table(location: str, data: bytes, names_file: NamesFile, choice: LabelChoice) -> Table:
    import pyarrow
    from pyarrow import parquet

    stored = parquet.ParquetFile(pyarrow.BufferReader(data)).read()
    if not stored.num_rows or len(set(stored.column_names)) < stored.num_columns:
        raise StructureError("a table needs rows, and columns with different names. Write it again.")
    columns = _index_of(stored)
    columns |= {name: _values_of(stored[name]) for name in stored.column_names if name not in columns}
    # pandas stores an index without a name under one of its own.
    header = ["" if name.startswith("__index_level_") else name for name in columns]
    top = zip(*(map(as_cell, values[:ROWS_ABOVE_DATA]) for values in columns.values()), strict=True)
    names = list(columns)
    if len(names) > 1 and not header[0] and pyarrow.types.is_integer(stored[names[0]].type):
        # It only numbers the rows, even where files have numbers for names.
        position = 1 + find_id_column(header[1:], [list(cells[1:]) for cells in top], names_file)
    else:
        position = find_id_column(header, list(map(list, top)), names_file)

    ids = list(map(as_cell, columns[names[position]]))
    table = Table(location, ids, range(1, len(ids) + 1))
    others = [name for name in header if not is_index_heading(name) and name != names[position]]
    fill_typed(table, {name: columns[name] for name in others}, choice)
    return table


def _index_of(stored: Any) -> dict[str, Any]:
    """Return the columns of pandas' index, which it stores last, or as a range if it can."""
    columns: dict[str, Any] = {}
    for index in (stored.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, str):
            if index in stored.column_names:
                columns[index] = _values_of(stored[index])
        elif index["name"]:
            numbers = range(index["start"], index["stop"], index["step"])
            if len(numbers) == stored.num_rows:
                columns[str(index["name"])] = list(numbers)
    return columns


def _values_of(column: Any) -> Any:
    from pyarrow import types

    is_flat = types.is_floating(column.type) or (types.is_integer(column.type) and not column.null_count)
    return column.to_numpy() if is_flat else column.to_pylist()
