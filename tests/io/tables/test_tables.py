"""Label tables as people and programs save them. Copper, silver and gold show who got which label."""

import gzip

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk
from ase.units import Hartree
from hypothesis import given, settings
from hypothesis import strategies as st

from lazygraph import StructureError, load
from tests.io.inputs import frame, poscar, write

IDS, NUMBERS, LABELS = ["café", "007", "1e5"], [79, 29, 47], [-1.25, 1234.5, 0]
CLEAN = "id,gap\ncafé,-1.25\n007,1234.5\n1e5,0\n"
VARIANTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r").rstrip(),
    "windows code page": CLEAN.encode("cp1252"),
    "excel unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "semicolons": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "spaces": CLEAN.replace(",", "   "),
    "pipes": CLEAN.replace(",", " | "),
    "quotes": '"id", "gap"\n"café", "-1,25"\n"007", "1.234,5"\n"1e5" , "0"\n',
    "thousands": 'id,gap\ncafé,\u22121.25\n007,"1,234.50"\n1e5,0E+00\n',
    "spaced thousands": "id;gap\ncafé;-1,25\n007;1\u00a0234,5\n1e5;0\n",
    "excel's sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "formula quoting": CLEAN.replace("007", '="007"'),
    "titles": "Gaps, measured\nExported,2024\n,\n" + CLEAN,
    "units": CLEAN.replace("gap\n", "gap\n,eV\n"),
    "units in brackets": CLEAN.replace("gap\n", "gap\nunit,[eV]\n"),
    "units beside a word": CLEAN.replace("id,gap\n", "compound,gap\n(name),(eV)\n"),
    "spaces and text": "name gap formula\ncafé -1.25 Au\n007 1234.5 Cu\n1e5 0 Ag\n",
    "no units": CLEAN.replace("gap\n", "gap\n,-\n"),
    "units with the ids last": "gap,compound\neV,\n-1.25,café\n1234.5,007\n0,1e5\n",
    "decimal commas first": "gap;id\n-1,25;café\n1234,5;007\n0;1e5\n",
    "empty column": CLEAN.replace("\n", ",\n").replace("gap,", "gap,notes"),
    "commented header": "# " + CLEAN,
    "numpy's header": "# " + CLEAN.replace(",", " "),
    "pandas index twice": ",Unnamed: 0,id,gap\n0,0,café,-1.25\n1,1,007,1234.5\n2,2,1e5,0\n",
    "unusual header": CLEAN.replace("id", "compound"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n") + ",,,\n\n",
    "pandas index": ",id,gap\n0,café,-1.25\n1,007,1234.5\n2,1e5,0\n",
    "ids as index": CLEAN.removeprefix("id"),
    "ids last": "gap,id\n-1.25,café\n1234.5,007\n0,1e5\n",
    "units below an unusual header": CLEAN.replace("id,gap\n", "compound,gap\n,eV\n"),
    "margin": "Gaps,,\n" + "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "text first": "split,id,gap\ntrain,café,-1.25\ntrain,007,1234.5\ntest,1e5,0\n",
    "text first, unusual header": "split,gap,compound\na,-1.25,café\na,1234.5,007\nb,0,1e5\n",
    "text column": "id,formula,gap\ncafé,Au,-1.25\n007,Cu,1234.5\n1e5,Ag,0\n",
}
BROKEN = {
    "id,gap\ncafé,1\nlost,2\n": r"lost \(.*row 3\)",
    "café,1\n007,2\ncafé,1\n": "row 3: 'café' repeats 'café' of row 1",
    "café,abc\n007,2\n": "café.*(row 1.*'abc'|holds no number)",
    "café,\n007,2\n": "café.*(row 1.*empty|holds no number)",
    "café,\n007,\n": "(café.*row 1|007.*row 2).*empty",
    "café,NA\n007,2\n": "café.*row 1.*'NA'",
    "id,gap\ncafé,1\n007,nan\n": "007.*row 3.*'nan'",
    "id,gap\ncafé,1\n007,1e999\n": "007.*row 3.*inf",
    "id,gap\ncafé,1\n007,1_0\n": "007.*row 3.*'1_0'",
    "id,gap\ncafé,1\n007,5%\n": "007.*row 3.*'5%'",
    "id,mass,gap\ncafé,1,1 eV\n007,2,2 eV\n": "café.*row 2.*gap is '1 eV'",
    "id,gap\ncafé,wide\n007,2\n": "café.*row 2.*'wide'",
    "id,gap\ncafé,1\n,2\n": "row 3.*id is empty",
    "id,gap\ncafé,1,5\n007,2,5\n": "row 2, 'café'.*no heading",
    "id,gap,formula\ncafé,1,5,Au\n007,2,5,Cu\n": "row 2, 'café'.*no heading",
    "café,1,5\n007,2\n": "007.*row 2.*empty",
    'id,gap\ncafé,"1,234"\n007,2.5\n': "café.*decimal or a thousand",
    "id;gap\ncafé;1.234\n007;2,5\n": "café.*decimal or a thousand",
    "id\tgap\ncafé\t1,234\n007\t2\n": "café.*decimal or a thousand",
    "id,gap,gap\ncafé,1,2\n": "2 columns are headed 'gap'",
    'id,gap,note\ncafé,1,"open\n007,2,fine\n': "quote on line 2",
    "id,gap\n": "no rows",
    "": "no rows",
    "PK\x03\x04\0\0": "not text",
}


