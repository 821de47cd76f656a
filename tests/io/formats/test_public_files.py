"""Real records of the public sets, with the values that their sources give."""

import numpy as np
import pandas as pd
import pytest

from lazygraph import load
from tests.io.formats.public_sets import KBAR
from tests.shared import shared_path


def public(name):
    return shared_path(f"data/public/{name}")


def test_matpes():
    structures = load(public("MatPES-PBE-3-records.jsonl"))
    assert (structures.num_atoms.tolist(), structures.ids[0]) == ([5, 2, 1], "matpes-20240214_972839_45")
    assert structures.properties["energy"][0] == -35.35914282
    stress = structures.properties["stress"][0, [0, 1, 0, 0], [0, 2, 2, 1]]
    np.testing.assert_allclose(stress, [-0.0198793, -0.0497992, -0.0078317, 0.0067827], atol=1e-7)
    assert structures.atom_properties["magmoms"][0] == 0.158


def test_lemat():
    pytest.importorskip("pyarrow")
    structures = load(public("lemat-bulk-1-row.parquet"))
    assert (structures.ids, structures.num_atoms.tolist()) == (["agm005415715"], [5])
    assert structures.properties["energy"].item() == pytest.approx(-17.323021, abs=1e-6)
    np.testing.assert_allclose(structures.properties["stress_tensor"][0].diag(), 0.3413351, atol=1e-7)
    np.testing.assert_allclose(structures.properties["stress"][0].diag(), -0.3413351 * KBAR, rtol=1e-6)


def test_alexandria():
    structures = load(public("alexandria-20-entries.json.bz2"))
    assert (len(structures), len(structures.numbers), structures.ids[0]) == (20, 299, "agm005268319")
    assert structures.properties["energy"][0] == -12.32530943
    assert set(structures.atom_properties) == {"forces", "magmoms", "charge"}


def test_matbench():
    structures = load(public("matbench_phonons-50.json.gz"), primitive=False)
    assert (len(structures), len(structures.numbers), structures.ids[0]) == (50, 292, "0")
    assert structures.properties["last phdos peak"][0] == 98.58577122703691


def test_obelix():
    pytest.importorskip("openpyxl")
    label = "Ionic conductivity (S cm-1)"
    options = {"targets": public("obelix-test.xlsx"), "disorder": "mix", "errors": "skip", "labels": [label]}
    with pytest.warns(UserWarning):  # noqa: PT030 - of skipped rows, and of its columns of remarks
        structures = load(public("obelix-test-cifs.zip"), **options)
    assert (len(structures), len(structures.report.skipped)) == (59, 62)
    assert (structures.ids[0], structures.properties[label][0]) == ("ro9", 9.6e-12)


@pytest.mark.parametrize("through_pandas", [False, True])
def test_perov5(through_pandas):
    path = public("perov5-5-rows.csv")
    structures = load(pd.read_csv(path) if through_pandas else path, primitive=False)
    assert structures.ids == ["3961", "11922", "6694", "3335", "18565"]
    assert list(structures.properties) == ["heat_all", "heat_ref", "dir_gap", "ind_gap"]
    assert structures.properties["heat_all"].tolist() == [1.16, 1.66, 1.56, 1.56, 1.96]
    assert (structures[0].numbers.tolist(), structures.tags["formula"][0]) == ([22, 76, 9, 7, 8], "TiOsOFN")


def test_the_reported_table_of_cifs():
    structures = load(shared_path("cases/reported_2/table-of-cifs/train.csv"))
    assert (structures.ids, structures.properties["band_gap"].tolist()) == (["x-1", "x-2"], [5.0, 0.6])
    assert [set(one.numbers.tolist()) for one in structures] == [{19, 35}, {32}]


def test_the_reported_dataframe_with_empty_arrays():
    pytest.importorskip("pyarrow")
    path = shared_path("cases/reported_2/dataframe-empty-arrays/rows.parquet")
    structures, expected = load(pd.read_parquet(path)), load(path)
    assert (structures.ids[1], len(structures)) == ("z-2", 2)
    assert structures[1].atom_properties["magmoms"].isnan().all()
    np.testing.assert_array_equal(structures.atom_properties["magmoms"], expected.atom_properties["magmoms"])
