"""Benchmarks for a GPU. They need no chemistry library, and generate crystals if there are no real data.

build: the GPU engine against the CPU engine, a cache, the floor and nvalchemi-toolkit-ops.
replay: what a process pays once, and `padded` replayed from a CUDA graph.
features: the Triton kernels of the bases against plain torch.
"""

import argparse
import importlib.util
import os
from collections.abc import Mapping
from functools import partial
from tempfile import TemporaryDirectory
from timeit import timeit
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.profiler import profile

from bench import nvalchemi
from bench.common import DATA, print_table, read_data
from lazygraph import Graph, GraphBuilder, LineGraph, Nearest, Radius, Structures
from lazygraph.benchmark.measure import Work, median_seconds, one_pass
from lazygraph.benchmark.workload import split_batches
from lazygraph.data.prefetch import tensors_in
from lazygraph.engine import dispatch
from lazygraph.engine.cpu import CpuEngine
from lazygraph.engine.job import Stage
from lazygraph.engine.nvrtc import Cubin, Nvrtc
from lazygraph.engine.tensors import geometry_of
from lazygraph.features import BesselBasis, FourierBasis, GaussianBasis, LegendreBasis, SphericalHarmonics
from lazygraph.features.expansion import Expansion
from lazygraph.structures import concatenate

CUTOFF = 5.0
NEAREST, RADIUS = "`Nearest(12)`, line graph", f"`Radius({CUTOFF:g})`"
RULES: dict[str, tuple[Nearest | Radius, LineGraph | None]] = {
    NEAREST: (Nearest(12), LineGraph()),
    RADIUS: (Radius(CUTOFF), None),
}
BASES = (
    GaussianBasis(0, 8, 80),
    GaussianBasis(-1, 1, 40, field="cosines"),
    BesselBasis(8.0, 8),
    LegendreBasis(6),
    FourierBasis(15),
    SphericalHarmonics(3),
    SphericalHarmonics(6),
)

# The batches of each kind, by its name.
Workloads = dict[str, list[Structures]]


def rattled_fcc(rng: np.random.Generator, repeats: tuple[int, ...]) -> Structures:
    """Return a supercell of copper, with 0.05 Å of noise."""
    corners = np.indices(repeats).reshape(3, -1).T
    basis = np.array([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])
    sites = 3.615 * (corners[:, None] + basis).reshape(-1, 3)
    positions, cell = rng.normal(sites, 0.05), 3.615 * np.diag(repeats)
    return Structures([29] * len(sites), positions, cell[None], [[True] * 3], [0, len(sites)])


def read_real(name: str, count: int) -> Structures:
    if all(map(importlib.util.find_spec, ("ase", "bs4"))):
        return read_data(name)[:count]
    print(f"Without ASE or Beautiful Soup, the {name} are read without their elements and labels.\n")
    return importlib.import_module("tests.samples").real_geometry(name, count)


def make_workloads() -> Workloads:
    rng, has_real_data = np.random.default_rng(0), DATA.exists()
    if has_real_data:
        kind, crystals = "real", read_real("crystals", 8192)
    else:
        kind = "generated"
        crystals = concatenate([rattled_fcc(rng, tuple(rng.integers(1, 4, 3))) for _ in range(8192)])
    workloads = {
        f"64 {kind} crystals": split_batches(crystals[:1024], 64),
        f"4,096 {kind} crystals": split_batches(crystals, 4096),
    }
    if has_real_data:
        workloads["64 real MOFs"] = split_batches(read_real("mofs", 256), 64)
    workloads["one cell of 55,296 atoms"] = [rattled_fcc(rng, (24, 24, 24))]
    return workloads


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def milliseconds(work: Mapping[str, Work], num_batches: int, seconds: float) -> dict[str, float]:
    times = median_seconds(work, seconds=seconds, device=current_gpu())
    return {name: 1e3 * median / num_batches for name, median in times.items()}


