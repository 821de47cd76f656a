"""The fused Triton kernels of the bases against plain torch. Run as `python -m bench.features_gpu`."""

from functools import partial

import numpy as np
import torch

from bench import gpu
from bench.markdown_table import print_table
from lazygraph import Graph, GraphBuilder, LineGraph, Nearest
from lazygraph.features import BesselBasis, FourierBasis, GaussianBasis, LegendreBasis, SphericalHarmonics
from lazygraph.features.expansion import Expansion

BASES = (
    GaussianBasis(0, 8, 80),
    GaussianBasis(-1, 1, 40, field="cosines"),
    BesselBasis(8.0, 8),
    LegendreBasis(6),
    FourierBasis(15),
    SphericalHarmonics(3),
    SphericalHarmonics(6),
)
# Cubic cells along an axis: the first has about the atoms of 64 real crystals.
REPEATS = (7, 20)


def compare(basis: Expansion, graph: Graph) -> dict[str, str]:
    values = getattr(graph, basis.field)
    # A basis fuses when it is given the graph, and is plain torch on a tensor.
    work = {"Fused": partial(basis, graph), "Torch": partial(basis, values)}
    times = gpu.milliseconds(work, num_batches=1, seconds=0.5)
    return (
        {"Basis": f"`{basis}`", "Rows": f"{len(values):,}"}
        | {name: f"{time:.3f}" for name, time in times.items()}
        | {"Ratio": f"{times['Torch'] / times['Fused']:.1f}"}
        | {"Largest difference": f"{(basis(graph) - basis(values)).abs().max():.0e}"}
    )


def main() -> None:
    build = GraphBuilder(Nearest(12), LineGraph(), device=gpu.current_gpu())
    graphs = (build(gpu.rattled_fcc(np.random.default_rng(0), (repeats,) * 3)) for repeats in REPEATS)
    print_table(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}; median ms, float32:",
        [compare(basis, graph) for graph in graphs for basis in BASES],
    )


if __name__ == "__main__":
    main()
