"""The processes that share a training: those of `torchrun`, Slurm's tasks, or one for each GPU.

Gradients and losses travel through the process group. A failure is announced through the group's store,
because a rank that waits in one of NCCL's collectives hears nothing else for ten minutes.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from lazygraph.common.printable import one_line, printable
from lazygraph.engine.dispatch import CPU, parse_device
from lazygraph.errors import LazygraphError

# Steps that share a node each get a port, from a range below those that the system hands out.
_SLURM_PORTS = range(15000, 30000)
# How often a rank asks the store.
_POLL_SECONDS = 0.1
# After a failure, the other ranks fall silent within the first of these times, and end after the second.
# The rank that failed prints in between, as a launcher may kill all ranks as soon as one ends.
_SECONDS_TO_FALL_SILENT, _SECONDS_TO_END = 0.5, 3.0


@dataclass
class Rank:
    """One of `world_size` processes. Without a `launcher`, it starts the others itself."""

    index: int
    world_size: int
    device: torch.device
    launcher: str | None = None
    _store: dist.Store | None = field(default=None, repr=False)
    _launches: int = field(default=0, repr=False)
    # These outlive the group. Were gloo's thread the last to hold one, it would need the GIL to free the
    # tensor, and older releases of torch keep the GIL while they wait for that thread to end.
    _reductions: list[dist.Work] = field(default_factory=list, repr=False)

    @staticmethod
    def find(device: str | None) -> Rank:
        """Return this process's place in its job. `device` is the one that the user asked for."""
        env, gpus = os.environ, torch.cuda.device_count()
        asked = None if device is None else parse_device(device)
        if asked and asked.type != "cpu" and (asked.type != "cuda" or (asked.index or 0) >= gpus):
            raise LazygraphError(
                f"device is {device!r}, but must be 'cpu' or one of the {gpus} GPUs here, such as 'cuda:0'."
            )
        # torchrun comes first, as Slurm may have started one for each node.
        if "RANK" in env and "WORLD_SIZE" in env:
            launcher, index, size = "torchrun", int(env["RANK"]), int(env["WORLD_SIZE"])
            index_on_node = int(env.get("LOCAL_RANK", index))
        # A batch script sees SLURM_NTASKS and SLURM_PROCID too, but is alone.
        elif int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
            launcher, index, size = "srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
            index_on_node = int(env.get("SLURM_LOCALID", index))
        else:
            launcher, index, size = None, 0, 1 if asked else max(gpus, 1)
            index_on_node = 0
        if not gpus or (asked and asked.type == "cpu"):
            return Rank(index, size, CPU, launcher)
        gpu = asked.index if asked and asked.index is not None else index_on_node % gpus
        return Rank(index, size, torch.device("cuda", gpu), launcher)

    @property
    def is_main(self) -> bool:
        """Whether this is the rank that writes the files and the messages."""
        return self.index == 0

    def say(self, text: str) -> None:
        """Print a line once for the whole job."""
        if self.is_main:
            print(one_line(text), file=sys.stderr, flush=True)

    @contextmanager
    def in_job(self, address: str = "env://") -> Iterator[None]:
        """Tie this process to the others of its launcher, so that all leave the block together.

        If one of them raises, it prints its error, and all end with the status 1.
        """
        if self.world_size == 1 or self.launcher is None:
            yield
            return
        if self.launcher == "srun":
            _set_address_from_slurm()
        store = next(dist.rendezvous(address, self.index, self.world_size))[0]
        # torchrun keeps its store when it restarts a job.
        self._store = dist.PrefixStore(f"lazygraph-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        is_leaving = threading.Event()
        watcher = threading.Thread(target=_watch, args=(self._store, is_leaving), daemon=True)
        watcher.start()
        try:
            yield
            # Slurm's WaitTime would kill rank 0 over its report, if the others had ended.
            self._barrier("finished")
        except Exception as error:
            is_leaving.set()
            self._end_job(error)
        finally:
            is_leaving.set()
        watcher.join()
        if dist.is_initialized():
            dist.destroy_process_group()
        # Rank 0 may hold the store, so it leaves last.
        self._barrier("left", waits=self.index == 0)

    def launch(self, work: Callable[[Rank], None]) -> None:
        """Run `work` on each rank, with its GPU current and a process group.

        Call this within `in_job`, and equally often on every rank.
        """
        if self.world_size > 1 and self.launcher is None:
            _spawn_for_each_gpu(work, self.world_size)
            return
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self.world_size > 1:
            self._launches += 1
            # Unlike the group, this has no time limit for a rank that reads slowly or writes a report.
            self._barrier(f"ready-{self._launches}")
            if not dist.is_initialized():
                backend = "nccl" if self.device.type == "cuda" else "gloo"
                dist.init_process_group(
                    backend, store=self._store, rank=self.index, world_size=self.world_size
                )
        work(self)

    def total(self, values: Tensor) -> Tensor:
        """Return the sum over all ranks on the CPU, which each rank waits for."""
        if self.world_size > 1:
            values = values.to(self.device, copy=True)
            self._reductions.append(dist.all_reduce(values, async_op=True))
            self._reductions[-1].wait()
        return values.cpu()

    def _barrier(self, name: str, waits: bool = True) -> None:
        assert self._store is not None
        arrived = self._store.add(name, 1)
        while waits and arrived < self.world_size:
            time.sleep(_POLL_SECONDS)
            arrived = self._store.add(name, 0)

    def _end_job(self, error: Exception) -> NoReturn:
        """Print the error unless another rank's came first, and end without waiting for the group."""
        from torch.distributed.elastic.multiprocessing.errors import get_error_handler

        assert self._store is not None
        with suppress(RuntimeError):  # The store is gone if rank 0 was killed.
            if self._store.add("failures", 1) > 1:
                _end_silently()
        time.sleep(_SECONDS_TO_FALL_SILENT)
        sys.stdout.flush()
        if isinstance(error, LazygraphError):
            print(f"Error on rank {self.index}: {printable(str(error))}", file=sys.stderr, flush=True)
        else:
            print(
                f"Error on rank {self.index}:\n{traceback.format_exc()}", end="", file=sys.stderr, flush=True
            )
        get_error_handler().record_exception(error)  # torchrun repeats it at the end of its summary.
        os._exit(1)


def _watch(store: dist.Store, is_leaving: threading.Event) -> None:
    """End this process when another rank has failed, whatever its main thread waits for."""
    while not is_leaving.wait(_POLL_SECONDS):
        try:
            has_failed = store.add("failures", 0) > 0
        except RuntimeError:  # The store is gone if rank 0 was killed.
            has_failed = True
        if has_failed and not is_leaving.is_set():
            _end_silently()


def _end_silently() -> NoReturn:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)
    time.sleep(_SECONDS_TO_END)
    os._exit(1)


