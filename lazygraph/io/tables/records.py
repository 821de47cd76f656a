"""Tables with a structure in each row, as an object, a dict or the text of a CIF."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from lazygraph.errors import StructureError
from lazygraph.io.formats.files import File, split_compression
from lazygraph.io.formats.parsing import NoStructureError, Parse
from lazygraph.io.formats.records import RawRecord, is_cif, like_json, split_records
from lazygraph.io.tables.files import read_sheet
from lazygraph.io.tables.sheet import Sheet, from_dataframe, holds_text, is_id_heading, is_index_heading
from lazygraph.report import LabelFault
from lazygraph.structures.frames import Frame


def is_spreadsheet(name: str) -> bool:
    return split_compression(name)[0].lower().endswith((".csv", ".tsv", ".xlsx"))


def split_spreadsheet(
    file: File, format: str | None, elements: Mapping[int, int] | None = None
) -> Iterator[tuple[Parse, int]]:
    """Yield a call for each row of a CSV file or a workbook, as `formats.split_file` does."""
    sheet = read_sheet(file, is_cif)
    if not any(any(map(is_cif, cells)) for cells in sheet.cells.values()):
        raise NoStructureError("no column holds the text of a CIF. A table of labels goes in targets=.")
    return ((parse, 0) for parse in _split_rows(sheet, sheet.cells.get("")))


def split_dataframe(data: Any) -> Iterator[Parse]:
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
