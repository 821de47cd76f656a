"""The hardware and software that a figure belongs to, and the peak of its memory."""

import multiprocessing
import os
import pickle
import platform
import re
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch

from lazygraph.benchmark.timing import one_pass
from lazygraph.builder import GraphBuilder
from lazygraph.engine import dispatch
from lazygraph.errors import LazygraphError
from lazygraph.structures import Structures

_CLEAR_REFS = Path("/proc/self/clear_refs")
_STATUS = Path("/proc/self/status")


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int | None
    gpu: str | None
    device: str
    threads: int
    versions: dict[str, str | None]

    def __str__(self) -> str:
        host = f"{self.processor}, {self.threads} {'thread' if self.threads == 1 else 'threads'}"
        return f"{self.gpu} ({self.device}); {host}" if self.gpu else host


def describe_machine(device: torch.device, threads: int) -> Machine:
    return Machine(
        processor=_processor_name(),
        cores=os.cpu_count(),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        device=str(device),
        threads=threads,
        versions={
            "lazygraph": installed_version("lazygraph"),
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "cuda": torch.version.cuda,
            "triton": installed_version("triton"),
            "numpy": installed_version("numpy"),
        },
    )


def find_device(name: str | None) -> torch.device:
    """Return the device that a builder would use if given `name`, having seen that it works."""
    try:
        device, _ = dispatch.place_work(None if name is None else torch.device(name), None)
        torch.ones(1, device=device).cpu()
    except LazygraphError as error:
        raise LazygraphError(f"--device is {name!r}, but {why_no_gpu()}. Pass --device cpu.") from error
    except Exception as error:  # torch's type of error varies with the kind of device
        cause = re.split(r"\n|\. ", str(error))[0]
        raise LazygraphError(
            f"torch cannot use the device {name or 'cuda'!r} ({cause}). "
            "Pass --device cpu, or a GPU that is present, such as cuda:0."
        ) from error
    return device


def why_no_gpu() -> str:
    """Say why `torch.cuda.is_available()` is false."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return f"torch sees no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
    return (
        f"torch sees no GPU: there is none, or its driver is missing or too old for torch {torch.__version__}"
    )


def installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _processor_name() -> str:
    # On Linux, platform knows only the architecture.
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else []
    return names[0].strip() if names else platform.machine()


def peak_gpu_bytes(build: GraphBuilder, batches: Sequence[Structures], device: torch.device) -> int:
    """Return the most that building the batches in turn has allocated on the GPU, scratch space included."""
    torch.cuda.synchronize(device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    one_pass(build, batches)()
    torch.cuda.synchronize(device)
    return torch.cuda.max_memory_allocated(device) - before


def peak_host_bytes(build: GraphBuilder, batches: Sequence[Structures]) -> int | None:
    """Return how far building the batches in turn raises resident memory, or None if this is not Linux.

    The engine maps its own memory and keeps it for later batches. So no allocator's statistics see it, and
    only a process that has built nothing shows it grow.
    """
    if not _CLEAR_REFS.exists():
        return None
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as fresh_process:
        # Pickled here, or torch would send each tensor through a shared memory file of its own.
        return fresh_process.submit(_measure_growth, pickle.dumps((build, batches))).result()


def _measure_growth(pickled: bytes) -> int:
    build, batches = pickle.loads(pickled)
    # One lone atom pages the code in, which is not what is being measured.
    build(Structures([1], torch.zeros(1, 3), torch.zeros(1, 3, 3), [[False] * 3], [0, 1]))
    forget_peak()
    before = resident_bytes("VmHWM")
    one_pass(build, batches)()
    return resident_bytes("VmHWM") - before


def resident_bytes(field: Literal["VmRSS", "VmHWM"]) -> int:
    """Return this process's resident memory now, or at its peak. Only Linux can tell."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", _STATUS.read_text())[0])


def forget_peak() -> None:
    _CLEAR_REFS.write_text("5")  # See proc(5).
