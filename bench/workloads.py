"""The structures and rules that the CPU benchmarks time."""

from functools import cache

from bench.real_data import DATA
from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, Structures, load
from lazygraph.benchmark.timing import Work, time_interleaved

BATCH_SIZE = 64
# Which frames of each data set are timed: enough to be typical, and few enough for the slowest peer.
FRAMES = {
    "crystals": slice(0, 8192, 8),
    "mofs": slice(128),
    "slabs": slice(384),
    "molecules": slice(1024),
}
# Of a crystal with 50 atoms, so 5,000 and 50,000.
SMALL_CELL, LARGE_CELL = (5, 5, 4), (10, 10, 10)

NEAREST = GraphBuilder(Nearest(12), LineGraph(), device="cpu", threads=1)
NEAREST_NAME = "`Nearest(12)` with line graph"


@cache
def read(name: str) -> Structures:
    structures = load(DATA / f"{name}.extxyz.gz", primitive=False)[FRAMES[name]]
    return structures.replace(properties=None, atom_properties=None)


def supercell(repeats: tuple[int, int, int]) -> Structures:
    crystal = next(crystal for crystal in read("crystals") if len(crystal.numbers) == 50)
    return Structures.from_objects(crystal.to_ase()[0].repeat(repeats))


def radius_builder(cutoff: float) -> GraphBuilder:
    return GraphBuilder(Radius(cutoff), device="cpu", threads=1)


def time_each(work: dict[str, Work], count: int = 1, seconds: float = 3) -> dict[str, float]:
    """Return the microseconds for each of the `count` structures that every piece of work goes through."""
    timings = time_interleaved(work, seconds=seconds, min_rounds=5)
    return {name: 1e6 * timing.median / count for name, timing in timings.items()}
