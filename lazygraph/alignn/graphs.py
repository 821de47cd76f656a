"""ALIGNN's neighbor strategies, in terms of the engine's rules.

The two radius strategies adapt their cutoff to each structure. Nearly every batch needs no other cutoff than
the first, and takes one build.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lazygraph.builder import Counts, GraphBuilder
from lazygraph.engine.job import CUTOFF_SLACK, RadiusBetweenAtoms, RepeatingNearest
from lazygraph.errors import StructureError, check_choice, check_length, check_whole_number, taken_from
from lazygraph.graph import Graph
from lazygraph.rules import MAX_K, LineGraph, Nearest, Radius
from lazygraph.structures import Structures

_NAMES = ("k-nearest", "radius_graph", "radius_graph_jarvis", "fast_graph", "torch_graph", "pure_torch")

# In Å. Closer pairs are no edges, in `k-nearest` and in `radius_graph`.
_NEAREST_MIN_DISTANCE = 0.15
_RADIUS_MIN_DISTANCE = 1e-5
# Enough to cross ALIGNN's box of 500 Å in steps of 0.5 Å.
_MAX_STEPS = 1000
# Their edges within 8 Å take about 25 MB.
_ATOMS_SEARCHED_AT_ONCE = 4096


@dataclass(frozen=True)
class Strategy:
    """The options that decide edges and triplets, under ALIGNN's names. `Collate` describes them."""

    neighbor_strategy: str
    cutoff: float
    max_neighbors: int | None
    use_canonize: bool
    cutoff_extra: float
    three_body_cutoff: float | None
    line_graph: bool
    tie_tolerance: float

    def __post_init__(self) -> None:
        name = self.neighbor_strategy
        check_choice("neighbor_strategy", name, _NAMES)
        check_length("cutoff", self.cutoff)
        check_length("cutoff_extra", self.cutoff_extra, allow_zero=True)
        check_length("tie_tolerance", self.tie_tolerance, allow_zero=True)
        check_choice("use_canonize", self.use_canonize, (True, False))
        check_choice("line_graph", self.line_graph, (True, False))
        if name == "k-nearest" or (self.max_neighbors and not name.startswith("radius")):
            check_whole_number("max_neighbors", self.max_neighbors, highest=MAX_K)
        if self.tie_tolerance and name != "k-nearest":
            raise ValueError(
                f"tie_tolerance is {self.tie_tolerance}, but {name} keeps no ties. Leave it out."
            )
        if self.three_body_cutoff is not None and name == "pure_torch":
            check_length("three_body_cutoff", self.three_body_cutoff)
            if self.three_body_cutoff > self.cutoff:
                raise ValueError(
                    f"three_body_cutoff is {self.three_body_cutoff}, but must not exceed the cutoff of "
                    f"{self.cutoff}."
                )

    def build(self, structures: Structures, **options: Any) -> Graph:
        """Build the graph. The `options` go to `GraphBuilder`."""
        graph = _builder(self, self.cutoff, **options)(structures)
        if not self._adapts_cutoff:
            return graph
        stretches = self._adapt_cutoffs(structures, graph, options)
        if all(cutoff == self.cutoff for _, cutoff in stretches):
            return graph
        parts = []
        for rows, cutoff in stretches:
            with taken_from(rows):
                parts.append(_builder(self, cutoff, **options)(structures[rows.start : rows.stop]))
        return _concatenate(parts, structures)

    def count(self, structures: Structures, **options: Any) -> Counts:
        """Count each structure's atoms, edges and triplets."""
        if not self._adapts_cutoff or not len(structures):
            return _builder(self, self.cutoff, **options).count(structures)
        # Only the edges show which cutoffs grow, so those are built, for a few structures at a time.
        search, counts = GraphBuilder(self._neighbor_rule(self.cutoff), **options), []
        for chunk, _ in _stretches((structures.ptr[:-1] // _ATOMS_SEARCHED_AT_ONCE).tolist()):
            some = structures[chunk.start : chunk.stop]
            with taken_from(chunk):
                for rows, cutoff in self._adapt_cutoffs(some, search(some), options):
                    with taken_from(rows):
                        counts.append(_builder(self, cutoff, **options).count(some[rows.start : rows.stop]))
        return Counts(*map(torch.cat, zip(*counts, strict=True)))

    @property
    def _adapts_cutoff(self) -> bool:
        return self.neighbor_strategy.startswith("radius") and self.cutoff_extra > 0

    def _adapt_cutoffs(
        self, structures: Structures, graph: Graph, options: dict[str, Any]
    ) -> list[tuple[range, float]]:
        """Raise each structure's cutoff in steps of `cutoff_extra`, until its last atom has an edge.

        `graph` is that of the first cutoff. Returns each stretch of structures that ends with one cutoff.
        """
        own_images = self.neighbor_strategy == "radius_graph"
        cutoffs = [self.cutoff] * len(structures)
        isolated, steps = _with_isolated_last_atom(graph, own_images), 0
        while isolated:
            if steps == _MAX_STEPS:
                raise StructureError(
                    f"The last atom of structure {structures.ids[isolated[0]]} has no neighbor within "
                    f"{cutoffs[isolated[0]]:.4g} Å. Check its unit, or raise cutoff and cutoff_extra.",
                    index=isolated[0],
                )
            steps += 1
            for row in isolated:
                cutoffs[row] += self.cutoff_extra
            with taken_from(isolated):
                graph = GraphBuilder(self._neighbor_rule(cutoffs[isolated[0]]), **options)(
                    structures[isolated]
                )
            isolated = [isolated[row] for row in _with_isolated_last_atom(graph, own_images)]
        return _stretches(cutoffs)

    def _neighbor_rule(self, cutoff: float) -> Radius | Nearest:
        if self.neighbor_strategy == "radius_graph":
            return Radius(cutoff, min_distance=_RADIUS_MIN_DISTANCE)
        if self.neighbor_strategy == "radius_graph_jarvis":
            return RadiusBetweenAtoms(cutoff, min_distance=_RADIUS_MIN_DISTANCE)
        if self.neighbor_strategy == "k-nearest":
            assert self.max_neighbors is not None
            return RepeatingNearest(
                self.max_neighbors,
                tie_tolerance=self.tie_tolerance,
                min_distance=_NEAREST_MIN_DISTANCE,
                shift_first=True,
                repeats="own_images" if self.use_canonize else "always",
            )
        # ALIGNN takes these edges from matscipy, which leaves out a shell that lies exactly on the cutoff.
        cutoff -= 2 * CUTOFF_SLACK
        if self.max_neighbors:
            return Nearest(self.max_neighbors, cutoff=cutoff, ties="cut", symmetric=False)
        return Radius(cutoff)

    def line_graph_rule(self) -> LineGraph | None:
        if not self.line_graph:
            return None
        if self.neighbor_strategy == "pure_torch":
            return LineGraph(self.three_body_cutoff, exclude=None)
        return LineGraph(exclude="same")


@lru_cache(maxsize=64)
def _builder(strategy: Strategy, cutoff: float, **options: Any) -> GraphBuilder:
    """Return a cached builder, as checking its options takes as long as building several crystals."""
    return GraphBuilder(strategy._neighbor_rule(cutoff), strategy.line_graph_rule(), **options)


def _stretches(values: list[Any]) -> list[tuple[range, Any]]:
    """Return the rows and the value of each stretch of equal neighbors in a list."""
    stretches, start = [], 0
    for value, equal in groupby(values):
        end = start + len(list(equal))
        stretches.append((range(start, end), value))
        start = end
    return stretches


def _with_isolated_last_atom(graph: Graph, own_images: bool) -> list[int]:
    """Return the structures whose last atom has no edge, but could have one."""
    centres, last = graph.edge_index[0], graph.ptr[1:] - 1
    # Edges are sorted by their centre, so the last atom has the last of its structure, or none.
    has_edge = torch.searchsorted(centres, last) < graph.num_edges.cumsum(0)
    has_partner = graph.num_atoms > 1
    if own_images:
        has_partner |= (graph.num_atoms == 1) & graph.pbc.any(1)
    return (has_partner & ~has_edge).nonzero().flatten().tolist()


def _concatenate(parts: list[Graph], structures: Structures) -> Graph:
    """Join graphs that were built from consecutive parts of `structures`."""
    indices = {
        "batch": _join_indices(parts, "batch", [part.num_structures for part in parts]),
        "edge_index": _join_indices(parts, "edge_index", [len(part.numbers) for part in parts]),
    }
    if parts[0].triplet_index is not None:
        num_edges = [len(part.distances) for part in parts]
        indices["triplet_index"] = _join_indices(parts, "triplet_index", num_edges)
    graph = Graph(
        **indices,
        **_join([vars(part) for part in parts], without={*indices, "ptr"}),
        properties=_join([part.properties for part in parts]),
        atom_properties=_join([part.atom_properties for part in parts]),
        ids=structures.ids,
        tags=dict(structures.tags),
    )
    graph.ptr = torch.nn.functional.pad(graph.num_atoms.cumsum(0), (1, 0))
    return graph


def _join_indices(parts: list[Graph], name: str, counts: list[int]) -> Tensor:
    """Concatenate the indices `name`. `counts` has each part's number of the things that they point to."""
    shifted, start = [], 0
    for part, count in zip(parts, counts, strict=True):
        shifted.append(getattr(part, name) + start)
        start += count
    return torch.cat(shifted, dim=-1)


def _join(parts: list[dict[str, Any]], without: Container[str] = ()) -> dict[str, Tensor]:
    """Concatenate the tensors of each name."""
    names = [name for name, value in parts[0].items() if isinstance(value, Tensor) and name not in without]
    return {name: torch.cat([part[name] for part in parts]) for name in names}
