"""Tables in text, Excel and Parquet files: as a sheet of cells, or with a structure in each row."""

import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

import numpy as np

from lazygraph.errors import StructureError, needs_extra
from lazygraph.io.formats.parsing import (
    File,
    LimitError,
    NoStructureError,
    Parse,
    check_size,
    split_compression,
)
from lazygraph.io.formats.records import INDEX_KEY, RawRecord, as_record, is_cif, like_json, split_records
from lazygraph.io.formats.sheet import (
    TOP_ROWS,
    NamesFile,
    Sheet,
    as_cell,
    from_dataframe,
    from_grid,
    holds_text,
    is_id_heading,
    is_index_heading,
    is_numeral,
)
from lazygraph.report import LabelFault
from lazygraph.structures.frames import Frame

_SEPARATORS = "\t;,| "
_QUOTED_CELL = re.compile(r'"(?<![^\s;,|]")[^"]*(?:""[^"]*)*"')
# A comma between digits may mark decimals, so it separates only where nothing else does.
_FIRST_SEPARATOR = [
    re.compile(text) for text in (r"[\t;|]|(?<!\d),|,(?!\d)", ",", r"(?<=^id) | (?=[-+.\d][-+.\deE]*(?: |$))")
]
_LINES_SAMPLED = 200
_LAST_ROW = 2**20  # Of an Excel sheet.
_BATCH_ROWS = 64
# Without a buffer, pyarrow reads each column of a whole row group at once.
_BUFFER_BYTES = 2**18


def read_sheet(file: File, names_file: NamesFile) -> Sheet:
    """Read a table. A row whose first cell passes `names_file` is never a title or a header."""
    name = split_compression(file.name)[0].lower()
    if not name.endswith((".xlsx", ".xlsm", ".parquet", ".pq")):
        return _read_text(file.location, file.read_text(), names_file)
    with file.binary() as stream:
        data = stream.read()
    if name.endswith((".parquet", ".pq")):
        return _read_parquet(file.location, data)
    return _read_workbook(file.location, data, names_file)


def _read_text(location: str, text: str, names_file: NamesFile) -> Sheet:
    import pandas

    if "\0" in text:
        raise StructureError("this is not text. Save the table as CSV, .xlsx or .parquet.")
    separator = _find_separator(text)
    # A spreadsheet may end its rows with thousands of empty cells.
    lines = [line.rstrip(separator) if line.endswith(16 * separator) else line for line in text.split("\n")]
    text = "\n".join(lines)
    if separator == " ":
        # NumPy writes its header as a comment, whose mark would be a cell.
        text = re.sub(r"(?m)^# +", "#", text)
    rows = _QUOTED_CELL.sub("x", text).split("\n")
    width = 1 + max(len(row.split()) if separator == " " else row.count(separator) for row in rows)
    check_size(values=len(rows) * width)
    try:
        # The added row gives pandas the width, which a title lacks, and makes the others count from 1.
        grid = pandas.read_csv(
            io.StringIO(f"{separator.join('x' * width)}\n{text}"),
            sep=separator,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            low_memory=False,
        )
    except pandas.errors.ParserError as error:
        unclosed = re.search(r"inside string starting at row (\d+)", str(error))
        if unclosed:
            raise StructureError(
                f"a quote on line {unclosed[1]} is never closed. Close or remove it."
            ) from error
        raise
    sheet = from_grid(location, grid.to_numpy()[1:], list(grid.index[1:]), names_file)
    sheet.separator = separator
    return sheet


def _find_separator(text: str) -> str:
    """Return the separator that comes first in most lines."""
    votes: Counter[str] = Counter()
    for line in _QUOTED_CELL.sub("x", text[: 2**17]).split("\n")[:_LINES_SAMPLED]:
        for pattern in _FIRST_SEPARATOR:
            found = pattern.search(line.strip(" "))
            if found:
                votes[found[0]] += 1
                break
    return max(_SEPARATORS, key=votes.__getitem__)