def floor_of(graphs: list[Graph], device: torch.device) -> Work:
    """Return the least that a build must do: allocate each graph's tensors, and write as many bytes once."""
    outputs = [list(tensors_in(graph)) for graph in graphs]
    layouts = [[(tensor.numel(), tensor.dtype) for tensor in tensors] for tensors in outputs]
    blocks = [
        torch.empty(sum(tensor.nbytes for tensor in tensors) // 8, dtype=torch.int64, device=device)
        for tensors in outputs
    ]

    def allocate_and_write(index: int) -> list[Tensor]:
        blocks[index].fill_(1)
        return [torch.empty(count, dtype=dtype, device=device) for count, dtype in layouts[index]]

    return one_pass(allocate_and_write, range(len(graphs)))


def compare_engines(rule: str, batches: list[Structures]) -> dict[str, float]:
    device = current_gpu()
    on_gpu, on_cpu = GraphBuilder(*RULES[rule], device=device), GraphBuilder(*RULES[rule], device="cpu")
    # No cache can beat this one: its graphs are already batched, and pinned.
    cache = [on_cpu(batch).pin_memory() for batch in batches]
    for batch, cached in zip(batches, cache, strict=True):
        graph = on_gpu(batch).to("cpu")
        if not (graph.num_edges.equal(cached.num_edges) and graph.num_triplets.equal(cached.num_triplets)):
            raise SystemExit(f"The GPU and the CPU disagree on {batch}.")
    work = {
        "GPU": one_pass(on_gpu, batches),
        "Already on the GPU": one_pass(on_gpu, [batch.to(device) for batch in batches]),
        "CPU + upload": one_pass(lambda batch: on_cpu(batch).to(device, non_blocking=True), batches),
        "Cache + upload": one_pass(lambda graph: graph.to(device, non_blocking=True), cache),
        "Floor": floor_of(cache, device),
    }
    return milliseconds(work, len(batches), seconds=1.5)


def report_engines(workloads: Workloads) -> None:
    rows = []
    for rule in RULES:
        for name, batches in workloads.items():
            times = compare_engines(rule, batches)
            rate = 1e3 * len(batches[0]) / times["GPU"]
            row = {"Batch": name, "Rule": rule, "Structures a second": f"{rate:,.0f}"}
            for column, time in times.items():
                row[column] = f"{time:.3f}"
            row["GPU / floor"] = f"{times['GPU'] / times['Floor']:.1f}×"
            rows.append(row)
    print_table("Median ms a batch, beside one CPU thread:", rows)


def compare_nvalchemi(name: str, batches: list[Structures]) -> dict[str, str]:
    """Return the row that sets lazygraph against the peer's fastest method, for both forms of its output."""
    device = current_gpu()
    prepared = [nvalchemi.prepare(batch, CUTOFF, device) for batch in batches]
    work = {"lazygraph": one_pass(GraphBuilder(*RULES[RADIUS], device=device), batches)}
    forms, fastest = {"Its list": False, "Its padded rows": True}, {}
    for form, padded in forms.items():
        methods, failures = nvalchemi.check_methods(prepared, padded)
        for method, error in failures.items():
            print(f"{name}, {form.lower()}: `{method}` is left out: {type(error).__name__}: {error}")
        if methods:
            trials = milliseconds(methods, len(batches), seconds=0)
            fastest[form] = min(trials, key=trials.__getitem__)
            work[form] = methods[fastest[form]]
    times = milliseconds(work, len(batches), seconds=1.0)
    row = {"Batch": name, "lazygraph": f"{times['lazygraph']:.3f}"}
    for form in forms:
        if form in fastest:
            row[form] = f"{times[form]:.3f} (`{fastest[form]}`), {times[form] / times['lazygraph']:.2f}×"
        else:
            row[form] = "no method agrees"
    return row


def report_nvalchemi(workloads: Workloads) -> None:
    if not nvalchemi.is_installed():
        print("nvalchemi-toolkit-ops is not installed, so it was not compared.\n")
        return
    rows = [compare_nvalchemi(name, batches) for name, batches in workloads.items()]
    print_table(f"\nAgainst nvalchemi-toolkit-ops at {RADIUS}, in ms a batch with the upload:", rows)


def report_profile(name: str, batches: list[Structures]) -> None:
    build = GraphBuilder(*RULES[NEAREST], device=current_gpu())
    with profile() as trace:
        one_pass(build, batches)()
        torch.cuda.synchronize()
    print(f"Torch's profile of {len(batches)} batches of {name}:")
    print(trace.key_averages().table(row_limit=-1, max_name_column_width=30), flush=True)


def benchmark_build() -> None:
    workloads = make_workloads()
    report_engines(workloads)
    report_nvalchemi(workloads)
    # Last, because launches stay slower once the profiler has run.
    for name, batches in workloads.items():
        if name.endswith("crystals"):
            report_profile(name, batches)


def capture(build: GraphBuilder, batch: Structures) -> Work:
    """Return the replay of a padded build that has a tenth to spare."""
    batch, graph = batch.to(current_gpu()), build(batch)
    max_triplets = None if graph.cosines is None else int(1.1 * len(graph.cosines))
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        padded = build.padded(batch, max_edges=int(1.1 * len(graph.distances)), max_triplets=max_triplets)

    def replay() -> Graph:
        captured.replay()
        return padded  # which keeps its inputs alive

    replay().check()
    return replay


def report_replays(workloads: Workloads) -> None:
    rows = []
    for rule in RULES:
        build = GraphBuilder(*RULES[rule], device=current_gpu())
        for name, batches in workloads.items():
            replays = one_pass(lambda replay: replay(), [capture(build, batch) for batch in batches])
            time = milliseconds({"Replay": replays}, len(batches), seconds=0.3)["Replay"]
            rows.append({"Batch": name, "Rule": rule, "Replay": f"{time:.3f}"})
    print_table("Median ms to replay `padded` from a CUDA graph:", rows)


def load_triton(device: torch.device) -> None:
    """Import Triton and load the line graph's kernel, by running it on a graph that the CPU found."""
    engine = CpuEngine(dispatch.simd_level(), triton=True)
    job = GraphBuilder(*RULES[NEAREST], device=device)._job()
    crystal = rattled_fcc(np.random.default_rng(0), (1, 1, 1))
    engine.run(geometry_of(crystal), [], job, Stage.EXPAND)


def report_start() -> None:
    """Time what a process does only once. Nothing may have been built before."""
    device = current_gpu()
    torch.ones(1, device=device).cpu()
    major, minor = torch.cuda.get_device_capability(device)
    steps: dict[str, Work] = {
        "Loading NVRTC": Nvrtc.find,
        "Compiling the CUDA kernels": lambda: Cubin(10 * major + minor).load(),
        "Loading them from the cache, and their self-check": lambda: dispatch.cuda_problem(device),
        "Importing Triton and loading its kernel": lambda: load_triton(device),
        "Triton's self-check": lambda: dispatch.triton_problem(device),
    }
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        rows = [{"Step": name, "ms": f"{1e3 * timeit(step, number=1):,.0f}"} for name, step in steps.items()]
    print_table("Once in a process:", rows)


def benchmark_replay() -> None:
    report_start()
    report_replays(make_workloads())


def compare_basis(basis: Expansion, graph: Graph) -> dict[str, str]:
    values = getattr(graph, basis.field)
    # A basis fuses when it is given the graph, and is plain torch on a tensor.
    work = {"Fused": partial(basis, graph), "Torch": partial(basis, values)}
    times = milliseconds(work, num_batches=1, seconds=0.5)
    return {
        "Basis": f"`{basis}`",
        "Rows": f"{len(values):,}",
        "Fused": f"{times['Fused']:.3f}",
        "Torch": f"{times['Torch']:.3f}",
        "Ratio": f"{times['Torch'] / times['Fused']:.1f}",
        "Largest difference": f"{(basis(graph) - basis(values)).abs().max():.0e}",
    }


def benchmark_features() -> None:
    build, rows = GraphBuilder(*RULES[NEAREST], device=current_gpu()), []
    for repeats in (7, 20):  # The first cell has about the atoms of 64 real crystals.
        graph = build(rattled_fcc(np.random.default_rng(0), (repeats,) * 3))
        rows += [compare_basis(basis, graph) for basis in BASES]
    print_table("Median ms, in float32:", rows)


def main() -> None:
    benchmarks = {"build": benchmark_build, "replay": benchmark_replay, "features": benchmark_features}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", nargs="?", choices=benchmarks, default="build")
    name = parser.parse_args().benchmark
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    benchmarks[name]()


if __name__ == "__main__":
    main()
