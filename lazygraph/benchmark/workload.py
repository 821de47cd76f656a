"""The work that a benchmark times, and lazygraph's own figures on it: speed, memory and gain by symmetry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lazygraph.benchmark.machine import peak_gpu_bytes, peak_host_bytes
from lazygraph.benchmark.timing import one_pass, synchronizer, time_interleaved
from lazygraph.builder import GraphBuilder
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import GEOMETRY, Structures
from lazygraph.structures.ragged import Integers

# What a cache would have to hold besides the structures.
_CACHED_FIELDS = ("edge_index", "shifts", "vectors", "distances", "triplet_index", "cosines")

# Atoms, edges and triplets in the sample, which then takes a few seconds at most.
_MOST_MEMBERS = 2**25


@dataclass(frozen=True)
class Workload:
    """Batches to build, by which rules, where, and for at least how many seconds."""

    batches: Sequence[Structures]
    neighbors: Radius | Nearest
    line_graph: LineGraph | None
    device: torch.device
    threads: int
    seconds: float

    def builder(self, symmetry: bool = False) -> GraphBuilder:
        return GraphBuilder(
            self.neighbors, self.line_graph, symmetry=symmetry, device=self.device, threads=self.threads
        )

    def synchronize(self) -> None:
        synchronizer(self.device)()


def draw_indices(count: int, size: int) -> Integers:
    """Return up to `size` of the numbers below `count`, shuffled in the same way on every run."""
    return np.random.default_rng(0).choice(count, min(size, count), replace=False)


def draw_sample(structures: Structures, size: int) -> Structures:
    """Return up to `size` structures without their labels, shuffled in the same way on every run."""
    return structures[draw_indices(len(structures), size)].replace(properties=None, atom_properties=None)


def split_batches(structures: Structures, batch_size: int) -> list[Structures]:
    return [structures[begin : begin + batch_size] for begin in range(0, len(structures), batch_size)]


def fill_batches(structures: Structures, batch_size: int) -> list[Structures]:
    """Return whole batches only: the last one starts over with the first structures."""
    shape = (math.ceil(len(structures) / batch_size), batch_size)
    return [structures[indices] for indices in np.resize(np.arange(len(structures)), shape)]


@dataclass(frozen=True)
class Throughput:
    """How fast lazygraph builds. `peak_memory_bytes` is on its device, or None if it cannot be measured."""

    structures_per_second: float
    edges_per_second: float
    triplets_per_second: float | None
    milliseconds_per_batch: float
    milliseconds_per_reduced_batch: float
    peak_memory_bytes: int | None


def measure_throughput(workload: Workload) -> Throughput:
    build, batches = workload.builder(), workload.batches
    counts = [build.count(batch) for batch in batches]
    seconds = _time_pass(build, workload)
    reduced_seconds = _time_pass(workload.builder(symmetry=True), workload)
    triplets = sum(int(count.num_triplets.sum()) for count in counts)
    return Throughput(
        structures_per_second=sum(map(len, batches)) / seconds,
        edges_per_second=sum(int(count.num_edges.sum()) for count in counts) / seconds,
        triplets_per_second=triplets / seconds if workload.line_graph else None,
        milliseconds_per_batch=1e3 * seconds / len(batches),
        milliseconds_per_reduced_batch=1e3 * reduced_seconds / len(batches),
        peak_memory_bytes=_peak_bytes(workload),
    )


def weigh_structures(structures: Structures) -> int:
    """Return the bytes that the geometry takes, which is all that lazygraph keeps."""
    return sum(getattr(structures, name).nbytes for name in GEOMETRY)


def weigh_cache(build: GraphBuilder, structures: Structures, batch_size: int) -> int:
    """Return the bytes that the edges and triplets of all the structures take."""
    graphs = map(build, split_batches(structures, batch_size))
    tensors = (getattr(graph, name) for graph in graphs for name in _CACHED_FIELDS)
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def _time_pass(build: GraphBuilder, workload: Workload) -> float:
    work = {"build": one_pass(build, workload.batches)}
    return time_interleaved(work, seconds=workload.seconds, synchronize=workload.synchronize)["build"].median


def _peak_bytes(workload: Workload) -> int | None:
    if workload.device.type == "cuda":
        return peak_gpu_bytes(workload.builder(), workload.batches, workload.device)
    return peak_host_bytes(workload.builder(), workload.batches) if workload.device.type == "cpu" else None


@dataclass(frozen=True)
class Gain:
    """How many times fewer rows the reduced graphs of a sample of `structures` have. None if it has none."""

    structures: int
    fewer_atoms: float | None
    fewer_edges: float | None
    fewer_triplets: float | None


def measure_gain(build: GraphBuilder, structures: Structures, indices: Integers) -> Gain:
    """Reduce the graphs of those structures, in that order, for as long as the sample is small."""
    sample = structures[indices]
    whole = torch.stack(build.count(sample))
    sizes = whole.sum(0)
    is_small = sizes <= _MOST_MEMBERS
    kept = (is_small & ((sizes * is_small).cumsum(0) <= _MOST_MEMBERS)).nonzero()[:, 0]
    reducing = GraphBuilder(build.neighbors, build.line_graph, symmetry=True, device=build.device)
    members = whole[:, kept].sum(1).tolist()
    classes = torch.stack(reducing.count(sample[kept])).sum(1).tolist()
    atoms, edges, triplets = (
        round(before / after, 2) if before else None for before, after in zip(members, classes, strict=True)
    )
    return Gain(len(kept), atoms, edges, triplets)
