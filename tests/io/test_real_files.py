"""Files as they were published, against values on which other readers agree."""

import csv
import re
from collections import Counter

import numpy as np
import pytest
from ase.data import chemical_symbols

from lazygraph import StructureError, Structures, load
from lazygraph.io.formats import split_file
from lazygraph.io.formats.files import File
from tests.io.inputs import assert_same, composition, load_checking_warnings, real_atoms, real_text
from tests.shared import shared_cases, shared_path


def rows_that_are(disordered):
    return shared_cases(
        "data/files/expected.csv",
        lambda text: csv.DictReader(text.splitlines()),
        "file",
        lambda row: row["disordered"] == disordered,
    )


def formula(row):
    return {symbol: float(count) for symbol, count in re.findall(r"([A-Z][a-z]?)([\d.]+)", row["formula"])}


def check_cell(structures, row):
    assert len(structures) == int(row["n_structures"])
    assert structures.pbc[0].tolist() == [row["periodic"] == "true"] * 3
    if row["volume"]:
        assert abs(structures.cell[0].det().item()) == pytest.approx(float(row["volume"]), rel=1e-5)


@pytest.mark.parametrize("row", rows_that_are(disordered="false"))
def test_ordered_file(row):
    structures = load_checking_warnings(shared_path("data/files") / row["file"], primitive=False)
    check_cell(structures, row)
    if row["n_atoms"]:
        assert structures.num_atoms[0] == int(row["n_atoms"])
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
    assert len(set(frame.occupancy.sites) if is_weighted else frame.numbers) == int(row["n_atoms"])


def test_a_cif_without_atoms_is_refused():
    with pytest.raises(StructureError, match=r"AlCl3\.cif: there are no atoms"):
        load(shared_path("data/files/cif/AlCl3.cif"))


def test_only_the_inconsistent_cifs_are_reported():
    folder = shared_path("data/files/cif")
    report = load_checking_warnings(folder, primitive=False, disorder="majority", errors="skip").report
    assert [remark.id for remark in report.warnings if "stated formula" in remark.reason] == [
        "MgCO3-Magnesite.cif",
        "Pb1Ti0.35Zr0.65O3-PZT-rhomb.cif",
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
