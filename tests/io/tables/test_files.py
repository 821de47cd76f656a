"""What is particular to workbooks and Parquet files as tables."""

import sys
import zipfile

import numpy as np
import pandas as pd
import pytest

from lazygraph import LazygraphError, StructureError, load
from lazygraph.io.formats import parsing, tabular
from tests.io.inputs import archive, frame, poscar, write

ROWS = [["id", "gap"], ["café", 1.234], ["007", "2,5"], ["1e5", 1e-20]]
GAPS = [1.234, 2.5, 1e-20]


def workbook(path, edit=lambda book: None, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    edit(book)
    book.save(path)
    return path


def hide_first(book):
    book.active = 1
    book.worksheets[0].sheet_state = "hidden"


def pad_id(book):
    book.active["A3"] = 7
    book.active["A3"].number_format = "000"


@pytest.mark.parametrize(
    "layout",
    [
        {"data": ROWS},
        {"data": [["Gaps"], [], *([None, None, *row] for row in ROWS), [], [None] * 5]},
        {"empty": [], "about": [["Band gaps"], ["Author", "A. Student"]], "data": ROWS, "notes": [["none"]]},
        {"old": [ROWS[0], ["café", 9]], "data": ROWS, "edit": hide_first},
        {"data": ROWS, "edit": pad_id},
    ],
    ids=["plain", "title and margin", "other sheets", "hidden sheet", "id as a number"],
)
def test_a_workbook_gives_its_exact_numbers(layout, source, tmp_path):
    structures = load(source, targets=workbook(tmp_path / "labels.xlsx", **layout))
    assert (structures.numbers.tolist(), structures.properties["gap"].tolist()) == ([79, 29, 47], GAPS)


def test_two_sheets_of_labels_are_refused(source, tmp_path):
    path = workbook(tmp_path / "labels.xlsx", old=ROWS[:2], corrected=[["compound", "gap"], ["café", 2.5]])
    with pytest.raises(StructureError, match=r"sheets \['old', 'corrected'\].*sheet_name"):
        load(source, targets=path)
    chosen = pd.read_excel(path, sheet_name="corrected")
    assert load(source, targets=chosen).properties["gap"].tolist() == [2.5]


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as original:
        members = {name: original.read(name).decode() for name in original.namelist()}
    assert any(old in text for text in members.values())
    archive(path.with_suffix(".zip"), {name: text.replace(old, new) for name, text in members.items()})
    return path.with_suffix(".zip").replace(path)


def test_strict_open_xml_is_named(folder, tmp_path):
    path = workbook(tmp_path / "labels.xlsx", data=ROWS)
    rewrite(path, "schemas.openxmlformats.org/spreadsheetml/2006", "purl.oclc.org/ooxml/spreadsheetml")
    rewrite(path, "schemas.openxmlformats.org/officeDocument/2006", "purl.oclc.org/ooxml/officeDocument")
    with pytest.raises(StructureError, match="Strict Open XML"):
        load(folder, targets=path)


def test_a_row_past_the_end_of_a_sheet_is_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(tabular, "_LAST_ROW", 1000)
    path = rewrite(workbook(tmp_path / "labels.xlsx", data=ROWS), '<row r="4"', '<row r="1000000000"')
    with pytest.raises(StructureError, match="past row 1,000"):
        load(folder, targets=path)


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("limit", ["MAX_STRUCTURE_BYTES", "MAX_STRUCTURE_LINES", "MAX_VALUES"])
def test_every_kind_has_the_same_limits(kind, limit, folder, tmp_path, monkeypatch):
    pytest.importorskip({"csv": "pandas", "xlsx": "openpyxl", "parquet": "pyarrow"}[kind])
    # Workbooks and Parquet store this text once.
    data, path = pd.DataFrame({"id": range(100), "note": "x" * 30_000}), tmp_path / f"labels.{kind}"
    getattr(data, f"to_{kind.replace('xlsx', 'excel')}")(path, index=False)
    monkeypatch.setattr(parsing, limit, 2**20 if limit == "MAX_STRUCTURE_BYTES" else 99)
    with pytest.raises(StructureError, match=rf"labels\.{kind}: more than .* the limit"):
        load(folder, targets=path)


def test_empty_cells_far_to_the_right_are_no_columns(folder, tmp_path, monkeypatch):
    def format_last_column(book):
        book.active["XFD2"].number_format = "0.0"

    monkeypatch.setattr(parsing, "MAX_VALUES", 100)
    write(tmp_path, {"labels.csv": f"id,gap\ncafé,1.234{',' * 16_000}\n007,2.5\n1e5,1e-20\n"})
    for path in (tmp_path / "labels.csv", workbook(tmp_path / "labels.xlsx", format_last_column, data=ROWS)):
        assert load(folder, targets=path).properties["gap"].tolist() == GAPS


def test_a_formula_without_a_result_is_neither_missing_nor_text(folder, tmp_path):
    path = workbook(tmp_path / "labels.xlsx", data=[ROWS[0], ["007", "=2*3"], ["1e5", "=B2"]])
    with pytest.raises(StructureError, match=r"row 2.*'=2\*3', which is a formula without a result"):
        load(folder, targets=path, missing="nan")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda data: data,
        lambda data: data.set_index("id"),
        lambda data: data.set_index("id").rename_axis(None),
        lambda data: data.set_axis([2, 0, 1]),
        lambda data: data[["gap", "dos", "id"]],
    ],
    ids=["plain", "named index", "unnamed index", "shuffled", "ids last"],
)
def test_parquet_keeps_precision_and_vectors(arrange, source, tmp_path):
    pytest.importorskip("pyarrow")
    columns = {"id": ["café", "007", "1e5"], "gap": np.float32(GAPS), "dos": [[1, 2], None, [5, None]]}
    arrange(pd.DataFrame(columns)).to_parquet(path := tmp_path / "labels.parquet")
    structures = load(source, targets=path, missing="nan")
    assert (structures.numbers.tolist(), list(structures.properties)) == ([79, 29, 47], ["gap", "dos"])
    np.testing.assert_array_equal(structures.properties["gap"].numpy(), np.float32(GAPS), strict=True)
    np.testing.assert_array_equal(structures.properties["dos"], [[1, 2], [np.nan] * 2, [5, np.nan]])


