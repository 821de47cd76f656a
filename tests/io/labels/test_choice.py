"""`labels` and `units`, on every kind of source."""

import io

import ase.io
import numpy as np
import pandas as pd
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from pymatgen.io.ase import AseAtomsAdaptor

from lazygraph import StructureError, Structures, load
from tests.io.inputs import archive, assert_same, cif, frame, poscar, write

TEXT = """2
Lattice="6 0 0 0 6 0 0 0 6" Properties=species:S:1:pos:R:3:REF_forces:R:3 id=a energy=7 REF_energy=-2 \
REF_stress="1 2 3 4 5 6"
Cs 0 0 0 1 0 0
Cl 3 3 3 -1 0 0
"""
CHOICE = {
    "labels": {"energy": "REF_energy", "forces": "REF_forces", "stress": "REF_stress"},
    "units": {"positions": "bohr", "energy": "hartree", "forces": "-hartree/bohr", "stress": "-kbar"},
}
TENSOR = np.array([[1, 6, 5], [6, 2, 4], [5, 4, 3]])


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "files", {"a.xyz": TEXT}) / "a.xyz"


@pytest.fixture(
    params=["file", "archive", "objects", "records", "DataFrame", "Structures", "store", "stores"]
)
def source(request, path, tmp_path):
    atoms = ase.io.read(io.StringIO(TEXT), format="extxyz")
    bare = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)
    record = {"atoms": bare, "energy": 7, "REF_forces": atoms.arrays["REF_forces"]} | atoms.info
    load(path).save(store := tmp_path / "source.store")
    return {
        "file": path,
        "archive": archive(tmp_path / "a.zip", {"a.xyz": TEXT}),
        "objects": [atoms],
        "records": [record],
        "DataFrame": pd.DataFrame([record]),
        "Structures": load(path),
        "store": store,
        "stores": [store],
    }[request.param]


@pytest.mark.parametrize("is_stored", [False, True])
def test_every_source_is_renamed_and_converted(source, is_stored, tmp_path):
    structures = load(source, store=tmp_path / "store" if is_stored else None, **CHOICE)
    assert (list(structures.properties), list(structures.atom_properties)) == (
        ["energy", "stress"],
        ["forces"],
    )
    for found, expected in [
        (structures.positions[1], [3 * units.Bohr] * 3),
        (structures.cell[0], 6 * units.Bohr * np.eye(3)),
        (structures.properties["energy"], [-2 * units.Hartree]),
        (structures.properties["stress"][0], -0.1 * units.GPa * TENSOR),
        (structures.atom_properties["forces"][:, 0], np.array([-1, 1]) * units.Hartree / units.Bohr),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-14)
    converted = dict(structures.report.converted)
    assert all(unit in converted[name] for name, unit in CHOICE["units"].items())
    assert load(source, labels=["REF_energy"]).properties["REF_energy"].tolist() == [-2]


@pytest.mark.parametrize("options", [{"labels": ["energy", "gap"]}, {"units": {"gap": "meV"}}])
def test_a_name_that_no_structure_has_lists_those_that_there_are(source, options, tmp_path):
    for store in (None, tmp_path / "store"):
        with pytest.raises(StructureError, match=r"'gap'.*no structure has.*'REF_stress'.*'REF_forces'"):
            load(source, errors="skip", store=store, **options)
    assert not (tmp_path / "store").exists()


def test_workers_give_the_same(path):
    assert_same(load(path, workers=2, **CHOICE), load(path, **CHOICE))


def test_one_name_no_name_and_one_source_twice(path):
    assert list(load(path, labels="energy").properties) == ["energy"]
    assert not (empty := load(path, labels=[])).properties | empty.atom_properties
    both = load(path, labels={"a": "energy", "b": "energy"}, units={"b": "meV"}).properties
    assert (both["a"].item(), both["b"].item()) == (7, 0.007)


def test_a_structure_without_the_chosen_label_does_not_fall_back_on_its_namesake(tmp_path):
    write(tmp_path, {"a.xyz": frame("a", info="energy=1 dft=2") + frame("b", info="energy=3")})
    structures = load(tmp_path, labels={"energy": "dft"})
    np.testing.assert_array_equal(structures.properties["energy"], [2, np.nan])
    assert structures.report.incomplete == {"energy": 1}


