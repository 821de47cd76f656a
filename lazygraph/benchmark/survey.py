"""What `lazygraph bench` measures. The fields of `Survey` and its parts are the keys of its JSON."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

import torch

from lazygraph.benchmark.machine import Machine, describe_machine, installed_version
from lazygraph.benchmark.measure import median_seconds, one_pass, peak_bytes
from lazygraph.benchmark.peers import (
    ALIGNN_PEERS,
    RADIUS_PEERS,
    OtherEdgesError,
    Peer,
    UnsuitableError,
    prepare_checked,
)
from lazygraph.benchmark.workload import (
    SymmetryGain,
    cache_bytes,
    draw_sample,
    fill_batches,
    measure_symmetry,
)
from lazygraph.builder import GraphBuilder
from lazygraph.engine.dispatch import find_route
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import GEOMETRY, Structures

PEERS: tuple[type[Peer], ...] = (*ALIGNN_PEERS, *RADIUS_PEERS)

# A peer may take this many times the allotted seconds to finish one batch, before the batch is cut short.
_MAX_OVERRUN = 10


@dataclass(frozen=True)
class Trial:
    """The batches to build, by which rules, where, and for at least how many seconds."""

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


@dataclass(frozen=True)
class Throughput:
    """How fast lazygraph builds. `peak_memory_bytes` is on its device, or None if it cannot be measured."""

    structures_per_second: float
    edges_per_second: float
    triplets_per_second: float | None
    milliseconds_per_batch: float
    milliseconds_per_reduced_batch: float
    peak_memory_bytes: int | None


@dataclass(frozen=True)
class Comparison:
    """A peer's time and ours on a sample of `structures`, or else the `reason` why there are none.

    Ours is the time to a `Graph`. The `finished` one is to the batch that the peer's models take, if any.
    """

    peer: str
    version: str | None
    status: Literal["timed", "unsuitable", "not_installed", "other_edges", "failed"]
    reason: str | None = None
    structures: int | None = None
    peer_seconds_per_structure: float | None = None
    lazygraph_seconds_per_structure: float | None = None
    speedup: float | None = None
    finished_seconds_per_structure: float | None = None
    finished_speedup: float | None = None


@dataclass(frozen=True)
class Result:
    """The figures for one rule. `cache_bytes` is for the whole source, scaled by atoms from the sample."""

    rule: str
    search: str
    line_graph: str | None
    throughput: Throughput
    cache_bytes: int
    symmetry: SymmetryGain
    peers: list[Comparison]


@dataclass(frozen=True)
class Survey:
    """The size of a source, and the figures of each rule on a sample of it."""

    source: str
    structures: int
    atoms: int
    structure_bytes: int
    sampled: int
    batch_size: int
    machine: Machine
    results: list[Result]


def run_survey(
    source: str,
    structures: Structures,
    rules: Sequence[tuple[Radius | Nearest, LineGraph | None]],
    *,
    sample_size: int,
    batch_size: int,
    device: torch.device,
    seconds: float,
    compare: bool,
    announce: Callable[[str], None],
) -> Survey:
    """Measure each pair of rules with torch's number of threads, and `announce` each step first."""
    threads, atoms = torch.get_num_threads(), len(structures.numbers)
    sample = draw_sample(structures, max(sample_size, batch_size))
    batches = fill_batches(sample, batch_size)
    results = []
    for neighbors, line_graph in rules:
        rule = _name_rule(neighbors)
        trial = Trial(batches, neighbors, line_graph, device, threads, seconds)
        announce(f"Timing {rule}")
        throughput = _measure_throughput(trial)
        counts = trial.builder().count(sample)
        sample_bytes = int(cache_bytes(counts.num_edges.numpy(), counts.num_triplets.numpy()).sum())
        symmetry = measure_symmetry(trial.builder(), sample)
        peers = []
        if compare:
            for peer in PEERS:
                announce(f"Comparing {rule} with {peer.name}")
                peers.append(compare_with(peer, trial))
        route = find_route(device, line_graph is not None)
        result = Result(
            rule=rule,
            search=route.search,
            line_graph=route.line_graph if line_graph else None,
            throughput=throughput,
            cache_bytes=sample_bytes * atoms // max(len(sample.numbers), 1),
            symmetry=symmetry,
            peers=peers,
        )
        results.append(result)
    return Survey(
        source=source,
        structures=len(structures),
        atoms=atoms,
        structure_bytes=sum(getattr(structures, name).nbytes for name in GEOMETRY),
        sampled=len(sample),
        batch_size=batch_size,
        machine=describe_machine(device, threads),
        results=results,
    )


