"""What gradients, features and transforms add to a build on one CPU thread.

Run as `python -m bench.features`.
"""

import torch

from bench.real_data import read_data
from lazygraph import Graph, GraphBuilder, LineGraph, Nearest, Radius, Structures
from lazygraph.benchmark.timing import Work, one_pass, time_interleaved
from lazygraph.benchmark.workload import split_batches
from lazygraph.features import BesselBasis, ElementTable, GaussianBasis, LegendreBasis, SphericalHarmonics
from lazygraph.transforms import Rattle, Rotate, Strain

BATCH_SIZE = 64
RULES: dict[str, tuple[Nearest | Radius, LineGraph | None]] = {
    "`Nearest(12)`, line graph": (Nearest(12), LineGraph()),
    "`Radius(5)`": (Radius(5.0), None),
    "`Radius(6)`, `LineGraph(3)`": (Radius(6.0), LineGraph(3.0)),
}


def tracked(batch: Structures) -> Structures:
    return batch.replace(
        positions=batch.positions.clone().requires_grad_(), cell=batch.cell.clone().requires_grad_()
    )


def recompute(graph: Graph) -> Graph:
    strain = torch.zeros_like(graph.cell).requires_grad_()
    return graph.with_geometry(graph.positions.detach().requires_grad_(), strain=strain)


def milliseconds(work: dict[str, Work], count: int) -> list[float]:
    return [1e3 * timing.median / count for timing in time_interleaved(work, seconds=5).values()]


def print_gradients(batches: list[Structures]) -> None:
    print("| Rule | Plain, ms | With gradients, ms | Ratio (at most 3) | `with_geometry`, ms |")
    print("| --- | --- | --- | --- | --- |")
    for name, rules in RULES.items():
        build = GraphBuilder(*rules, device="cpu")
        work = {
            "plain": one_pass(build, batches),
            "gradients": one_pass(build, map(tracked, batches)),
            "again": one_pass(recompute, map(build, batches)),
        }
        plain, gradients, again = milliseconds(work, len(batches))
        print(f"| {name} | {plain:.2f} | {gradients:.2f} | {gradients / plain:.2f} | {again:.2f} |")


def print_steps(batches: list[Structures]) -> None:
    build = GraphBuilder(Nearest(12), LineGraph(), device="cpu")
    graphs = list(map(build, batches))
    features = ElementTable.cgcnn(), GaussianBasis(0, 8, 80), BesselBasis(8, 8), SphericalHarmonics(3)
    work = {repr(feature): one_pass(feature, graphs) for feature in (*features, LegendreBasis(6))}
    work |= {repr(step): one_pass(step, batches) for step in (Rattle(0.01), Strain(0.02), Rotate())}
    print("\n| With `Nearest(12)` and a line graph | ms |\n| --- | --- |")
    for name, time in zip(work, milliseconds(work, len(batches)), strict=True):
        print(f"| `{name}` | {time:.2f} |")


def print_finished(batches: list[Structures]) -> None:
    rules = Nearest(12), LineGraph()
    featured = GraphBuilder(
        *rules,
        edge_features={"radial": BesselBasis(8, 8), "direction": SphericalHarmonics(3)},
        triplet_features={"angle": LegendreBasis(6)},
        device="cpu",
    )
    work = {
        "plain": one_pass(GraphBuilder(*rules, device="cpu"), batches),
        "with": one_pass(featured, batches),
    }
    plain, finished = milliseconds(work, len(batches))
    print("\n| `Nearest(12)`, line graph | Plain, ms | With features, ms | Ratio (at most 3) |")
    print("| --- | --- | --- | --- |")
    name = "`BesselBasis(8, 8)`, `SphericalHarmonics(3)`, `LegendreBasis(6)`"
    print(f"| {name} | {plain:.2f} | {finished:.2f} | {finished / plain:.2f} |")


def main() -> None:
    torch.set_num_threads(1)
    crystals = read_data("crystals")[:8192:8]
    batches = split_batches(crystals, BATCH_SIZE)
    print(f"Median for a batch of {BATCH_SIZE} real crystals, one thread, float32, forward only\n")
    print_gradients(batches)
    print_steps(batches)
    print_finished(batches)


if __name__ == "__main__":
    main()
