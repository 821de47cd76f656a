"""`lazygraph predict`, beside ALIGNN's models on one structure at a time."""

import csv
import gzip
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

import lazygraph
from lazygraph.alignn.checkpoint import Checkpoint
from lazygraph.alignn.train.set_record import read_set_record
from tests.alignn import reference
from tests.alignn.commands import (
    DGL_FORCE_FIELD,
    E_FORCE_FIELD,
    FORCE_FIELD,
    MARKS,
    PROPERTY_MODEL,
    SMALL_MODEL,
    alignns_predictions,
    alignns_results,
    compounds,
    finish,
    predict,
    read_json,
    read_rows,
    read_with_jarvis,
    run,
    start,
    train,
    untrained_folder,
    values_of,
    write_config,
    write_folder,
)
from tests.alignn.reference import TINY_MODEL

pytestmark = MARKS

TIES = {"tie_tolerance": 1e-4}


@pytest.mark.parametrize("name", ["ealignn_atomwise", "alignn_atomwise_pure_smooth"])
def test_predict_repeats_the_trainers_test_results_for_the_other_force_fields(name):
    folder = reference.shared_path("data/alignn_sample_ff")
    write_config(SMALL_MODEL | {"name": name}, epochs=1, neighbor_strategy="radius_graph", cutoff=3.2)
    train(folder)
    assert not read_json("ours/config.json")["model"]["energy_mult_natoms"], (
        "forces would be multiplied twice"
    )
    tested = read_set_record(Path("ours/best_model.pt")).sets["test"]  # The sample's ids repeat.
    expected = [np.ravel(result["pred_out"]) for result in read_json("ours/Test_results.json")]
    np.testing.assert_allclose(values_of(predict("ours", folder))[tested], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (PROPERTY_MODEL, {}),
        (PROPERTY_MODEL | {"use_cutoff_function": True}, {}),
        (PROPERTY_MODEL | {"energy_mult_natoms": True, "output_features": 2}, {}),
        (
            SMALL_MODEL | {"name": "alignn_atomwise_pure_smooth", "output_features": 2, "gradwise_weight": 0},
            {},
        ),
        (FORCE_FIELD, {"neighbor_strategy": "pure_torch", "max_neighbors": None}),
    ],
)
def test_a_molecules_short_bonds_do_not_change_the_predictions_for_its_batch(model, options):
    from ase.build import molecule
    from jarvis.core.atoms import Atoms

    Path("data").mkdir()
    names = ["C2H6", "CH3CH2OCH3", "H2", "H2O", "isobutane"]
    for name in names:
        atoms = molecule(name)
        atoms.rattle(0.01)
        atoms.write(f"data/{name}.xyz", format="xyz")
    options = {"neighbor_strategy": "radius_graph"} | options
    rows = predict(untrained_folder(model, **options), "data")
    molecules = [Atoms.from_xyz(f"data/{row['id']}", box_size=500) for row in rows]
    np.testing.assert_allclose(values_of(rows), alignns_predictions("model", molecules), atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        FORCE_FIELD,
        FORCE_FIELD | {"stresswise_weight": 0, "energy_mult_natoms": False},
        DGL_FORCE_FIELD,
        DGL_FORCE_FIELD | {"force_mult_natoms": True},
        DGL_FORCE_FIELD | {"use_cutoff_function": True},
        E_FORCE_FIELD | {"stresswise_weight": 0.1, "remove_torque": False},
        SMALL_MODEL | {"name": "alignn_atomwise_pure_smooth", "energy_mult_natoms": False},
    ],
)
def test_forces_and_stresses_are_those_of_each_structure_alone(model):
    from ase.io import read, write
    from jarvis.core.atoms import ase_to_atoms

    frames = compounds()
    write("frames.extxyz", frames)
    folder = untrained_folder(model, neighbor_strategy="radius_graph")
    rows = predict(folder, "frames.extxyz", "--batch_size", 2, "--forces", "out.extxyz")
    assert list(rows[0]) == ["id", "prediction"]

    expected = alignns_results(folder, map(ase_to_atoms, frames))
    for found, given, row, result in zip(read("out.extxyz", ":"), frames, rows, expected, strict=True):
        assert found.info["id"] == row["id"] == given.info["id"]
        np.testing.assert_allclose(found.positions, given.positions, atol=1e-7)
        assert float(row["prediction"]) == pytest.approx(result["out"].item(), abs=1e-4)
        assert np.abs(result["grad"]).max() > 1e-4
        np.testing.assert_allclose(found.get_forces(), result["grad"].reshape(-1, 3), atol=1e-5, rtol=1e-3)
        if model.get("stresswise_weight"):
            stress = result["stresses"].reshape(3, 3)
            np.testing.assert_allclose(
                160.21766 * found.get_stress(voigt=False), (stress + stress.T) / 2, atol=1e-3, rtol=1e-3
            )
        else:
            assert "stress" not in found.calc.results


