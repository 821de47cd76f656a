"""Times the CPU engine against other libraries on real data, and how it scales with atoms and threads."""

import argparse
import os
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from ase.build import bulk

from bench.common import DATA, MB, print_table, read_data
from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, Structures
from lazygraph.benchmark.machine import describe_machine, installed_version
from lazygraph.benchmark.measure import Work, format_number, median_seconds, one_pass, peak_bytes
from lazygraph.benchmark.peers import (
    RADIUS_PEERS,
    CacheInRam,
    KNearest,
    Peer,
    PickledCache,
    PureTorch,
    Vesin,
    prepare_checked,
)
from lazygraph.benchmark.workload import split_batches
from lazygraph.engine.dispatch import simd_level

CPU = torch.device("cpu")
BATCH_SIZE = 64
# Which frames of each data set are timed: enough to be typical, and few enough for the slowest peer.
FRAMES = {
    "crystals": slice(0, 8192, 8),
    "mofs": slice(128),
    "slabs": slice(384),
    "molecules": slice(1024),
}
ALIGNN_CRYSTALS = 256
# Repeats of a crystal with 50 atoms, which make 5,000 and 50,000.
SMALL_CELL, LARGE_CELL = (5, 5, 4), (10, 10, 10)

NEAREST = GraphBuilder(Nearest(12), LineGraph(), device="cpu", threads=1)
NEAREST_NAME = "`Nearest(12)` with line graph"


class Row(NamedTuple):
    """Two figures in `unit`. Their ratio is `other / ours`, or with `is_growth` `ours / other`."""

    work: str
    against: str
    ours: float
    other: float
    unit: str = "µs"
    is_growth: bool = False

    def cells(self) -> dict[str, str]:
        if self.is_growth:
            ratio = f"{format_number(self.ours / self.other)}× as much"
        else:
            ratio = f"{format_number(self.other / self.ours)}× as fast"
        return {
            "Work": self.work,
            "Against": self.against,
            "lazygraph": f"{format_number(self.ours)} {self.unit}",
            "The other": f"{format_number(self.other)} {self.unit}",
            "Ratio": ratio,
        }


@cache
def read_sample(name: str) -> Structures:
    return read_data(name)[FRAMES[name]].replace(properties=None, atom_properties=None)


def supercell(repeats: tuple[int, int, int]) -> Structures:
    crystal = next(crystal for crystal in read_sample("crystals") if len(crystal.numbers) == 50)
    return Structures.from_objects(crystal.to_ase()[0].repeat(repeats))


def radius_builder(cutoff: float) -> GraphBuilder:
    return GraphBuilder(Radius(cutoff), device="cpu", threads=1)


def time_each(work: dict[str, Work], count: int = 1, seconds: float = 3) -> dict[str, float]:
    """Return the microseconds for each of the `count` structures that every piece of work goes through."""
    times = median_seconds(work, seconds=seconds, min_rounds=5)
    return {name: 1e6 * median / count for name, median in times.items()}


def peer_pass(peer_type: type[Peer], build: GraphBuilder, batches: Sequence[Structures]) -> Work:
    """Return a peer's pass over the batches under the rules of `build`, after checking its edges."""
    assert isinstance(build.neighbors, Radius | Nearest)
    peer = peer_type(build.neighbors, build.line_graph, threads=1)
    same_edges = GraphBuilder(peer.neighbors, device="cpu")
    return one_pass(peer.build, [list(prepare_checked(peer, same_edges, batch)) for batch in batches])


def radius_times(structures: Structures, cutoff: float, peers: Sequence[type[Peer]]) -> dict[str, float]:
    build, batches = radius_builder(cutoff), split_batches(structures, BATCH_SIZE)
    work = {"lazygraph": one_pass(build, batches)}
    for peer in peers:
        work[peer.name] = peer_pass(peer, build, batches)
    return time_each(work, len(structures))


@cache
def sample_times(name: str, cutoff: float) -> dict[str, float]:
    """Time a data set once, so that the table and the chart show the same figures."""
    return radius_times(read_sample(name), cutoff, RADIUS_PEERS)


def alignn_times() -> dict[str, float]:
    """Time lazygraph and ALIGNN's builders and caches, each up to the batch that ALIGNN's model takes."""
    batches = split_batches(read_sample("crystals")[:ALIGNN_CRYSTALS], BATCH_SIZE)
    collate = KNearest(Nearest(12), LineGraph(), threads=1).collate(CPU, threads=1)
    work = {"lazygraph": one_pass(collate, batches)}
    for peer in (KNearest, PureTorch, PickledCache, CacheInRam):
        work[peer.name] = peer_pass(peer, NEAREST, batches)
    return time_each(work, ALIGNN_CRYSTALS)


def against_fastest_peer(name: str, cutoff: float) -> Iterator[Row]:
    times = sample_times(name, cutoff)
    fastest = min((peer.name for peer in RADIUS_PEERS), key=times.__getitem__)
    yield Row(f"`Radius({cutoff})`, {name}", f"{fastest}, the fastest", times["lazygraph"], times[fastest])


def large_cell() -> Iterator[Row]:
    cell = supercell(LARGE_CELL)
    times = radius_times(cell, 5, [Vesin])
    work = f"`Radius(5)`, one cell of {len(cell.numbers):,} atoms"
    yield Row(work, "vesin", times["lazygraph"] / 1e3, times["vesin"] / 1e3, "ms")


