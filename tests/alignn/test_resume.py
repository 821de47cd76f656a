"""Runs that are stopped, resumed, repeated in one folder, or shared among ranks."""

import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.alignn.commands import (
    FORCE_FIELD,
    MARKS,
    PROPERTY_MODEL,
    finish,
    read_json,
    run,
    start,
    train,
    train_quickly,
    training,
    weights_in,
    write_compounds,
    write_config,
    write_folder,
    write_metal_frames,
    write_salts,
)

pytestmark = [*MARKS, pytest.mark.slow]

KILL = """
import os, pathlib
replace, done = pathlib.Path.replace, []
def dying(path, target):
    done.append(target.name)
    if done.count("current_state.pt") == 2:
        os.kill(os.getpid(), 9)
    return replace(path, target)
pathlib.Path.replace = dying
"""


def contents(folder):
    return {
        path.name: path.read_bytes()
        for path in Path(folder).iterdir()
        if path.is_file() and path.suffix != ".lock"
    }


def assert_same_run(found, expected):
    first, second = contents(found), contents(expected)
    assert first.keys() == second.keys()
    for name in first.keys() - {"config.json", "current_state.pt"}:
        if name.endswith(".pt"):
            torch.testing.assert_close(weights_in(found, name), weights_in(expected, name), atol=0, rtol=0)
        else:
            assert first[name] == second[name], name


def test_a_run_that_is_killed_and_resumed_equals_an_unbroken_one():
    folder = write_folder("data", "poscar")
    write_config(epochs=4, num_workers=2)
    train(folder, output="whole")
    finish(start(*training(folder), "--resume", before=KILL), status=-9)
    assert weights_in("ours/current_state.pt")["epoch"] == 1
    assert len(read_json("ours/history_val.json")) == 2
    assert "Resuming after epoch 1" in train(folder, "--resume").stderr
    assert_same_run("ours", "whole")
    before = contents("ours")
    assert "has finished" in run("train", "--root_dir", folder, "--output_dir", "ours", "--resume").stderr
    assert contents("ours") == before


@pytest.mark.parametrize(
    ("name", "count", "flags"),
    [
        ("best_model.pt", 1, []),
        ("history_val.json", 3, ["--max_triplets", 9000]),
        ("metrics.json", 1, []),
        ("current_state.pt", 2, ["--restart_model_path", "first", "--freeze"]),
    ],
)
def test_it_resumes_wherever_it_was_stopped(monkeypatch, name, count, flags):
    folder, replace, done = write_compounds(), Path.replace, []
    write_config(FORCE_FIELD, neighbor_strategy="radius_graph", resume_checkpoint=True)
    if "first" in flags:
        train(folder, "--epochs", 1, output="first")
    train(folder, *flags, output="whole")

    def failing(path, target):
        done.append(target.name)
        if done.count(name) == count:
            raise OSError("No space left on device")
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        assert "No space left" in train(folder, *flags, fails=True).stderr
    train(folder, *flags)
    assert_same_run("ours", "whole")


def test_a_run_without_a_seed_keeps_its_order_and_can_be_done_in_parts():
    folder = write_folder("data", "poscar")
    write_config(random_seed=None, lr_total_epochs=3)
    train(folder, "--epochs", 1)
    shutil.copytree("ours", "whole")
    train(folder, "--resume", output="whole")
    train(folder, "--resume", "--epochs", 2)
    assert "Warning" not in train(folder, "--resume").stderr
    assert_same_run("ours", "whole")


def test_a_run_of_the_release_resumes(monkeypatch):
    # The batches that the release drew for the last epoch.
    monkeypatch.setattr(
        "lazygraph.alignn.train.loop.BatchOrder.training", lambda *_: [[4, 6], [5, 3], [7, 1], [2, 0]]
    )
    fixture = Path(__file__).parents[1] / "fixtures" / "run_f979418"
    shutil.copytree(fixture / "run", "ours")
    write_config(lr_total_epochs=3)
    train(write_folder("data", "poscar"), "--resume")
    np.testing.assert_allclose(
        read_json("ours/history_val.json"), read_json(fixture, "expected.json")["history_val"], atol=1e-4
    )
    assert read_json("ours/lazygraph.json")["graph"]["tie_tolerance"] == 0


def test_the_order_of_the_saved_checksums_does_not_matter():
    """Earlier releases ordered them by the names that ALIGNN gives the labels."""
    write_config(FORCE_FIELD, epochs=1, lr_total_epochs=2)
    train(write_compounds())
    state = weights_in("ours/current_state.pt")
    state["identity"]["the structures or their labels"].reverse()
    torch.save(state, "ours/current_state.pt")
    assert "Resuming after epoch 1" in train("data", "--resume", "--epochs", 2).stderr


