"""Entries from a DataFrame that has a column of structures."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from lazygraph.convert.frames import Frame
from lazygraph.errors import StructureError
from lazygraph.io.formats.parsing import Parse, failing_as
from lazygraph.io.formats.records import split_records
from lazygraph.io.formats.text import excerpt, is_number
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.sources.entries import Entry, Naming
from lazygraph.io.tables.columns import holds_text, is_missing
from lazygraph.io.tables.dataframes import id_column
from lazygraph.io.tables.spreadsheet import as_cell, is_scalar


def dataframe_entries(data: Any, choice: LabelChoice) -> Iterator[Entry]:
    """Yield an entry for each row. Its columns of text are tags, and the others make a record."""
    data = data.to_frame("structure") if data.ndim == 1 else data
    id_name = None if data.empty else id_column(data)
    ids = data.index if id_name is None else data[id_name]
    columns = {str(name): column for name, column in data.items()}

    tags: dict[str, list[str]] = {}
    faults: dict[int, str] = {}
    for name, column in columns.items():
        if name == str(id_name) or column.dtype.kind in "biufc" or not all(map(is_scalar, column)):
            continue
        cells = list(map(as_cell, column))
        if holds_text(cells):
            tags[name] = cells
        elif choice.keeps(name):
            for row, (value, cell) in enumerate(zip(column, cells, strict=True)):
                if isinstance(value, str) and not (is_number(cell) or is_missing(cell)):
                    faults.setdefault(row, f"{name} is {excerpt(cell)}, which is not a number. Correct it.")

    # A record keeps the text and the id's own column, by which a public set and its units are known.
    rows = zip(ids, *(columns | tags).values(), strict=True)
    records = (dict(zip(columns, values, strict=True)) | {"id": name} for name, *values in rows)
    no_labels = [*tags] if id_name is None else [*tags, str(id_name)]
    for row, parse in enumerate(split_records(records)):
        own_tags = {name: cells[row] for name, cells in tags.items()}
        yield Entry(partial(_parse_row, parse, no_labels, own_tags, faults.get(row)), str(row), Naming.OWN)


def _parse_row(parse: Parse, no_labels: list[str], tags: dict[str, str], fault: str | None) -> Frame:
    frame = parse()
    if fault:
        with failing_as(frame.id):
            raise StructureError(fault)
    for name in no_labels:
        frame.properties.pop(name, None)
        frame.tags.pop(name, None)
    frame.tags.update(tags)
    frame.notes = tuple(note for note in frame.notes if getattr(note, "label", None) not in no_labels)
    return frame
