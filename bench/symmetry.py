"""What reducing by symmetry costs and gains on one CPU thread.

Run as `python -m bench.symmetry`, or name the parts: `reduction`, `alignn` and `no-gain`.
"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from bench.common import MB, best_seconds, print_table, read_data
from bench.networks import (
    MODELS,
    Step,
    alignns_model,
    our_config,
    peak_cpu_bytes,
    predict,
    read_crystals,
    run_parts,
    train,
)
from lazygraph import GraphBuilder, LineGraph, Nearest, Structures
from lazygraph.alignn import Collate
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.benchmark.measure import one_pass
from lazygraph.benchmark.workload import split_batches
from lazygraph.transforms import Rattle

TIE_TOLERANCE = 1e-4  # as `lazygraph train` has it
BATCH_SIZE, ROUNDS = 64, 3
# These have 3.7 times fewer triplets, as the whole set does. The first 64 have 2.8, and the next 4.2.
NETWORK_CRYSTALS = slice(128, 192)
# ALIGNN would take 8 GB to train on all of them at once.
NETWORK_BATCH_SIZE, NETWORK_ROUNDS = 16, 2
STEPS: dict[str, Step] = {"Training step": train, "Prediction": predict}


def measure_reduction(name: str, batches: list[Structures]) -> dict[str, str]:
    build = GraphBuilder(Nearest(12), LineGraph(), device="cpu")
    whole = reduced = 0
    building = reducing = 0.0
    for batch in batches:
        graph = build(batch)
        whole += int(graph.num_triplets.sum())
        reduced += len(graph.reduce_symmetry().triplet_weights())
        build_seconds, reduce_seconds = best_seconds([partial(build, batch), graph.reduce_symmetry], ROUNDS)
        building += build_seconds
        reducing += reduce_seconds
    return {
        "Structures": name,
        "Times fewer triplets": f"{whole / reduced:,.1f}",
        "Time, in builds of the graph": f"{reducing / building:.1f}",
        "Time, ns a triplet": f"{1e9 * reducing / whole:.0f}",
    }


def report_reduction() -> None:
    crystals = read_crystals()
    rows = [measure_reduction(f"{len(crystals):,} crystals", split_batches(crystals, BATCH_SIZE))]
    atoms = crystals[crystals.num_atoms == 20][:1].to_ase()[0]
    for repeats in (2, 5, 10):
        cell = Structures.from_objects(atoms.repeat(repeats))
        rows.append(measure_reduction(f"A supercell of {len(cell.numbers):,} atoms", [cell]))
    print_table("Reducing the graph of `Nearest(12)` with its line graph:", rows)


def our_step(step: Step, symmetry: bool = True) -> Callable[[Structures], None]:
    """Return our network's step on a `Structures`, which includes building and reducing its graph."""
    config = our_config()
    config.cutoff, config.tie_tolerance = 8.0, TIE_TOLERANCE
    network, build = Alignn(config), NetworkGraphs(config, torch.device("cpu"), symmetry)
    return lambda structures: step(network, build(structures))


def report_alignn() -> None:
    crystals = read_crystals()[NETWORK_CRYSTALS]
    batches = split_batches(crystals, NETWORK_BATCH_SIZE)
    options: dict[str, Any] = {"tie_tolerance": TIE_TOLERANCE, "target": "formation_energy_per_atom"}
    rows = []
    for backend, (model_name, _) in MODELS.items():
        if backend == "dgl" and not find_spec("dgl"):
            continue
        collate = Collate(backend=backend, device="cpu", **options)
        finished = [collate(batch)[:-1] for batch in batches]
        for name, step in STEPS.items():
            theirs, ours = partial(step, alignns_model(backend)), our_step(step)
            their_peak = sum(peak_cpu_bytes(partial(theirs, batch)) for batch in finished) / len(batches)
            our_peak = sum(peak_cpu_bytes(partial(ours, batch)) for batch in batches) / len(batches)
            passes = one_pass(theirs, finished), one_pass(ours, batches)
            their_time, our_time = best_seconds(passes, NETWORK_ROUNDS)
            rows.append(
                {
                    "Against": f"`{model_name}`",
                    "Work": name,
                    "ALIGNN, s": f"{their_time:.2f}",
                    "Ours, s": f"{our_time:.2f}",
                    "Times as fast": f"{their_time / our_time:.1f}",
                    "Our mean peak, MB": f"{our_peak / MB:.0f}",
                    "Times less memory": f"{their_peak / our_peak:.1f}",
                }
            )
    print_table(f"The published model on {len(crystals)} crystals:", rows)


def report_no_gain() -> None:
    torch.manual_seed(0)
    samples = {"Molecules": read_data("molecules")[:8], "Rattled cells": Rattle(0.05)(read_crystals()[:8])}
    rows = []
    for sample, structures in samples.items():
        row = {"Structures": sample}
        for name, step in STEPS.items():
            works = [partial(our_step(step, symmetry), structures) for symmetry in (False, True)]
            whole, reduced = best_seconds(works, 2 * ROUNDS)
            row[name] = f"{reduced / whole - 1:+.1%}"
        rows.append(row)
    print_table("How `symmetry` changes the published model's time where nothing reduces:", rows)


if __name__ == "__main__":
    run_parts(
        {"reduction": report_reduction, "alignn": report_alignn, "no-gain": report_no_gain},
        need_alignn=["alignn"],
    )