def load_table(source, tmp_path, content, **options):
    return load(source, targets=write(tmp_path, {"labels.csv": content}) / "labels.csv", **options)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_the_same(variant, source, tmp_path):
    structures = load_table(source, tmp_path, VARIANTS[variant])
    assert [name.replace("e\u0301", "é") for name in structures.ids] == IDS
    assert structures.numbers.tolist() == NUMBERS
    assert {name: values.tolist() for name, values in structures.properties.items()} == {"gap": LABELS}


@pytest.mark.parametrize("content", BROKEN)
def test_a_broken_table_is_refused(content, source, tmp_path):
    with pytest.raises(StructureError, match=BROKEN[content]) as caught:
        load_table(source, tmp_path, content)
    assert "labels.csv" in str(caught.value)


@settings(max_examples=60)
@given(
    rows=st.lists(st.tuples(*[st.floats(allow_nan=False, allow_infinity=False)] * 2), min_size=3, max_size=3),
    dialect=st.sampled_from([(",", "."), (";", ","), ("\t", ".")]),
    header=st.booleans(),
)
def test_what_pandas_writes_comes_back_exactly(rows, dialect, header, folder):
    table = pd.DataFrame(rows, index=pd.Index(IDS, name="id"), columns=["a", "b"])
    table.to_csv(path := folder.parent / "written.csv", sep=dialect[0], decimal=dialect[1], header=header)
    labels = load(folder, targets=path).properties
    found = np.column_stack([labels["a"], labels["b"]]) if header else labels["target"]
    np.testing.assert_array_equal(found, rows)


def test_a_short_utf8_table_is_not_taken_for_another_encoding(folder, tmp_path):
    content = "id,band_gap,énergie\n007,8.3,-2.125\ncafé,0,12345\n1e5,\u22120.5,1e-05\n"
    assert list(load_table(folder, tmp_path, content).properties) == ["band_gap", "énergie"]


def test_each_column_may_have_its_own_decimal_mark(folder, tmp_path):
    labels = load_table(folder, tmp_path, "id;a;b\n007;1,234;1.234\n1e5;0,5;0.5\n").properties
    assert labels["a"].tolist() == labels["b"].tolist() == [1.234, 0.5]


def test_numbers_may_head_columns(folder, tmp_path):
    assert list(load_table(folder, tmp_path, "id,300,400\n007,1,2\n").properties) == ["300", "400"]
    assert list(load_table(folder, tmp_path, "compound,300K\n007,1\n").properties) == ["300K"]


