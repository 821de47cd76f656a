"""The shipped examples, each with two real processes on gloo."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.data.helpers import labelled

ROOT = Path(__file__).resolve().parents[2]
COUNT, TRAINED = 107, 97  # both prime
BUDGET = 40_000
TORCHRUN = (
    "-m torch.distributed.run --nproc-per-node 2 "
    "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
)


@pytest.mark.parametrize(
    ("example", "launcher", "options"),
    [("ddp", TORCHRUN, "--workers 1"), ("lightning_training", "", "--devices 2")],
    ids=["ddp", "lightning"],
)
@pytest.mark.slow
def test_two_ranks_end_together_with_equal_weights(example, launcher, options, tmp_path):
    if example != "ddp":
        pytest.importorskip("lightning")
    structures = labelled(COUNT)
    structures.save(tmp_path / "store")
    environment = os.environ | {
        "EXAMPLE": example,
        "PYTHONPATH": os.pathsep.join([str(ROOT / "examples"), *filter(None, sys.path)]),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    script = str(Path(__file__).with_name("record_example.py"))
    arguments = f"store --epochs 2 --max-triplets {BUDGET} {options}".split()
    command = [sys.executable, *launcher.split(), script, *arguments]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr

    first, second = (torch.load(tmp_path / f"rank{rank}.pt", weights_only=True) for rank in range(2))
    assert first["last"] == second["last"] != first["first"]
    assert all(map(math.isfinite, first["last"]))
    assert len(first["trained"]) == len(second["trained"]) > 4
    assert max(triplets for _, triplets in first["trained"] + second["trained"]) <= BUDGET

    steps = len(first["trained"]) // 2
    epochs = [
        [
            name
            for rank in (first, second)
            for ids, _ in rank["trained"][start : start + steps]
            for name in ids
        ]
        for start in (0, steps)
    ]
    assert epochs[0] != epochs[1]
    assert len(epochs[0]) == len(epochs[1]) == TRAINED
    held_out = [{name for ids, _ in rank["held_out"] for name in ids} for rank in (first, second)]
    for epoch in epochs:
        assert sorted([*epoch, *held_out[0], *held_out[1]]) == sorted(structures.ids)
