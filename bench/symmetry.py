"""What reducing by symmetry costs and gains on one CPU thread, each figure beside its target.

Run as `python -m bench.symmetry`, or name the parts: `reduction`, `alignn` and `no-gain`.
"""

import os
import sys
import time
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from bench.common import DATA, print_table, read_data
from bench.fused import PUBLISHED, Row, Work, best_seconds, peak_cpu_bytes, read_crystals
from lazygraph import GraphBuilder, LineGraph, Nearest, Structures
from lazygraph.alignn import Collate
from lazygraph.alignn.config import read_config
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.benchmark.measure import one_pass
from lazygraph.benchmark.workload import split_batches
from lazygraph.transforms import Rattle

PROPERTY_MODEL = PUBLISHED | {"name": "alignn_atomwise_pure", "calculate_gradient": False}
TIE_TOLERANCE = 1e-4  # as `lazygraph train` has it
BATCH_SIZE, ROUNDS = 64, 3
# These have 3.7 times fewer triplets, as the whole set does. The first 64 have 2.8, and the next 4.2.
NETWORK_CRYSTALS = slice(128, 192)
# ALIGNN would take 8 GB to train on all of them at once.
NETWORK_BATCH_SIZE = 16
STEPS = {"Training step": True, "Prediction": False}


def row(what: str, value: float, target: float | None = None, at_most: bool = False) -> Row:
    verdict = ""
    if target is not None:
        is_met = value <= target if at_most else value >= target
        verdict = f"{target:g}" + ("" if is_met else ", missed")
    return {"Measure": what, "Result": f"{value:.3g}", "Target": verdict}


def measure_reduction(batches: list[Structures]) -> tuple[float, float, float]:
    """Return how many times fewer the triplets get, and the time in bare builds and in ns a triplet."""
    build = GraphBuilder(Nearest(12), LineGraph(), device="cpu")
    whole = reduced = 0
    seconds = torch.zeros(2, dtype=torch.float64)
    for batch in batches:
        graph = build(batch)
        whole += int(graph.num_triplets.sum())
        reduced += len(graph.reduce_symmetry().triplet_weights())
        seconds += torch.tensor(
            best_seconds([partial(build, batch), graph.reduce_symmetry], ROUNDS, time.process_time)
        )
    building, reducing = seconds.tolist()
    return whole / reduced, reducing / building, 1e9 * reducing / whole


def report_reduction() -> None:
    crystals = read_crystals()
    fewer, builds, nanoseconds = measure_reduction(split_batches(crystals, BATCH_SIZE))
    rows = [
        row("Times fewer triplets", fewer, 3.3),
        row("Time of the reduction, in bare builds", builds, 10, at_most=True),
        row("The same, in ns a triplet", nanoseconds),
    ]
    atoms = crystals[crystals.num_atoms == 20][:1].to_ase()[0]
    for repeats in (2, 5, 10):
        cell = Structures.from_objects(atoms.repeat(repeats))
        rows.append(
            row(f"The same, for a supercell of {len(cell.numbers):,} atoms", measure_reduction([cell])[2])
        )
    print_table(f"`Nearest(12)` and its line graph, on {len(crystals):,} crystals:", rows)


def step(model: Any, make_batch: Any, is_training: bool, given: Any) -> None:
    with torch.set_grad_enabled(is_training):
        out = model.train(is_training)(make_batch(given))["out"]
    if is_training:
        out.abs().mean().backward()
        model.zero_grad()


def our_step(is_training: bool, symmetry: bool) -> Any:
    """Return the step on a `Structures`, which includes building and reducing its graph."""
    config = read_config({"model": PROPERTY_MODEL, "cutoff": 8.0})
    config.tie_tolerance = TIE_TOLERANCE
    return partial(step, Alignn(config), NetworkGraphs(config, torch.device("cpu"), symmetry), is_training)


def report_alignn() -> None:
    from alignn.models.alignn_atomwise_pure import ALIGNNAtomWisePure, ALIGNNAtomWisePureConfig

    crystals = read_crystals()[NETWORK_CRYSTALS]
    batches = split_batches(crystals, NETWORK_BATCH_SIZE)
    collate = Collate(
        backend="torch", device="cpu", tie_tolerance=TIE_TOLERANCE, target="formation_energy_per_atom"
    )
    finished = [collate(batch)[:-1] for batch in batches]
    model, rows = ALIGNNAtomWisePure(ALIGNNAtomWisePureConfig(**PROPERTY_MODEL)), []
    for what, is_training in STEPS.items():
        sides = (partial(step, model, tuple, is_training), finished), (our_step(is_training, True), batches)
        theirs, ours = (sum(peak_cpu_bytes(partial(call, each)) for each in given) for call, given in sides)
        rows.append(row(f"{what}: times less memory", theirs / ours, 10))
        their_time, our_time = best_seconds([one_pass(*side) for side in sides], 1, time.process_time)
        rows.append(row(f"{what}: ALIGNN's seconds", their_time))
        rows.append(row(f"{what}: times as fast", their_time / our_time, 10))
    print_table(f"The published model on {len(crystals)} crystals, against `alignn_atomwise_pure`:", rows)


def report_no_gain() -> None:
    torch.manual_seed(0)
    samples = {"molecules": read_data("molecules")[:8], "rattled cells": Rattle(0.05)(read_crystals()[:8])}
    rows = []
    for name, structures in samples.items():
        for what, is_training in STEPS.items():
            works: list[Work] = [partial(our_step(is_training, each), structures) for each in (False, True)]
            whole, reduced = best_seconds(works, 2 * ROUNDS, time.process_time)
            rows.append(row(f"{what} on {name}: % slower", 100 * (reduced / whole - 1), 3, at_most=True))
    print_table("The published model with `symmetry`, against itself without:", rows)


def main() -> None:
    reports = {"reduction": report_reduction, "alignn": report_alignn, "no-gain": report_no_gain}
    parts = sys.argv[1:] or list(reports)
    if not set(parts) <= reports.keys():
        sys.exit(f"The parts are {', '.join(reports)}, but these were named: {' '.join(parts)}")
    if not DATA.exists() or ("alignn" in parts and not find_spec("alignn")):
        print("Not measured: it needs ALIGNN (`pip install alignn`) and the data (set LAZYGRAPH_SHARED).")
        return
    torch.set_num_threads(1)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    for part in parts:
        reports[part]()


if __name__ == "__main__":
    main()