@pytest.mark.parametrize("heading", ["id", "compound"])
@pytest.mark.parametrize(("unit", "energy"), [("Ha", -2 * Hartree), ("meV", -0.002), ("eV/atom", -2)])
def test_a_row_of_units_is_obeyed(heading, unit, energy, tmp_path):
    bulk("Cu", cubic=True).write(tmp_path / "a.vasp")
    write(tmp_path, {"id_prop.csv": f"{heading},energy,Tc\n,{unit},K\na,-2,300\n"})
    cubic = energy * 4 if unit == "eV/atom" else energy
    assert load(tmp_path, primitive=False).properties["energy"].item() == pytest.approx(cubic)
    reduced = load(tmp_path)
    assert (reduced.num_atoms.tolist(), reduced.properties["Tc"].tolist()) == ([1], [300])
    assert reduced.properties["energy"].item() == pytest.approx(cubic / 4)


def test_an_unknown_unit_is_refused_unless_the_user_gives_one(source, tmp_path):
    content = "id,energy,gap\n,furlongs,eV\n007,2,3\n"
    with pytest.raises(StructureError, match=r"labels\.csv.*'furlongs'"):
        load_table(source, tmp_path, content, errors="skip")
    assert load_table(source, tmp_path, content, units={"energy": 0.5}).properties["energy"].tolist() == [1]
    assert load_table(source, tmp_path, content, labels=["gap"]).properties["gap"].tolist() == [3]


def test_an_index_and_a_column_that_both_name_the_files_are_refused(tmp_path):
    files = write(tmp_path / "files", {"0.vasp": poscar(29), "1.vasp": poscar(47)})
    with pytest.raises(StructureError, match="the index or 'entry'"):
        load_table(files, tmp_path, ",entry,gap\n0,1,47\n1,0,29\n")
    assert load_table(files, tmp_path, ",gap\n1,47\n0,29\n").numbers.tolist() == [47, 29]


def test_booleans_are_labels(folder, tmp_path):
    assert load_table(folder, tmp_path, "007,TRUE\n1e5,False\n").properties["target"].tolist() == [1, 0]


def test_ids_alone_select_and_order(folder, tmp_path):
    structures = load_table(folder, tmp_path, "1e5\n007\n")
    assert (structures.numbers.tolist(), structures.properties) == ([47, 29], {})
    assert structures.report.unlisted == ["café.vasp"]


def test_skipping_rows_shifts_no_label(source, tmp_path):
    with pytest.warns(UserWarning, match="Skipped (lost|007) .* 1 more"):
        structures = load_table(source, tmp_path, "id,gap\nlost,1\ncafé,2\n007,?\n1e5,4\n", errors="skip")
    assert (structures.numbers.tolist(), structures.properties["gap"].tolist()) == ([79, 47], [2, 4])
    assert sorted(remark.id for remark in structures.report.skipped) == ["007", "lost"]


def test_two_spellings_of_one_file_are_a_repeat(folder, tmp_path):
    with pytest.raises(StructureError, match=r"'007\.vasp' repeats '007'"):
        load_table(folder, tmp_path, "007,1\n007.vasp,2\n")


def test_an_id_that_fits_two_files_needs_a_format(tmp_path):
    write(tmp_path, {"a.vasp": poscar(29), "a.xyz": frame("a", 47), "id_prop.csv": "a,1\n"})
    with pytest.raises(StructureError, match=r"could be a\.vasp or a\.xyz"):
        load(tmp_path)
    assert load(tmp_path, format="xyz").numbers.tolist() == [47]


def test_rows_find_files_in_subfolders_and_compressed(tmp_path):
    files = {
        "in/Li0.5.vasp": poscar(3),
        "in/b.vasp.gz": gzip.compress(poscar(4).encode()),
        "in/c.vasp": poscar(5),
    }
    write(tmp_path, files | {"id_prop.csv": "b,1\nLi0.5,2\n.\\in\\c.vasp,3\n"})
    assert load(tmp_path).numbers.tolist() == [4, 3, 5]


def test_the_frames_of_a_listed_file_cannot_share_its_row(tmp_path):
    write(tmp_path, {"run.xyz": frame("x") + frame("y"), "id_prop.csv": "run,7\n"})
    with pytest.raises(StructureError, match=r"run\.xyz.*several structures"):
        load(tmp_path)
    assert load(tmp_path, labels=[]).ids == ["x", "y"]


