"""Weights that others trained give what their own release gave, and so do the runs of our releases."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from lazygraph import LazygraphError
from lazygraph.alignn import Predictor
from lazygraph.alignn.weights import read_saved, read_weights
from tests.alignn.commands import (
    DGL_FORCE_FIELD,
    MARKS,
    alignns_predictions,
    compounds,
    predict,
    read_json,
    read_rows,
    read_with_jarvis,
    run,
    train,
    untrained_folder,
    values_of,
    weights_in,
    write_config,
    write_folder,
)
from tests.alignn.reference import TINY_MODEL
from tests.shared import shared_path

pytestmark = MARKS

RELEASES = Path(sys.prefix, "alignn-releases")
ATOMWISE = {"name": "alignn_atomwise", **TINY_MODEL}
FORCES = ATOMWISE | {"gradwise_weight": 1.0, "stresswise_weight": 0.1}
# Each takes its release's defaults for the rest.
CASES = {
    "classic": {"model": {"name": "alignn", **TINY_MODEL}},
    "property": {"model": ATOMWISE | {"gradwise_weight": 0.0}},
    "classifier": {"model": ATOMWISE | {"gradwise_weight": 0.0}, "classification_threshold": 1.0},
    "forces": {"model": FORCES},
    "cutoff": {"model": FORCES | {"use_cutoff_function": True, "energy_mult_natoms": False}},
    "scaled": {
        "model": FORCES | {"force_mult_natoms": True, "stress_multiplier": 2.0},
        "use_canonize": False,
    },
}


def assert_same_results(folder):
    import ase.io

    expected, predictor = read_json(folder, "results.json"), Predictor(folder)
    found = predictor("crystals").numpy()
    out = np.array([result["out"] for result in expected])
    if folder.name == "classifier":  # It ends in two log-probabilities, or in one sigmoid.
        found, out = found[:, 1], np.exp(out[:, 1]) if out.ndim == 2 else out
    assert np.ptp(out) > 1e-3
    np.testing.assert_allclose(found, out.ravel(), atol=1e-4, err_msg=str(folder))
    if np.ndim(expected[0].get("grad")) < 2:
        return
    for path, result in zip(sorted(Path("crystals").iterdir()), expected, strict=True):
        atoms = ase.io.read(path)
        atoms.calc = predictor.calculator()
        assert atoms.get_potential_energy() == pytest.approx(len(atoms) * result["out"], abs=1e-3)
        np.testing.assert_allclose(
            atoms.get_forces(), result["grad"], atol=2e-3 * np.abs(result["grad"]).max()
        )
        if np.ndim(result["stresses"]) > 1:
            stress = np.reshape(result["stresses"], (-1, 3))[:3] / 160.21766208
            np.testing.assert_allclose(
                atoms.get_stress(voigt=False), (stress + stress.T) / 2, atol=2e-3 * np.abs(stress).max()
            )


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2023.5.3", "2024.5.27", "2025.4.1"])
@pytest.mark.filterwarnings("ignore:.*not the gradient")
def test_older_releases_of_alignn(release):
    if not (RELEASES / release).is_dir():
        (pytest.fail if os.environ.get("LAZYGRAPH_NEEDS_MODELS") else pytest.skip)(
            f"needs ALIGNN {release}, which `make test-slow` installs"
        )
    Path("crystals").mkdir()
    for place, atoms in enumerate(compounds()[1:]):  # The last has a bond of 0.8 Å.
        atoms *= (1, 1, 2)
        atoms.rattle(0.02)  # Equal distances would leave the edges to each reader's rounding.
        atoms.write(f"crystals/{place}.vasp")
    for name, config in CASES.items():
        Path("models", name).mkdir(parents=True)
        Path("models", name, "case.json").write_text(json.dumps(config))
    if release == "2023.5.3":
        shutil.copytree(RELEASES / release / "alignn/ff/revised", "models/published")
    script, environment = Path(__file__).with_name("old_release.py"), {"PYTHONPATH": str(RELEASES / release)}
    subprocess.run([sys.executable, script, release], cwd="models", env=os.environ | environment, check=True)
    for folder in Path("models").iterdir():
        assert_same_results(folder)


@pytest.mark.parametrize(
    ("case", "file", "expected"),
    [("ff-old-config-defaults", "LiF.vasp", 0.453256), ("config-unknown-key", "GaAs.vasp", -0.438324)],
)
def test_reported_predictions(case, file, expected):
    folder = shared_path(f"cases/reported_2/{case}")
    assert values_of(predict(folder / "run", folder / file)).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.filterwarnings("error:.*not the gradient")
def test_alignns_force_field_gives_an_energy_per_atom_and_says_once_what_its_forces_are():
    from ase.io import read

    folder = shared_path("cases/reported_2/ff-energy-per-atom")
    atoms = read(folder / "MgO.vasp")
    with pytest.warns(UserWarning, match="not the gradient.*those of the energy per atom"):
        calculator = Predictor(folder / "run").calculator()
    energies = [calculator.get_potential_energy(each) for each in (atoms, atoms.repeat((2, 1, 1)))]
    assert energies == pytest.approx([3.5966, 2 * 3.5966], abs=2e-4)


@pytest.mark.filterwarnings("ignore:.*not the gradient")
def test_weights_of_an_energy_per_atom_are_tuned_on_totals_which_a_new_such_model_cannot_learn():
    from ase.calculators.lj import LennardJones
    from ase.io import write

    frames, model = compounds(12), DGL_FORCE_FIELD | {"energy_mult_natoms": False}
    for atoms in frames:
        atoms.calc = LennardJones(sigma=0.7, rc=4.0)
        atoms.get_stress()
    write("frames.extxyz", frames)
    write_config(model, epochs=1, neighbor_strategy="radius_graph")
    start = untrained_folder(model, neighbor_strategy="radius_graph")
    train("frames.extxyz", "--target_key", "energy", "--restart_model_path", start)
    row, energy_of = read_rows("ours/predictions.csv")[1], Predictor("ours").calculator().get_potential_energy
    assert float(row["target"]) == pytest.approx(frames[1].get_potential_energy(), abs=1e-7)
    assert abs(float(row["target"])) > 1e-3
    assert energy_of(frames[1]) == pytest.approx(float(row["prediction"]), abs=1e-4)
    assert energy_of(frames[1].repeat((1, 2, 1))) == pytest.approx(2 * energy_of(frames[1]), abs=1e-4)
    refusal = train("frames.extxyz", "--target_key", "energy", output="new", fails=True)
    assert "Set energy_mult_natoms to true" in refusal.stderr


@pytest.mark.parametrize(
    ("inner", "name"), [("", "best_model.pt"), ("jv_gap/", "checkpoint_300.pt"), ("a/b/", "best_model.pt")]
)
def test_a_zip_predicts_and_is_fine_tuned(inner, name):
    folder, model = write_folder("data", "poscar"), untrained_folder({"name": "alignn", **TINY_MODEL})
    weights = weights_in("model/best_model.pt")
    torch.save({"model": {f"module.{key}": values for key, values in weights.items()}}, "saved.pt")
    with zipfile.ZipFile("model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("model/config.json", f"{inner}config.json")
        archive.write("saved.pt", inner + name)
        archive.writestr(f"{inner}checkpoint_99.pt", "")
    assert predict("model.zip", folder) == predict(model, folder)
    assert "which is an input" in run("predict", "model.zip", folder, "-o", "model.zip", fails=True).stderr
    run("train", "--root", folder, "--out", "ours", "--restart", "model.zip", "--epochs", 3, "--freeze")
    tuned = weights_in("ours/best_model.pt")
    assert [key for key in weights if not torch.equal(weights[key], tuned[key])] == ["fc.weight", "fc.bias"]


def test_a_zip_without_one_whole_model_is_refused():
    whole = Path(shutil.make_archive("whole", "zip", untrained_folder()))
    Path("cut.zip").write_bytes(whole.read_bytes()[:-100])
    with pytest.raises(LazygraphError, match=r"cut\.zip is damaged"):
        Predictor("cut.zip")
    Path("model/config.json").unlink()
    with pytest.raises(LazygraphError, match="holds 0 models"):
        Predictor(shutil.make_archive("bare", "zip", "model"))
    with pytest.raises(LazygraphError, match=r"has no config\.json beside it"):
        Predictor("model")


def test_the_classic_model_trains_and_its_weights_load_in_alignn():
    folder = write_folder("data", "poscar")
    # In smaller batches, the chance statistics of batch norm would decide the loss.
    write_config({"name": "alignn", **TINY_MODEL}, epochs=20, batch_size=8)
    train(folder, "--reader", "alignn")
    losses = np.array(read_json("ours/history_train.json"))[:, 0]
    assert losses[-1] < 0.8 * losses[0]
    rows = predict("ours", folder)
    expected = alignns_predictions("ours", read_with_jarvis(folder, rows, "poscar"))
    np.testing.assert_allclose(values_of(rows), expected, atol=1e-4)


def test_a_config_that_was_written_by_hand_is_not_trusted_in_silence():
    untrained_folder()
    Path("model/config.json").write_text(json.dumps({"model": ATOMWISE}))
    with pytest.warns(UserWarning, match="not a whole one"):
        Predictor("model")


def test_tensors_are_read_as_torch_reads_them():
    whole = torch.arange(24.0).view(2, 3, 4)
    kinds = torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64, torch.uint8
    saved = {
        "views": [whole, whole[1, :, ::2].T, whole[:0], whole[0, 1, 2]],
        "kinds": {str(kind): (whole.to(kind), 3) for kind in kinds},
        "parameter": torch.nn.Parameter(whole),
    }
    torch.save(saved, "saved.pt")
    torch.testing.assert_close(read_saved(Path("saved.pt")), saved, atol=0, rtol=0)


def test_a_tensor_that_reaches_past_its_storage_is_refused():
    torch.save({"weight": torch.ones(8)}, "whole.pt")
    with zipfile.ZipFile("whole.pt") as whole, zipfile.ZipFile("short.pt", "w") as short:
        for name in whole.namelist():
            short.writestr(name, whole.read(name)[: 4 if name.endswith("data/0") else None])
    with pytest.raises(LazygraphError, match=r"short\.pt is damaged"):
        read_weights(Path("short.pt"))


@pytest.mark.parametrize("name", ["9abd0ca/run", "9abd0ca/force_field", "9abd0ca/batch_norm", "f979418/run"])
def test_our_released_runs_predict_what_they_did(name):
    folder = shared_path(f"released/{name}")
    facts = read_json(folder.parent, "facts.json")
    expected = facts["runs"][folder.name] if "runs" in facts else facts["predictions"]
    found = values_of(predict(folder, shared_path("data/alignn_sample")))
    assert len(found) == 70  # The release left out the 20 files that id_prop.csv does not list.
    np.testing.assert_allclose(found[:50].ravel(), expected, atol=1e-5)


def test_a_run_that_the_release_left_unfinished_resumes():
    released = shared_path("released/9abd0ca/unfinished")
    Path("long").mkdir()
    for path in (released / "long").iterdir():
        shutil.copyfile(path, Path("long", path.name))
    flags = "--root_dir", shared_path("data/alignn_sample"), "--config_name", released / "settings.json"
    assert "Resuming after epoch 2" in run("train", *flags, "--output_dir", "long", "--resume").stderr
    before, after = (read_json(folder, "history_train.json") for folder in (released / "long", "long"))
    assert (len(after), after[:2]) == (6, before[:2])
    assert after[-1][0] < before[1][0]
    assert read_json("long/ids_train_val_test.json") == read_json(released, "long/ids_train_val_test.json")
