"""Measures how far the CPU engine is from the time that its outputs alone take. Prints a Markdown table."""

from collections.abc import Iterator

import numpy as np
import torch

from bench.workloads import (
    BATCH_SIZE,
    LARGE_CELL,
    NEAREST,
    NEAREST_NAME,
    radius_builder,
    read,
    supercell,
    time_each,
)
from lazygraph import Graph, GraphBuilder, Structures
from lazygraph.benchmark.display import format_number
from lazygraph.benchmark.timing import one_pass
from lazygraph.benchmark.workload import split_batches
from lazygraph.data.prefetch import tensors_in


def workloads() -> Iterator[tuple[str, GraphBuilder, Structures]]:
    for name in ("crystals", "mofs"):
        yield f"{NEAREST_NAME}, {name}", NEAREST, read(name)
    for name in ("crystals", "mofs", "slabs", "molecules"):
        yield f"`Radius(5)`, {name}", radius_builder(5), read(name)
    yield "`Radius(8)`, crystals", radius_builder(8), read("crystals")
    cell = supercell(LARGE_CELL)
    yield f"`Radius(5)`, one cell of {len(cell.numbers):,} atoms", radius_builder(5), cell


def output_bytes(graph: Graph) -> list[int]:
    return [tensor.nbytes for tensor in tensors_in(graph)]


def allocate_and_write(sizes: list[int]) -> list[np.ndarray]:
    return [np.ones(size, np.uint8) for size in sizes]


def measure(build: GraphBuilder, structures: Structures) -> tuple[float, dict[str, float]]:
    """Return the bytes of output and the microseconds of each contestant, for one structure."""
    batches = split_batches(structures, BATCH_SIZE)
    sizes = [output_bytes(build(batch)) for batch in batches]
    reused = np.empty(max(map(sum, sizes)), np.uint8)
    work = {
        "lazygraph": one_pass(build, batches),
        "fresh": one_pass(allocate_and_write, sizes),
        "reused": one_pass(lambda total: reused[:total].fill(1), map(sum, sizes)),
    }
    return sum(map(sum, sizes)) / len(structures), time_each(work, len(structures))


def main() -> None:
    torch.set_num_threads(1)
    print("| Work | Output, kB | lazygraph, µs | Allocate and write, µs | Write alone, µs | Ratio |")
    print("| --- | ---: | ---: | ---: | ---: | ---: |")
    for name, build, structures in workloads():
        size, times = measure(build, structures)
        figures = map(format_number, (size / 1e3, *times.values(), times["lazygraph"] / times["reused"]))
        print(f"| {name} | {' | '.join(figures)}× |", flush=True)


if __name__ == "__main__":
    main()
