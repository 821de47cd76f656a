"""Which labels `lazygraph train` finds in its files, and in which units."""

import json
from pathlib import Path

import numpy as np
import pytest
from ase.build import bulk

from lazygraph import StructureError, Structures
from lazygraph.alignn.config import read_config
from lazygraph.alignn.reading import Reading
from lazygraph.alignn.train.data import LabelKeys, read_training_data
from tests.alignn import reference
from tests.alignn.commands import (
    FORCE_FIELD,
    MARKS,
    OUR_MODEL,
    PROPERTY_MODEL,
    predict,
    train,
    write_config,
    write_folder,
)
from tests.alignn.reference import prototype_records
from tests.io import inputs
from tests.io.formats.public_sets import mptrj_record

pytestmark = MARKS


@pytest.mark.parametrize("source", ["data", "data/id_prop.json"])
@pytest.mark.parametrize("id_key", ["jid", "name"])
def test_records_keep_their_ids_and_their_unit_of_stress(source, id_key):
    atoms = prototype_records()[0]["atoms"]
    labels = {
        "total_energy": 1.0,
        "forces": [[0, 0, 1]] * len(atoms["elements"]),
        "stress": [2, 2, 2, 0, 0, 0],
    }
    Path("data").mkdir()
    Path("data/id_prop.json").write_text(json.dumps([{"atoms": atoms, id_key: "mine"} | labels]))
    config = read_config({"model": FORCE_FIELD})
    structures, *_ = read_training_data(source, config, Reading("lazygraph"), LabelKeys(id_key))
    assert list(structures.ids) == ["mine"]
    np.testing.assert_array_equal(structures.properties["stress"][0], 2 * np.eye(3))


@pytest.mark.parametrize(("reader", "id_key"), [("lazygraph", "jid"), ("alignn", "jid"), ("lazygraph", "no")])
def test_the_target_is_total_energy_or_the_only_label(reader, id_key):
    def targets(**labels):
        atoms = prototype_records()[0]["atoms"]
        others = {id_key: 7, "formula": "C", "modes": [], "forces": [[0, 0, 1]] * len(atoms["elements"])}
        Path("id_prop.json").write_text(json.dumps([{"atoms": atoms} | others | labels]))
        config = read_config({"model": PROPERTY_MODEL})
        return (
            read_training_data(".", config, Reading(reader), LabelKeys(id_key))[0]
            .properties["target"]
            .tolist()
        )

    assert targets(gap=1.5) == targets(target=1.5, gap=2) == targets(total_energy=1.5, target=2) == [1.5]
    with pytest.raises(StructureError, match=r"labels \['gap', 'mass'\]. Choose with --target_key"):
        targets(gap=1, mass=2)
    with pytest.raises(StructureError, match="no target"):
        targets()


def test_energies_stay_totals_and_stresses_come_in_gpa():
    from ase.io import write

    frames = reference.real_atoms("forces", 12, 54)
    write("frames.extxyz", frames)
    write_config(OUR_MODEL, epochs=1, keep_data_order=True)
    train("frames.extxyz")
    result, atoms = json.loads(Path("ours/Test_results.json").read_text())[-1], frames[-1]
    assert result["target_out"] == pytest.approx([atoms.get_potential_energy()])
    np.testing.assert_allclose(result["target_grad"], atoms.get_forces(), atol=1e-6)
    np.testing.assert_allclose(
        result["target_stress"][0], 160.21766 * atoms.get_stress(voigt=False), atol=1e-4
    )


@pytest.mark.parametrize("reading", [Reading("lazygraph"), Reading("lazygraph", True), Reading("alignn")])
@pytest.mark.parametrize("name", ["stress", "stresses"])
def test_chosen_labels_reach_the_trainer_in_its_units(reading, name):
    atoms = prototype_records()[0]["atoms"]
    record = {"jid": "a", "atoms": atoms, "E": 500, "total_energy": 9, "S": [20, 20, 20, 0, 0, 0]}
    record["force"] = [[0, 0, 1]] * len(atoms["elements"])
    Path("id_prop.json").write_text(json.dumps([record]))

    def read(**options):
        return read_training_data(".", read_config({"model": FORCE_FIELD}), reading, LabelKeys(), **options)[
            0
        ]

    labels = {"total_energy": "E", "forces": "force", name: "S"}
    units = {"total_energy": "meV", "forces": -1, name: "-kbar", "positions": 1.25}
    structures = read(labels=labels, units=units)
    assert structures.properties["target"].tolist() == [0.5]
    assert structures.atom_properties["forces"][0].tolist() == [0, 0, -1]
    np.testing.assert_allclose(structures.properties["stress"][0], -2 * np.eye(3), rtol=1e-6)
    np.testing.assert_allclose(structures.cell[0], 1.25 * np.array(atoms["lattice_mat"]))
    with pytest.raises(StructureError, match=r"\['e'\], which no structure has.*'E'"):
        read(labels={"total_energy": "e"})


