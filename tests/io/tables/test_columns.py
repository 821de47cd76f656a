"""Text, gaps and chosen labels, which must mean the same in every kind of table."""

import csv
from datetime import date

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk

from lazygraph import StructureError, load
from tests.io.inputs import cif, write

IDS = ["café", "007", "1e5"]
TEXTS = {
    "formula": ["Au", "2H-MoS2", "NaN"],
    "split": ["train", "", "test"],
    "date": ["2024-01-05", "2024-02-06", "2023-12-31"],
    "local date": ["05.01.2024", "1/5/2024", "5 Jan 2024"],
    "time": ["10:30", "2024-01-05T10:30:00Z", "2024-01-05 10:30:01"],
    "doi": ["10.1103/PhysRevB.54.11169", "10.1038/s41524-021-00650-1", "2101.01234v2"],
    "group": ["4/mmm", "6mm", "-43m"],
    "kind": ["2D", "3D", "3 layers"],
    "version": ["5.4.4", "6.3.2", "6.4.2"],
    "note": ["see; 1; 2", 'a "b", 3', "x | 4\t5"],
}


@pytest.fixture(params=["csv", "semicolons", "xlsx", "parquet", "DataFrame"])
def table(request, tmp_path):
    """A function from columns to `targets`."""

    def save(**columns):
        data, kind = pd.DataFrame({"id": IDS} | columns), request.param
        path = tmp_path / f"labels.{'csv' if kind == 'semicolons' else kind}"
        if kind == "DataFrame":
            return data
        if kind == "xlsx":
            pytest.importorskip("openpyxl")
            data.to_excel(path, index=False)
        elif kind == "parquet":
            pytest.importorskip("pyarrow")
            mixed = [name for name in columns if len(set(map(type, data[name].dropna()))) > 1]
            data.astype(dict.fromkeys(mixed, "string")).to_parquet(path)
        else:
            data.to_csv(path, index=False, **({"sep": ";", "decimal": ","} if kind == "semicolons" else {}))
        return path

    return save