def test_a_table_in_a_subfolder_is_not_dropped_in_silence(tmp_path):
    write(tmp_path, {"train/a.vasp": poscar(29), "train/id_prop.csv": "a,1\n"})
    with pytest.warns(UserWarning, match="train/id_prop.csv: this table is not used"):
        load(tmp_path)


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame({"id": IDS, "gap": LABELS}, index=[7, 3, 5]),
        pd.DataFrame({"compound": IDS, "gap": LABELS, "formula": ["Au", "Cu", "Ag"]}),
        pd.DataFrame({"gap": LABELS, "material_id": IDS}),
        pd.DataFrame({"gap": map(str, LABELS)}, index=IDS),
        pd.Series(LABELS, index=IDS, name="gap"),
    ],
)
def test_dataframes_as_targets(table, source):
    structures = load(source, targets=table)
    assert structures.tags == ({"formula": ["Au", "Cu", "Ag"]} if "formula" in table else {})
    assert (structures.ids, structures.numbers.tolist()) == (IDS, NUMBERS)
    assert {name: values.tolist() for name, values in structures.properties.items()} == {"gap": LABELS}


def test_a_dataframe_keeps_precision_and_vectors(folder):
    table = pd.DataFrame({"id": IDS, "gap": np.float32(LABELS), "dos": [[1, 2], [3, 4], [5, 6]]})
    labels = load(folder, targets=table).properties
    assert labels["gap"].numpy().dtype == np.float32
    assert labels["dos"].tolist() == [[1, 2], [3, 4], [5, 6]]


def test_a_dataframe_with_a_gap_is_refused(source):
    with pytest.raises(StructureError, match=r"007 \(targets, row 1\): gap is nan"):
        load(source, targets=pd.DataFrame({"id": IDS, "gap": [1, None, 3]}))


@pytest.mark.parametrize(
    "content",
    [
        "index,id,gap\n0,2,79\n1,0,29\n2,1,47\n",
        "Unnamed: 0.1,Unnamed: 0,id,gap\n0,0,2,79\n1,1,0,29\n2,2,1,47\n",
        "id,file,gap\n0,2.vasp,79\n1,0.vasp,29\n2,1.vasp,47\n",
        "id,parent_id,gap\n2,0,79\n0,1,29\n1,2,47\n",
        "entry,group_id,gap\n2,1,79\n0,1,29\n1,2,47\n",
    ],
)
def test_a_count_of_the_rows_is_not_taken_for_the_ids_of_numbered_files(content, tmp_path):
    files = write(tmp_path / "files", {f"{i}.vasp": poscar(number) for i, number in enumerate((29, 47, 79))})
    structures = load_table(files, tmp_path, content)
    assert structures.numbers.tolist() == structures.properties["gap"].tolist() == [79, 29, 47]


@pytest.mark.parametrize(
    "first",
    [
        "gone.xyz,failed",
        "gone.cif.gz,oops",
        "gone.xyz,",
        "gone,Not converged",
        "gone,3.5 eV",
        "2e7,oops",
        "012,",
    ],
)
def test_a_bad_first_row_is_no_header(first, source, tmp_path):
    content, name = f"{first}\ncafé,1\n007,2\n1e5,3\n", first.partition(",")[0]
    with pytest.raises(StructureError, match="row 1"):
        load_table(source, tmp_path, content)
    with pytest.warns(UserWarning, match=f"Skipped {name} "):
        structures = load_table(source, tmp_path, content, errors="skip")
    assert {name: values.tolist() for name, values in structures.properties.items()} == {"target": [1, 2, 3]}


def test_an_id_in_another_encoding_gets_advice(source, tmp_path):
    with pytest.raises(StructureError, match=r"row 2.*save the table as UTF-8"):
        load_table(source, tmp_path, CLEAN.encode("mac_roman"))
    for table in (write(tmp_path, {"a.csv": "007,1\nlost,2\n"}) / "a.csv", pd.Series({"007": 1, "été": 2})):
        with pytest.raises(StructureError, match="remove the row") as caught:
            load(source, targets=table)
        assert "UTF-8" not in str(caught.value)