@pytest.mark.parametrize("reader", ["lazygraph", "alignn"])
def test_train_and_predict_choose_labels(reader):
    folder = write_folder("data", "poscar", lambda record: [1000, "oops" if record["target"] > 0 else 1])
    rows = (folder / "id_prop.csv").read_text()
    (folder / "id_prop.csv").write_text(f"id,gap,junk\n{rows.replace(',1000,', ',,', 1)}")
    write_config(epochs=1, n_train=6)
    choice = ("--labels", "gap", "--units", "gap=meV", "--missing", "nan")
    assert "1 of 12 structures have no" in train(folder, "--reader", reader, *choice).stderr
    assert json.loads(Path("ours/Test_results.json").read_text())[-1]["target_out"] == [1]
    assert len(predict("ours", folder, *choice)) == 12


def test_mixed_sites_reach_the_trainer_in_their_primitive_cells():
    shares = [("Fe", 0.7), ("Ni", 0.3)]
    sites = [f"{name} {name} {place} {share}" for place in ("0 0 0", ".5 .5 .5") for name, share in shares]
    folder = inputs.write(Path("data"), {"a.cif": inputs.cif(sites, a=2.9), "id_prop.csv": "a,1\n"})
    config, usual = read_config({"model": PROPERTY_MODEL}), Reading("lazygraph", primitive=True)
    structures, reading, *_ = read_training_data(str(folder), config, usual, LabelKeys(), disorder="mix")
    assert reading == usual
    assert [values.tolist() for values in structures.atom_properties.values()] == [[[26, 0.7]], [[28, 0.3]]]


def test_the_charge_and_spin_of_molecules_do_not_compete_with_the_only_label():
    Path("a.xyz").write_text("2\n0 1\nH 0 0 0\nH 0 0 0.7\n")
    Path("id_prop.csv").write_text("id,gap\na.xyz,1.5\n")
    config = read_config({"model": PROPERTY_MODEL})
    structures, *_ = read_training_data(".", config, Reading("lazygraph"), LabelKeys())
    assert structures.properties["target"].tolist() == [1.5]


@pytest.mark.parametrize("name", ["corrected_total_energy", "uncorrected_total_energy"])
def test_mptrj_s_total_energies_are_known_as_totals(name):
    record = mptrj_record(-6.0)
    Path("a.json").write_text(json.dumps([record]))
    config = read_config({"model": FORCE_FIELD})
    data = read_training_data("a.json", config, Reading("lazygraph"), LabelKeys(targets=(name,)))
    assert (data.structures.properties["target"].tolist(), data.is_total) == ([record[name]], (True,))


@pytest.mark.parametrize("keys", [LabelKeys(), LabelKeys(forces="force", stress="virial")])
def test_a_virial_becomes_a_stress_and_never_the_target(keys):
    comment = 'Lattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3:force:R:3 energy=-4'
    Path("a.xyz").write_text(f'1\n{comment} virial="64 0 0 0 64 0 0 0 64"\nCs 0 0 0 1 2 3\n')
    structures, *_ = read_training_data(
        "a.xyz", read_config({"model": FORCE_FIELD}), Reading("lazygraph"), keys
    )
    np.testing.assert_allclose(structures.properties["stress"][0], -160.21766 * np.eye(3))


@pytest.mark.parametrize("name", ["virial", "REF_virials"])
def test_a_virial_among_alignns_records_is_no_stress_in_gpa(name):
    atoms = bulk("CsCl", "cesiumchloride", 4)
    labels = {"total_energy": -2, "forces": [[0, 0, 1]] * 2, name: (64 * np.eye(3)).tolist()}
    Path("id_prop.json").write_text(json.dumps([reference.to_record(atoms, "a", **labels)]))
    structures, *_ = read_training_data(
        ".", read_config({"model": FORCE_FIELD}), Reading("lazygraph"), LabelKeys()
    )
    np.testing.assert_allclose(structures.properties["stress"][0], -160.21766 * np.eye(3))


