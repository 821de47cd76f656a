"""Parquet files with a structure in each row, read a few rows at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from lazygraph.errors import needs_extra
from lazygraph.io.formats.files import File, check_size
from lazygraph.io.formats.parsing import NoStructureError, Parse
from lazygraph.io.formats.records import INDEX, as_record, like_json, split_records

_BATCH_ROWS = 64
# Without a buffer, pyarrow reads each column of a whole row group at once.
_BUFFER_BYTES = 2**18


def split(file: File) -> Iterator[Parse]:
    with needs_extra("parquet"):
        from pyarrow.parquet import ParquetFile
    with (
        file.plain_path(is_limited=False) as path,
        ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as table,
    ):
        rows = _rows(table)
        head = list(islice(rows, _BATCH_ROWS))
        if head and not any(map(as_record, head)):
            raise NoStructureError(
                f"its columns, {table.schema_arrow.names}, hold no structure. Use those of MatPES or LeMat, "
                "or a column of CIFs or of pymatgen's dicts. A table of labels goes in targets=."
            )
        yield from split_records(chain(head, rows))


def unpacked_size(groups: Iterable[Any]) -> tuple[int, int]:
    """Return the bytes and the values in these row groups, as the file's metadata states them."""
    columns = [group.column(index) for group in groups for index in range(group.num_columns)]
    return sum(one.total_uncompressed_size for one in columns), sum(one.num_values for one in columns)


def _rows(table: Any) -> Iterator[dict[str, Any]]:
    indexes = (table.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    index = next((name for name in indexes if isinstance(name, str)), None)
    # One reader for the whole file would keep what it has read.
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        size, values = unpacked_size([group])
        batches = max(1, group.num_rows // _BATCH_ROWS)
        check_size(size=size // batches, values=values // batches)
        for batch in table.iter_batches(_BATCH_ROWS, [number], use_threads=False):
            for row in batch.to_pylist():
                row = {name: like_json(value) for name, value in row.items()}
                yield row if index is None else row | {INDEX: row[index]}