def test_only_a_force_field_offers_and_writes_forces():
    from ase.build import molecule
    from ase.io import read

    molecule("H2O").write("water.xyz", format="xyz")
    model = untrained_folder(FORCE_FIELD, neighbor_strategy="radius_graph")
    plain = run("predict", model, "water.xyz")
    assert "--forces" in plain.stderr
    assert run("predict", model, "water.xyz", "--forces", "out.xyz").stdout == plain.stdout
    assert read("out.xyz").get_forces().shape == (3, 3)
    assert "own file" in run("predict", model, "water.xyz", "--forces", "a", "-o", "a", fails=True).stderr
    shutil.rmtree(model)
    refusal = run("predict", untrained_folder(), "water.xyz", "--forces", "no.xyz", fails=True)
    assert "not trained on an energy and forces" in refusal.stderr


def test_a_cell_too_small_to_have_its_torque_removed_is_named():
    from ase.build import bulk

    bulk("Si").write("small.vasp")
    refusal = run("predict", untrained_folder(E_FORCE_FIELD), "small.vasp", "--forces", "out.xyz", fails=True)
    assert "small.vasp has fewer than three atoms" in refusal.stderr


def test_labels_are_never_needed():
    folder, model = write_folder("data", "poscar"), untrained_folder()
    expected = predict(model, folder)
    rows = [
        f"{row['id']},{label}"
        for row, label in zip(expected, ["1", "", "oops", "inf", "2", "3"] * 2, strict=True)
    ]
    (folder / "id_prop.csv").write_text("\n".join(["id,gap", *rows]))
    assert predict(model, folder) == expected


def test_the_reader_and_the_cells_can_be_chosen():
    from ase.build import bulk

    Path("salt").mkdir()
    bulk("NaCl", "rocksalt", 5.64).write("salt/a.vasp")
    bulk("NaCl", "rocksalt", 5.64, cubic=True).write("salt/b.vasp")
    model = untrained_folder()
    Path("model/lazygraph.json").write_text(
        json.dumps(
            {
                "reading": {"reader": "alignn"},
                "graph": Checkpoint.open(Path(model)).config.graph_options() | TIES,
            }
        )
    )
    as_given = values_of(predict(model, "salt"))
    assert as_given[0] != pytest.approx(as_given[1], abs=1e-3)
    np.testing.assert_allclose(
        values_of(predict(model, "salt", "--reader", "lazygraph")), as_given[[0, 0]], atol=1e-5
    )
    kept = predict(model, "salt", "--reader", "lazygraph", "--no-primitive")
    np.testing.assert_allclose(values_of(kept), as_given, atol=1e-5)


@pytest.mark.parametrize(
    ("source", "flag", "path"),
    [
        ("frames.extxyz", "--forces", "./frames.extxyz"),
        ("frames.extxyz", "--output", "link"),
        ("*.extxyz", "--embeddings", "frames.extxyz"),
        ("data", "--output", "data/id_prop.csv"),
        ("data", "--output", "data/crystal-1.poscar"),
        ("data", "--output", "model/best_model.pt"),
        ("store", "--output", "store/manifest.json"),
    ],
)
def test_no_input_is_overwritten(source, flag, path):
    from ase.io import write

    write("frames.extxyz", compounds())
    Path("link").symlink_to("frames.extxyz")
    run("pack", write_folder("data", "poscar"), "store")
    model, before = untrained_folder(FORCE_FIELD), Path(path).read_bytes()
    assert "which is an input" in run("predict", model, source, flag, path, fails=True).stderr
    assert Path(path).read_bytes() == before


def test_an_earlier_output_in_the_folder_is_no_input():
    folder, model = write_folder("data", "poscar"), untrained_folder()
    for _ in range(2):
        run("predict", model, folder, "-o", folder / "out.csv")
    assert read_rows("data/out.csv") == predict(model, folder)


@pytest.mark.slow
def test_a_killed_prediction_keeps_its_rows_and_the_earlier_output():
    folder, model = write_folder("data", "poscar"), untrained_folder()
    arguments = "predict", model, folder, "-o", "out.csv", "--batch_size", 5
    run(*arguments)
    whole = read_rows("out.csv")
    kill = """
import os
from lazygraph.alignn import inference
run_batch = inference.run_batch
inference.run_batch = lambda *call: os.kill(os.getpid(), 9) if len(call[1].ids) < 5 else run_batch(*call)
"""
    finish(start(*arguments, before=kill), status=-9)
    assert read_rows("out.csv") == whole
    assert read_rows("out.csv.partial") == whole[:10]


