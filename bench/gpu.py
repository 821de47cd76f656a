"""The GPU engine against its targets, its floor, the CPU engine, a cache and nvalchemi-toolkit-ops.

Run as `python -m bench.gpu`. Without the real data it generates crystals.
"""

import importlib.util
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.profiler import profile

from bench import nvalchemi
from bench.markdown_table import print_table
from bench.real_data import DATA
from lazygraph import Graph, GraphBuilder, LineGraph, Nearest, Radius, Structures, load
from lazygraph.benchmark.timing import Work, one_pass, synchronizer, time_interleaved
from lazygraph.data.prefetch import tensors_in
from lazygraph.structures import concatenate

CUTOFF = 5.0
NEAREST, RADIUS = "`Nearest(12)`, line graph", f"`Radius({CUTOFF:g})`"
RULES: dict[str, tuple[Nearest | Radius, LineGraph | None]] = {
    NEAREST: (Nearest(12), LineGraph()),
    RADIUS: (Radius(CUTOFF), None),
}


class Workload(NamedTuple):
    """`target` is in ms a batch under `NEAREST`, upload included, on an H100."""

    name: str
    batches: list[Structures]
    target: float | None = None


def rattled_fcc(rng: np.random.Generator, repeats: tuple[int, ...]) -> Structures:
    """Copper with 0.05 Å of noise."""
    corners = np.indices(repeats).reshape(3, -1, 1).transpose(1, 2, 0)
    sites = 3.615 * (corners + np.array([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])).reshape(
        -1, 3
    )
    positions, cell = rng.normal(sites, 0.05), 3.615 * np.diag(repeats)
    return Structures([29] * len(sites), positions, cell[None], [[True] * 3], [0, len(sites)])


def in_batches(structures: Structures, size: int, count: int) -> list[Structures]:
    return [structures[start : start + size] for start in range(0, size * count, size)]


def read_real(name: str, count: int) -> Structures:
    if all(map(importlib.util.find_spec, ("ase", "bs4"))):
        return load(DATA / f"{name}.extxyz.gz", primitive=False)
    print(f"Without ASE or Beautiful Soup, the {name} are read without their elements and labels.\n")
    return importlib.import_module("tests.samples").real_geometry(name, count)


def make_workloads() -> Iterator[Workload]:
    rng, has_real_data = np.random.default_rng(0), DATA.exists()
    if has_real_data:
        kind, crystals = "real", read_real("crystals", 8192)
    else:
        kind = "generated"
        crystals = concatenate([rattled_fcc(rng, tuple(rng.integers(1, 4, 3))) for _ in range(8192)])
    yield Workload(f"64 {kind} crystals", in_batches(crystals, 64, 16), target=0.25)
    # That is a million crystals a second.
    yield Workload(f"4,096 {kind} crystals", in_batches(crystals, 4096, 2), target=4.096)
    if has_real_data:
        yield Workload("64 real MOFs", in_batches(read_real("mofs", 256), 64, 4))
    yield Workload("one cell of 55,296 atoms", [rattled_fcc(rng, (24, 24, 24))])


def current_gpu() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def milliseconds(work: Mapping[str, Work], num_batches: int, seconds: float) -> dict[str, float]:
    timings = time_interleaved(work, seconds=seconds, synchronize=synchronizer(current_gpu()))
    return {name: 1e3 * timing.median / num_batches for name, timing in timings.items()}


def floor_of(graphs: list[Graph], device: torch.device) -> Work:
    """The work of allocating each graph's tensors, and of writing as many bytes with a single launch."""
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


def report_engines(workloads: list[Workload]) -> None:
    rows, verdicts = [], []
    for rule in RULES:
        for name, batches, target in workloads:
            times, size = compare_engines(rule, batches), len(batches[0])
            rows.append(
                {"Batch": name, "Rule": rule, "Structures a second": f"{1e3 * size / times['GPU']:,.0f}"}
                | {column: f"{time:.3f}" for column, time in times.items()}
                | {"GPU / floor": f"{times['GPU'] / times['Floor']:.1f}×"}
            )
            if target and rule == NEAREST:
                verdicts.append(judge(name, size, times["GPU"], target))
    print_table("Median ms a batch, beside one CPU thread:", rows)
    print_table(f"The targets, which are set for an H100: {NEAREST}, upload included.", verdicts)


def judge(name: str, size: int, time: float, target: float) -> dict[str, str]:
    measured, wanted = (f"{ms:.3f} ms, {1e3 * size / ms:,.0f} a second" for ms in (time, target))
    return {
        "Batch": name,
        "Measured": measured,
        "Target": wanted,
        "Met": "yes" if time <= target else "**no**",
    }


def compare_nvalchemi(name: str, batches: list[Structures]) -> dict[str, str]:
    device = current_gpu()
    prepared = [nvalchemi.prepare(batch, CUTOFF, device) for batch in batches]
    work = {"lazygraph": one_pass(GraphBuilder(*RULES[RADIUS], device=device), batches)}
    fastest = {}
    for form, padded in {"Its list": False, "Its padded rows": True}.items():
        methods = {}
        for method, outcome in nvalchemi.checked_methods(prepared, padded):
            if isinstance(outcome, Exception):
                print(f"{name}, {form.lower()}: `{method}` is left out: {type(outcome).__name__}: {outcome}")
            else:
                methods[method] = outcome
        if methods:
            trials = milliseconds(methods, len(batches), seconds=0)
            fastest[form] = min(trials, key=trials.__getitem__)
            work[form] = methods[fastest[form]]
        else:
            fastest[form] = ""
    times = milliseconds(work, len(batches), seconds=1.0)
    return {"Batch": name, "lazygraph": f"{times['lazygraph']:.3f}"} | {
        form: f"{times[form]:.3f} (`{method}`), {times[form] / times['lazygraph']:.2f}×"
        if method
        else "no method agrees"
        for form, method in fastest.items()
    }


def report_nvalchemi(workloads: list[Workload]) -> None:
    if not nvalchemi.is_installed():
        print("nvalchemi-toolkit-ops is not installed, so it was not compared.\n")
        return
    rows = [compare_nvalchemi(name, batches) for name, batches, _ in workloads]
    print_table(f"\nAgainst nvalchemi-toolkit-ops at {RADIUS}, in ms a batch with the upload:", rows)


def report_profiles(workloads: list[Workload]) -> None:
    build = GraphBuilder(*RULES[NEAREST], device=current_gpu())
    for name, batches, target in workloads:
        if target:
            with profile() as trace:
                one_pass(build, batches)()
                synchronizer(current_gpu())()
            print(f"Torch's profile of {len(batches)} batches of {name}:")
            print(trace.key_averages().table(row_limit=-1, max_name_column_width=30), flush=True)


def main() -> None:
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    workloads = list(make_workloads())
    report_engines(workloads)
    report_nvalchemi(workloads)
    report_profiles(workloads)  # last, because launches stay slower once the profiler has run


if __name__ == "__main__":
    main()
