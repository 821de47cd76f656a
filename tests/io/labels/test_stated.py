"""What is decided about labels after any reader: stated units, infinities, and whose label it is."""

import numpy as np
import pandas as pd
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from lazygraph import StructureError, Structures, load
from lazygraph.io.formats.parsing import File
from lazygraph.labels import stated_unit
from lazygraph.units import is_unit
from tests.io.inputs import frame, write


@pytest.mark.parametrize(
    ("name", "text", "factor"),
    [
        ("gap", "[meV]", 1e-3),
        ("U0", "Hartrees", units.Hartree),
        ("e_form", "meV per atom", 1e-3),
        ("heat", "kJ mol-1", units.kJ / units.mol),
        ("volume", "bohr^3", units.Bohr**3),
        ("dipole_moment", "D", units.Debye),
        ("pbe_stress", "GPa", units.GPa),
        ("REF_forces", "nN", 1 / 1.602177),
        *(("modulus", text, None) for text in ("GPa", "K", "°C", "%", "S cm-1", "g/cm³", "μB/f.u.", "J/m^2")),
        *(("label", text, None) for text in ("cal/mol/K", "W/(m K)", "cm-1", "m/s", "-")),
    ],
)
def test_which_stated_units_are_converted(name, text, factor):
    assert stated_unit(name, text).factor == (factor and pytest.approx(factor, rel=1e-6))
    assert is_unit(text)


@pytest.mark.parametrize("text", ["", "3", "-1e5", "2.5", "NaCl", "band gap", "train"])
def test_what_is_no_unit(text):
    assert not is_unit(text)


def test_a_total_that_is_stated_per_atom_becomes_that_of_the_cell(tmp_path):
    salt = bulk("NaCl", "rocksalt", 5.6, cubic=True)
    salt.info = {"energy": -3000.0, "energy-unit": "meV/atom"}
    salt.write(tmp_path / "a.xyz")
    for options, energy in (({}, -6), ({"primitive": False}, -24), ({"units": {"energy": 1}}, -750)):
        assert load(tmp_path / "a.xyz", **options).properties["energy"].tolist() == [energy]


@pytest.mark.parametrize(("name", "unit"), [("gap", "furlong"), ("energy", "K"), ("energy", "eV/f.u.")])
def test_a_stated_unit_that_cannot_be_obeyed_is_refused_unless_the_user_settles_it(name, unit, tmp_path):
    write(tmp_path, {"a.xyz": frame("a", info=f"{name}=2 {name}-unit={unit} density=1")})
    with pytest.raises(StructureError, match=rf"a\.xyz.*'{name}' is stated to be in '{unit}'"):
        load(tmp_path)
    assert load(tmp_path, units={name: "meV"}).properties[name].tolist() == [0.002]
    assert list(load(tmp_path, labels=["density"]).properties) == ["density"]


def test_an_infinite_label_is_refused_wherever_it_comes_from(tmp_path):
    copper = bulk("Cu")
    write(tmp_path, {"a.xyz": frame("a", info="gap=inf"), "b.xyz": frame("b")})
    for source, targets in (
        (tmp_path / "a.xyz", None),
        ([{"atoms": copper, "gap": [1, -np.inf]}], None),
        (Structures.from_objects(copper).replace(atom_properties={"gap": [np.inf]}), None),
        (tmp_path / "b.xyz", pd.DataFrame({"id": ["b"], "gap": [np.inf]})),
    ):
        with pytest.raises(StructureError, match="gap is infinite"):
            load(source, targets=targets)
        assert len(load(source, targets=targets, labels=[])) == 1


def test_two_structures_cannot_share_a_row_of_labels(tmp_path):
    write(tmp_path, {"a.xyz": frame("x", 29) + frame("y") + frame("x", 47)})
    with pytest.raises(StructureError, match="several structures have the id 'x'"):
        load(tmp_path / "a.xyz", targets=pd.DataFrame({"id": ["x", "y"], "gap": [1, 2]}))
    split = pd.DataFrame({"id": ["x", "y"], "split": ["train", "test"]})
    assert load(tmp_path / "a.xyz", targets=split).tags["split"] == ["train", "train", "test"]


@pytest.mark.parametrize(
    "change",
    [
        lambda atoms: atoms.rattle(),
        lambda atoms: atoms.set_cell(1.1 * atoms.cell),
        lambda atoms: atoms.set_atomic_numbers([47]),
    ],
)
def test_atoms_that_changed_have_no_labels(change):
    stored, live = bulk("Cu"), bulk("Cu")
    stored.calc, live.calc = SinglePointCalculator(stored, energy=1.0, forces=np.ones((1, 3))), EMT()
    live.get_forces()
    for atoms in (stored, live):
        assert "energy" in load(atoms).properties
        change(atoms)
    with pytest.raises(StructureError, match="have changed since its 'energy' was calculated"):
        load(stored)
    with pytest.warns(UserWarning, match="changed after their labels"):
        assert not Structures.from_objects(stored).properties
    assert not load(stored, labels=[]).properties | load(live).properties


def test_a_different_key_in_each_structure_is_refused_before_the_rest_is_parsed(tmp_path):
    frames = "".join(f"1\ngap=1 key{index}=1\nH 0 0 0\n" for index in range(1300))
    with pytest.raises(StructureError, match="More than 1,000 labels and tags"):
        load(write(tmp_path, {"a.xyz": frames + "1\n\nQq 0 0 0\n"}))
    assert len(load(write(tmp_path, {"a.xyz": frames}), labels=["gap"])) == 1300


@pytest.mark.parametrize("store", [None, "store"])
def test_a_large_file_that_breaks_off_is_read_once_and_leaves_nothing(store, tmp_path, monkeypatch):
    frames = "".join(frame(index, info=f"lost=1 note={'x' * 4000}") for index in range(600))
    folder = write(
        tmp_path / "files", {"a.xyz": frame("a", info="gap=1"), "b.xyz": frames + "2\n", "c.xyz": frame("c")}
    )
    opened, text = [], File.text
    monkeypatch.setattr(File, "text", lambda file: opened.append(file.name) or text(file))
    with pytest.warns(UserWarning, match=r"Skipped .*b\.xyz"):
        structures = load(folder, errors="skip", store=store and tmp_path / store)
    assert (structures.ids, list(structures.properties), structures.tags) == (["a.xyz", "c.xyz"], ["gap"], {})
    assert (structures.report.incomplete, opened.count("b.xyz")) == ({"gap": 1}, 1)


@pytest.mark.parametrize("way", ["own", "table"])
@pytest.mark.parametrize(
    ("options", "of_two_atoms", "of_eight"),
    [
        ({"labels": {"target": "energy"}}, -6, -24),
        ({"labels": {"energy_per_atom": "energy"}}, -3, -3),
        ({"extensive": []}, -6, -24),
    ],
)
def test_an_energy_stated_per_atom_is_right_for_its_cell_under_any_name(
    way, options, of_two_atoms, of_eight, tmp_path
):
    salt = bulk("NaCl", "rocksalt", 5.6, cubic=True)
    salt.info = {"energy": -3.0, "energy-unit": "eV/atom"} if way == "own" else {}
    salt.write(tmp_path / "a.xyz")
    if way == "table":
        write(tmp_path, {"id_prop.csv": "id,energy\n,eV/atom\na.xyz,-3\n"})
    for primitive, expected in (True, of_two_atoms), (False, of_eight):
        (values,) = load(tmp_path, primitive=primitive, **options).properties.values()
        assert values.tolist() == [expected]