def _read_workbook(location: str, data: bytes, names_file: NamesFile) -> Sheet:
    """Read the sheet with the labels. pandas would take #DIV/0! or a bare formula for an empty cell."""
    with needs_extra("excel"):
        import openpyxl
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        check_size(size=sum(member.file_size for member in packed.infolist()))
    with warnings.catch_warnings():
        # It warns of styles and extensions that it would lose in saving.
        warnings.filterwarnings("ignore", module="openpyxl")
        with (
            closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True)) as formulas,
        ):
            if not values.worksheets:
                raise StructureError(
                    "this is Strict Open XML, or has no sheet. Save it as an Excel Workbook."
                )
            names = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            if len(names) > 1:
                tops = {
                    name: dict(islice(_workbook_rows(values[name], formulas[name]), TOP_ROWS))
                    for name in names
                }
                names = _fitting_sheets(tops, names_file)
                location += f", sheet {names[0]!r}"
            if len(names) != 1:
                raise StructureError(
                    f"the labels could be in any of the sheets {names or values.sheetnames}. Leave only "
                    "theirs visible, or pass targets=pandas.read_excel(path, sheet_name=...)."
                )
            rows = dict(_workbook_rows(values[names[0]], formulas[names[0]]))
    grid = np.array(list(zip_longest(*rows.values())), object, ndmin=2).T
    return from_grid(location, grid, list(rows), names_file)


def _fitting_sheets(tops: dict[str, dict[int, list[Any]]], names_file: NamesFile) -> list[str]:
    """Return the sheets that name files, or else those with a number beside another cell, or else all."""
    with_files, with_numbers = [], []
    for name, top in tops.items():
        rows = [list(filter(None, map(as_cell, row))) for row in top.values()]
        if any(names_file(cell) and not is_numeral(cell) for row in rows for cell in row):
            with_files.append(name)
        if any(len(row) > 1 and any(map(is_numeral, row)) for row in rows):
            with_numbers.append(name)
    return with_files or with_numbers or [name for name, top in tops.items() if top] or list(tops)