def _spawn_for_each_gpu(work: Callable[[Rank], None], world_size: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = work, world_size, f"file://{folder}/store"
        started = torch.multiprocessing.spawn(_run_spawned, arguments, world_size, join=False)
        # Torch's own `join` would log and raise in its own words, after the rank's message.
        running = {process.sentinel: (index, process) for index, process in enumerate(started.processes)}
        try:
            while running:
                index, process = running.pop(wait(list(running))[0])
                process.join()
                if process.exitcode > 0:
                    raise SystemExit(process.exitcode)
                if process.exitcode < 0:
                    raise LazygraphError(
                        f"Rank {index} was killed by signal {-process.exitcode}. If the host ran out of "
                        "memory, train from a store, which the ranks share. Continue with --resume."
                    )
        finally:
            for _, process in running.values():
                process.kill()
                process.join()


def _run_spawned(index: int, work: Callable[[Rank], None], world_size: int, address: str) -> None:
    with suppress(ModuleNotFoundError):
        from tqdm import tqdm

        # Its own lock is a semaphore, which Python would report as leaked after a rank's error.
        tqdm.set_lock(threading.RLock())
    rank = Rank(index, world_size, torch.device("cuda", index), launcher="spawn")
    with rank.in_job(address):
        rank.launch(work)


def _set_address_from_slurm() -> None:
    env = os.environ
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    env.setdefault("MASTER_PORT", str(_SLURM_PORTS[zlib.crc32(step.encode()) % len(_SLURM_PORTS)]))
    if "MASTER_ADDR" not in env and int(env.get("SLURM_STEP_NUM_NODES", 1)) > 1:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    env.setdefault("MASTER_ADDR", "localhost")