def test_a_named_table_comes_before_the_labels_in_the_files():
    Path("a.xyz").write_text("1\nid=a target=1 total_energy=2\nH 0 0 0\n")
    Path("table.csv").write_text("id,gap\na,100\n")
    config = read_config({"model": PROPERTY_MODEL})
    structures, _, names, *_ = read_training_data(
        "a.xyz", config, Reading("lazygraph"), LabelKeys(), targets="table.csv"
    )
    assert (structures.properties["target"].tolist(), names) == ([100], ("gap",))
    with pytest.raises(
        StructureError, match=r"no label 'gpa'. Name one of \['gap', 'target', 'total_energy'\]"
    ):
        read_training_data(
            "a.xyz", config, Reading("lazygraph"), LabelKeys(targets=("gpa",)), targets="table.csv"
        )


def read_force_field(prefix, source="a.xyz", extensive=None, **options):
    comment = (
        f'Lattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3:{prefix}forces:R:3 {prefix}energy=-4'
    )
    Path("a.xyz").write_text(f'2\n{comment} {prefix}stress="1 1 1 0 0 0"\nCs 0 0 0 1 2 3\nCl 2 2 2 1 2 3\n')
    keys = LabelKeys(
        targets=(f"{prefix}energy",),
        forces=f"{prefix}forces",
        stress=f"{prefix}stress",
        extensive=extensive,
    )
    config = read_config({"model": FORCE_FIELD})
    return read_training_data(source, config, Reading("lazygraph"), keys, **options)


@pytest.mark.parametrize("source", ["a.xyz", "."])
def test_reference_labels_are_in_ases_units_also_beside_an_id_prop(source):
    Path("id_prop.csv").write_text("id,split\na.xyz,train\n")
    structures, _, _, is_total, _ = read_force_field("REF_", source)
    assert (structures.properties["target"].tolist(), is_total) == ([-4], (True,))
    np.testing.assert_allclose(structures.properties["stress"][0], 160.21766 * np.eye(3))


def test_labels_of_unknown_meaning_are_refused():
    with pytest.raises(StructureError, match="--units total_stress=GPa"):
        read_force_field("total_", extensive=("total_energy",))
    with pytest.raises(StructureError, match="--extensive total_energy"):
        read_force_field("total_", units={"total_stress": "GPa"})


@pytest.mark.parametrize(
    ("targets", "is_settled", "atoms"),
    [
        (("gap",), False, 1),
        (("moment",), False, 4),
        (("moment",), True, 1),
        (("energy",), True, 4),
        (("gap", "energy"), False, 4),
    ],
)
@pytest.mark.parametrize("is_stored", [False, True])
def test_cells_are_reduced_only_if_no_target_suffers(targets, is_settled, atoms, is_stored):
    copper = bulk("Cu", cubic=True)
    copper.info = {"gap": 8.0, "moment": 8.0, "energy": 8.0}
    copper.write("a.xyz")
    Structures.from_objects(copper).save("store")
    config, usual = read_config({"model": PROPERTY_MODEL}), Reading("lazygraph", primitive=True)
    data = read_training_data(
        "store" if is_stored else "a.xyz", config, usual, LabelKeys(targets=targets), is_settled
    )
    # A store is reduced when the user says so, and its total is then scaled.
    is_scaled = is_stored and is_settled and targets == ("energy",)
    assert len(data.structures.numbers) == (1 if is_scaled else atoms)
    assert data.reading.primitive == (len(data.structures.numbers) == 1)
    assert data.structures.properties["target"].unique().tolist() == [2 if is_scaled else 8]


def test_a_column_of_words_and_numbers_is_not_passed_over():
    rows = "".join(
        f"{name},{gap},1\n"
        for name, gap in zip("abcde", ["metal", "none found", "failed", "metal", 2], strict=True)
    )
    inputs.write(
        Path(),
        {f"{name}.vasp": inputs.poscar(29) for name in "abcde"} | {"id_prop.csv": f"id,gap,nsites\n{rows}"},
    )
    with pytest.raises(StructureError, match="gap"):
        read_training_data(".", read_config({"model": PROPERTY_MODEL}), Reading("lazygraph"), LabelKeys())


def test_the_total_energy_of_an_older_store_is_that_of_one_atom_also_beside_a_table():
    atoms = bulk("CsCl", "cesiumchloride", 4)
    atoms.info, atoms.arrays["forces"] = {"id": "a", "total_energy": -2.0}, np.ones((2, 3))
    Structures.from_objects(atoms).save("store")  # It does not say how its labels were read.
    Path("table.csv").write_text("id,split\na,train\n")
    for options in {}, {"targets": "table.csv"}:
        config = read_config({"model": OUR_MODEL})
        data = read_training_data("store", config, Reading("lazygraph"), LabelKeys(), **options)
        assert (data.is_total, config.energy_per_atom) == ((False,), True)