def test_text_becomes_tags(table, source):
    structures = load(source, targets=table(gap=[1.5, 2, 3], **TEXTS, day=[date(2024, 1, 5)] * 3))
    assert structures.tags == TEXTS | {"day": ["2024-01-05"] * 3}
    assert {name: values.tolist() for name, values in structures.properties.items()} == {"gap": [1.5, 2, 3]}
    assert structures.numbers.tolist() == [79, 29, 47]


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("has_header", [True, False])
def test_a_table_may_hold_nothing_but_text(name, has_header, folder, tmp_path):
    with (path := tmp_path / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", name)] * has_header + list(zip(IDS, TEXTS[name], strict=True)))
    structures = load(folder, targets=path)
    assert (structures.tags, structures.properties) == ({name if has_header else "column 2": TEXTS[name]}, {})


@pytest.mark.parametrize(
    ("content", "tags"),
    [
        ("007,Cu,1\n1e5,Ag,2\n", {"column 2": ["Cu", "Ag"]}),
        ("id,target\n007,1,check\n1e5,2\n", {"column 3": ["check", ""]}),
        ("id,a,target,a\n007,p,1,q\n1e5,r,2,s\n", {"a": ["p", "r"], "a (column 4)": ["q", "s"]}),
        (f"id,target,text\n007,1,{'x' * 200_000}\n1e5,2,y\n", {"text": ["x" * 200_000, "y"]}),
    ],
    ids=["no header", "no heading", "one heading twice", "long"],
)
def test_text_in_awkward_places(content, tags, folder, tmp_path):
    structures = load(folder, targets=write(tmp_path, {"a.csv": content}) / "a.csv")
    assert (structures.tags, structures.properties["target"].tolist()) == (tags, [1, 2])


@pytest.mark.parametrize(
    "cells",
    [
        [1, "failed", 3],
        [1.5, "failed", "timeout"],
        [None, "2024-01-05", 3],
        ["1.5", "1.2.3", "2"],
        ["1.5", "<0.1", "2.5(1)"],
        ["1", "3.2 μB", "300K"],
        [1, np.inf, 3],
        [1, "#DIV/0!", 3],
    ],
    ids=str,
)
def test_a_stray_among_numbers_is_an_error_unless_its_column_is_not_chosen(cells, table, folder):
    targets = table(gap=[1, 2, 3], mass=cells, split=list("abc"))
    with pytest.raises(StructureError, match=r"^007 .*mass is"):
        load(folder, targets=targets, missing="nan")
    structures = load(folder, targets=targets, labels={"energy": "gap"}, units={"energy": "meV"})
    assert structures.properties.keys() == {"energy"}
    assert structures.properties["energy"].tolist() == [0.001, 0.002, 0.003]
    assert (structures.tags, structures.report.converted[0].id) == ({"split": list("abc")}, "energy")


def test_a_number_among_words_is_reported(table, folder):
    targets = table(group=["mm2", "222", "4/m"])
    with pytest.warns(UserWarning, match="'group' is mostly text.*'222'"):
        assert load(folder, targets=targets).tags == {"group": ["mm2", "222", "4/m"]}
    with pytest.raises(StructureError, match="group is 'mm2'"):
        load(folder, targets=targets, labels=["group"])


@pytest.mark.parametrize("gap", [None, "NaN", "N/A", "-"])
def test_missing_labels(gap, table, source):
    targets = table(gap=[1.5, gap, 3], mass=[4, 5, 6])
    with pytest.raises(StructureError, match=r'^007 .*gap is .*missing="nan"'):
        load(source, targets=targets)
    structures = load(source, targets=targets, missing="nan")
    np.testing.assert_array_equal(structures.properties["gap"], [1.5, np.nan, 3])
    assert (structures.properties["mass"].tolist(), structures.report.incomplete) == ([4, 5, 6], {"gap": 1})


def test_tags_follow_skipped_rows_into_a_store(table, source, tmp_path):
    targets = table(gap=[1, None, 3], split=list("abc"))
    with pytest.warns(UserWarning, match="Skipped 007"):
        load(source, targets=targets, errors="skip", store=tmp_path / "store")
    assert load(tmp_path / "store").tags == {"split": ["a", "c"]}


def test_a_date_saved_as_a_number_is_a_tag(folder, tmp_path):
    structures = load(folder, targets=write(tmp_path, {"a.csv": "id,Date\n007,45301\n"}) / "a.csv")
    assert (structures.tags, structures.properties) == ({"Date": ["45301"]}, {})


def test_a_column_without_cells_is_ignored(table, source):
    structures = load(source, targets=table(notes=None, gap=[1, 2, 3], todo=np.nan))
    assert (list(structures.properties), structures.tags) == (["gap"], {})
    with pytest.raises(StructureError, match="notes is"):
        load(source, targets=table(notes=None, gap=[1, 2, 3]), labels=["notes"])


def test_a_table_with_a_cif_in_each_row(table):
    cifs = [cif([f"{symbol}1 {symbol} 0 0 0 1"]) for symbol in ("Au", "Cu", "Ag")]
    source = table(**{"cif": cifs, "cif.conv": cifs[::-1]}, gap=[1.234, None, 3.5], formula=TEXTS["formula"])
    structures = load(source)
    assert (structures.ids, structures.numbers.tolist()) == (IDS, [79, 29, 47])
    assert structures.tags["formula"][:2] == ["Au", "2H-MoS2"]
    assert (list(structures.properties), list(structures.tags)) == (["gap"], ["formula"])
    np.testing.assert_array_equal(structures.properties["gap"], [1.234, np.nan, 3.5])


@pytest.mark.parametrize(
    "broken", ["failed", None, cif(["Cu1 Cu 0 0 0 1"])[:60], cif(["Cu1 Cu 0 0 0 1"]) * 2]
)
def test_a_broken_cif_costs_only_its_row(broken, table):
    source = table(cif=[cif(["Au1 Au 0 0 0 1"]), broken, cif(["Ag1 Ag 0 0 0 1"])], gap=[1, 2, 3])
    with pytest.raises(StructureError, match="007"):
        load(source)
    with pytest.warns(UserWarning, match="Skipped .*007"):
        structures = load(source, errors="skip")
    assert (structures.numbers.tolist(), structures.properties["gap"].tolist()) == ([79, 47], [1, 3])


def test_tables_of_cifs_without_ids_and_with_units(tmp_path):
    text = f'cif,energy\n,meV\n"{cif(["Cu1 Cu 0 0 0 1"])}",-500\n"{cif(["Au1 Au 0 0 0 1"])}",-250\n'
    structures = load(write(tmp_path, {"test.csv": text, "train.csv": text}) / "*.csv")
    assert structures.ids == ["test.csv@0", "test.csv@1", "train.csv@0", "train.csv@1"]
    assert structures.properties["energy"].tolist() == [-0.5, -0.25] * 2
    with pytest.raises(StructureError, match=r"no column holds.*targets="):
        load(write(tmp_path, {"a.csv": "id,gap\na,1\n"}) / "a.csv")


def test_an_unknown_label_lists_the_columns(table, source):
    with pytest.raises(StructureError, match=r"\['Gap'\].*\['gap', 'split'\]"):
        load(source, targets=table(gap=[1, 2, 3], split=list("abc")), labels=["Gap"])


def test_the_target_of_a_table_without_a_header_can_be_renamed(source, tmp_path):
    path = write(tmp_path, {"a.csv": "007,1,2,3,4,5,6\n"}) / "a.csv"
    stress = load(source, targets=path, labels={"stress": "target"}).properties["stress"]
    assert stress.tolist() == [[[1, 6, 5], [6, 2, 4], [5, 4, 3]]]


def test_a_dataframe_of_structures_keeps_its_text():
    data = pd.DataFrame({"id": IDS, "gap": ["1.5", "na", "3"], "day": pd.Timestamp("2024-01-05")} | TEXTS)
    data["atoms"] = pd.Series([bulk(symbol) for symbol in ("Au", "Cu", "Ag")], dtype=object)
    data["split"] = data["split"].replace("", None).astype("category")
    structures = load(data)
    assert (structures.ids, structures.tags) == (IDS, TEXTS | {"day": ["2024-01-05"] * 3})
    np.testing.assert_array_equal(structures.properties["gap"], [1.5, np.nan, 3])

    data["mass"] = [1, "failed", 3]
    with pytest.raises(StructureError, match="Structure 007: mass is 'failed'"):
        load(data)
    assert list(load(data, labels=["gap"]).properties) == ["gap"]
