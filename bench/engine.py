"""Measures the CPU engine against its targets on real data, and prints a Markdown table."""

import argparse
import itertools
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

from bench.real_data import DATA
from bench.workloads import (
    BATCH_SIZE,
    LARGE_CELL,
    NEAREST,
    NEAREST_NAME,
    SMALL_CELL,
    radius_builder,
    read,
    supercell,
    time_each,
)
from lazygraph import GraphBuilder, Nearest, Radius, Structures
from lazygraph.benchmark.alignn_peers import CacheInRam, KNearest, PickledCache, PureTorch
from lazygraph.benchmark.comparison import prepare_checked
from lazygraph.benchmark.display import format_number
from lazygraph.benchmark.machine import describe_machine, installed_version, peak_host_bytes
from lazygraph.benchmark.peers import RADIUS_PEERS, Peer, Vesin
from lazygraph.benchmark.timing import Work, one_pass
from lazygraph.benchmark.workload import split_batches
from lazygraph.engine.dispatch import simd_level

ALIGNN_CRYSTALS = 256


class Row(NamedTuple):
    """`ours` and `other` are in `unit`. The ratio is the speedup, or with `is_growth` its inverse."""

    work: str
    against: str
    ours: float
    other: float
    unit: str
    target: float
    is_growth: bool = False

    def cells(self) -> list[str]:
        ratio = self.ours / self.other if self.is_growth else self.other / self.ours
        is_met = ratio <= self.target if self.is_growth else ratio >= self.target
        return [
            self.work,
            self.against,
            *(f"{format_number(value)} {self.unit}" for value in (self.ours, self.other)),
            f"{format_number(ratio)}×",
            f"{'at most ' if self.is_growth else ''}{format_number(self.target)}×",
            "yes" if is_met else "**no**",
        ]


def race(
    build: GraphBuilder,
    peer_types: Sequence[type[Peer]],
    structures: Structures,
    **also: Callable[..., object],
) -> dict[str, float]:
    """Time `build` and the peers in turns, after checking each peer's edges under its own conventions."""
    assert isinstance(build.neighbors, Radius | Nearest)
    batches = split_batches(structures, BATCH_SIZE)
    work = {"lazygraph": one_pass(build, batches)}
    work |= {name: one_pass(other, batches) for name, other in also.items()}
    for peer_type in peer_types:
        peer = peer_type(build.neighbors, build.line_graph, threads=1)
        alike = GraphBuilder(peer.neighbors, device="cpu")
        work[peer.name] = one_pass(
            peer.build, [list(prepare_checked(peer, alike, batch)) for batch in batches]
        )
    return time_each(work, len(structures))


@cache
def nearest_times() -> dict[str, float]:
    collate = KNearest(Nearest(12), NEAREST.line_graph, threads=1).collate(torch.device("cpu"), threads=1)
    peers = [KNearest, PureTorch, PickledCache, CacheInRam]
    return race(NEAREST, peers, read("crystals")[:ALIGNN_CRYSTALS], finished=collate)


@cache
def radius_times(name: str, cutoff: float) -> dict[str, float]:
    return race(radius_builder(cutoff), RADIUS_PEERS, read(name))


def against_alignn() -> Iterator[Row]:
    times = nearest_times()
    work, ours = f"{NEAREST_NAME}, crystals", times["lazygraph"]
    yield Row(work, "ALIGNN's `k-nearest` builder", ours, times[KNearest.name], "µs", 1000)
    yield Row(work, "`dgl.batch` from a cache in RAM", ours, times[CacheInRam.name], "µs", 2.5)


def against_best_peer(name: str, cutoff: float, target: float) -> Iterator[Row]:
    times = radius_times(name, cutoff)
    best = min((peer.name for peer in RADIUS_PEERS), key=times.__getitem__)
    work = f"`Radius({cutoff})`, {name}"
    yield Row(work, f"the best peer, {best}", times["lazygraph"], times[best], "µs", target)


def large_cell() -> Iterator[Row]:
    cell = supercell(LARGE_CELL)
    times = race(radius_builder(5), [Vesin], cell)
    work = f"`Radius(5)`, one cell of {len(cell.numbers):,} atoms"
    yield Row(work, "vesin", times["lazygraph"] / 1e3, times["vesin"] / 1e3, "ms", 2)


