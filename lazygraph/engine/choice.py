"""Which engine runs, and why."""

import importlib
import importlib.util
import mmap
import os
import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch.utils.data import get_worker_info

from lazygraph import _cpu
from lazygraph.engine.cpu import CpuEngine
from lazygraph.engine.cuda import CudaEngine
from lazygraph.engine.devices import current_device
from lazygraph.engine.job import CPU, Engine, Job
from lazygraph.errors import LazygraphError

# One byte that forked workers share, so that new ones in each epoch do not repeat the warning.
_worker_has_warned = mmap.mmap(-1, 1)


class Route(NamedTuple):
    """Where the search and the line graph run. `reason` says why, if that is not on the device asked for."""

    engine: Engine
    search: str
    line_graph: str
    reason: str = ""


def parse_device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device is {device!r}, but must be one such as 'cpu' or 'cuda:0': {error}"
        ) from error


def place_work(device: torch.device | None, threads: int | None) -> tuple[torch.device, int]:
    """Return the device and the number of threads for a build that starts now."""
    if (worker := get_worker_info()) is not None:
        if worker.id == 0 and not _worker_has_warned[0]:
            _warn_if_gpu_is_left_out(device)
        return CPU, 1
    if device is None and torch.cuda._is_in_bad_fork():  # as in a multiprocessing.Pool
        device = CPU
    threads = int(threads or torch.get_num_threads())
    if device is not None and device.type != "cuda":
        return (CPU if device.type == "cpu" else device), threads
    if not torch.cuda.is_available():
        if device is None:
            return CPU, threads
        raise LazygraphError(
            f"device is '{device}', but torch {torch.__version__} sees no GPU. Pass device='cpu' or None."
        )
    if device is None or device.index is None:
        return torch.device("cuda", torch.cuda.current_device()), threads
    return device, threads


def choose_engine(job: Job) -> Engine:
    return _engine_for(job.device, job.plan.has_line_graph)


def find_route(device: torch.device, has_line_graph: bool) -> Route:
    simd = simd_level()
    on_cpu = f"C++ ({simd})"
    if device.type == "cpu":
        return Route(CpuEngine(simd), on_cpu, on_cpu)
    no_triton = triton_problem(device) if has_line_graph else None
    no_cuda = cuda_problem(device)
    if no_triton:
        return Route(CpuEngine(simd), on_cpu, on_cpu, "; ".join(filter(None, [no_cuda, no_triton])))
    if no_cuda:
        return Route(CpuEngine(simd, triton=True), on_cpu, "Triton", no_cuda)
    return Route(CudaEngine(importlib.import_module("lazygraph._cuda")), "CUDA", "Triton")


def simd_level() -> str:
    """The best level that this processor has, unless LAZYGRAPH_SIMD names another."""
    levels = _cpu.simd_levels()
    level = os.environ.get("LAZYGRAPH_SIMD") or levels[0]
    if level not in levels:
        raise LazygraphError(f"LAZYGRAPH_SIMD is {level!r}, but this processor runs only {levels}. Unset it.")
    return level


def is_built_with_cuda() -> bool:
    return importlib.util.find_spec("lazygraph._cuda") is not None


@cache
def cuda_problem(device: torch.device) -> str | None:
    """Why the CUDA kernels cannot run on `device`, or None if they can."""
    if device.type != "cuda" or torch.version.hip:
        return f"the CUDA kernels need an NVIDIA GPU, which {device} is not"
    if not is_built_with_cuda():
        return "lazygraph was built without CUDA: put nvcc 12 or later on the PATH and reinstall it"
    try:
        with current_device(device):
            importlib.import_module("lazygraph._cuda").probe(device.index)
    except (ImportError, RuntimeError) as error:
        return f"the CUDA kernels do not start ({error}): update the driver, or reinstall with its nvcc"
    return None


@cache
def triton_problem(device: torch.device) -> str | None:
    """Why Triton cannot write a line graph on `device`, or None if it can."""
    if device.type != "cuda":
        return f"Triton does not run on {device}"
    # One edge that follows itself.
    fields = {
        "links": torch.tensor([0, 1, 1], device=device),
        "edge_index": torch.zeros((2, 1), dtype=torch.int64, device=device),
        "vectors": torch.ones((1, 3), dtype=torch.float32, device=device),
        "distances": torch.ones(1, dtype=torch.float32, device=device),
    }
    try:
        importlib.import_module("lazygraph.engine.triplets").expand_links(fields, 1)
    except Exception as error:  # no Triton, no C compiler for its launcher, or a GPU too old for it
        return f"Triton does not run ({type(error).__name__}: {error}): install triton and a C compiler"
    return None


@cache
def _engine_for(device: torch.device, has_line_graph: bool) -> Engine:
    route = find_route(device, has_line_graph)
    if route.reason:
        work = "edges and triplets" if has_line_graph and route.line_graph == route.search else "edges"
        warnings.warn(
            f"lazygraph builds {work} on the CPU and moves them to {device}, because {route.reason}.",
            stacklevel=4,
        )
    return route.engine


def _warn_if_gpu_is_left_out(device: torch.device | None) -> None:
    # Unlike is_available, device_count does not start CUDA, which a forked worker cannot.
    if device.type == "cpu" if device is not None else torch.cuda.device_count() == 0:
        return
    _worker_has_warned[0] = 1
    warnings.warn(
        "In a DataLoader's worker, lazygraph builds on the CPU and returns CPU tensors. "
        "Use lazygraph.Loader to keep the work on the GPU, or pass device='cpu' to silence this.",
        stacklevel=5,
    )
