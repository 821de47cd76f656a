"""Choosing an engine for a device, and calling it: structures in, and a graph, counts or an error out."""

import mmap
import os
import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lazygraph import _cpu, _cuda
from lazygraph.common.processes import pipe_small_tensors
from lazygraph.engine import selfcheck, symmetry
from lazygraph.engine.cpu import CpuEngine
from lazygraph.engine.cuda import DRIVER, CudaEngine
from lazygraph.engine.job import COUNTS, CPU, Engine, Fields, Job, Stage
from lazygraph.engine.limits import RefusedError, explain
from lazygraph.engine.nvrtc import Cubin
from lazygraph.engine.tensors import check_elements, geometry_of, has_derivatives, search_inputs
from lazygraph.errors import LazygraphError
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.structures import Structures

# One byte that forked workers share, so that new ones in each epoch do not repeat the warning.
_worker_has_warned = mmap.mmap(-1, 1)


class Route(NamedTuple):
    """Where the search and the line graph run. `reason` says why, if that is not on the device asked for."""

    engine: Engine
    search: str
    line_graph: str
    reason: str = ""


def parse_device(device: torch.device | str | int) -> torch.device:
    """Return the device that a user named, or raise a `ValueError`."""
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"device is {device!r}, but must be one such as 'cpu' or 'cuda:0': {error}"
        ) from error


def place_work(device: torch.device | None, threads: int | None) -> tuple[torch.device, int]:
    """Return the device and the number of threads for a build that starts now."""
    worker = get_worker_info()
    if worker is not None:
        pipe_small_tensors()  # Every collate function comes by here, whatever form its batch takes.
        if worker.id == 0 and not _worker_has_warned[0]:
            _warn_if_gpu_is_left_out(device)
        return CPU, 1
    threads = int(threads or torch.get_num_threads())
    if device is None:
        return default_gpu() or CPU, threads
    kind = device.type
    if kind == "cpu":
        return CPU, threads
    if kind != "cuda":
        return device, threads
    if not (torch.cuda.is_initialized() or torch.cuda.is_available()):
        raise LazygraphError(
            f"device is '{device}', but torch {torch.__version__} sees no GPU. Pass device='cpu' or None."
        )
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return device, threads


def default_gpu() -> torch.device | None:
    """Return the current GPU, or None if there is none or it cannot start, as in a forked process."""
    if get_worker_info() is not None or torch.cuda._is_in_bad_fork():
        return None
    # `is_available` asks the driver each time, which is slow.
    has_gpu = torch.cuda.is_initialized() or torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu else None


def choose_engine(job: Job) -> Engine:
    """Return the engine for the job's device and rule."""
    return engine_for(job.device, job.rule.has_line_graph)


def find_route(device: torch.device, has_line_graph: bool) -> Route:
    """Return the fastest engine that works on the device. The first call for a GPU checks its kernels."""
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
    return Route(cuda_engine(device), "CUDA", "Triton")


def simd_level() -> str:
    """Return the best level that this processor has, unless LAZYGRAPH_SIMD names another."""
    levels = _cpu.simd_levels()
    level = os.environ.get("LAZYGRAPH_SIMD") or levels[0]
    if level not in levels:
        raise LazygraphError(f"LAZYGRAPH_SIMD is {level!r}, but this processor runs only {levels}. Unset it.")
    return level


@cache
def cuda_engine(device: torch.device) -> CudaEngine:
    """Return the CUDA engine of a GPU, compiling its kernels if they are not on disk."""
    major, minor = torch.cuda.get_device_capability(device)
    return CudaEngine(_cuda.Gpu(DRIVER, device.index, Cubin(10 * major + minor).load()))


@cache
def cuda_problem(device: torch.device) -> str | None:
    """Say why the CUDA kernels cannot run on `device`. None if they do, and agree with the CPU."""
    if device.type != "cuda" or torch.version.hip:
        return f"the CUDA kernels need an NVIDIA GPU, which {device} is not"
    _refuse_during_capture()
    try:
        selfcheck.check_search(cuda_engine(device), CpuEngine(simd_level()), device)
    except Exception as error:  # no NVRTC, an old driver, or kernels that are wrong on this GPU
        selfcheck.raise_if_out_of_memory(error)
        return f"the CUDA kernels failed their self-check ({selfcheck.describe_failure(error)})"
    return None


