"""pandas DataFrames and Series as tables of labels."""

from typing import Any

import numpy as np

from lazygraph.errors import StructureError
from lazygraph.io.formats.records import is_convertible
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.tables.headers import is_id_heading, is_index_heading
from lazygraph.io.tables.spreadsheet import as_cell
from lazygraph.io.tables.table import Table
from lazygraph.io.tables.typed import fill_typed
from lazygraph.labels import TARGET


def is_dataframe(value: Any) -> bool:
    return any(
        base.__module__.startswith("pandas") and base.__name__ == "NDFrame" for base in type(value).__mro__
    )


def dataframe_table(data: Any, choice: LabelChoice) -> Table:
    """Take the ids from a column headed like one, else from an index of names, else from the first column."""
    if data.ndim == 1:
        data = data.to_frame(TARGET if data.name is None else data.name).rename_axis("id")
    if data.empty or not data.columns.is_unique:
        raise StructureError("targets needs rows, and columns with different names. Check the DataFrame.")
    id_name = id_column(data)
    names = [name for name in data.columns if not is_index_heading(str(name))]
    if id_name is None and data.index.name is None and data.index.dtype.kind in "iu":
        id_name = data.columns[0]
    ids = list(map(as_cell, data.index if id_name is None else data[id_name]))
    table = Table("targets", ids, range(len(ids)))
    table.refuse_repeats(ids)

    columns = {str(name): _values_of(data[name]) for name in names if name != id_name}
    # pandas numbers the columns of a file without a header.
    is_named = not all(isinstance(name, int | np.integer) for name in data.columns)
    fill_typed(table, columns, choice, is_named)
    return table


def _values_of(column: Any) -> Any:
    values = column.to_numpy()
    return values if values.dtype.kind in "biufc" else column.tolist()


def id_column(data: Any) -> Any:
    """Return the name of the column that is headed like an id, unless the index is, or None."""
    if is_id_heading(str(data.index.name)):
        return None
    headed = [
        name for name in data.columns if is_id_heading(str(name)) and not is_convertible(data[name].iloc[0])
    ]
    return next(
        (name for name in headed if name == data.columns[0] or str(name).lower().endswith("id")), None
    )