def scaling() -> Iterator[Row]:
    small, large = supercell(SMALL_CELL), supercell(LARGE_CELL)
    for name, build in {NEAREST_NAME: NEAREST, "`Radius(5)`": radius_builder(5)}.items():
        work = f"{name}, one cell of {len(large.numbers):,} atoms"
        against = f"for {len(small.numbers):,} atoms"
        times = time_each({"large": partial(build, large), "small": partial(build, small)})
        yield Row(work, f"the time {against}", times["large"] / 1e3, times["small"] / 1e3, "ms", 12, True)
        large_peak, small_peak = (peak_host_bytes(build, [cell]) for cell in (large, small))
        if large_peak is None or small_peak is None:
            sys.exit("Peak memory can be measured only on Linux. Leave out the scaling rows.")
        yield Row(work, f"the memory {against}", large_peak / 1e6, small_peak / 1e6, "MB", 12, True)


def one_at_a_time() -> Iterator[Row]:
    """In dynamics the call's fixed cost matters, and most of all for the smallest and emptiest cell."""
    crystals, build = read("crystals"), radius_builder(5)
    vesin = Vesin(Radius(5), None, threads=1)
    silicon = bulk("Si", cubic=True)
    for name, frames, target in (
        ("one ASE `Atoms` of 8 atoms, silicon", [silicon] * BATCH_SIZE, 1),
        ("one ASE `Atoms` of 8 atoms, crystals", crystals[crystals.num_atoms == 8].to_ase(), 1),
        ("one ASE crystal at a time", crystals.to_ase(), 1.3),
    ):
        list(prepare_checked(vesin, build, Structures.from_objects(frames)))
        work = {
            "lazygraph": one_pass(build, frames),
            "vesin": one_pass(
                lambda atoms: vesin.search(atoms.positions, atoms.cell.array, atoms.pbc), frames
            ),
        }
        times = time_each(work, len(frames))
        yield Row(f"`Radius(5)`, {name}", "vesin", times["lazygraph"], times["vesin"], "µs", target)


def on_cores(cores: set[int], work: Work) -> Work:
    def pinned() -> None:
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, cores)
        work()
        os.sched_setaffinity(0, allowed)

    return pinned


def two_threads() -> Iterator[Row]:
    """The cores of a shared machine differ in pace, so one thread's is its mean on the two."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    with_two = GraphBuilder(NEAREST.neighbors, NEAREST.line_graph, device="cpu", threads=2)
    for name, structures, batch_size in (
        ("crystals", read("crystals"), BATCH_SIZE),
        ("crystals in batches of 512", read("crystals"), 512),
        ("mofs", read("mofs"), BATCH_SIZE),
        ("one cell of 50,000 atoms", supercell(LARGE_CELL), 1),
    ):
        batches = split_batches(structures, batch_size)
        work = {"two": on_cores(set(cores), one_pass(with_two, batches))}
        work |= {f"core {core}": on_cores({core}, one_pass(NEAREST, batches)) for core in cores}
        times = time_each(work, len(structures), seconds=15)
        two, one = times.pop("two"), statistics.harmonic_mean(times.values())
        yield Row(f"{NEAREST_NAME}, two threads, {name}", "one thread", two, one, "µs", 1.7)


GROUPS: dict[str, Callable[[], Iterator[Row]]] = {
    "alignn": against_alignn,
    "crystals": partial(against_best_peer, "crystals", 5, target=4),
    "long-radius": partial(against_best_peer, "crystals", 8, target=2.5),
    **{name: partial(against_best_peer, name, 5, target=2.5) for name in ("mofs", "slabs", "molecules")},
    "large-cell": large_cell,
    "scaling": scaling,
    "one-at-a-time": one_at_a_time,
    "threads": two_threads,
}


def draw_chart(path: Path) -> None:
    from bench.chart import draw

    # ALIGNN's ways end in its model's batch, so ours must too.
    to_batch = dict(nearest_times())
    to_batch["lazygraph"] = to_batch.pop("finished")
    panels = {
        "Crystals a second on one CPU thread: the batch that ALIGNN's model takes": to_batch,
        "Crystals a second on one CPU thread: all pairs within 5 Å": radius_times("crystals", 5),
    }
    draw(panels, path)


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
    print(f"{describe_machine(torch.device('cpu'), threads=1)}, {simd_level()}; {versions}.")
    print(
        f"Times are medians, for one structure, in batches of {BATCH_SIZE} unless the row says otherwise.\n"
    )
    print("| Work | Against | lazygraph | The other | Ratio | Target | Met |")
    print("| --- | --- | ---: | ---: | ---: | --- | --- |", flush=True)
    table = sys.stdout
    with redirect_stdout(sys.stderr):  # DGL prints when it is first imported
        for row in itertools.chain.from_iterable(GROUPS[name]() for name in arguments.rows):
            print(f"| {' | '.join(row.cells())} |", file=table, flush=True)
        if arguments.chart:
            draw_chart(arguments.chart)


if __name__ == "__main__":
    main()