@pytest.mark.parametrize("index", [pd.RangeIndex(2, -1, -1, name="id"), pd.Index([1, 0, 2])])
def test_parquet_finds_numbered_files_by_their_ids(index, tmp_path):
    pytest.importorskip("pyarrow")
    files = write(tmp_path / "files", {f"{i}.vasp": poscar(number) for i, number in enumerate((29, 47, 79))})
    columns = ({} if index.name else {"entry": [2, 1, 0]}) | {"gap": [79, 47, 29]}
    pd.DataFrame(columns, index=index).to_parquet(path := tmp_path / "labels.parquet")
    structures = load(files, targets=path)
    assert structures.numbers.tolist() == structures.properties["gap"].tolist() == [79, 47, 29]


def test_arrays_of_several_shapes_matter_only_if_chosen(folder):
    table = pd.DataFrame(
        {"id": ["007", "1e5"], "gap": [1, 2], "dos": [[1], [1, 2]], "elements": [["Cu"], []]}
    )
    with pytest.raises(StructureError, match=r"'dos' is no array of shape \(1,\) in the row of '1e5'"):
        load(folder, targets=table)
    assert load(folder, targets=table, labels=["gap"]).properties["gap"].tolist() == [1, 2]
    with pytest.warns(UserWarning, match="'elements' holds neither numbers nor text"):
        load(folder, targets=table.drop(columns="dos"))


@pytest.mark.parametrize(
    ("suffix", "library", "extra"), [("xlsx", "openpyxl", "excel"), ("parquet", "pyarrow", "parquet")]
)
class TestEachLibrary:
    def test_its_absence_names_the_extra(self, suffix, library, extra, folder, tmp_path, monkeypatch):
        monkeypatch.setitem(sys.modules, library, None)
        with pytest.raises(LazygraphError, match=rf"lazygraph\[{extra}\]"):
            load(folder, targets=write(tmp_path, {f"a.{suffix}": ""}) / f"a.{suffix}", errors="skip")

    def test_a_damaged_table_is_named(self, suffix, library, extra, folder, tmp_path):
        pytest.importorskip(library)
        with pytest.raises(StructureError, match=rf"a\.{suffix}: it cannot be read"):
            load(folder, targets=write(tmp_path, {f"a.{suffix}": "007,1\n"}) / f"a.{suffix}")

    @pytest.mark.parametrize("stem", ["id_prop", "labels"])
    def test_a_table_among_the_files_is_no_structure(self, suffix, library, extra, stem, tmp_path):
        pytest.importorskip(library)
        write(tmp_path, {"all.xyz": frame("a") + frame("b")})
        data, path = pd.DataFrame({"id": ["b", "a"], "gap": [1, 2]}), tmp_path / f"{stem}.{suffix}"
        getattr(data, f"to_{extra}")(path, index=False)
        structures = load(tmp_path, targets=None if stem == "id_prop" else path)
        assert (structures.ids, structures.properties["gap"].tolist()) == (["b", "a"], [1, 2])
