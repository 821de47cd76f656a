"""`lazygraph train`, `predict` and `bench` on either GPU and on both, against their results on the CPU.

The inputs are stores, which need no other package. Triton's interpreter takes milliseconds for each edge,
so only the tests that are about the fused convolution use it.
"""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from lazygraph import load
from lazygraph.alignn import Predictor
from lazygraph.common.tf32 import has_tf32, tf32_products
from lazygraph.engine import dispatch, selfcheck
from tests.adapters.inputs import made_up_crystals
from tests.alignn.commands import predict, read_json, read_rows, run, values_of
from tests.emulation import is_stand_in
from tests.native import ROOT
from tests.shared import shared_path

SIZES = {"alignn_layers": 1, "gcn_layers": 1, "hidden_features": 16, "embedding_features": 8}
MODEL = {"name": "alignn_atomwise", "atom_input_features": 92, **SIZES}
PROPERTY_MODEL = MODEL | {"calculate_gradient": False, "gradwise_weight": 0.0, "energy_mult_natoms": False}
FORCE_FIELD = MODEL | {"gradwise_weight": 1.0, "stresswise_weight": 0.05, "energy_mult_natoms": True}
OUR_FORCE_FIELD = {"name": "lazygraph", **SIZES}
OUR_PROPERTY_MODEL = OUR_FORCE_FIELD | {"calculate_gradient": False}
MODELS = [PROPERTY_MODEL, FORCE_FIELD, OUR_FORCE_FIELD, OUR_PROPERTY_MODEL]
NAMES = ["property", "forces", "our forces", "our property"]
# Adam would turn the rounding of a gradient near zero into a whole step.
CONFIG = {"epochs": 2, "batch_size": 2, "n_train": 4, "n_val": 1, "n_test": 1, "optimizer": "sgd"}
CONFIG |= {"max_neighbors": 4, "learning_rate": 0.01, "lr_total_epochs": 2, "random_seed": 1}


