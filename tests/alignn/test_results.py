"""What `train` and `predict` write and say: baselines, scores, marks, and the messages of failures."""

import gzip
import json
import shutil
from pathlib import Path

import ase.io
import ase.units
import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.stress import voigt_6_to_full_3x3_stress

import lazygraph
from lazygraph.alignn import Predictor
from lazygraph.alignn.config import Config
from lazygraph.alignn.metrics import Results, compare_with_baselines, measure
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.run_folder import locked
from lazygraph.alignn.scaling import Scaling
from tests.alignn.commands import (
    FORCE_FIELD,
    PROPERTY_MODEL,
    SMALL_MODEL,
    compounds,
    finish,
    metal_frames,
    predict,
    read_json,
    read_rows,
    run,
    salts,
    start,
    train_quickly,
    training,
    values_of,
    write_json,
    write_salts,
)
from tests.alignn.reference import to_record

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_the_last_line_says_whether_the_model_beats_a_constant():
    folder = write_salts(40, noise=np.random.default_rng(0).normal(size=40))
    learnt = train_quickly(folder, "--target_key", "gap", epochs=15, learning_rate=0.02)
    assert learnt.stdout.splitlines()[-1].startswith("On the test set, the model beats the baseline of a")
    rows = read_rows("ours/predictions.csv")
    targets = {
        name: np.array([float(row["target"]) for row in rows if row["split"] == name])
        for name in ("train", "val", "test")
    }
    for name, found in read_json("ours/metrics.json").items():
        assert found["baseline_mae"] == pytest.approx(abs(targets[name] - np.median(targets["train"])).mean())
    alone = train_quickly(folder, "--target_key", "noise", n_val=0, n_test=0, learning_rate=1e-9)
    assert alone.stdout.splitlines()[-1].startswith("No structure was held out")
    assert "does not beat the baseline of a constant noise" in alone.stdout.splitlines()[-1]


def test_the_baselines_of_totals_forces_and_classes():
    sizes, forces = torch.tensor([1, 2, 3]), torch.tensor([[1.0, -2, 3]] * 5 + [[torch.nan] * 3])
    energies = torch.tensor([-1.0, -4, -9])
    results = Results({"out": (energies, energies[:, None] + 0.5), "forces": (forces, -forces)}, sizes)
    found = measure(Config(scaling=Scaling(is_total=(True,))), ["energy"], results, results)
    assert (found["baseline_mae"], found["baseline_force_mae"]) == pytest.approx((4 / 3, 2))
    verdict = "On these, the model does not beat the baseline of zero forces (MAE 4.000 against 2.000)."
    assert compare_with_baselines(found, ["energy"], "these") == verdict

    config = Config()
    config.model.classification = True
    known = Results({"out": (torch.tensor([2, 2, 0]), torch.zeros(3, 3))}, sizes)
    found = measure(config, ["kind"], Results({"out": (torch.tensor([0, 1, 2]), torch.eye(3))}, sizes), known)
    assert (found["accuracy"], found["baseline_accuracy"]) == pytest.approx((1, 1 / 3))
    assert "beats the baseline of the most common class" in compare_with_baselines(found, ["kind"], "these")


def test_predict_takes_every_file_and_scores_those_with_a_label():
    folder = write_salts(12)
    train_quickly(folder)
    bulk("RbI", "rocksalt", 7.3).write("salts/new.vasp")
    bulk("NaCl", "rocksalt", 5.6).write("other.vasp")
    result, rows = run("predict", "ours", folder, "other.vasp", "-o", "out.csv"), read_rows("out.csv")
    assert [row["id"] for row in rows[11:]] == ["salt-11.vasp", "new.vasp", "other.vasp"]
    assert [row["unseen_elements"] for row in rows[11:]] == ["", "Rb", ""]
    assert "never saw Rb, so do not trust it on new.vasp" in result.stderr
    errors = [
        float(row["prediction"]) - atoms.get_distance(0, 1)
        for row, atoms in zip(rows, salts(12), strict=False)
    ]
    assert "On the 12 structures with a label" in result.stderr.splitlines()[-1]
    assert f"MAE {np.abs(errors).mean():#.4g} against" in result.stderr
    with pytest.warns(UserWarning, match="never saw Rb"):
        assert len(Predictor("ours")(folder)) == 13

    Path("table.csv").write_text("id,bond\nsalt-0,2\nsalt-1,3\n")
    assert "nothing to score" in run("predict", "ours", folder, "--targets", "table.csv", fails=True).stderr
    said = run("predict", "ours", folder, "--targets", "table.csv", "--target_key", "bond").stderr
    assert "against 0.5000" in said


