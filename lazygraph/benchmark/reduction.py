"""What reducing by symmetry gains on a dataset, for `lazygraph inspect` and `lazygraph bench`."""

from dataclasses import dataclass

import torch

from lazygraph.builder import GraphBuilder
from lazygraph.structures import Structures
from lazygraph.structures.ragged import Integers

# Atoms, edges and triplets in the sample, which then takes a few seconds at most.
_MOST_MEMBERS = 2**25


@dataclass(frozen=True)
class Gain:
    """How many times fewer rows the reduced graphs of a sample of `structures` have. None if it has none."""

    structures: int
    fewer_atoms: float | None
    fewer_edges: float | None
    fewer_triplets: float | None


def measure_gain(build: GraphBuilder, structures: Structures, indices: Integers) -> Gain:
    """Reduce the graphs of those structures, in that order, for as long as the sample is small."""
    sample = structures[indices]
    whole = torch.stack(build.count(sample))
    sizes = whole.sum(0)
    is_small = sizes <= _MOST_MEMBERS
    kept = (is_small & ((sizes * is_small).cumsum(0) <= _MOST_MEMBERS)).nonzero()[:, 0]
    reducing = GraphBuilder(build.neighbors, build.line_graph, symmetry=True, device=build.device)
    totals = zip(whole[:, kept].sum(1).tolist(), map(torch.sum, reducing.count(sample[kept])), strict=True)
    return Gain(len(kept), *(round(before / int(after), 2) if before else None for before, after in totals))
