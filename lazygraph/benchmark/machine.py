"""The hardware and software of this machine, and which code builds the graphs on it."""

import os
import platform
import re
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from lazygraph.engine import dispatch
from lazygraph.engine.nvrtc import Cubin, Nvrtc, cache_folder
from lazygraph.errors import LazygraphError


@dataclass(frozen=True)
class Machine:
    """The hardware and software that a figure was measured with."""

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


def find_device(name: str | None) -> torch.device:
    """Return the device that a builder uses when it is given `name`, after checking that it works."""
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


def describe_engine(device_name: str | None) -> dict[str, Any]:
    """Return which code builds the graphs on a device and why, as `lazygraph info --json` prints it."""
    device = find_device(device_name)
    route = dispatch.find_route(device, has_line_graph=True)
    route_without_line_graph = dispatch.find_route(device, has_line_graph=False)
    try:
        nvrtc: str | None = Nvrtc.find().version
        kernels = f"compiled by NVRTC {nvrtc} when first needed, and kept in {cache_folder()}"
    except LazygraphError as error:
        nvrtc, kernels = None, str(error)

    def with_device(code: str) -> dict[str, str]:
        return {"code": code, "device": str(device) if code in ("CUDA", "Triton") else "cpu"}

    return {
        **asdict(describe_machine(device, torch.get_num_threads())),
        "search": with_device(route.search),
        "line_graph": with_device(route.line_graph),
        "search_without_line_graph": with_device(route_without_line_graph.search),
        "reason": route.reason or _why_this_device(device, device_name),
        "simd": dispatch.simd_level(),
        "nvrtc": nvrtc,
        "cuda_kernels": kernels,
        "self_check": _self_check(device),
    }


def _self_check(device: torch.device) -> str:
    if device.type != "cuda":
        return "not run without a GPU"
    if dispatch.cuda_problem(device) or dispatch.triton_problem(device):
        return "failed"
    return "passed: the CUDA and Triton kernels gave the CPU's graph"


def _why_this_device(device: torch.device, device_name: str | None) -> str:
    if device.type == "cuda":
        return "torch sees this GPU, and the kernels passed their self-check on it"
    return f"--device is {device_name}" if device_name else why_no_gpu()


def compile_kernels(architecture: int) -> Path:
    """Put the CUDA kernels for an architecture such as 90 into the kernel cache, and return their file."""
    cubin = Cubin(architecture)
    cubin.load()
    if cubin.read() is None:
        raise LazygraphError(f"{cubin.path} could not be written. Set XDG_CACHE_HOME to a writable folder.")
    return cubin.path