def _workbook_rows(values: Any, formulas: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yield the rows that are not blank, with their numbers. The two sheets are one, opened in two ways."""
    # The size that a sheet states may be wrong, and openpyxl would stop there.
    values.reset_dimensions()
    formulas.reset_dimensions()
    size = width = count = 0
    for line, (cells, sources) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        if line > _LAST_ROW:
            raise LimitError(f"it goes on past row {_LAST_ROW:,}, Excel's last. Save the table as CSV.")
        filled = [index for index, source in enumerate(sources) if source.value is not None]
        if filled:
            row = [_value_of(cells[index], sources[index]) for index in range(filled[-1] + 1)]
            # A text that is stored once may fill any number of cells.
            size += sum(len(value) for value in row if isinstance(value, str))
            width, count = max(width, len(row)), count + 1
            check_size(size=size, lines=line, values=width * count)
            yield line, row


def _value_of(cell: Any, source: Any) -> Any:
    # Programs other than spreadsheets write formulas without their results.
    if cell.value is None and source.data_type == "f" and cell.data_type != "str":
        return str(getattr(source.value, "text", source.value))
    # A format such as 000 shows the zeros of an id that Excel took for a number.
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return cell.value


def _read_parquet(location: str, data: bytes) -> Sheet:
    with needs_extra("parquet"):
        import pyarrow
        from pyarrow import compute, parquet

    metadata = parquet.read_metadata(io.BytesIO(data))
    size, values = _unpacked_size(map(metadata.row_group, range(metadata.num_row_groups)))
    check_size(size=size, lines=metadata.num_rows, values=values)
    # A text that is stored once may fill any number of cells, so it is measured before it is repeated.
    flat = [column.path for column in metadata.schema if column.path == column.name]
    stored = parquet.ParquetFile(io.BytesIO(data), read_dictionary=flat).read()
    chunks = [chunk for column in stored.columns for chunk in column.chunks]
    texts = [chunk for chunk in chunks if pyarrow.types.is_dictionary(chunk.type)]
    lengths = (compute.binary_length(text.dictionary).take(text.indices) for text in texts)
    check_size(size=sum(compute.sum(length).as_py() or 0 for length in lengths))
    sheet = from_dataframe("it", stored.to_pandas())
    return replace(sheet, location=location, lines=range(1, len(stored) + 1), has_header=True)


def split_parquet(file: File) -> Iterator[Parse]:
    """Yield a call for each row, reading a few rows at a time."""
    with needs_extra("parquet"):
        from pyarrow.parquet import ParquetFile
    with (
        file.plain_path(is_limited=False) as path,
        ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as table,
    ):
        rows = _parquet_rows(table)
        head = list(islice(rows, _BATCH_ROWS))
        if head and not any(map(as_record, head)):
            raise NoStructureError(
                f"its columns, {table.schema_arrow.names}, hold no structure. Use those of MatPES or LeMat, "
                "or a column of CIFs or of pymatgen's dicts. A table of labels goes in targets=."
            )
        yield from split_records(map(RawRecord, chain(head, rows)))


def _unpacked_size(groups: Iterable[Any]) -> tuple[int, int]:
    """Return the bytes and the values in these row groups, as the file's metadata states them."""
    columns = [group.column(index) for group in groups for index in range(group.num_columns)]
    return sum(one.total_uncompressed_size for one in columns), sum(one.num_values for one in columns)


def _parquet_rows(table: Any) -> Iterator[dict[str, Any]]:
    indexes = (table.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    index = next((name for name in indexes if isinstance(name, str)), None)
    # One reader for the whole file would keep what it has read.
    for number in range(table.num_row_groups):
        group = table.metadata.row_group(number)
        size, values = _unpacked_size([group])
        batches = max(1, group.num_rows // _BATCH_ROWS)
        check_size(size=size // batches, values=values // batches)
        for batch in table.iter_batches(_BATCH_ROWS, [number], use_threads=False):
            for row in batch.to_pylist():
                row = {name: like_json(value) for name, value in row.items()}
                yield row if index is None else row | {INDEX_KEY: row[index]}


def split_spreadsheet(file: File) -> Iterator[Parse]:
    """Yield a call for each row of a CSV file or a workbook with a column of CIFs."""
    sheet = read_sheet(file, is_cif)
    if not any(any(map(is_cif, cells)) for cells in sheet.cells.values()):
        raise NoStructureError("no column holds the text of a CIF. A table of labels goes in targets=.")
    return _split_rows(sheet, sheet.cells.get(""))


def split_dataframe(data: Any) -> Iterator[Parse]:
    """Yield a call for each row of a DataFrame or a Series of objects, their dicts or CIFs."""
    data = data.to_frame("structure") if data.ndim == 1 else data
    return _split_rows(from_dataframe("The DataFrame", data), list(data.index))


def _split_rows(sheet: Sheet, index: list[Any] | None) -> Iterator[Parse]:
    """Yield a call for each row. Columns of text are tags, and the others make a record."""
    if sheet.repeated:
        raise StructureError(f"several columns are headed {min(sheet.repeated)!r}. Rename one.")
    names = [name for name in sheet.headings if not is_index_heading(name)]
    texts = {
        name: cells for name, cells in sheet.cells.items() if name in names and not any(map(is_cif, cells))
    }
    headed = [name for name in names if is_id_heading(name) and (name in texts or name in sheet.numbers)]
    id_name = next((name for name in headed if name == names[0] or name.lower().endswith("id")), None)
    ids = index if id_name is None else sheet.as_cells(id_name)

    columns: dict[str, Any] = sheet.cells | sheet.numbers | sheet.objects
    tags = {name: cells for name, cells in texts.items() if name != id_name and holds_text(cells)}
    faults: dict[int, tuple[str, ...]] = {}
    for name in [name for name in texts if name not in tags and name != id_name]:
        columns[name], found = sheet.parse(name)
        for row, fault in found.items():
            faults[row] = (*faults.get(row, ()), LabelFault(fault, name))

    def record(row: int) -> RawRecord:
        # It keeps the text and the id's own column, by which a public set is known.
        fields = {name: like_json(columns[name][row]) for name in names}
        if ids and ids[row] != "":
            fields["id"] = ids[row]
        return RawRecord(fields, notes=faults.get(row, ()))

    for row, parse in enumerate(split_records(map(record, range(len(sheet.lines))))):
        row_tags = {name: cells[row] for name, cells in tags.items()}
        yield partial(_parse_row, parse, id_name, row_tags, sheet.units)


def _parse_row(parse: Parse, id_name: str | None, tags: dict[str, str], units: dict[str, str]) -> Frame:
    frame = parse()
    no_labels = {*tags, str(id_name)}
    frame.properties = {name: values for name, values in frame.properties.items() if name not in no_labels}
    frame.tags = {name: text for name, text in frame.tags.items() if name != id_name} | tags
    frame.notes = tuple(note for note in frame.notes if getattr(note, "label", None) not in no_labels)
    frame.units |= {name: unit for name, unit in units.items() if name in frame.properties}
    return frame
