"""The work that a benchmark times."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from lazygraph.benchmark.timing import synchronizer
from lazygraph.builder import GraphBuilder
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import Structures
from lazygraph.structures.ragged import Integers


@dataclass(frozen=True)
class Workload:
    """Batches to build, by which rules, where, and for at least how many seconds."""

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

    def synchronize(self) -> None:
        synchronizer(self.device)()


def draw_indices(count: int, size: int) -> Integers:
    """Return up to `size` of the numbers below `count`, shuffled in the same way on every run."""
    return np.random.default_rng(0).choice(count, min(size, count), replace=False)


def draw_sample(structures: Structures, size: int) -> Structures:
    """Return up to `size` structures without their labels, shuffled in the same way on every run."""
    return structures[draw_indices(len(structures), size)].replace(properties=None, atom_properties=None)


def split_batches(structures: Structures, batch_size: int) -> list[Structures]:
    return [structures[begin : begin + batch_size] for begin in range(0, len(structures), batch_size)]


def fill_batches(structures: Structures, batch_size: int) -> list[Structures]:
    """Return whole batches only: the last one starts over with the first structures."""
    shape = (math.ceil(len(structures) / batch_size), batch_size)
    return [structures[indices] for indices in np.resize(np.arange(len(structures)), shape)]
