"""Files as they were published, against values on which other readers agree."""

import csv
import re
from collections import Counter

import numpy as np
import pytest
from ase.data import chemical_symbols

from lazygraph import StructureError, Structures, load
from lazygraph.io.formats import split_file
from lazygraph.io.formats.parsing import File
from tests.io.inputs import assert_same, composition, load_checking_warnings, real_atoms, real_text
from tests.shared import shared_cases, shared_path

REFUSED = {
    "cif/AlCl3.cif": "there are no atoms",
    "cif/MgCO3-Magnesite.cif": "make C2 Mg2 O12, but the stated formula is C1 Mg1 O3",
    "cif/Pb1Ti0.35Zr0.65O3-PZT-rhomb.cif": "make O18 Pb6 Ti3.9 Zr2.1, but",
    "sdf/aspirin.sdf": "2D drawing",
    "sdf/kinases.sdf": "2D drawing",
}
# The table counts a PDB file's atoms as they are listed. These are in general positions, so a cell has a
# copy for each operation. MOF-5 has eight units of Zn4O(C8H4O4)3.
COPIES = {"pdb/1CRN.pdb": 2, "pdb/1orc.pdb": 4}
WHOLE_CELLS = {"pdb/MOF-5.pdb": {"n_atoms": "424", "formula": "C192 H96 O104 Zn32"}}


def rows_that_are(disordered):
    return shared_cases(
        "data/files/expected.csv",
        lambda text: csv.DictReader(text.splitlines()),
        "file",
        lambda row: row["disordered"] == disordered and row["file"] not in REFUSED,
    )


def formula(row):
    terms = re.findall(r"([A-Z][a-z]?)([\d.]+)", row["formula"])
    return {symbol: float(count) * COPIES.get(row["file"], 1) for symbol, count in terms}


def num_atoms(row):
    return int(row["n_atoms"]) * COPIES.get(row["file"], 1)


def check_cell(structures, row):
    assert len(structures) == int(row["n_structures"])
    assert structures.pbc[0].tolist() == [row["periodic"] == "true"] * 3
    if row["volume"]:
        assert abs(structures.cell[0].det().item()) == pytest.approx(float(row["volume"]), rel=1e-5)


@pytest.mark.parametrize("row", rows_that_are(disordered="false"))
def test_ordered_file(row):
    row = row | WHOLE_CELLS.get(row["file"], {})
    structures = load_checking_warnings(shared_path("data/files") / row["file"], primitive=False)
    check_cell(structures, row)
    if row["n_atoms"]:
        assert structures.num_atoms[0] == num_atoms(row)
    if row["formula"]:
        assert composition(structures[0]) == formula(row)


@pytest.mark.parametrize("row", rows_that_are(disordered="true"))
def test_disordered_file(row):
    path = shared_path("data/files") / row["file"]
    with pytest.raises(StructureError, match=f'{path.name}: site .*disorder="majority"'):
        load(path)
    structures = load_checking_warnings(path, primitive=False, disorder="majority")
    check_cell(structures, row)
    assert structures.report.ordered == [path.name]

    # The expected values describe the sites before any is given to one element.
    [(parse, _)] = split_file(File.on_disk(path.name, path.name, str(path)), None)
    frame, found = parse(), Counter()
    is_weighted = path.suffix == ".cif"
    for number, share in zip(frame.numbers, frame.occupancy.shares, strict=True):
        found[chemical_symbols[number]] += share if is_weighted else 1
    assert found == pytest.approx(formula(row), abs=0.006)
    assert len(set(frame.occupancy.sites) if is_weighted else frame.numbers) == num_atoms(row)


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_without_a_sound_structure_is_refused(name):
    with pytest.raises(StructureError, match=REFUSED[name]):
        load(shared_path("data/files") / name, disorder="mix")


def test_only_the_cif_without_its_hydrogen_is_reported():
    folder = shared_path("data/files/cif")
    report = load_checking_warnings(folder, primitive=False, disorder="majority", errors="skip").report
    assert [remark.id for remark in report.warnings if "stated formula" in remark.reason] == [
        "cif_implicit_hydrogens_cod_1011130.cif",
    ]


@pytest.mark.parametrize("name", ["crystals", "mofs", "molecules", "forces", "slabs"])
def test_extended_xyz_gives_what_ase_gives(name, tmp_path):
    (tmp_path / "sample.extxyz").write_text(real_text(name, 100))
    structures = load(tmp_path / "sample.extxyz", primitive=False)
    assert_same(structures, Structures.from_objects(real_atoms(name, 100)))
    assert not structures.report.warnings


def test_alignn_folder():
    folder = shared_path("data/alignn_sample")
    ids, targets = zip(*csv.reader((folder / "id_prop.csv").read_text().splitlines()), strict=True)
    structures = load(folder)
    assert structures.ids == ids
    np.testing.assert_array_equal(structures.properties["target"], np.array(targets, dtype=float))
    assert set(structures.report.unlisted) == {path.name for path in folder.glob("*.vasp")} - set(ids)


def test_alignn_force_field_folder():
    structures = load(shared_path("data/alignn_sample_ff"))
    assert structures.atom_properties["forces"].shape == (500, 3)
    assert list(structures.properties) == ["total_energy", "stresses"]
    assert structures.properties["total_energy"][0] == -29.31309578
