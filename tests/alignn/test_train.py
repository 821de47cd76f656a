"""`lazygraph train`, from the files to the predictions, beside ALIGNN's own script."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.alignn import reference
from tests.alignn.commands import (
    DGL_FORCE_FIELD,
    E_FORCE_FIELD,
    FORCE_FIELD,
    MARKS,
    PROPERTY_MODEL,
    alignns_predictions,
    predict,
    read_json,
    read_with_jarvis,
    run,
    train,
    train_with_both,
    values_of,
    write_compounds,
    write_config,
    write_folder,
)
from tests.alignn.reference import prototype_records

pytestmark = MARKS


@pytest.mark.parametrize("format", ["poscar", "cif"])
@pytest.mark.slow
def test_training_and_predictions_repeat_alignns(format):
    folder = write_folder("data", format)
    train_with_both(folder, PROPERTY_MODEL, "--file_format", format, theirs={"file_format": format})
    assert read_json("ours/lazygraph.json")["reading"]["reader"] == "alignn"
    for model in ("theirs", "ours"):
        rows = predict(model, folder, "--batch_size", 5)
        assert [row["id"] for row in rows] == [f"crystal-{place}.{format}" for place in range(12)]
        expected = alignns_predictions(model, read_with_jarvis(folder, rows, format))
        np.testing.assert_allclose(values_of(rows), expected, atol=1e-4)


@pytest.mark.slow
def test_alignns_own_sample_repeats():
    folder = reference.shared_path("data/alignn_sample")
    train_with_both(folder, PROPERTY_MODEL)
    rows = predict("theirs", folder)
    assert len(rows) == 70
    expected = alignns_predictions("theirs", read_with_jarvis(folder, rows, "poscar"))
    np.testing.assert_allclose(values_of(rows), expected, atol=1e-4)


def test_a_force_field_from_zipped_records_repeats_alignns():
    from ase.stress import full_3x3_to_voigt_6_stress

    # The others include copies of these, which ALIGNN would not keep in one set.
    distinct = [reference.force_records()[row] for row in (0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11, 14)]
    records = [
        {"name": record["jid"], "atoms": record["atoms"], "e": place / 10, "f": record["forces"]}
        | {"s": full_3x3_to_voigt_6_stress(np.array(record["stresses"])).tolist(), "dos": [place, 1.0]}
        | {"bader": [[0.1 * place]] * 10}
        for place, record in enumerate(distinct)
    ]
    with zipfile.ZipFile("id_prop.json.zip", "w") as archive:
        archive.writestr("id_prop.json", json.dumps(records))
    more = {"atomwise_output_features": 1, "atomwise_weight": 1, "additional_output_features": 2}
    model = FORCE_FIELD | more | {"additional_output_weight": 0.1}
    keys = {"id": "name", "target": "e", "atomwise": "bader", "stresswise": "s", "additional_output": "dos"}
    flags = [word for kind, key in keys.items() for word in (f"--{kind}_key", key)]
    theirs = {f"{kind}_key": key for kind, key in keys.items()} | {"gradwise_key": "f"}
    train_with_both(".", model, "--force_key", "f", *flags, theirs=theirs, neighbor_strategy="radius_graph")
    assert min(json.loads(Path("ours/history_train.json").read_text())[0]) > 0
    assert json.loads(Path("ours/lazygraph.json").read_text())["reading"]["primitive"] is False


def test_several_targets():
    folder = write_folder("data", "poscar", lambda record: [record["target"], -2 * record["target"], 1])
    train_with_both(folder, PROPERTY_MODEL | {"output_features": 3, "use_penalty": False})
    rows = predict("theirs", folder)
    assert list(rows[0]) == ["id", "prediction_0", "prediction_1", "prediction_2"]
    expected = alignns_predictions("theirs", read_with_jarvis(folder, rows, "poscar"))
    np.testing.assert_allclose(values_of(rows), expected, atol=1e-4)


def test_classification():
    folder = write_folder("data", "poscar")
    threshold = np.mean([record["target"] for record in prototype_records(12)[-2:]])
    flags, model = ("--classification_threshold", threshold), PROPERTY_MODEL | {"classification": True}
    train_with_both(folder, model, *flags, theirs={"classification_threshold": threshold})
    rows = predict("theirs", folder)
    expected = np.exp(alignns_predictions("theirs", read_with_jarvis(folder, rows, "poscar")))
    assert list(rows[0]) == ["id", "prediction", "probability", "probability_0", "probability_1"]
    np.testing.assert_allclose(
        values_of(rows), np.column_stack([expected.argmax(1), expected.max(1), expected]), atol=1e-4
    )


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (PROPERTY_MODEL, {"dtype": "float64", "optimizer": "sgd", "scheduler": "none", "weight_decay": 0.1}),
        (DGL_FORCE_FIELD, {"weight_decay": 1.0}),
        (FORCE_FIELD, {"neighbor_strategy": "pure_torch", "max_neighbors": None}),
    ],
)
@pytest.mark.slow
def test_losses_and_result_files_are_alignns(monkeypatch, model, options):
    # ALIGNN tests the last epoch's weights.
    monkeypatch.setattr("lazygraph.alignn.train.report.BEST_WEIGHTS", "current_model.pt")
    # ALIGNN would give the repulsion of the one short bond to its whole batch.
    model = model | {"use_penalty": False} | ({"use_zbl": False} if "pure" in model["name"] else {})
    torch.set_default_dtype(getattr(torch, options.get("dtype", "float32")))  # For ALIGNN's graphs.
    try:
        train_with_both(write_compounds(), model, **{"neighbor_strategy": "radius_graph"} | options)
    finally:
        torch.set_default_dtype(torch.float32)
    for name in ("Train_results.json", "Val_results.json", "Test_results.json"):
        for ours, theirs in zip(read_json("ours", name), read_json("theirs", name), strict=True):
            for key in theirs.keys() - {"id"}:
                assert np.shape(ours[key]) == np.shape(theirs[key])
                pair = [np.sort(each[key], None) if "Train" in name else each[key] for each in (ours, theirs)]
                np.testing.assert_allclose(*pair, atol=2e-3, rtol=1e-3, err_msg=key)


def test_any_unambiguous_start_of_a_flag_will_do():
    folder = write_folder("data", "poscar")
    write_config()
    # ALIGNN has no --errors and no --targets, so its users' --e and --target keep their meaning.
    run(
        "train",
        "--root",
        folder,
        "--config=config.json",
        "--out",
        "--e",
        "--e",
        1,
        "--target",
        "target",
        "--no-fu",
    )
    assert len(read_json("--e/history_val.json")) == 1
    from typer.testing import CliRunner

    from lazygraph.cli import app

    refusal = CliRunner().invoke(app, ["train", "--r", "data"])
    assert (refusal.exit_code, "--root_dir or --restart_model_path" in refusal.output) == (2, True)


def test_a_new_run_reduces_and_so_do_its_predictions_and_restarts():
    from ase.build import bulk

    folder = write_folder("data", "poscar")
    write_config(epochs=1)
    assert "reduced to primitive cells" in train(folder, "--tie_tolerance", 1e-4).stderr
    train(folder, "--restart_model_path", "ours/best_model.pt", output="again")
    first, again = (json.loads(Path(run, "lazygraph.json").read_text()) for run in ("ours", "again"))
    assert (again["reading"], again["graph"]) == (first["reading"], first["graph"])
    Path("salt").mkdir()
    bulk("NaCl", "rocksalt", 5.64).write("salt/a.vasp")
    bulk("NaCl", "rocksalt", 5.64, cubic=True).write("salt/b.vasp")
    primitive, cubic = values_of(predict("ours", "salt"))
    assert primitive == pytest.approx(cubic, abs=1e-5)
    primitive, cubic = values_of(predict("ours", "salt", "--no-primitive"))
    assert primitive != pytest.approx(cubic, abs=1e-3)


def test_other_graph_options_than_the_recorded_ones_are_not_used_in_silence():
    folder = write_folder("data", "poscar")
    write_config(epochs=1)
    train(folder)
    write_config(epochs=1, max_neighbors=6)
    assert "changes max_neighbors" in train(folder, "--restart_model_path", "ours", output="tuned").stderr
    shutil.copy("tuned/config.json", "ours")
    assert "disagree on max_neighbors" in run("predict", "ours", folder, fails=True).stderr


def test_a_restart_saves_the_config_of_the_model_that_it_trained():
    folder = write_folder("data", "poscar")
    write_config(epochs=1)
    train(folder, output="first")
    restart = "--restart_model_path", "first"
    write_config(PROPERTY_MODEL | {"use_cutoff_function": True, "graphwise_weight": 0.5}, epochs=1)
    assert "keeps the use_cutoff_function of" in train(folder, *restart).stderr
    first, second = (json.loads(Path(name, "config.json").read_text())["model"] for name in ("first", "ours"))
    assert second == first | {"graphwise_weight": 0.5}


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model": {"name": "cgcnn"}}, [], "must be one of lazygraph, "),
        ({"neighbor_strategy": "voronoi"}, [], "'voronoi', but must be"),
        ({"cutof": 4}, [], "config.json is not a config of ALIGNN: 'cutof' is no setting"),
        (
            {"model": PROPERTY_MODEL | {"gcn_layer": 1}},
            [],
            "(did you mean 'gcn_layers'?)",
        ),
        ({"n_train": 0}, [], "training set is empty"),
        ({"lr_total_epochs": 2}, [], "outlast"),
        ({"model": PROPERTY_MODEL | {"classification": True}}, [], "no class from 0 to 1"),
        ({"model": E_FORCE_FIELD | {"energy_mult_natoms": True}}, [], "number of atoms twice"),
        ({"model": FORCE_FIELD, "neighbor_strategy": "radius_graph_jarvis"}, [], "give no stress"),
        ({"neighbor_strategy": "radius_graph_jarvis"}, [], "Set neighbor_strategy to radius_graph"),
        ({}, ["--freeze"], "Pass --restart_model_path"),
        ({}, ["--fold", 3], "needs the number of folds"),
        ({}, ["--folds", 3, "--fold", 3], "from 0 to 2"),
        ({}, ["--split", "part"], "none of the tags"),
        ({"model": FORCE_FIELD}, [], "no label 'forces'"),
        ({"atom_features": "basic"}, [], "11 features an atom, but"),
        ({"model": PROPERTY_MODEL | {"output_features": 2}}, [], "output_features is 2, but"),
        ({"model": PROPERTY_MODEL | {"extra_features": 6}}, [], "takes 6 extra_features"),
        ({}, ["--batch_size", 64], "fill no batch of 64"),
        ({}, ["--target_key", "gap"], "no label 'gap'"),
        ({}, ["--device", "cuda:99"], "device is 'cuda:99'"),
        ({}, ["--reader", "alignn", "--primitive"], "--reader lazygraph"),
        ({}, ["--restart_model_path", "absent.pt"], "absent.pt is no file of weights"),
    ],
)
def test_refusals_come_before_training(config, flags, message):
    write_config(**config)
    assert message in train(write_folder("data", "poscar"), *flags, fails=True).stderr
    assert not Path("ours").exists()


@pytest.mark.slow
def test_the_demo_needs_no_dgl():
    code = f"""
import runpy, sys
sys.modules["dgl"] = None
runpy.run_path({str(Path(__file__).parents[2] / "examples" / "demo.py")!r})["main"](epochs=1)
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "held-out molecules" in output
    assert "reduced by symmetry" in output
