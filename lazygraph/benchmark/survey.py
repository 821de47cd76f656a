"""Everything that `lazygraph bench` measures. The fields of these classes are the keys of its JSON."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lazygraph.benchmark.comparison import PEERS, Comparison, compare_with
from lazygraph.benchmark.machine import Machine, describe_machine
from lazygraph.benchmark.workload import (
    Gain,
    Throughput,
    Workload,
    draw_indices,
    draw_sample,
    fill_batches,
    measure_gain,
    measure_throughput,
    weigh_cache,
    weigh_structures,
)
from lazygraph.engine.dispatch import find_route
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import Structures


@dataclass(frozen=True)
class Result:
    """The figures for one rule. `cache_bytes` is for the whole source, scaled by atoms from the sample."""

    rule: str
    search: str
    line_graph: str | None
    throughput: Throughput
    cache_bytes: int
    symmetry: Gain
    peers: list[Comparison]


@dataclass(frozen=True)
class Survey:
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
        workload = Workload(batches, neighbors, line_graph, device, threads, seconds)
        announce(f"Timing {rule}")
        throughput = measure_throughput(workload)
        cache_bytes = (
            weigh_cache(workload.builder(), sample, batch_size) * atoms // max(len(sample.numbers), 1)
        )
        gain = measure_gain(workload.builder(), structures, draw_indices(len(structures), len(sample)))
        peers = []
        for peer in PEERS if compare else ():
            announce(f"Comparing {rule} with {peer.name}")
            peers.append(compare_with(peer, workload))
        route = find_route(device, line_graph is not None)
        line_graph_code = route.line_graph if line_graph else None
        results.append(Result(rule, route.search, line_graph_code, throughput, cache_bytes, gain, peers))
    return Survey(
        source=source,
        structures=len(structures),
        atoms=atoms,
        structure_bytes=weigh_structures(structures),
        sampled=len(sample),
        batch_size=batch_size,
        machine=describe_machine(device, threads),
        results=results,
    )


def _name_rule(neighbors: Radius | Nearest) -> str:
    return f"Nearest({neighbors.k})" if isinstance(neighbors, Nearest) else f"Radius({neighbors.cutoff:g})"