def test_a_run_of_the_release_predicts_what_it_did():
    fixture = Path(__file__).parents[1] / "fixtures" / "run_f979418"
    rows = predict(fixture / "run", write_folder("data", "poscar"))
    np.testing.assert_allclose(
        values_of(rows).ravel(), read_json(fixture, "expected.json")["predictions"], atol=1e-5
    )


def test_every_source_gives_the_same_predictions():
    from ase.io import write
    from jarvis.core.atoms import Atoms

    folder = write_folder("data", "poscar")
    model = untrained_folder(neighbor_strategy="radius_graph", cutoff=4.3217)
    rows = predict(model, folder)
    crystals = read_with_jarvis(folder, rows, "poscar")
    write("frames.xyz", [atoms.ase_converter() for atoms in crystals])
    Path("records.json").write_text(json.dumps([{"atoms": Atoms.to_dict(atoms)} for atoms in crystals]))
    run("pack", folder, "store", "--no-primitive")
    for source in (shutil.make_archive("archive", "zip", folder), "frames.xyz", "records.json", "store"):
        np.testing.assert_allclose(values_of(predict(model, source)), values_of(rows), atol=1e-4)
    Path("one.vasp.gz").write_bytes(gzip.compress((folder / rows[1]["id"]).read_bytes()))
    np.testing.assert_allclose(values_of(predict(model, "one.vasp.gz")), values_of(rows[1:2]), atol=1e-6)


def test_the_first_model_and_its_older_checkpoints():
    folder = write_folder("data", "poscar")
    model = untrained_folder({"name": "alignn", **TINY_MODEL})
    state = torch.load("model/best_model.pt", weights_only=True)
    optimizer = torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    older = schedule.state_dict() | {"anneal_func": schedule._annealing_cos, "other": Trap()}
    torch.save(
        {"model": state, "optimizer": optimizer.state_dict(), "lr_scheduler": older},
        "model/checkpoint_300.pt",
    )
    rows = predict("model/checkpoint_300.pt", folder)
    np.testing.assert_allclose(
        values_of(rows), values_of(predict(model, folder, "--batch_size", 1)), atol=1e-6
    )
    assert values_of(rows).std() > 1e-3
    assert not Path("sprung").exists()
    Path("model/best_model.pt").unlink()
    Path("model/checkpoint_99.pt").touch()
    assert predict(model, folder) == rows


def test_ids_stay_text():
    from ase.build import bulk

    Path("data").mkdir()
    for name in ("=1+1", "a,b", "no\xa0break", "red\x1b[31m", "é"):
        bulk("Cu").write(f"data/{name}.vasp")
    run("predict", untrained_folder(), "data", "--output", "out.csv")
    ids = [row[0] for row in csv.reader(io.StringIO(Path("out.csv").read_text(encoding="utf-8")))]
    assert ids == ["id", "'=1+1.vasp", "a,b.vasp", "no\xa0break.vasp", "red\\x1b[31m.vasp", "é.vasp"]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def test_weights_that_hold_code_are_refused():
    folder, model = write_folder("data", "poscar"), untrained_folder()
    torch.save({"weight": Trap()}, "model/best_model.pt")
    write_config()
    assert "holds more than weights" in run("predict", model, folder, fails=True).stderr
    assert "holds more than weights" in train(folder, "--restart_model_path", model, fails=True).stderr
    assert not Path("sprung").exists()


def test_a_file_that_jarvis_cannot_read_is_named_or_skipped():
    folder, model = write_folder("data", "poscar"), untrained_folder()
    (folder / "crystal-3.poscar").write_text("not a structure")
    message = run("predict", model, folder, fails=True).stderr
    assert "crystal-3.poscar" in message
    assert "--errors skip" in message
    assert len(predict(model, folder, "--errors", "skip")) == 11


def test_so_is_a_link_in_an_archive():
    link = tarfile.TarInfo("data/link.vasp")
    link.type, link.linkname = tarfile.SYMTYPE, "crystal-0.poscar"
    with tarfile.open("data.tar", "w") as archive:
        archive.add(write_folder("data", "poscar") / "crystal-0.poscar")
        archive.addfile(link)
    model = untrained_folder()
    assert "link.vasp: this member is a link" in run("predict", model, "data.tar", fails=True).stderr
    assert [row["id"] for row in predict(model, "data.tar", "--errors", "skip")] == ["crystal-0.poscar"]


@pytest.mark.parametrize("name", ["out.extxyz", "out.extxyz.gz", "out.extxyz.xz"])
def test_the_frames_read_back_with_their_ids(name):
    from ase.io import read

    ids = ["no\xa0break", 'a "b" c', "x=1", "back\\slash"]
    lazygraph.Structures.from_objects(compounds()).replace(ids=ids).save("store")
    run("predict", untrained_folder(FORCE_FIELD), "store", "--forces", name, "--batch_size", 3)
    assert [atoms.info["id"] for atoms in read(name, ":")] == ids
    assert list(lazygraph.load(name).ids) == ids