def test_uneven_labels_matter_only_if_chosen(tmp_path):
    write(
        tmp_path,
        {"a.xyz": frame("a", info='gap=1 target="1 2" dos=1') + frame("b", info='target=1 dos="1 2"')},
    )
    assert list(load(tmp_path, labels=["gap"]).properties) == ["gap"]
    with pytest.raises(StructureError, match="'dos' has shape"):
        load(tmp_path, labels=["dos"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": 3}, "must be a list of names"),
        ({"labels": {"energy": None}}, "must be a list of names"),
        ({"labels": {"energy": "E"}, "units": {"E": "Ry"}}, "after renaming"),
        ({"missing": "skip"}, "missing is 'skip'"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        load([], **options)


@pytest.mark.parametrize(("unit", "scale"), [("bohr", 1 / units.Bohr), ("nm", 0.1), ("pm", 100)])
def test_lengths_are_converted_before_they_are_checked_and_reduced(unit, scale):
    atoms = bulk("Cu", a=3.6, cubic=True)
    atoms.positions[1, 0] += 1e-4
    atoms.set_cell(scale * atoms.cell, scale_atoms=True)
    positions = atoms.positions.copy()
    structures = load(atoms, units={"positions": unit})
    assert (structures.num_atoms.tolist(), structures.report.warnings) == ([1], [])
    assert torch.det(structures.cell[0]).abs().item() == pytest.approx(3.6**3 / 4, rel=1e-3)
    np.testing.assert_array_equal(atoms.positions, positions)


def test_a_total_energy_shrinks_with_the_cell_under_any_name():
    atoms = bulk("Cu", cubic=True)
    atoms.info = {"energy": 8.0, "dft": 4.0, "energy_per_atom": 2.0}

    def labels(**options):
        return [values.item() for values in load(atoms, **options).properties.values()]

    assert labels(labels={"energy": "dft", "old": "energy"}) == [1, 2]
    assert labels(labels={"a": "dft", "b": "energy"}, extensive=["a"]) == [1, 8]
    assert labels(labels={"energy": "energy_per_atom"}) == [2]
    with pytest.warns(UserWarning, match=r"\['target'\] were not reduced"):
        assert labels(labels={"target": "dft", "energy": "energy"}) == [4, 8]


def test_renamed_forces_on_three_atoms_belong_to_the_atoms():
    records = [{"atoms": molecule("H2O"), "grad": np.arange(9.0).reshape(3, 3), "pair": [1, 2]}]
    structures = load(records, labels={"forces": "grad"}, units={"forces": -1})
    assert structures.atom_properties["forces"][2].tolist() == [-6, -7, -8]
    with pytest.raises(StructureError, match=r"'forces' has shape \(2,\), for 3 atoms"):
        load(records, labels={"forces": "pair"})


@pytest.mark.parametrize("name", ["stress", "virial"])
def test_nine_numbers_are_read_as_under_their_new_name(name, tmp_path):
    nine = '"1 2 3 4 5 6 7 8 9"'
    write(tmp_path, {"a.xyz": frame("a", info=f"{name}={nine} ref={nine}")})
    expected = load(tmp_path).properties[name].tolist()
    assert load(tmp_path, labels={name: "ref"}).properties[name].tolist() == expected


def test_tags_stay_and_can_be_renamed():
    tags = {"split": ["train"], "config_type": ["bulk"]}
    tagged = Structures.from_objects((bulk("Cu"), 1.0)).replace(tags=tags)
    assert load(tagged, labels={"head": "config_type"}).tags == {"split": ["train"], "head": ["bulk"]}
    with pytest.raises(StructureError, match="'split', which holds text"):
        load(tagged, units={"split": "meV"})


@pytest.mark.parametrize("wrap", [lambda store: store, lambda store: [store], load])
def test_nothing_is_converted_twice(wrap, path, tmp_path):
    once = load(path, store=tmp_path / "store", **CHOICE)
    with pytest.warns(UserWarning, match="'virial' is already in lazygraph's units.*not applied again"):
        again = load(wrap(tmp_path / "store"), labels={"virial": "energy"}, units={"virial": "hartree"})
    assert again.properties["virial"].tolist() == once.properties["energy"].tolist()
    assert {remark.id for remark in again.report.converted} == {"positions", "virial"}
    with pytest.warns(UserWarning, match="already in lazygraph's units"):
        assert_same(load(wrap(tmp_path / "store"), units=CHOICE["units"]), once)


def test_a_tables_label_replaces_one_that_was_converted(path, tmp_path):
    load(path, store=tmp_path / "store", **CHOICE)
    table = pd.Series({"a.xyz": 5.0, "a": 5.0}, name="energy")[list(load(path).ids)]
    structures = load(tmp_path / "store", targets=table, labels=["energy"], units={"energy": "meV"})
    assert structures.properties["energy"].tolist() == [0.005]


def test_a_store_stays_mapped_and_is_never_overwritten_by_a_choice(path, tmp_path, monkeypatch):
    stored = load(path, store=tmp_path / "store")
    with pytest.raises(ValueError, match="would overwrite the source"):
        load(tmp_path / "store", store=tmp_path / "store", labels=["energy"])
    monkeypatch.setattr("lazygraph.io.sources.open_store", lambda _: stored)
    chosen = load(tmp_path / "store", labels={"forces": "REF_forces"})
    assert chosen.positions.data_ptr() == stored.positions.data_ptr()
    assert chosen.atom_properties["forces"].data_ptr() == stored.atom_properties["REF_forces"].data_ptr()


def test_a_store_is_reused_only_for_the_same_choice(tmp_path):
    folder = write(tmp_path / "files", {"a.vasp": poscar(29), "b.vasp": poscar(47)})
    write(folder, {"id_prop.csv": "id,x,y\na,1,2\nb,3,\n"})

    def packed(**options):
        structures = load(folder, store=tmp_path / "store", **options)
        first = {name: values[0].item() for name, values in structures.properties.items()}
        return first, (tmp_path / "store" / "manifest.json").stat().st_mtime_ns

    first = packed(labels=["x"])
    assert first == packed(labels={"x": "x"})
    assert packed(labels=["x"], units={"x": "meV"})[0] == {"x": 0.001}
    assert packed(labels={"z": "x"})[0] == {"z": 1}
    assert packed(missing="nan")[0] == {"x": 1, "y": 2}
    with pytest.raises(StructureError, match="y is empty"):
        packed()


def test_a_store_is_packed_again_when_a_dataframes_text_changes(tmp_path):
    folder = write(tmp_path / "files", {"a.vasp": poscar(29)})
    for split in ("train", "test"):
        table = pd.DataFrame({"id": ["a"], "split": [split]})
        assert load(folder, targets=table, store=tmp_path / "store").tags == {"split": [split]}


def test_the_occupants_of_mixed_sites_are_no_labels(tmp_path):
    write(tmp_path / "files", {"a.cif": cif(["A Fe 0 0 0 .7", "B Ni 0 0 0 .3"], a=2.5)})
    mixed = load(tmp_path / "files", disorder="mix", store=tmp_path / "store")
    assert len(mixed.atom_properties) == 2
    for source in (tmp_path / "files", tmp_path / "store", mixed):
        assert_same(load(source, disorder="mix", labels=[]), mixed)


@pytest.mark.parametrize("wrap", [list, pd.DataFrame])
def test_a_public_set_is_not_converted_twice(wrap):
    copper = AseAtomsAdaptor.get_structure(bulk("Cu")).as_dict()
    record = {"matpes_id": "m-1", "structure": copper, "energy": -4.0, "forces": [[0.0, 0.0, 0.0]]}
    structures = load(wrap([record | {"stress": [1.0, 2, 3, 4, 5, 6]}]), units={"stress": "-kbar"})
    np.testing.assert_allclose(structures.properties["stress"][0], -0.1 * units.GPa * TENSOR)


def test_a_readers_doubt_ends_when_its_label_is_dropped_or_given_a_unit():
    record = {
        "lattice": 2.5 * np.eye(3),
        "pbc": [True] * 3,
        "positions": [[0, 0, 0]],
        "species": ["Cu"],
        "energy": -4.0,
        "stress": np.eye(3),
    }
    with pytest.warns(UserWarning, match="could not be confirmed"):
        load([record], labels={"stress": "raw_stress"})
    assert not load([record], labels=["energy"]).report.warnings
    structures = load([record], labels={"stress": "raw_stress"}, units={"stress": "GPa"})
    assert (structures.properties["stress"][0, 0, 0].item(), structures.report.warnings) == (units.GPa, [])


def test_a_readers_fault_counts_only_if_its_label_is_chosen(tmp_path):
    path = write(tmp_path, {"a.xyz": TEXT.replace("energy=7", "energy=7,5")}) / "a.xyz"
    for options in ({}, {"labels": {"old": "energy"}, "units": {"old": "Ry"}}):
        with pytest.raises(StructureError, match=r"a\.xyz\): energy is '7,5', which is no number"):
            load(path, **options)
    structures = load(path, labels={"energy": "REF_energy"})
    assert (structures.properties["energy"].tolist(), structures.report.warnings) == ([-2], [])