def _name_rule(neighbors: Radius | Nearest) -> str:
    return f"Nearest({neighbors.k})" if isinstance(neighbors, Nearest) else f"Radius({neighbors.cutoff:g})"


def _measure_throughput(trial: Trial) -> Throughput:
    build, batches = trial.builder(), trial.batches
    counts = [build.count(batch) for batch in batches]
    edges = sum(int(count.num_edges.sum()) for count in counts)
    triplets = sum(int(count.num_triplets.sum()) for count in counts)
    seconds = _time_pass(build, trial)
    reduced_seconds = _time_pass(trial.builder(symmetry=True), trial)
    return Throughput(
        structures_per_second=sum(map(len, batches)) / seconds,
        edges_per_second=edges / seconds,
        triplets_per_second=triplets / seconds if trial.line_graph else None,
        milliseconds_per_batch=1e3 * seconds / len(batches),
        milliseconds_per_reduced_batch=1e3 * reduced_seconds / len(batches),
        peak_memory_bytes=peak_bytes(trial.builder(), batches, trial.device),
    )


def _time_pass(build: GraphBuilder, trial: Trial) -> float:
    work = {"build": one_pass(build, trial.batches)}
    return median_seconds(work, seconds=trial.seconds, device=trial.device)["build"]


def compare_with(peer_type: type[Peer], trial: Trial) -> Comparison:
    """Time a peer against lazygraph on the same structures, after checking that both find the same edges."""
    name, version = peer_type.name, installed_version(peer_type.package)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a peer's deprecations are nothing that our user can act on
            peer = peer_type(trial.neighbors, trial.line_graph, trial.threads)
            count, times = _time_both_sides(peer, trial)
    except UnsuitableError as error:
        return Comparison(name, version, "unsuitable", str(error))
    except OtherEdgesError as error:
        return Comparison(name, version, "other_edges", str(error))
    except ModuleNotFoundError as error:
        return Comparison(name, version, "not_installed", f"{error.name} is not installed")
    except Exception as error:  # whatever breaks in one peer must not cost the figures of the others
        return Comparison(name, version, "failed", f"failed with {type(error).__name__}: {error}")
    theirs, ours, finished = times["peer"], times["graph"], times.get("finished")
    return Comparison(
        name,
        version,
        "timed",
        structures=count,
        peer_seconds_per_structure=theirs,
        lazygraph_seconds_per_structure=ours,
        speedup=theirs / ours,
        finished_seconds_per_structure=finished,
        finished_speedup=theirs / finished if finished else None,
    )


def _time_both_sides(peer: Peer, trial: Trial) -> tuple[int, dict[str, float]]:
    """Return the size of the sample, and the seconds that each side takes for one of its structures."""
    build = GraphBuilder(peer.neighbors, peer.line_graph, device=trial.device, threads=trial.threads)
    prepared = _prepare_sample(peer, build, trial.batches, trial.seconds)
    batches = [batch[: len(items)] for batch, items in zip(trial.batches, prepared, strict=False)]
    work = {"peer": one_pass(peer.build, prepared), "graph": one_pass(build, batches)}
    collate = peer.collate(trial.device, trial.threads)
    if collate is not None:
        work["finished"] = one_pass(collate, batches)
    times = median_seconds(work, seconds=trial.seconds, device=trial.device)
    count = sum(map(len, batches))
    return count, {side: seconds / count for side, seconds in times.items()}


def _prepare_sample(
    peer: Peer, build: GraphBuilder, batches: Sequence[Structures], seconds: float
) -> list[list[Any]]:
    """Return as many of the first batches as the peer gets through in about `seconds`, in its own form."""
    sample: list[list[Any]] = []
    start = perf_counter()
    for batch in batches:
        sample.append([])
        for prepared in prepare_checked(peer, build, batch):
            sample[-1].append(prepared)
            if perf_counter() - start > _MAX_OVERRUN * seconds:
                break
        if perf_counter() - start > seconds:
            break
    return sample
