"""Measures the collate functions for CHGNet and matgl against their own, and prints a Markdown table.

Run it from the checkout: python -m bench.adapters
"""

import argparse
import gc
from collections.abc import Callable, Sequence
from typing import Any

import torch
from chgnet.data.dataset import collate_graphs
from chgnet.graph import CrystalGraphConverter
from matgl.config import DEFAULT_ELEMENTS
from matgl.ext.pymatgen import Structure2Graph
from matgl.graph.data import collate_fn_graph
from pymatgen.core import Structure

from bench.real_data import read_data
from lazygraph import Structures
from lazygraph.adapters import chgnet, matgl
from lazygraph.benchmark.display import format_number
from lazygraph.benchmark.machine import describe_machine, installed_version
from lazygraph.benchmark.timing import one_pass, time_interleaved
from lazygraph.benchmark.workload import split_batches

BATCH_SIZE = 64
TARGET = "formation_energy_per_atom"

Labelled = Sequence[tuple[Structure, torch.Tensor]]
Collate = Callable[[Any], tuple[Any, ...]]


def chgnets_own() -> Collate:
    converter = CrystalGraphConverter(algorithm="fast", on_isolated_atoms="ignore")
    if converter.algorithm != "fast":
        raise SystemExit("This CHGNet lacks its compiled converter, so the comparison would flatter us.")
    return lambda batch: collate_graphs([(converter(crystal), {"e": label}) for crystal, label in batch])


def matgls_own() -> Collate:
    converter = Structure2Graph(DEFAULT_ELEMENTS, cutoff=5.0)

    def collate(batch: Labelled) -> tuple[Any, ...]:
        converted = [(*converter.get_graph(crystal), label) for crystal, label in batch]
        return collate_fn_graph(
            [(g, lat, torch.from_numpy(state), {TARGET: label}) for g, lat, state, label in converted]
        )

    return collate


def to_pymatgen(batch: Structures) -> Labelled:
    return [
        (Structure.from_ase_atoms(atoms), label)
        for atoms, label in zip(batch.to_ase(), batch.properties[TARGET].float(), strict=True)
    ]


def count_edges(result: tuple[Any, ...]) -> int:
    graphs = result[0]
    return sum(len(graph.atom_graph) for graph in graphs) if isinstance(graphs, list) else graphs.num_edges


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crystals", type=int, default=256, help="how many, taking every eighth")
    parser.add_argument("--seconds", type=float, default=10.0, help="the least time for each comparison")
    options = parser.parse_args()

    torch.set_num_threads(1)
    crystals = read_data("crystals")[: 8 * options.crystals : 8]
    batches = split_batches(crystals, BATCH_SIZE)
    twins = [to_pymatgen(batch) for batch in batches]
    comparisons: list[tuple[str, Collate, Collate, int]] = [
        ("chgnet", chgnet.Collate(on_isolated_atoms="ignore", device="cpu"), chgnets_own(), 30),
        ("matgl", matgl.Collate(device="cpu"), matgls_own(), 5),
    ]

    print(f"{describe_machine(torch.device('cpu'), 1)}\n")
    print(f"{len(crystals):,} crystals of {len(crystals.numbers) / len(crystals):.0f} atoms on average.\n")
    print("| Against | Theirs, µs a crystal | Ours, µs a crystal | Times as fast | Target |")
    print("| --- | ---: | ---: | ---: | ---: |")
    gc.disable()  # CHGNet's converter makes so many objects that collections would slow it.
    for package, ours, theirs, target in comparisons:
        if count_edges(ours(batches[0])) != count_edges(theirs(twins[0])):
            raise SystemExit(f"The graphs differ from those of {package}, so the times cannot be compared.")
        work = {"theirs": one_pass(theirs, twins), "ours": one_pass(ours, batches)}
        slow, fast = (timing.median for timing in time_interleaved(work, seconds=options.seconds).values())
        figures = [1e6 * slow / len(crystals), 1e6 * fast / len(crystals), slow / fast]
        cells = [f"{package} {installed_version(package)}", *map(format_number, figures), str(target)]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