def scores_in(said):
    (line,) = (line.split() for line in said.splitlines() if line.startswith("mae "))
    return dict(zip(line[::2], map(float, line[1::2]), strict=True))


def write_as_records(path, frames, energy_key):
    """In ALIGNN's units: the energy of one atom, and the stress in GPa."""
    records = []
    for atoms in frames:
        labels = {energy_key: atoms.info["energy"] / len(atoms), "forces": atoms.arrays["forces"].tolist()}
        labels["stresses"] = (atoms.info["stress"] / ase.units.GPa).tolist()
        records.append(to_record(atoms, atoms.info["id"], **labels))
    Path(path).mkdir()
    write_json(f"{path}/id_prop.json", records)


@pytest.mark.parametrize(
    ("trained_on", "scored_on", "key", "is_total"),
    [
        ("frames.extxyz", "frames.extxyz", "energy", True),
        ("frames.extxyz", "usual", "total_energy", True),
        ("frames.extxyz", "renamed", "energy", True),
        ("renamed", "renamed", "energy", False),
        ("renamed", "frames.extxyz", "energy", False),
    ],
)
def test_a_force_field_is_scored_in_the_units_of_its_predictions(trained_on, scored_on, key, is_total):
    frames = metal_frames(10)
    ase.io.write("frames.extxyz", frames)
    write_as_records("usual", frames, "total_energy")
    write_as_records("renamed", frames, "energy")
    train_quickly(trained_on, "--target_key", "energy")
    found = scores_in(run("predict", "ours", scored_on, "--target_key", key).stderr)

    calculator, errors = Predictor("ours").calculator(), {"mae": [], "force_mae": [], "stress_mae": []}
    for atoms in frames:
        energy = calculator.get_potential_energy(atoms) - atoms.info["energy"]
        stress = voigt_6_to_full_3x3_stress(calculator.get_stress(atoms) - atoms.info["stress"])
        errors["mae"].append(energy if is_total else energy / len(atoms))
        errors["force_mae"].extend(calculator.get_forces(atoms) - atoms.arrays["forces"])
        errors["stress_mae"].append(stress / ase.units.GPa)
    expected = {name: np.abs(values).mean() for name, values in errors.items()}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=2e-3)


def test_a_faulty_stress_costs_only_its_own_score():
    frames = metal_frames(10)
    ase.io.write("frames.extxyz", frames)
    train_quickly("frames.extxyz")
    for atoms in frames:
        atoms.info["REF_stress"] = atoms.info.pop("stress")[0]
    ase.io.write("frames.extxyz", frames)
    said = run("predict", "ours", "frames.extxyz").stderr
    assert "leaves out the stress. 'REF_stress' has rows of shape ()" in said
    assert {"force_mae", "stress_mae"} & scores_in(said).keys() == {"force_mae"}
    assert "'REF_stress' has rows of shape ()" in train_quickly("frames.extxyz", fails=True).stderr


