"""The processes that share a training: those of `torchrun`, Slurm's tasks, or one for each GPU."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor

from lazygraph.engine.choice import CPU, parse_device
from lazygraph.errors import LazygraphError

# Jobs that share a node each get a port, from a range below those that the system hands out.
_SLURM_PORTS = range(15000, 30000)


@dataclass(frozen=True)
class Member:
    """One of `world_size` processes. Without a `launcher`, it starts the others itself."""

    rank: int
    world_size: int
    device: torch.device
    launcher: str | None = None
    # These outlive the group. Were gloo's thread the last to hold one, it would need the GIL to free the
    # tensor, and older releases of torch keep the GIL while they wait for that thread to end.
    _reductions: list[dist.Work] = field(default_factory=list, compare=False, repr=False)

    @staticmethod
    def find(device: str | None) -> Member:
        env, gpus = os.environ, torch.cuda.device_count()
        asked = None if device is None else parse_device(device)
        if asked and asked.type != "cpu" and (asked.type != "cuda" or (asked.index or 0) >= gpus):
            raise LazygraphError(
                f"device is {device!r}, but must be 'cpu' or one of the {gpus} GPUs here, such as 'cuda:0'."
            )
        # torchrun comes first, as Slurm may have started one for each node.
        if "RANK" in env and "WORLD_SIZE" in env:
            launcher, rank, size, local = "torchrun", env["RANK"], env["WORLD_SIZE"], env.get("LOCAL_RANK")
        elif int(env.get("SLURM_NTASKS", 1)) > 1 and "SLURM_PROCID" in env:
            launcher, rank, size, local = (
                "srun",
                env["SLURM_PROCID"],
                env["SLURM_NTASKS"],
                env.get("SLURM_LOCALID"),
            )
        else:
            launcher, rank, size, local = None, "0", str(1 if asked else max(gpus, 1)), None
        if not gpus or (asked and asked.type == "cpu"):
            return Member(int(rank), int(size), CPU, launcher)
        index = asked.index if asked and asked.index is not None else int(local or rank) % gpus
        return Member(int(rank), int(size), torch.device("cuda", index), launcher)

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def launch(self, work: Callable[[Member], None]) -> None:
        """Return when every process has done its `work`."""
        if self.world_size == 1 or self.launcher:
            return self._join(work, "env://")
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(self._on_gpu, (work, f"file://{folder}/meeting"), self.world_size)

    def total(self, values: Tensor) -> Tensor:
        """Return the sum over all ranks on the CPU, which each rank waits for."""
        if self.world_size > 1:
            values = values.to(self.device, copy=True)
            self._reductions.append(dist.all_reduce(values, async_op=True))
            self._reductions[-1].wait()
        return values.cpu()

    def _on_gpu(self, rank: int, work: Callable[[Member], None], meeting: str) -> None:
        replace(self, rank=rank, device=torch.device("cuda", rank))._join(work, meeting)

    def _join(self, work: Callable[[Member], None], meeting: str) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.world_size == 1:
            return work(self)
        if self.launcher == "srun":
            self._agree_with_slurm()
        backend = "nccl" if self.device.type == "cuda" else "gloo"
        dist.init_process_group(backend, meeting, rank=self.rank, world_size=self.world_size)
        try:
            work(self)
        finally:
            dist.destroy_process_group()

    def _agree_with_slurm(self) -> None:
        env = os.environ
        if self.writes:  # A batch script sees the same variables as srun's first task, but is alone.
            print(f"Waiting for all {self.world_size} tasks, which srun must start.", file=sys.stderr)
        job = int(env.get("SLURM_JOB_ID", 0)) + int(env.get("SLURM_STEP_ID", 0))
        env.setdefault("MASTER_PORT", str(_SLURM_PORTS[job % len(_SLURM_PORTS)]))
        if "MASTER_ADDR" not in env and int(env.get("SLURM_NNODES", 1)) > 1:
            command = [
                "scontrol",
                "show",
                "hostnames",
                env.get("SLURM_STEP_NODELIST") or env["SLURM_NODELIST"],
            ]
            env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
        env.setdefault("MASTER_ADDR", "localhost")
