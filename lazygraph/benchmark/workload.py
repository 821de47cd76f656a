"""The structures that are measured, and the sizes of their graphs: whole, cached and reduced by symmetry."""

import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from lazygraph.builder import GraphBuilder
from lazygraph.common.printable import progress_bar
from lazygraph.errors import LazygraphError
from lazygraph.report import Remark
from lazygraph.structures import Structures
from lazygraph.structures.ragged import Integers

# The "atoms", "edges" and, with a line graph, "triplets" of each structure.
Sizes = dict[str, Integers]

# What a `Graph` adds to its structures, in float32 and int64. Features would come on top.
_BYTES_PER_EDGE = 16 + 12 + 12 + 4  # edge_index, shifts, vectors and distances
_BYTES_PER_TRIPLET = 16 + 4  # triplet_index and cosines

_COUNTED_AT_ONCE = 4096
_LARGEST_LISTED = 5
# Symmetry is measured on at most so many structures, and so many atoms, edges and triplets in all. That takes
# a few seconds at most.
_SYMMETRY_SAMPLE = 4096
_SYMMETRY_ROWS = 2**25


def _draw_indices(count: int, size: int) -> Integers:
    return np.random.default_rng(0).choice(count, min(size, count), replace=False)


def draw_sample(structures: Structures, size: int) -> Structures:
    """Return up to `size` structures without their labels, shuffled in the same way on every run."""
    return structures[_draw_indices(len(structures), size)].replace(properties=None, atom_properties=None)


def split_batches(structures: Structures, batch_size: int) -> list[Structures]:
    return [structures[begin : begin + batch_size] for begin in range(0, len(structures), batch_size)]


def fill_batches(structures: Structures, batch_size: int) -> list[Structures]:
    """Return full batches. The last one is filled up with the first structures."""
    shape = (math.ceil(len(structures) / batch_size), batch_size)
    return [structures[indices] for indices in np.resize(np.arange(len(structures)), shape)]


def count_graphs(build: GraphBuilder, structures: Structures) -> tuple[Sizes, list[Remark]]:
    """Return each structure's sizes, and the structures that `build` refuses, which count no edges."""
    counts = np.zeros((3, len(structures)), dtype=np.int64)
    counts[0] = structures.num_atoms.numpy()
    refused = []

    def count(start: int, end: int) -> None:
        """Count a range, and bisect it to find the structures that are refused."""
        try:
            counts[:, start:end] = np.stack(build.count(structures[start:end]))
        except LazygraphError as error:
            if end - start == 1:
                refused.append(Remark(structures.ids[start], str(error)))
            else:
                middle = (start + end) // 2
                count(start, middle)
                count(middle, end)

    with progress_bar("Counting", len(structures)) as bar:
        for start in range(0, len(structures), _COUNTED_AT_ONCE):
            end = min(start + _COUNTED_AT_ONCE, len(structures))
            count(start, end)
            bar.update(end - start)
    sizes = {"atoms": counts[0], "edges": counts[1]}
    if build.line_graph:
        sizes["triplets"] = counts[2]
    return sizes, refused


def cache_bytes(edges: Integers, triplets: Integers | int) -> Integers:
    """Return what each graph would take in a cache, besides its structure."""
    return _BYTES_PER_EDGE * edges + _BYTES_PER_TRIPLET * triplets


def summarize_graphs(build: GraphBuilder, structures: Structures, sizes: Sizes) -> dict[str, Any]:
    """Return the range of `sizes`, the largest graphs, a cache's bytes and the gain by symmetry, for JSON."""
    cached = cache_bytes(sizes["edges"], sizes.get("triplets", 0))
    largest = []
    for index in np.argsort(-cached, kind="stable")[:_LARGEST_LISTED].tolist():
        counts = {name: int(values[index]) for name, values in sizes.items()}
        largest.append({"id": structures.ids[index], **counts})
    with_edges = np.flatnonzero(sizes["edges"])  # which leaves out the refused
    sample = structures[with_edges[_draw_indices(len(with_edges), _SYMMETRY_SAMPLE)]]
    return {
        "sizes": {name: _statistics(values) for name, values in sizes.items() if len(values)},
        "largest": largest,
        "cache_bytes": int(cached.sum()),
        "symmetry": asdict(measure_symmetry(build, sample)),
    }


def _statistics(values: Integers) -> dict[str, float]:
    return {
        "min": int(values.min()),
        "median": float(np.median(values)),
        "mean": round(float(values.mean()), 1),
        "max": int(values.max()),
        "total": int(values.sum()),
    }


@dataclass(frozen=True)
class SymmetryGain:
    """How many times fewer rows the reduced graphs of a sample have. None where it has no such rows."""

    structures: int
    fewer_atoms: float | None
    fewer_edges: float | None
    fewer_triplets: float | None


def measure_symmetry(build: GraphBuilder, sample: Structures) -> SymmetryGain:
    """Return the gain on as many of the first structures as are quick to reduce. A giant is passed over."""
    counts = torch.stack(build.count(sample))
    rows = counts.sum(0)
    is_small = rows <= _SYMMETRY_ROWS
    has_room = (rows * is_small).cumsum(0) <= _SYMMETRY_ROWS
    kept = (is_small & has_room).nonzero()[:, 0]

    build_reduced = GraphBuilder(build.neighbors, build.line_graph, symmetry=True, device=build.device)
    whole = counts[:, kept].sum(1).tolist()
    reduced = torch.stack(build_reduced.count(sample[kept])).sum(1).tolist()
    atoms, edges, triplets = (
        round(before / after, 2) if before else None for before, after in zip(whole, reduced, strict=True)
    )
    return SymmetryGain(len(kept), atoms, edges, triplets)