def test_a_reduced_supercell_is_scored_on_its_share_of_the_energy_and_on_no_forces():
    frames = [atoms.repeat((2, 1, 1)) for atoms in compounds()]
    for atoms in frames:
        atoms.info["energy"], atoms.arrays["forces"] = -len(atoms), np.ones((len(atoms), 3))
    ase.io.write("frames.extxyz", frames)
    train_quickly("frames.extxyz", model=FORCE_FIELD | {"stresswise_weight": 0}, batch_size=2)
    assert "force_mae" in scores_in(run("predict", "ours", "frames.extxyz").stderr)
    found = scores_in(run("predict", "ours", "frames.extxyz", "--primitive", "-o", "out.csv").stderr)
    errors = values_of(read_rows("out.csv"))[:, 0] - [atoms.info["energy"] / 2 for atoms in frames]
    assert found["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-3)
    assert "force_mae" not in found


@pytest.mark.parametrize("errors", ["raise", "skip"])
def test_a_faulty_label_costs_only_the_score(errors):
    folder = write_salts(12)
    train_quickly(folder)
    expected = predict("ours", folder)
    table = Path("salts/id_prop.csv").read_text().splitlines()
    Path("salts/id_prop.csv").write_text("\n".join([*table[:-1], "salt-11.vasp,inf"]))
    assert "not scored" in run("predict", "ours", folder, "--errors", errors, "-o", "out.csv").stderr
    assert read_rows("out.csv") == expected


def test_an_element_without_features_can_be_skipped():
    folder = write_salts(12)
    bulk("OgF", "rocksalt", 6).write("salts/salt-3.vasp")
    assert "salt-3.vasp has an atom of number 118" in train_quickly(folder, fails=True).stderr
    assert "salt-3.vasp is skipped" in train_quickly(folder, "--errors", "skip").stderr
    assert "--errors skip" in run("predict", "ours", folder, fails=True).stderr
    ids = [row["id"] for row in predict("ours", folder, "--errors", "skip")]
    assert ids == [f"salt-{place}.vasp" for place in range(12) if place != 3]


def test_a_prediction_depends_neither_on_the_container_nor_on_the_record_beside_the_weights():
    train_quickly(write_salts(12), model=PROPERTY_MODEL, batch_size=2)
    cubic = bulk("NaCl", "rocksalt", 5.64, cubic=True)
    expected = Predictor("ours")([bulk("NaCl", "rocksalt", 5.64)])
    labelled = lazygraph.Structures.from_objects(cubic).replace(atom_properties={"forces": torch.ones(8, 3)})
    Path("copy").mkdir()
    for name in ("config.json", "best_model.pt"):
        shutil.copy(Path("ours", name), "copy")
    for predictor in (Predictor("ours"), Predictor("copy")):
        for given in ([cubic], lazygraph.Structures.from_objects(cubic), labelled):
            torch.testing.assert_close(predictor(given), expected, atol=1e-5, rtol=0)
    labelled.to_ase()[0].write("forces.extxyz")
    np.testing.assert_allclose(values_of(predict("copy", "forces.extxyz"))[0], expected, atol=1e-5)


def test_any_tag_and_id_reads_back_and_starts_no_line():
    from ase.io import read

    structures, random = lazygraph.Structures.from_objects(compounds(4)), np.random.default_rng(0)
    structures = structures.replace(
        properties={"energy": random.normal(size=4)},
        atom_properties={"forces": random.normal(size=(len(structures.numbers), 3))},
    )
    structures.save("store")
    train_quickly("store", cutoff=3.5)
    tags = {name: ["a b"] * 4 for name in ("Lattice", "dipole", "stress", "energy-unit", "two words")}
    tags |= {"note": ["one\ntwo", 'say "x=1"', "_JSON {", ""]}
    structures.replace(ids=["a\nError: none", *"bcd"], tags=tags, properties={}).save("tagged")
    result = run("predict", "ours", "tagged", "--forces", "out.extxyz")
    assert len(result.stdout.splitlines()) == 5
    frames = read("out.extxyz", ":")
    assert [atoms.info.get("note") for atoms in frames[:2]] == ["one two", 'say "x=1"']
    assert frames[0].info["stress_tag"] == frames[0].info["two_words"] == "a b"
    np.testing.assert_allclose(lazygraph.load("out.extxyz").cell, structures.cell, atol=1e-7)
    run("predict", "ours", "tagged", "--output", "out.csv.gz")
    assert (
        gzip.decompress(Path("out.csv.gz").read_bytes()).decode() == run("predict", "ours", "tagged").stdout
    )
    Path("a\nError: none.vasp").write_text("broken")
    assert len(run("predict", "ours", "a\nError: none.vasp", fails=True).stderr.splitlines()) == 1


def test_a_second_run_stays_out_of_a_folder_in_use():
    folder = write_salts(12)
    train_quickly(folder)
    before = Path("ours/best_model.pt").read_bytes()
    # A lock belongs to its open file, so this stands for another process.
    with locked(Path("ours")):
        for flags in ([], ["--folds", 2], ["--resume", "--epochs", 2]):
            assert "Another run is training in ours" in train_quickly(folder, *flags, fails=True).stderr
    assert Path("ours/best_model.pt").read_bytes() == before


@pytest.mark.parametrize("output", ["frames", "frames/run"])
def test_a_run_in_its_data_folder_resumes(output):
    Path("frames").mkdir()
    for atoms in salts(12):
        atoms.info["gap"] = atoms.get_distance(0, 1)
        atoms.write(Path("frames", atoms.info["id"].removesuffix(".vasp")), format="extxyz")
    for epochs in (1, 2):
        flags = "--format", "extxyz", "--resume", "--epochs", epochs
        assert "Read 12 structures." in train_quickly("frames", *flags, output=output).stderr
    assert len(read_json(output, "history_val.json")) == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named():
    folder = write_salts(12)
    Path("ours").mkdir()
    Path("ours/current_model.pt.partial").symlink_to("/dev/full")
    message = train_quickly(folder, fails=True).stderr.splitlines()[-1]
    assert "current_model.pt cannot be written (No space left on device). Make room" in message
    assert (
        "/dev/full cannot be written" in run("predict", "ours", folder, "-o", "/dev/full", fails=True).stderr
    )


def test_a_lack_of_memory_names_the_structure_and_the_remedy(monkeypatch):
    folder = write_salts(12)
    train_quickly(folder, output="trained")
    monkeypatch.setattr(Alignn, "forward", lambda *_: torch.empty(2**50))
    assert "for a batch of 4, whose largest" in train_quickly(folder, "--batch_size", 4, fails=True).stderr
    message = run("predict", "trained", "salts/salt-3.vasp", fails=True).stderr
    assert "out of memory on cpu, for structure salt-3.vasp, with 2 atoms. Leave it out" in message


def test_an_error_keeps_the_warnings_that_explain_it():
    folder = write_salts(12)
    Path("salts/salt-0.vasp").write_text("broken")
    warning, error = train_quickly(folder, "--errors", "skip", n_train=12, fails=True).stderr.splitlines()
    assert warning.startswith("Warning: Skipped salts/salt-0.vasp")
    assert "only 11 have a target" in error
    assert (
        "batch_size is 0, but must be a whole number from 1"
        in train_quickly(folder, batch_size=0, fails=True).stderr
    )


@pytest.mark.slow
@pytest.mark.usefixtures("needs_alignn")
def test_nothing_asks_git_even_for_a_class_of_alignns():
    model = SMALL_MODEL | {"name": "alignn_atomwise_pure_smooth", "gradwise_weight": 0}
    Path("config.json").write_text(json.dumps({"epochs": 1, "batch_size": 2, "model": model}))
    assert finish(start(*training(write_salts(4)))).startswith("Read 4 structures")


def test_fine_tuning_in_place_leaves_no_old_weights_beside_the_new_scaling(monkeypatch):
    def fail(loop):
        raise OSError("The machine is going down.")

    folder = write_salts(12)
    train_quickly(folder)
    before = predict("ours", folder)
    monkeypatch.setattr("lazygraph.alignn.train.loop.Trainer.fit", fail)
    train_quickly(folder, "--restart_model_path", "ours/best_model.pt", fails=True)
    assert not list(Path("ours").glob("*.pt"))
    assert predict("ours/old_run_1", folder) == before


def test_weights_keep_their_scaling_beside_the_record_of_a_later_run():
    folder = write_salts(12, Tc=np.linspace(0, 900, 12))
    train_quickly(folder, "--target_key", "gap")
    before = predict("ours", folder)
    shutil.copy("ours/best_model.pt", "ours/gap.pt")
    train_quickly(folder, "--target_key", "Tc")
    assert predict("ours/gap.pt", folder) == before != predict("ours", folder)


def test_the_state_for_resuming_predicts_what_its_weights_do():
    folder = write_salts(12)
    train_quickly(folder, model=PROPERTY_MODEL, batch_size=2)
    of_state, of_weights = (predict(f"ours/current_{name}.pt", folder) for name in ("state", "model"))
    np.testing.assert_allclose(values_of(of_state), values_of(of_weights), atol=1e-6)


@pytest.mark.parametrize("source", ["data", "store"])
@pytest.mark.parametrize("model", [None, FORCE_FIELD | {"energy_mult_natoms": False}])
@pytest.mark.filterwarnings("ignore:.*not the gradient")
def test_alignns_energies_per_atom_give_a_calculator_of_totals(source, model):
    frames = metal_frames(10, ("Cu", "Au"))
    write_as_records("data", frames, "energy")
    run("pack", "data", "store", "--labels", "energy,forces,stress=stresses")
    train_quickly(source, "--target_key", "energy", model=model, batch_size=2, keep_data_order=True)
    (tested,), atoms = read_json("ours/Test_results.json"), frames[-1]
    assert tested["target_out"] == pytest.approx([atoms.info["energy"] / len(atoms)])
    assert tested["target_stress"][0][0][0] == pytest.approx(atoms.info["stress"][0] / ase.units.GPa)
    total = Predictor("ours").calculator().get_potential_energy(atoms)
    assert total == pytest.approx(len(atoms) * np.ravel(tested["pred_out"])[0], rel=1e-4)


def test_a_budget_serves_a_model_without_triplets_and_a_target_may_be_named_twice():
    flags = "--max_triplets", 900, "--target_key", "gap", "--target_key", "gap"
    train_quickly(write_salts(12), *flags, model=SMALL_MODEL | {"name": "lazygraph", "alignn_layers": 0})
    assert read_json("ours/lazygraph.json")["scaling"]["names"] == ["gap"]
    assert 1 < len(read_json("ours/Train_results.json")) < 10


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        (["--target_key", "REF_energy"], 2),
        (["--target_key", "REF_energy", "--force_key", "forces", "--stresswise_key", "stress"], 1),
        (["--target_key", "energy", "--force_key", "REF_forces", "--stresswise_key", "REF_stress"], 2),
    ],
)
def test_the_forces_are_those_of_the_targets_calculation_in_training_and_in_the_score(flags, size):
    frames = metal_frames(10)
    for atoms in frames:
        for prefix, value in ("", 1.0), ("REF_", 2.0):
            atoms.info |= {
                f"{prefix}energy": atoms.info["energy"],
                f"{prefix}stress": np.full(6, value * ase.units.GPa),
            }
            atoms.arrays[f"{prefix}forces"] = np.full((len(atoms), 3), value)
    ase.io.write("frames.extxyz", frames)
    train_quickly("frames.extxyz", *flags)
    for found in (
        read_json("ours/metrics.json")["test"],
        scores_in(run("predict", "ours", "frames.extxyz").stderr),
    ):
        assert (found["baseline_force_mae"], found["baseline_stress_mae"]) == pytest.approx(
            (size, size), rel=1e-3
        )


def test_weights_that_do_not_fit_the_config_beside_them_are_named():
    folder = write_salts(12, mass=range(12))
    train_quickly(folder, "--target_key", "gap")
    shutil.copy("ours/best_model.pt", "ours/gap.pt")
    train_quickly(folder, "--target_key", "gap", "--target_key", "mass")
    assert "gap.pt is of another run" in run("predict", "ours/gap.pt", folder, fails=True).stderr
    Path("ours/lazygraph.json").unlink()
    write_json("ours/config.json", read_json("ours/config.json") | {"max_neighbors": 6})
    assert "best_model.pt/archive/lazygraph.json and" in run("predict", "ours", folder, fails=True).stderr
