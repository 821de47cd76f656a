"""Tables in files: text, Excel workbooks and Parquet."""

from importlib.util import find_spec

from lazygraph.errors import StructureError
from lazygraph.io.formats.extras import MissingExtraError
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import as_structure_error
from lazygraph.io.labels.choice import LabelChoice
from lazygraph.io.tables import spreadsheet
from lazygraph.io.tables.delimiters import find_delimiter
from lazygraph.io.tables.headers import NamesFile
from lazygraph.io.tables.parquet import parquet_table
from lazygraph.io.tables.rows import rows_table
from lazygraph.io.tables.table import Table
from lazygraph.io.tables.workbook import workbook_table


def read_table(file: File, names_file: NamesFile, choice: LabelChoice) -> Table:
    """Read a table. A row whose first cell passes `names_file` is never a title or a header."""
    name = split_compression(file.name)[0].lower()
    read = _text_table
    if name.endswith((".xlsx", ".xlsm")):
        _require(file, "openpyxl", extra="excel")
        read = workbook_table
    elif name.endswith((".parquet", ".pq")):
        _require(file, "pyarrow", extra="parquet")
        read = parquet_table
    try:
        with as_structure_error(), file.binary() as stream:
            table = read(file.location, stream.read(), names_file, choice)
    except StructureError as error:
        raise StructureError(f"{file.location}: {error}") from error
    table.refuse_repeats(table.ids)
    return table


def _text_table(location: str, data: bytes, names_file: NamesFile, choice: LabelChoice) -> Table:
    text = spreadsheet.decode(data)
    with spreadsheet.long_cells():
        delimiter = find_delimiter(text)
        table = rows_table(location, spreadsheet.read_rows(text, delimiter), delimiter, names_file, choice)
    table.is_decoded = True
    return table


def _require(file: File, library: str, extra: str) -> None:
    if find_spec(library) is None:
        raise MissingExtraError(
            f"{file.location} needs {library}. Install it with: pip install 'lazygraph[{extra}]', "
            "or save the table as CSV.",
            name=library,
        )