@pytest.fixture(autouse=True)
def in_a_folder_with_a_store(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    crystals = made_up_crystals((2, 1, 3, 2, 2, 1))
    crystals.replace(atom_properties={"forces": crystals.atom_properties["forces"]}).save("data")
    write_config()


def write_config(model=PROPERTY_MODEL, **options):
    Path("config.json").write_text(json.dumps(CONFIG | {"model": model} | options))


def arguments(output, source="data", target="energy"):
    return [
        "train",
        "--root_dir",
        source,
        "--target_key",
        target,
        "--config_name",
        "config.json",
        "--output_dir",
        output,
    ]


def train(output, device, *flags, **data):
    return run(*arguments(output, **data), "--device", device, "--no-tf32", *flags)


def predictions(folder):
    return np.array([float(row["prediction"]) for row in read_rows(folder, "predictions.csv")])


def assert_same_run(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(predictions(found), predictions(expected), rtol=0, atol=tolerance)
    for name in ("history_train.json", "history_val.json"):
        np.testing.assert_allclose(read_json(found, name), read_json(expected, name), rtol=0, atol=tolerance)


def test_real_crystals_train_on_the_kernels_as_on_the_cpu(gpu):
    crystals = load(shared_path("data/crystals.extxyz.gz"), primitive=False, workers=1)
    crystals[crystals.num_atoms <= 4][:12].save("real")
    write_config(n_train=8, n_val=2, n_test=2, max_neighbors=12)
    data = {"source": "real", "target": "formation_energy_per_atom"}
    train("expected", "cpu", **data)
    assert "Search: CUDA. Line graph: Triton." in train("found", gpu, "--no-fuse", **data).stderr
    assert_same_run("found", "expected")
    assert np.ptp(predictions("found")) > 0.01


@pytest.mark.parametrize("model", MODELS[:3], ids=NAMES[:3])
def test_a_fused_model_trains_and_predicts_as_on_the_cpu(each_gpu, model):
    write_config(model, epochs=1, n_train=2, max_neighbors=2, cutoff=2.6)
    train("expected", "cpu")
    path = "Search: CUDA. Line graph: Triton. Convolution: Triton."
    assert train("found", each_gpu).stderr.count(path) == 1
    assert_same_run("found", "expected")
    metrics, expected = (read_json(name, "metrics.json")["train"] for name in ("found", "expected"))
    assert ("stress_mae" in metrics) == (model in (FORCE_FIELD, OUR_FORCE_FIELD))
    assert metrics == pytest.approx(expected, rel=1e-3, abs=1e-4)
    torch.cuda.set_device(0)
    assert (
        run("predict", "found", "data", "--device", each_gpu, "--output", "gpu.csv").stderr.count(path) == 1
    )
    on_cpu = values_of(predict("expected", "data", "--device", "cpu"))
    np.testing.assert_allclose(values_of(read_rows("gpu.csv")), on_cpu, rtol=0, atol=1e-4)


def test_the_calculator_gives_the_forces_of_the_cpu(each_gpu):
    pytest.importorskip("ase")
    write_config(FORCE_FIELD, epochs=1)
    train("run", "cpu")
    results = []
    for device in (each_gpu, "cpu"):
        atoms = load("data")[2].to_ase()[0]
        atoms.calc = Predictor("run", device=device, fuse=False).calculator()
        results.append([atoms.get_potential_energy(), *atoms.get_forces().ravel(), *atoms.get_stress()])
    np.testing.assert_allclose(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize("fuse", ["--fuse", "--no-fuse"])
def test_amp_stays_near_the_cpus_float32(each_gpu, fuse):
    write_config(epochs=1, n_train=2, max_neighbors=2)
    train("expected", "cpu")
    write_config(epochs=1, n_train=2, max_neighbors=2, use_amp=True)
    train("found", each_gpu, fuse)
    assert_same_run("found", "expected", tolerance=0.05)  # bfloat16 keeps between two and three digits
    assert read_json("found/history_train.json") != pytest.approx(
        np.array(read_json("expected/history_train.json")), abs=1e-6
    )


@pytest.mark.parametrize("first", ["cpu", "cuda:0"])
def test_a_run_resumes_on_another_device(each_gpu, first):
    train("expected", "cpu")
    train("found", first, "--no-fuse", "--epochs", 1)
    assert "Resuming after epoch 1" in train("found", each_gpu, "--no-fuse", "--resume").stderr
    assert_same_run("found", "expected")
    assert all(values.is_cpu for values in torch.load("found/best_model.pt", weights_only=True).values())


def test_tf32_stays_near_the_cpus_float32(gpu):
    train("expected", "cpu")
    said = run(*arguments("found"), "--device", gpu, "--no-fuse").stderr
    assert ("Products: TF32" in said) == has_tf32(gpu)
    assert_same_run("found", "expected", tolerance=0.01)


def products_in_tf32(operations):
    return {each.allows_tf32 for each in operations if each.name in ("aten::mm", "aten::addmm", "aten::bmm")}


@pytest.mark.parametrize(
    ("model", "flag", "expected"),
    [
        (PROPERTY_MODEL, "--tf32", {True, False}),
        (PROPERTY_MODEL, "--no-tf32", {False}),
        (FORCE_FIELD, "--tf32", {False}),
    ],
)
def test_only_the_training_of_a_property_uses_tf32(stand_in, gpu, model, flag, expected):
    write_config(model, epochs=1)
    with tf32_products(True):  # as a program may have set it
        with stand_in.record() as training:
            run(*arguments("run"), "--device", gpu, "--no-fuse", flag)
        with stand_in.record() as predicting:
            Predictor("run", device=gpu, fuse=False)(load("data"))
    assert products_in_tf32(training) == expected
    assert products_in_tf32(predicting) == {False}
    # The loader builds on a thread of its own, while the loop has TF32 on.
    building = {each.thread for each in training if each.name == "driver::write_edges"} - {"MainThread"}
    assert building
    assert not products_in_tf32(each for each in training if each.thread in building)


@pytest.mark.parametrize("model", MODELS, ids=NAMES)
def test_a_step_keeps_no_pinned_memory_and_only_its_build_waits(stand_in, gpu, model, monkeypatch):
    made_up_crystals((2,) * 12).save("more")
    write_config(model, epochs=1, n_train=10)
    moments, step = [], torch.optim.SGD.step

    def note_and_step(optimizer):
        gc.collect()
        moments.append((len(operations), stand_in.library.count_pinned_blocks()))
        return step(optimizer)

    monkeypatch.setattr(torch.optim.SGD, "step", note_and_step)
    with stand_in.record() as operations:
        train("run", gpu, "--no-fuse", source="more")
    (first, pinned_first), *_, (last, pinned_last) = moments
    assert len(moments) == 5
    assert pinned_last <= pinned_first
    assert [
        each.waits_at for each in operations[first:last] if each.waits_at and each.thread == "MainThread"
    ] == []


def count_builds(operations):
    return sum(operation.name == "driver::write_edges" for operation in operations)


def test_prediction_keeps_to_its_budget_and_to_the_free_memory(stand_in, gpu, monkeypatch):
    train("run", gpu, "--no-fuse", "--epochs", 1)  # The first build runs the self-check.
    with stand_in.record() as whole:
        train("run", gpu, "--no-fuse", "--epochs", 1, "--max_triplets", 100_000)
    with stand_in.record() as single:
        train("run", gpu, "--no-fuse", "--epochs", 1, "--max_triplets", 1)
    # Four structures train, one validates, and the report takes all six.
    assert count_builds(single) == 4 + 1 + 6
    assert count_builds(whole) == 1 + 1 + 3

    def batches(*flags):
        with stand_in.record() as operations:
            predict("run", "data", "--device", gpu, "--no-fuse", *flags)
        return count_builds(operations)

    assert (batches(), batches("--max_triplets", 1)) == (1, 6)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**10, 2**33))
    assert batches() == 6


@pytest.fixture
def first_build():
    caches = dispatch.cuda_problem, dispatch.engine_for
    for remembered in caches:
        remembered.cache_clear()
    yield
    for remembered in caches:
        remembered.cache_clear()


def test_a_failed_self_check_is_said_before_the_first_epoch(gpu, first_build, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA: the driver is too old")

    train("expected", "cpu")
    monkeypatch.setattr(selfcheck, "check_search", fail)
    said = train("found", gpu, "--no-fuse").output
    assert said.index("Search: C++") < said.index("Epoch 1/2") > said.index("the driver is too old")
    assert_same_run("found", "expected")


def test_bench_counts_the_edges_of_the_cpu(each_gpu):
    found, expected = (
        json.loads(run("bench", "data", "--nearest", 4, "--seconds", 0, "--device", device, "--json").stdout)
        for device in (each_gpu, "cpu")
    )
    assert found["machine"]["device"] == str(each_gpu)
    [ours], [theirs] = found["results"], expected["results"]
    assert (ours["search"], ours["line_graph"]) == ("CUDA", "Triton")
    assert ours["cache_bytes"] == theirs["cache_bytes"]
    for name in ("edges_per_second", "triplets_per_second"):
        counts = [
            each[name] / each["structures_per_second"] for each in (ours["throughput"], theirs["throughput"])
        ]
        assert counts[0] == pytest.approx(counts[1])
    assert ours["throughput"]["peak_memory_bytes"] > 0


# Two ranks


@pytest.fixture
def two_gpus(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


def train_on_two_gpus(output, launcher=(), before=""):
    """Run the command in a process of its own. Each rank runs the code `before`."""
    stand_in = "import tests.emulation.stand_in" if is_stand_in() else ""
    main = "if __name__ == '__main__':\n    from lazygraph.cli import app\n    app()"
    Path("command.py").write_text(f"{stand_in}\n{before}\n{main}\n")
    command = [sys.executable, *launcher, "command.py", *arguments(output), "--no-tf32", "--no-fuse"]
    gpus = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2])
    variables = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": gpus}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, env=variables, text=True, timeout=300, **pipes)


def test_two_ranks_each_take_half_of_a_batch(two_gpus):
    train("expected", "cpu", "--batch_size", 4)
    result = train_on_two_gpus("found")
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Search: CUDA.") == result.stdout.count("Epoch 2/2") == 1
    assert read_json("found/lazygraph.json")["world_size"] == 2
    assert_same_run("found", "expected")


def test_two_ranks_resume_with_step_counts_of_their_own(two_gpus):
    write_config(optimizer="adamw", epochs=1, resume_checkpoint=True)
    train("run", "cpu")
    write_config(optimizer="adamw", resume_checkpoint=True)
    result = train_on_two_gpus("run")
    assert "Resuming after epoch 1" in result.stdout
    state = torch.load("run/current_state.pt", weights_only=True)["optimizer"]["state"]
    # Four structures took two steps on one rank, and then one step on two.
    assert {int(each["step"]) for each in state.values()} == {3}


FAIL_ON_SECOND_GPU = """
import pathlib, time, torch
step = torch.optim.SGD.step
def fail(optimizer):
    if torch.cuda.current_device() == 1:
        pathlib.Path("failed").touch()
        raise {error}
    return step(optimizer)
torch.optim.SGD.step = fail
"""


@pytest.mark.parametrize(
    ("error", "last_line"),
    [("OSError('The disk is gone.')", "Error on rank 1: The disk is gone."), ("KeyError(7)", "KeyError: 7")],
)
def test_a_rank_that_raises_ends_the_job_and_has_the_last_word(two_gpus, error, last_line):
    result = train_on_two_gpus("run", before=FAIL_ON_SECOND_GPU.format(error=error))
    # The other rank waits in NCCL, whose own limit is ten minutes.
    assert time.time() - Path("failed").stat().st_mtime < 30
    assert result.returncode == 1
    assert result.stdout.splitlines()[-1] == last_line, result.stdout
    assert "ProcessRaisedException" not in result.stdout


def test_torchrun_ends_its_summary_with_the_message_of_the_rank_that_raised(two_gpus):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"
    result = train_on_two_gpus(
        "run", torchrun, FAIL_ON_SECOND_GPU.format(error="OSError('The disk is gone.')")
    )
    assert result.returncode == 1
    assert "Error on rank 1: The disk is gone." in result.stdout
    words = [line for line in result.stdout.splitlines() if line.strip(" =")]
    assert words[-1].endswith("The disk is gone."), result.stdout
