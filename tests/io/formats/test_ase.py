"""The labels, ids and doubts in what ASE writes."""

import ase.db
import ase.io
import ase.units
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from lazygraph import StructureError, Structures, load
from tests.io.formats.samples import read
from tests.io.inputs import assert_same, cif, write
from tests.shared import shared_path


def labelled():
    atoms = bulk("Cu", cubic=True)
    atoms.set_constraint(FixAtoms([0, 1]))
    atoms.set_initial_magnetic_moments([1, -1, 1, -1])
    results = {"energy": -3.5, "forces": np.arange(1.0, 13).reshape(4, 3), "stress": np.arange(1.0, 7)}
    atoms.calc = SinglePointCalculator(atoms, magmoms=np.full(4, 0.5), **results)
    return atoms


@pytest.mark.parametrize("name", ["a.extxyz", "a.traj", "a.db"])
def test_labels_arrive_wherever_ase_puts_them_and_constraints_zero_no_force(name, tmp_path):
    atoms = labelled()
    if name == "a.extxyz":
        atoms.set_constraint()  # ASE's writer itself would zero them.
    ase.io.write(tmp_path / name, atoms)
    structures = load(tmp_path / name)
    assert structures.properties["energy"].tolist() == [-3.5]
    assert structures.properties["stress"].tolist() == [[[1, 6, 5], [6, 2, 4], [5, 4, 3]]]
    assert structures.atom_properties["forces"].flatten().tolist() == list(range(1, 13))
    assert structures.atom_properties["magmoms"].tolist() == [0.5] * 4
    assert structures.atom_properties["initial_magmoms"].tolist() == [1, -1, 1, -1]


def test_a_database_gives_its_keys_and_data(tmp_path):
    ase.db.connect(tmp_path / "a.db").write(bulk("Cu"), gap=1.5, jid="x-1", data={"dos": [1, 2]})
    structures = load(tmp_path / "a.db")
    assert structures.ids == ["x-1"]
    assert {name: values.tolist() for name, values in structures.properties.items()} == {
        "gap": [1.5],
        "dos": [[1, 2]],
    }


def test_forces_in_the_data_of_a_database_belong_to_the_atoms(tmp_path):
    database = ase.db.connect(tmp_path / "a.db")
    for size in (1, 2):
        database.write(bulk("Cu") * (size, 1, 1), data={"forces": np.full((size, 3), size)})
    assert load(tmp_path / "a.db").atom_properties["forces"][:, 0].tolist() == [1, 2, 2]


@pytest.mark.parametrize("share", [1, 0.6])
@pytest.mark.parametrize("name", ["a.extxyz", "a.traj"])
def test_disorder_that_ase_has_filled_in_is_restored(name, share, tmp_path):
    sites = ["C O .5 .5 .5 1", f"A Fe 0 0 0 {share}", *(["B Ni 0 0 0 0.4"] if share < 1 else [])]
    path = write(tmp_path, {"a.cif": cif(sites, 2.5)}) / "a.cif"
    atoms = ase.io.read(path)
    ase.io.write(tmp_path / name, atoms)
    expected = load(path, disorder="mix")
    assert_same(load(atoms, disorder="mix").replace(ids=expected.ids), expected)
    if name == "a.traj" and share < 1:  # A trajectory does not keep which site each atom is on.
        with pytest.raises(StructureError, match="Load the CIF itself"):
            load(tmp_path / name, disorder="mix")
    else:
        assert_same(load(tmp_path / name, disorder="mix").replace(ids=expected.ids), expected)
    for convert in (load, Structures.from_objects) if share < 1 else ():
        with pytest.raises(StructureError, match="60% Fe and 40% Ni"):
            convert(atoms)


def test_quotes_in_an_id_come_back(tmp_path):
    atoms = bulk("Cu")
    atoms.info["id"] = 'the "best" one'
    ase.io.write(tmp_path / "a.extxyz", atoms)
    assert load(tmp_path / "a.extxyz").ids == ['the "best" one']


def test_the_units_of_schnetpack_are_obeyed(tmp_path):
    database = ase.db.connect(tmp_path / "a.db")
    database.write(
        ase.Atoms("H2", [[0, 0, 0], [0, 0, 1.4]]), data={"energy": [-1.0], "forces": np.ones((2, 3))}
    )
    database.metadata = {
        "_distance_unit": "Bohr",
        "_property_unit_dict": {"energy": "Ha", "forces": "Ha/Bohr"},
    }
    structures = load(tmp_path / "a.db")
    np.testing.assert_allclose(structures.positions[1, 2], 1.4 * ase.units.Bohr)
    np.testing.assert_allclose(structures.properties["energy"], -ase.units.Hartree)
    np.testing.assert_allclose(structures.atom_properties["forces"], ase.units.Hartree / ase.units.Bohr)


def test_a_reported_database_in_kcal():
    structures = load(shared_path("cases/reported_2/stated-units-ignored/methanol.db"))
    np.testing.assert_allclose(structures.properties["energy"], -10, rtol=1e-5)
    np.testing.assert_allclose(structures.atom_properties["forces"], 1, rtol=1e-5)


def test_schnetpacks_qm9():
    structures = load(shared_path("data/public/schnetpack-qm9.db"))
    methane = {name: values[0].item() for name, values in structures.properties.items()}
    assert len(structures) == 20
    assert methane["energy_U0"] == pytest.approx(-40.47893 * ase.units.Hartree)
    assert methane["gap"] == pytest.approx(0.5048 * ase.units.Hartree)
    assert (methane["rotational_constant_A"], methane["heat_capacity"]) == (157.7118, 6.469)


def test_frames_of_mptrj():
    structures = load(shared_path("data/public/mptrj-10-frames.db"))
    assert (len(structures), len(structures.numbers)) == (10, 267)
    assert structures.properties["energy"][0].item() == pytest.approx(-73.4299391)
    assert structures.properties["stress"][0, 0, 0].item() == pytest.approx(0.00429188, abs=1e-8)
    assert structures[0].atom_properties["magmoms"].isnan().all()


def test_a_database_that_is_already_open(tmp_path):
    backend = pytest.importorskip("ase_db_backends.aselmdb")
    database = backend.LMDBDatabase(tmp_path / "a.aselmdb")
    database.write(labelled())
    assert load(tmp_path / "a.aselmdb").properties["energy"].tolist() == [-3.5]
    assert database.get(1).energy == -3.5
    database.close()


def test_an_empty_database_is_not_written_to(tmp_path):
    with pytest.raises(StructureError, match="empty"):
        read(tmp_path, "a.db", b"")
    assert (tmp_path / "a.db").read_bytes() == b""
