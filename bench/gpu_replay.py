"""What a process pays once on a GPU, and a replay of `padded`. Run as `python -m bench.gpu_replay`."""

import os
from tempfile import TemporaryDirectory
from timeit import timeit
from unittest import mock

import numpy as np
import torch

from bench.gpu import NEAREST, RULES, Workload, current_gpu, make_workloads, milliseconds, rattled_fcc
from bench.markdown_table import print_table
from lazygraph import Graph, GraphBuilder, Structures
from lazygraph.benchmark.timing import Work, one_pass
from lazygraph.engine import dispatch
from lazygraph.engine.cpu import CpuEngine
from lazygraph.engine.job import Stage
from lazygraph.engine.nvrtc import Cubin, Nvrtc
from lazygraph.engine.tensors import geometry_of


def capture(build: GraphBuilder, batch: Structures) -> Work:
    """Return the replay of a padded build that has a tenth to spare."""
    batch, graph = batch.to(current_gpu()), build(batch)
    max_triplets = None if graph.cosines is None else int(1.1 * len(graph.cosines))
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        padded = build.padded(batch, max_edges=int(1.1 * len(graph.distances)), max_triplets=max_triplets)

    def replay() -> Graph:
        captured.replay()
        return padded  # which keeps its inputs alive

    replay().check()
    return replay


def report_replays(workloads: list[Workload]) -> None:
    rows = []
    for rule in RULES:
        build = GraphBuilder(*RULES[rule], device=current_gpu())
        for name, batches, _ in workloads:
            replays = one_pass(lambda replay: replay(), [capture(build, batch) for batch in batches])
            time = milliseconds({"Replay": replays}, len(batches), seconds=0.3)["Replay"]
            rows.append({"Batch": name, "Rule": rule, "Replay": f"{time:.3f}"})
    print_table("Median ms to replay `padded` from a CUDA graph:", rows)


def report_start() -> None:
    """It must come first, as it times what a process does once."""
    device, times = current_gpu(), {}
    torch.ones(1, device=device).cpu()
    with TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
        major, minor = torch.cuda.get_device_capability(device)
        for name, step in {
            "Loading NVRTC": Nvrtc.find,
            "Compiling the CUDA kernels": lambda: Cubin(10 * major + minor).load(),
            "Loading them from the cache, and their self-check": lambda: dispatch.cuda_problem(device),
            "Importing Triton and loading its kernel": lambda: warm_triton(device),
            "Triton's self-check": lambda: dispatch.triton_problem(device),
        }.items():
            times[name] = timeit(step, number=1)
    print_table(
        "Once in a process:", [{"Step": name, "ms": f"{1e3 * time:,.0f}"} for name, time in times.items()]
    )


def warm_triton(device: torch.device) -> None:
    engine, job = (
        CpuEngine(dispatch.simd_level(), triton=True),
        GraphBuilder(*RULES[NEAREST], device=device)._job(),
    )
    engine.run(geometry_of(rattled_fcc(np.random.default_rng(0), (1, 1, 1))), [], job, Stage.EXPAND)


def main() -> None:
    torch.set_num_threads(1)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    report_start()
    report_replays(list(make_workloads()))


if __name__ == "__main__":
    main()
