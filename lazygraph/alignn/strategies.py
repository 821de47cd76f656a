"""ALIGNN's neighbor strategies, in terms of the engine's rules."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lazygraph.alignn.growth import build_with_growth, count_with_growth
from lazygraph.builder import Counts, GraphBuilder
from lazygraph.engine.job import CUTOFF_SLACK, RadiusBetweenAtoms, RepeatingNearest
from lazygraph.errors import check_choice, check_length, check_whole_number
from lazygraph.graph import Graph
from lazygraph.rules import MAX_K, LineGraph, Nearest, Radius
from lazygraph.structures import Structures

_NAMES = ("k-nearest", "radius_graph", "radius_graph_jarvis", "fast_graph", "torch_graph", "pure_torch")

# In Å. Closer pairs are no edges, in `k-nearest` and in `radius_graph`.
_NEAREST_MIN_DISTANCE = 0.15
_RADIUS_MIN_DISTANCE = 1e-5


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

    def build(self, structures: Structures, **placement: Any) -> Graph:
        """`placement` goes to `GraphBuilder`."""
        if rule := self._growing_rule():
            return build_with_growth(structures, rule, self.line_graph_rule(), self.cutoff_extra, placement)
        return _builder(self, **placement)(structures)

    def count(self, structures: Structures, **placement: Any) -> Counts:
        if rule := self._growing_rule():
            return count_with_growth(structures, rule, self.line_graph_rule(), self.cutoff_extra, placement)
        return _builder(self, **placement).count(structures)

    def _growing_rule(self) -> Radius | None:
        kind = {"radius_graph": Radius, "radius_graph_jarvis": RadiusBetweenAtoms}.get(self.neighbor_strategy)
        return kind(self.cutoff, min_distance=_RADIUS_MIN_DISTANCE) if kind else None

    def _neighbor_rule(self) -> Radius | Nearest:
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
        cutoff = self.cutoff - 2 * CUTOFF_SLACK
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
def _builder(strategy: Strategy, **placement: Any) -> GraphBuilder:
    """Checking a builder's rules and options takes as long as building several crystals."""
    return GraphBuilder(strategy._neighbor_rule(), strategy.line_graph_rule(), **placement)
