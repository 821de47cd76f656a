"""lazygraph's own figures: how fast it builds, in how much memory, and what a cache would weigh."""

from dataclasses import dataclass

from lazygraph.benchmark.memory import peak_gpu_bytes, peak_host_bytes
from lazygraph.benchmark.timing import one_pass, time_interleaved
from lazygraph.benchmark.workload import Workload, split_batches
from lazygraph.builder import GraphBuilder
from lazygraph.structures import GEOMETRY, Structures

# What a cache would have to hold besides the structures.
_CACHED_FIELDS = ("edge_index", "shifts", "vectors", "distances", "triplet_index", "cosines")


@dataclass(frozen=True)
class Throughput:
    """`peak_memory_bytes` is on the device that builds, and None where that cannot be measured."""

    structures_per_second: float
    edges_per_second: float
    triplets_per_second: float | None
    milliseconds_per_batch: float
    milliseconds_per_reduced_batch: float
    peak_memory_bytes: int | None


def measure_throughput(workload: Workload) -> Throughput:
    build, batches = workload.builder(), workload.batches
    counts = [build.count(batch) for batch in batches]
    seconds, reduced_seconds = (
        _time_pass(build, workload),
        _time_pass(workload.builder(symmetry=True), workload),
    )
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