@cache
def triton_problem(device: torch.device) -> str | None:
    """Say why Triton cannot write a line graph on `device`. None if it can, and agrees with the CPU."""
    if device.type != "cuda":
        return f"Triton does not run on {device}"
    _refuse_during_capture()
    try:
        selfcheck.check_triplets(CpuEngine(simd_level(), triton=True), CpuEngine(simd_level()), device)
    except Exception as error:  # no Triton, no C compiler for its launcher, or a GPU or driver too old
        selfcheck.raise_if_out_of_memory(error)
        return selfcheck.describe_triton_failure(error)
    return None


def _refuse_during_capture() -> None:
    """Raise during a CUDA graph's capture, where a self-check would fail and its failure be remembered."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "The first build on a GPU cannot be captured. Call the builder once before the capture."
        )


@cache
def engine_for(device: torch.device, has_line_graph: bool) -> Engine:
    """Return the engine for a device, and say once if part of the work falls to the CPU."""
    route = find_route(device, has_line_graph)
    if route.reason:
        work = "edges and triplets" if has_line_graph and route.line_graph == route.search else "edges"
        warnings.warn(
            f"lazygraph builds {work} on the CPU and moves them to {device}, because {route.reason}.",
            stacklevel=6,
        )
    return route.engine


def _warn_if_gpu_is_left_out(device: torch.device | None) -> None:
    # Unlike is_available, device_count does not start CUDA, which a forked worker cannot.
    wants_gpu = torch.cuda.device_count() > 0 if device is None else device.type != "cpu"
    if not wants_gpu:
        return
    _worker_has_warned[0] = 1
    warnings.warn(
        "In a DataLoader's worker, lazygraph builds on the CPU and returns CPU tensors. "
        "Use lazygraph.Loader to keep the work on the GPU, or pass device='cpu' to silence this.",
        stacklevel=5,
    )


def build(structures: Structures, job: Job) -> Graph:
    """Return a graph without features. Its floats may be in the job's `working_dtype`."""
    properties, atom_properties = structures.properties, structures.atom_properties
    fields, labels = _run(structures, [*properties.values(), *atom_properties.values()], job, Stage.EXPAND)
    if has_derivatives(structures.positions) or has_derivatives(structures.cell):
        for name in ("positions", "cell"):
            fields[name] = job.copy(getattr(structures, name), job.working_dtype())
    graph = Graph()
    vars(graph).update(fields)  # Passing them by keyword would copy them twice more.
    graph.ids, graph.tags = structures.ids, structures.tags.copy()
    graph.properties, graph.atom_properties = {}, {}
    if labels:
        graph.properties.update(zip(properties, labels, strict=False))
        graph.atom_properties.update(zip(atom_properties, labels[len(properties) :], strict=True))
    return graph


def count(structures: Structures, job: Job) -> Tensor:
    """Return the (3, B) atoms, edges and triplets of each structure."""
    fields, _ = _run(structures, [], job, Stage.COUNT)
    return torch.stack([fields[name] for name in COUNTS])


def reduce_symmetry(graph: Graph, tolerance: float, threads: int | None = None) -> ReducedGraph:
    """Return the graph reduced by its symmetry, with the engine of its own device."""
    symmetry.check_reducible(graph, tolerance)
    _, threads = place_work(graph.device, threads)
    engine = engine_for(graph.device, graph.triplet_index is not None)
    return symmetry.reduce_graph(graph, tolerance, engine, threads)


def _run(structures: Structures, labels: list[Tensor], job: Job, stage: Stage) -> tuple[Fields, list[Tensor]]:
    """Run the engine as far as `stage`, and turn its refusal into an error that names the structure."""
    geometry = search_inputs(geometry_of(structures), job.device)
    check_elements(structures, job.rule)
    try:
        return choose_engine(job).run(geometry, labels, job, stage)
    except RefusedError as refusal:
        raise explain(refusal.status, refusal.limits, structures, job) from None