def test_another_run_does_not_resume():
    folder = write_folder("data", "poscar")
    write_config(epochs=1)
    train(folder)
    before = contents("ours")
    assert "differs in batch_size" in train(folder, "--resume", "--batch_size", 4, fails=True).stderr
    assert (
        "differs in the choice of the sets"
        in train(folder, "--resume", "--folds", 3, "--fold", 0, fails=True).stderr
    )
    table = (folder / "id_prop.csv").read_text()
    (folder / "id_prop.csv").write_text(table.replace("poscar,", "poscar,1", 1))
    assert "their labels" in train(folder, "--resume", fails=True).stderr
    (folder / "id_prop.csv").write_text(table)
    crystal = (folder / "crystal-1.poscar").read_text()
    (folder / "crystal-1.poscar").write_text(crystal.replace("1.00", "1.01", 1))
    assert "the structures" in train(folder, "--resume", fails=True).stderr
    assert contents("ours") == before
    (folder / "crystal-1.poscar").write_text(crystal)
    assert "jumps to one of 2" in train(folder, "--resume", "--epochs", 2).stderr
    assert len(read_json("ours/history_train.json")) == 2


def test_a_new_run_moves_only_the_old_one_aside(monkeypatch):
    monkeypatch.chdir(write_folder("data", "poscar"))
    write_config(epochs=2)
    Path("notes.json").write_text("{}")
    mine = contents(".")
    run("train", "--config_name", "config.json")
    assert contents("old_run_1") == {"config.json": mine.pop("config.json")}
    first = contents(".")
    flags = "--restart_model_path", "best_model.pt", "--split", "ids_train_val_test.json", "--epochs", 1
    assert "kept in old_run_2" in run("train", "--config_name", "config.json", *flags).stderr
    assert contents("old_run_2") | mine == first
    assert contents("old_run_2").keys().isdisjoint(mine)
    assert mine.items() <= contents(".").items()
    assert len(read_json("history_train.json")) == 1


def free_port():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        return str(server.getsockname()[1])


COUNT_WRITES = """
import os, pathlib
replace = pathlib.Path.replace
def only_on_the_first(path, target):
    assert os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == "0"
    return replace(path, target)
pathlib.Path.replace = only_on_the_first
"""


@pytest.mark.parametrize("launcher", ["torchrun", "srun"])
def test_two_ranks_each_take_half_of_a_batch(launcher):
    folder = write_folder("data", "poscar")
    write_config(PROPERTY_MODEL | {"use_penalty": False}, n_val=3, n_test=1, optimizer="sgd")
    train(folder, "--batch_size", 4, output="one")
    if launcher == "torchrun":
        flags = "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"
        output = finish(start(*training(folder), before=COUNT_WRITES, launcher=flags))
    else:
        slurm = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": free_port()}
        tasks = [start(*training(folder), before=COUNT_WRITES, SLURM_PROCID=rank, **slurm) for rank in "01"]
        output = "".join(map(finish, tasks))
    assert output.count("Epoch 3/3") == output.count("Read 12 structures") == 1
    assert [read_json(name, "lazygraph.json")["world_size"] for name in ("one", "ours")] == [1, 2]
    for name in ("history_train.json", "history_val.json"):
        np.testing.assert_allclose(read_json("ours", name), read_json("one", name), atol=1e-5)
    torch.testing.assert_close(weights_in("ours/last_model.pt"), weights_in("one/last_model.pt"))
    halves, wholes = (
        [batch["ids"] for batch in read_json(name, "Train_results.json")] for name in ("ours", "one")
    )
    assert halves == [ids[:2] for ids in wholes]


def test_two_ranks_train_a_force_field_in_budgeted_batches_and_resume():
    folder = write_compounds()
    write_config(FORCE_FIELD, neighbor_strategy="radius_graph", n_val=1, lr_total_epochs=2)
    for output, epochs in (("whole", 2), ("ours", 1), ("ours", 2)):
        flags = "-m", "torch.distributed.run", "--nproc_per_node=2", f"--master_port={free_port()}"
        finish(
            start(
                *training(folder, output),
                "--resume",
                "--epochs",
                epochs,
                "--max_triplets",
                3000,
                launcher=flags,
            )
        )
    assert_same_run("ours", "whole")


def test_a_run_whose_cutoff_of_angles_was_lowered_resumes():
    write_metal_frames("frames.extxyz", 10)
    settings = {"cutoff": 3.0, "three_body_cutoff": 3.5, "lr_total_epochs": 2}
    train_quickly("frames.extxyz", **settings)
    assert "Resuming after" in train_quickly("frames.extxyz", "--resume", "--epochs", 2, **settings).stderr


def test_a_run_that_stopped_early_has_finished():
    settings = {"epochs": 9, "learning_rate": 0, "n_early_stopping": 1}
    train_quickly(write_salts(12), **settings)
    assert "Nothing is changed" in train_quickly("salts", "--resume", **settings).stderr
    train_quickly("salts", "--resume", **settings | {"n_early_stopping": 2})
    assert len(read_json("ours/history_val.json")) == 3
