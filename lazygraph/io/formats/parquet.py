"""Parquet files with a structure in each row, read a few rows at a time."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from lazygraph.io.formats.extras import import_extra
from lazygraph.io.formats.files import File
from lazygraph.io.formats.parsing import NoStructureError, Parse
from lazygraph.io.formats.records import INDEX, as_record, split_records

_BATCH_ROWS = 64
# Without a buffer, pyarrow reads each column of a whole row group at once.
_BUFFER_BYTES = 2**18


def split(file: File) -> Iterator[Parse]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    with (
        file.plain_path(is_limited=False) as path,
        parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as table,
    ):
        rows = _rows(table)
        head = list(islice(rows, _BATCH_ROWS))
        if head and not any(map(as_record, head)):
            raise NoStructureError(
                f"its columns, {table.schema_arrow.names}, hold no structure. Use those of MatPES or LeMat, "
                "or a column of pymatgen's dicts. A table of labels goes in targets=."
            )
        yield from split_records(chain(head, rows))


def _rows(table: Any) -> Iterator[dict[str, Any]]:
    indexes = (table.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    index = next((name for name in indexes if isinstance(name, str)), None)
    # One reader for the whole file would keep what it has read.
    for group in range(table.num_row_groups):
        for batch in table.iter_batches(_BATCH_ROWS, [group], use_threads=False):
            for row in batch.to_pylist():
                yield row if index is None else row | {INDEX: row[index]}
