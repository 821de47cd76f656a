"""The sets, the batches, fine-tuning, stores and the report of `lazygraph train`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lazygraph
from lazygraph.alignn import Collate, Predictor
from lazygraph.alignn.config import read_config
from tests.alignn.commands import (
    DGL_FORCE_FIELD,
    FORCE_FIELD,
    MARKS,
    PROPERTY_MODEL,
    alignns_model,
    compounds,
    predict,
    read_json,
    read_rows,
    run,
    train,
    values_of,
    weights_in,
    write_compounds,
    write_config,
    write_folder,
)

pytestmark = [*MARKS, pytest.mark.slow]

NAMES = [f"crystal-{place}.poscar" for place in range(12)]
PARTS = ["test", "train", "Train", "validation", "train", "val"] * 2


def write_table(**columns):
    rows = zip(NAMES, *columns.values(), strict=True)
    Path("table.csv").write_text("\n".join(",".join(map(str, row)) for row in [["id", *columns], *rows]))
    return "--targets", "table.csv"


def sets_in(folder="ours"):
    return list(read_json(folder, "ids_train_val_test.json").values())


def column(rows, name):
    return np.array([float(row[name] or "nan") for row in rows])


def test_the_report_is_of_the_best_model():
    from matplotlib.image import imread
    from sklearn import metrics

    # The validation set's targets lie opposite to the others', so the model gets worse on it.
    offsets = iter([5, 5, 5, -5, 5, -5] * 2)
    folder = write_folder("data", "poscar", lambda record: [record["target"] + next(offsets)])
    write_config(PROPERTY_MODEL | {"graphwise_weight": 0.5}, epochs=4)
    sets = {"id_train": [10, 1, 2, 4, 7, 8], "id_val": [3, 5, 9, 11], "id_test": [6, 0]}
    Path("sets.json").write_text(
        json.dumps({name: [NAMES[row] for row in rows] for name, rows in sets.items()})
    )
    lines = [
        line for line in train(folder, "--split", "sets.json").stdout.splitlines() if line.startswith("Epoch")
    ]
    losses = np.array(read_json("ours/history_val.json"))[:, 0]
    assert losses.argmin() < 3, "the best model must not be the last"
    assert [float(line.split("val MAE ")[1].split()[0]) for line in lines] == pytest.approx(
        2 * losses, rel=1e-3
    )
    rows = read_rows("ours/predictions.csv")
    assert list(rows[0]) == ["id", "split", "target", "prediction"]
    assert [row["id"] for row in rows] == NAMES
    np.testing.assert_allclose(
        column(rows, "prediction"), values_of(predict("ours", folder))[:, 0], atol=1e-6
    )
    assert (
        column(rows, "target").tolist() == lazygraph.load(folder, extensive=()).properties["target"].tolist()
    )
    for (name, found), ids in zip(read_json("ours/metrics.json").items(), sets_in(), strict=True):
        part = [row for row in rows if row["split"] == name]
        assert {row["id"] for row in part} == set(ids)
        pair = column(part, "target"), column(part, "prediction")
        expected = (
            metrics.mean_absolute_error(*pair),
            metrics.mean_squared_error(*pair) ** 0.5,
            metrics.r2_score(*pair),
        )
        assert (found["mae"], found["rmse"], found["r2"]) == pytest.approx(expected, rel=1e-4)
    best = {row["id"]: float(row["prediction"]) for row in rows}
    for row in read_rows("ours/prediction_results_test_set.csv"):
        assert float(row["prediction"]) == best[row["id"]]
    for record in read_json("ours/Test_results.json"):
        assert record["pred_out"] == pytest.approx(best[record["id"]])
    for name in ("learning_curve.png", "parity.png"):
        assert np.ptp(imread(Path("ours", name))[..., :3], axis=2).max() > 0.5, "it has colored marks"


def test_a_classifiers_report_and_checkpoint():
    from sklearn import metrics

    write_config(PROPERTY_MODEL | {"energy_mult_natoms": True}, epochs=1, n_val=3, n_test=1)
    train(write_folder("data", "poscar"), *write_table(gap=[0, 2] * 6), "--classification_threshold", 1)
    rows, found = read_rows("ours/predictions.csv")[:8], read_json("ours/metrics.json")
    assert found["train"]["accuracy"] == metrics.accuracy_score([0, 1] * 4, column(rows, "prediction"))
    assert found["train"]["roc_auc"] == metrics.roc_auc_score([0, 1] * 4, column(rows, "probability_1"))
    assert found["test"]["roc_auc"] is None
    alignns_model(read_config("ours/config.json")).load_state_dict(weights_in("ours/best_model.pt"))


@pytest.mark.parametrize("changes", [{}, {"energy_mult_natoms": False, "force_mult_natoms": True}])
def test_a_force_fields_report_from_extended_xyz(changes):
    from ase.calculators.lj import LennardJones
    from ase.io import write

    frames = compounds(12)
    for atoms in frames:
        atoms.calc = LennardJones(sigma=0.7)
        atoms.get_stress()
    write("frames.extxyz", frames)
    write_config(DGL_FORCE_FIELD | changes, epochs=1, neighbor_strategy="radius_graph")
    assert "force" in train("frames.extxyz", "--target_key", "energy").stdout.splitlines()[0]
    energies = [atoms.get_potential_energy() for atoms in frames]
    np.testing.assert_allclose(column(read_rows("ours/predictions.csv"), "target"), energies, atol=1e-7)
    calculator, found = Predictor("ours").calculator(), read_json("ours/metrics.json")["train"]
    forces = np.concatenate([calculator.get_forces(atoms) - atoms.get_forces() for atoms in frames[:8]])
    assert (found["force_mae"], found["force_rmse"]) == pytest.approx(
        (abs(forces).mean(), (forces**2).mean() ** 0.5), rel=1e-4
    )
    stresses = [calculator.get_stress(atoms) - atoms.get_stress() for atoms in frames[:8]]
    components = np.array(stresses)[:, [0, 1, 2, 3, 3, 4, 4, 5, 5]]
    assert found["stress_mae"] == pytest.approx(160.21766 * abs(components).mean(), rel=1e-3)


@pytest.mark.parametrize("reader", ["lazygraph", "alignn"])
def test_a_column_or_an_earlier_run_chooses_the_sets(reader):
    folder = write_folder("data", "poscar")
    write_config(epochs=1)
    table = *write_table(gap=range(12), part=PARTS), "--reader", reader
    train(folder, *table, "--split", "part")
    assert sets_in() == [
        [NAMES[row] for row in rows] for rows in ([1, 2, 4, 7, 8, 10], [3, 5, 9, 11], [0, 6])
    ]
    train(folder, *table, "--split", "ours/ids_train_val_test.json", output="again")
    assert read_json("again/history_val.json") == read_json("ours/history_val.json")
    stray = write_table(gap=range(12), part=[*PARTS[:-1], "tset"])
    assert (
        "crystal-11.poscar has the part 'tset'" in train(folder, *stray, "--split", "part", fails=True).stderr
    )
    Path("other.json").write_text(json.dumps({"id_train": NAMES, "id_val": [7], "id_test": []}))
    assert "lists '7', but no structure" in train(folder, "--split", "other.json", fails=True).stderr


def test_each_structure_is_tested_in_one_fold():
    folder = write_folder("data", "poscar")
    write_config(epochs=1, keep_data_order=False)
    for fold in range(3):
        train(folder, "--folds", 3, "--fold", fold, output=f"fold{fold}")
        assert list(map(len, sets := sets_in(f"fold{fold}"))) == [6, 2, 4]
        assert sorted(name for ids in sets for name in ids) == sorted(NAMES)
    assert sorted(name for fold in range(3) for name in sets_in(f"fold{fold}")[2]) == sorted(NAMES)


def test_all_of_the_validation_set_counts_and_the_test_set_may_be_empty():
    write_config(PROPERTY_MODEL | {"use_penalty": False}, epochs=1, n_val=3, n_test=0)
    train(write_folder("data", "poscar"))
    found = read_json("ours/metrics.json")
    assert read_json("ours/history_val.json")[0][0] == pytest.approx(found["val"]["mae"], rel=1e-5)
    assert found["test"] == {"count": 0, "mae": None, "baseline_mae": None, "rmse": None, "r2": None}


def test_budgeted_batches_hold_each_structure_once():
    folder = write_folder("data", "poscar")
    write_config(epochs=1)
    train(folder, "--max_triplets", 6000)
    structures = Predictor("ours").load(folder)
    sizes = dict(
        zip(structures.ids, Collate.from_config("ours").count(structures).num_triplets.tolist(), strict=True)
    )
    batches = [batch["ids"] for batch in read_json("ours/Train_results.json")]
    assert sorted(name for ids in batches for name in ids) == NAMES[:8]
    assert all(sum(map(sizes.get, ids)) <= 6000 for ids in batches)
    assert max(map(len, batches)) > 2


@pytest.mark.parametrize("model", [PROPERTY_MODEL, FORCE_FIELD])
def test_bfloat16_and_fusing_change_the_losses_by_their_rounding(model):
    folder, losses = write_compounds(), []
    for use_amp, flag in ((False, "--no-fuse"), (False, "--fuse"), (True, "--fuse")):
        write_config(model, epochs=2, use_amp=use_amp, learning_rate=1e-3)
        train(folder, flag)
        losses.append(np.array(read_json("ours/history_train.json")))
    np.testing.assert_allclose(losses[1], losses[0], atol=1e-4)
    np.testing.assert_allclose(losses[2], losses[0], rtol=0.05)
    assert abs(losses[2] - losses[0]).max() > 1e-4
    assert weights_in("ours/best_model.pt")["fc.weight"].dtype == torch.float32


def test_missing_targets_are_masked_and_unused_labels_are_not_checked():
    folder, gaps, masses = write_folder("data", "poscar"), ["", 1, 2] * 4, [3, "n/a", 5, 6] * 3
    table = write_table(gap=gaps, mass=masses, whole=range(12), junk=[1, "", "oops", "inf", 2, 3] * 2)
    write_config(PROPERTY_MODEL | {"use_penalty": False}, epochs=1, n_train=7, scheduler="none")
    assert (
        "1 of 12 structures have no"
        in train(folder, *table, "--target_key", "gap", "--target_key", "mass").stderr
    )
    rows, found = read_rows("ours/predictions.csv"), read_json("ours/metrics.json")
    assert [row["target_0"] for row in rows[:3]] == ["", "1.0", "2.0"]
    errors = np.array([column(rows, f"prediction_{k}") - column(rows, f"target_{k}") for k in (0, 1)])
    assert found["train"]["mae"] == pytest.approx(np.nanmean(abs(errors[:, :7])), rel=1e-5)
    assert found["train"]["targets"]["mass"]["mae"] == pytest.approx(np.nanmean(abs(errors[1, :7])), rel=1e-5)
    scales = np.array(read_json("ours/lazygraph.json")["scaling"]["scale"])[:, None]
    assert read_json("ours/history_val.json")[0][0] == pytest.approx(
        np.nanmean(abs(errors[:, 7:9]) / scales) * scales.mean(), rel=1e-5
    )
    train(folder, *table, "--target_key", "whole")
    assert "row 2): gap is empty" in train(folder, *table, "--target_key", "gap", fails=True).stderr


def test_ids_stay_text_in_every_csv():
    folder = write_folder("data", "poscar")
    names = ['=a,"b"\xa0.poscar', *NAMES[1:11], "@c,d.poscar"]
    for old, new in zip(NAMES, names, strict=True):
        (folder / old).rename(folder / new)
    quoted = (name.replace('"', '""') for name in names)
    (folder / "id_prop.csv").write_text(
        "".join(f'"{name}",{len(name)}\n' for name in quoted), encoding="utf-8"
    )
    write_config(epochs=1)
    train(folder)
    assert read_rows("ours/predictions.csv")[0]["id"] == f"'{names[0]}"
    assert read_rows("ours/prediction_results_test_set.csv")[-1]["id"] == f"'{names[-1]}"


@pytest.mark.parametrize(
    ("flags", "outputs"),
    [
        (["--target_key", "a", "--target_key", "b", "--target_key", "c"], 3),
        (["--target_key", "a", "--classification_threshold", 5], 2),
        (["--target_key", "a"], 1),
    ],
)
def test_a_force_field_is_fine_tuned_with_another_head(flags, outputs):
    write_config(DGL_FORCE_FIELD, epochs=1)
    train(write_compounds(), output="first")
    shutil.rmtree("data")
    write_config(DGL_FORCE_FIELD | {"gradwise_weight": 0}, epochs=1, weight_decay=0.1)
    flags = *flags, *write_table(a=range(12), b=range(12), c=[1] * 12), "--restart_model_path", "first"
    said = train(write_folder("data", "poscar"), *flags, "--freeze").stderr
    assert ("head (fc) is replaced" in said) == (outputs > 1)
    before, after = weights_in("first/best_model.pt"), weights_in("ours/best_model.pt")
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["fc.weight", "fc.bias"]
    assert len(after["fc.weight"]) == outputs
    alignns_model(read_config("ours/config.json")).load_state_dict(after)
    assert len(predict("ours", "data")) == 12


def test_without_a_config_it_trains_the_restarted_model():
    folder = write_folder("data", "poscar")
    write_config(epochs=1, max_neighbors=8)
    train(folder, output="first")
    run("train", "--root_dir", folder, "--output_dir", "ours", "--epochs", 1, "--restart_model_path", "first")
    first, second = read_json("first/config.json"), read_json("ours/config.json")
    assert (second["model"], second["max_neighbors"], second["batch_size"]) == (first["model"], 8, 1)


def test_a_diverging_run_stops():
    write_config(learning_rate=1e30, optimizer="sgd")
    assert "not finite in epoch 1" in train(write_folder("data", "poscar"), fails=True).stderr


def test_the_record_says_how_a_store_was_read():
    folder = write_folder("data", "poscar")
    write_config(epochs=1)
    run("pack", folder, "whole", "--no-primitive")
    run("pack", "whole", "copy")
    run("pack", folder, "reduced", "--tolerance", 0.01, "--extensive", "")
    lazygraph.load(folder, primitive=False)[::-1].save("saved")
    for store in ("whole", "copy", "saved"):
        assert "Warning" not in train(store).stderr
        assert read_json("ours/lazygraph.json")["reading"] == {"reader": "lazygraph", "primitive": False}
    assert "holds primitive cells" in run("predict", "ours", "reduced", fails=True).stderr
    assert "cannot honour --no-primitive" in train("reduced", "--no-primitive", fails=True).stderr
    train("reduced")
    assert read_json("ours/lazygraph.json")["reading"] == {
        "reader": "lazygraph",
        "primitive": True,
        "tolerance": 0.01,
    }
    assert predict("ours", "whole") == predict("ours", "reduced") == predict("ours", folder)

    manifest = read_json("whole/manifest.json")
    del manifest["reading"]
    Path("whole/manifest.json").write_text(json.dumps(manifest))
    for flag in ("--primitive", "--no-primitive"):
        assert ("reduced to primitive cells" in train("whole", flag).stderr) == (flag == "--primitive")
        assert read_json("ours/lazygraph.json")["reading"]["primitive"] == (flag == "--primitive")


def test_a_new_run_gives_a_crystal_one_prediction_in_any_format():
    folder, as_cif = write_folder("data", "poscar"), write_folder("cifs", "cif")
    write_config(epochs=1)
    train(folder, "--tie_tolerance", 0, output="exact")
    train(folder)
    assert abs(values_of(predict("exact", folder)) - values_of(predict("exact", as_cif))).max() > 1e-3
    np.testing.assert_allclose(
        values_of(predict("ours", folder)), values_of(predict("ours", as_cif)), atol=1e-5
    )
    structures = lazygraph.load(folder, extensive=())
    for name, tolerance in (("ours", 1e-4), ("exact", 0)):
        found, expected = Collate.from_config(name), Collate(tie_tolerance=tolerance)
        assert torch.equal(found.count(structures).num_edges, expected.count(structures).num_edges)
    assert repr(Collate.from_config("ours/config.json")) == repr(Collate.from_config("ours"))


@pytest.mark.parametrize(("flags", "is_asked"), [((), True), (("--primitive",), False)])
def test_only_an_undecided_target_is_asked_about(flags, is_asked):
    write_config()
    said = train(write_folder("data", "poscar"), "--epochs", 1, *flags).stderr
    assert "reduced to primitive cells" in said
    assert ("pass --extensive target" in said) == is_asked