def scaling() -> Iterator[Row]:
    small, large = supercell(SMALL_CELL), supercell(LARGE_CELL)
    for name, build in {NEAREST_NAME: NEAREST, "`Radius(5)`": radius_builder(5)}.items():
        work = f"{name}, one cell of {len(large.numbers):,} atoms"
        against = f"for {len(small.numbers):,} atoms"
        times = time_each({"large": partial(build, large), "small": partial(build, small)})
        large_time, small_time = times["large"] / 1e3, times["small"] / 1e3
        yield Row(work, f"the time {against}", large_time, small_time, "ms", is_growth=True)
        large_peak, small_peak = (peak_bytes(build, [cell], CPU) for cell in (large, small))
        if large_peak is None or small_peak is None:
            sys.exit("Peak memory can be measured only on Linux. Leave out the scaling rows.")
        yield Row(work, f"the memory {against}", large_peak / MB, small_peak / MB, "MB", is_growth=True)


def one_at_a_time() -> Iterator[Row]:
    """Time single structures, as in dynamics, where the fixed cost of a call matters most."""
    crystals, build = read_sample("crystals"), radius_builder(5)
    vesin = Vesin(Radius(5), None, threads=1)
    silicon = bulk("Si", cubic=True)
    for name, frames in (
        ("one ASE `Atoms` of 8 atoms, silicon", [silicon] * BATCH_SIZE),
        ("one ASE `Atoms` of 8 atoms, crystals", crystals[crystals.num_atoms == 8].to_ase()),
        ("one ASE crystal at a time", crystals.to_ase()),
    ):
        list(prepare_checked(vesin, build, Structures.from_objects(frames)))  # only for its check
        work = {
            "lazygraph": one_pass(build, frames),
            "vesin": one_pass(
                lambda atoms: vesin.search(atoms.positions, atoms.cell.array, atoms.pbc), frames
            ),
        }
        times = time_each(work, len(frames))
        yield Row(f"`Radius(5)`, {name}", "vesin", times["lazygraph"], times["vesin"])


def on_cores(cores: set[int], work: Work) -> Work:
    def pinned() -> None:
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
        work()
        os.sched_setaffinity(0, allowed)

    return pinned


def two_threads() -> Iterator[Row]:
    """Time two threads against one. Cores can differ in speed, so one thread runs on each in turn."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with_two = GraphBuilder(NEAREST.neighbors, NEAREST.line_graph, device="cpu", threads=2)
    for name, structures, batch_size in (
        ("crystals", read_sample("crystals"), BATCH_SIZE),
        ("crystals in batches of 512", read_sample("crystals"), 512),
        ("mofs", read_sample("mofs"), BATCH_SIZE),
        ("one cell of 50,000 atoms", supercell(LARGE_CELL), 1),
    ):
        batches = split_batches(structures, batch_size)
        work = {"two": on_cores(set(cores), one_pass(with_two, batches))}
        work |= {f"core {core}": on_cores({core}, one_pass(NEAREST, batches)) for core in cores}
        times = time_each(work, len(structures), seconds=15)
        two, one = times.pop("two"), statistics.harmonic_mean(times.values())
        yield Row(f"{NEAREST_NAME}, two threads, {name}", "one thread", two, one)


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    "crystals": partial(against_fastest_peer, "crystals", 5),
    "long-radius": partial(against_fastest_peer, "crystals", 8),
    "mofs": partial(against_fastest_peer, "mofs", 5),
    "slabs": partial(against_fastest_peer, "slabs", 5),
    "molecules": partial(against_fastest_peer, "molecules", 5),
    "large-cell": large_cell,
    "scaling": scaling,
    "one-at-a-time": one_at_a_time,
    "threads": two_threads,
}


def draw_chart(path: Path) -> None:
    """Draw the manual's chart of crystals a second, for lazygraph and its peers."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    panels = {
        "the batch that ALIGNN's model takes": alignn_times(),
        "all pairs within 5 Å": sample_times("crystals", 5),
    }
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    all_axes = figure.subplots(len(panels), height_ratios=[len(times) for times in panels.values()])
    for axes, (title, times) in zip(all_axes, panels.items(), strict=True):
        names = sorted(times, key=times.__getitem__, reverse=True)
        rates = [1e6 / times[name] for name in names]
        colors = ["#0b6fb8" if name == "lazygraph" else "#b4bcc4" for name in names]
        bars = axes.barh(names, rates, color=colors)
        axes.bar_label(bars, [format_number(rate) for rate in rates], padding=4)
        heading = f"Crystals a second on one CPU thread: {title}"
        axes.set_title(heading, loc="left", fontsize=10, fontweight="bold")
        axes.margins(x=0.1)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    # Text stays text, and ids do not change from run to run.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lazygraph"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.engine", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=GROUPS, default=list(GROUPS), help="measure only these")
    parser.add_argument("--chart", type=Path, help="also draw this run's figures into an SVG file")
    arguments = parser.parse_args()
    if not DATA.is_dir():
        parser.error(f"{DATA} is missing. Set LAZYGRAPH_SHARED to the folder that holds data/.")
    torch.set_num_threads(1)

    packages = ("torch", "alignn", "dgl", "vesin", "pymatgen", "matscipy")
    versions = ", ".join(f"{package} {installed_version(package)}" for package in packages)
    print(f"{describe_machine(CPU, threads=1)}, {simd_level()}; {versions}.")
    rows: list[Row] = []
    for name in arguments.rows:
        rows += GROUPS[name]()
    title = f"Medians for one structure, in batches of {BATCH_SIZE} unless the row says otherwise:"
    print_table(title, [row.cells() for row in rows])
    if arguments.chart:
        with redirect_stdout(sys.stderr):  # DGL prints when it is first imported
            draw_chart(arguments.chart)


if __name__ == "__main__":
    main()
