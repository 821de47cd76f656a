"""How ranks find each other, and how they end, over gloo. tests/gpu has whole trainings on two GPUs."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from lazygraph.alignn.train import distributed
from lazygraph.alignn.train.distributed import Rank
from tests.native import ROOT


def start_ranks(program, *arguments):
    """Start two ranks as srun does, with one pipe for all that they print."""
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        slurm = {"SLURM_STEP_NUM_TASKS": "2", "MASTER_PORT": str(server.getsockname()[1])}
    script = 'for i in 0 1; do (SLURM_PROCID=$i "$@" 2>&1; echo "$i:$?" >&2) & done; wait'
    command = ["sh", "-c", script, "sh", sys.executable, "-c", program, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | slurm, capture_output=True, text=True, timeout=200
    )
    return result.stdout.splitlines(), sorted(result.stderr.split())


@pytest.fixture
def batch_script(monkeypatch):
    """What `sbatch -n 4` sets."""
    variables = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NNODES": "2"}
    monkeypatch.setattr(os, "environ", variables)
    return variables


def test_a_batch_script_without_srun_is_alone(batch_script):
    assert Rank.find("cpu") == Rank(0, 1, torch.device("cpu"))
    batch_script |= {"SLURM_STEP_NUM_TASKS": "3", "SLURM_PROCID": "2"}
    assert Rank.find("cpu") == Rank(2, 3, torch.device("cpu"), "srun")


def test_neighboring_jobs_and_steps_get_different_ports(batch_script):
    ports = set()
    for job in range(7000, 7004):
        for step in range(4):
            batch_script |= {"SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)}
            distributed._set_address_from_slurm()
            ports.add(batch_script.pop("MASTER_PORT"))
    assert len(ports) == 16
    assert batch_script["MASTER_ADDR"] == "localhost"  # The job has two nodes, but the step has one.


# On torch 2.2, a group that ends while gloo still holds the tensor can hang, so this ends many.
SUMS = """
import sys, time, torch
from lazygraph.alignn.train import distributed

distributed._POLL_SECONDS = 0.002
rank, sums = distributed.Rank.find("cpu"), []
for turn in range(100):
    with rank.in_job(f"{sys.argv[1]}/{turn}"):
        rank.launch(lambda rank: sums.append(int(rank.total(torch.tensor(rank.index + turn)))))
        if rank.is_main and turn == 99:
            time.sleep(1)
            print("report", flush=True)
sys.stdout.write(f"{sums}\\n")  # Unbuffered, print writes twice, and the ranks' lines would mix.
"""


@pytest.mark.slow
def test_ranks_end_right_after_a_sum_but_not_before_the_report(tmp_path):
    lines, statuses = start_ranks(SUMS, tmp_path.as_uri())
    assert lines == ["report", *[str(list(range(1, 200, 2)))] * 2]
    assert statuses == ["0:0", "1:0"]


# The other rank prints without end, and never returns, as one that waits in NCCL would not.
FAILURE = """
import os, sys, time
from lazygraph import LazygraphError
from lazygraph.alignn.train.distributed import Rank

def work(rank):
    if str(rank.index) in sys.argv[1]:
        raise LazygraphError("The disk is full.")
    while True:
        os.write(1, b"working\\n")  # In one piece, as the rank may be silenced at any moment.
        time.sleep(0.05)

rank = Rank.find("cpu")
with rank.in_job():
    work(rank) if sys.argv[2] == "reading" else rank.launch(work)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("failing", "stage"), [("0", "training"), ("1", "reading"), ("01", "training")])
def test_a_rank_that_raises_ends_the_job_and_has_the_last_word(failing, stage):
    lines, statuses = start_ranks(FAILURE, failing, stage)
    assert lines[-1] in [f"Error on rank {index}: The disk is full." for index in failing]
    assert set(lines[:-1]) <= {"working"}
    assert statuses == ["0:1", "1:1"]
