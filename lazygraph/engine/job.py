"""What a builder asks of an engine: its rules, flattened for the native code, and its options."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cache
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lazygraph.rules import LineGraph, Nearest, Radius, Voronoi
from lazygraph.structures.elements import NUMBERS

# In Å. Every cutoff admits this much more, so that a shell exactly on it survives any rotation.
CUTOFF_SLACK = 1e-8
# In Å². A face must be this much larger than `min_area`. Where many planes meet, rounding leaves far less.
AREA_SLACK = 1e-10
EXCLUDE = {None: 0, "reverse": 1, "same": 2}
_REPEATS = {"never": 0, "own_images": 1, "always": 2}
_TABLE_SIDE = 120  # as in csrc/geometry/rule.hpp

CPU = torch.device("cpu")

Fields = dict[str, Tensor]  # by the names that they have in a Graph
COUNTS = ("num_atoms", "num_edges", "num_triplets")


@dataclass(frozen=True, kw_only=True)
class RepeatingNearest(Nearest):
    """A symmetric `Nearest` with the habits of other programs, on which trained weights depend.

    Attributes:
        repeats: which edges are present once for each end that selects them, instead of once.
            `Graph._added` then tells the two copies apart.
        shift_first: measure `(shift @ cell + positions[j]) - positions[i]`. That differs in the last bit
            between the two directions of a pair, which matters where ties are exact.
    """

    repeats: Literal["never", "own_images", "always"] = "never"
    shift_first: bool = False


@dataclass(frozen=True)
class RadiusBetweenAtoms(Radius):
    """A `Radius` that joins no atom to its own images."""


@dataclass(frozen=True, slots=True)
class FlatRule:
    """A builder's rules as plain numbers. The native code reads them as `Rule` in csrc/geometry/rule.hpp."""

    cutoff: float  # the largest of any pair, with its slack; infinite if there is none
    min_distance: float
    tie_tolerance: float = 0.0
    line_cutoff: float = -1.0  # like `cutoff`; negative without a line graph
    min_area: float = 0.0  # with its slack; zero except for Voronoi
    k: int = 0  # zero except for Nearest
    exclude: int = 0
    repeats: int = 0
    cut_ties: bool = False
    symmetric: bool = True  # every edge has its reverse
    shift_first: bool = False
    skip_own_images: bool = False
    # Empty, or as JSON the cutoff of unlisted pairs and the listed ones. Text is hashed only once.
    pairs: str = ""
    # The fields above, for an operator. A compiler would turn numbers into symbols, and leaves text alone.
    text: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        values = [getattr(self, each.name) for each in fields(self) if each.init]
        object.__setattr__(self, "text", json.dumps(values))

    @property
    def has_line_graph(self) -> bool:
        return self.line_cutoff > 0

    @property
    def is_voronoi(self) -> bool:
        return self.min_area > 0

    def pair_cutoffs(self, device: torch.device) -> Tensor | None:
        """Return the table of cutoffs by two atomic numbers, or None if all pairs have the same."""
        return _tabulate_pairs(self.pairs, device) if self.pairs else None

    @staticmethod
    def from_text(text: str) -> FlatRule:
        return FlatRule(*json.loads(text))

    @staticmethod
    def from_rules(neighbors: Radius | Nearest | Voronoi, line_graph: LineGraph | None) -> FlatRule:
        if not isinstance(neighbors, Radius | Nearest | Voronoi):
            raise ValueError(
                f"neighbors is {neighbors!r}, but must be a rule such as Radius(5.0) or Nearest(12)."
            )
        if not isinstance(line_graph, LineGraph | None):
            raise ValueError(f"line_graph is {line_graph!r}, but must be LineGraph() or None.")
        if isinstance(neighbors, RepeatingNearest):
            _check_repeating(neighbors, line_graph)
        return FlatRule(
            **_flatten_neighbors(neighbors),
            line_cutoff=_with_slack(line_graph.cutoff) if line_graph else -1.0,
            exclude=EXCLUDE[line_graph.exclude if line_graph else None],
        )


def _flatten_neighbors(rule: Radius | Nearest | Voronoi) -> dict[str, Any]:
    """Return the fields of a `FlatRule` that a rule for edges sets."""
    if isinstance(rule, Voronoi):
        return {
            "cutoff": math.inf,
            "min_distance": CUTOFF_SLACK,
            "min_area": float(rule.min_area) + AREA_SLACK,
        }
    cutoff = _with_slack(rule.cutoff)
    flat: dict[str, Any] = {"cutoff": cutoff, "min_distance": float(rule.min_distance)}
    if isinstance(rule, Nearest):
        flat.update(k=int(rule.k), symmetric=bool(rule.symmetric), cut_ties=rule.ties == "cut")
        if rule.ties == "keep":
            flat["tie_tolerance"] = float(rule.tie_tolerance)
        if isinstance(rule, RepeatingNearest):
            flat.update(repeats=_REPEATS[rule.repeats], shift_first=rule.shift_first)
        return flat
    flat["skip_own_images"] = isinstance(rule, RadiusBetweenAtoms)
    if rule.pairs:
        listed = [(NUMBERS[a], NUMBERS[b], _with_slack(own)) for (a, b), own in rule.pairs.items()]
        flat["cutoff"] = max(cutoff, _with_slack(max(rule.pairs.values())))
        flat["pairs"] = json.dumps([cutoff, listed])
    return flat


def _check_repeating(rule: RepeatingNearest, line_graph: LineGraph | None) -> None:
    # Triplets are counted from degrees, which needs both directions of an edge to be equally short,
    # and a reverse to be one edge.
    keeps_all = line_graph in (None, LineGraph(exclude="same"), LineGraph(exclude=None))
    if not (rule.symmetric and keeps_all):
        raise ValueError(f"{rule} must be symmetric, and its line graph must keep every reverse and length.")


@cache
def _tabulate_pairs(pairs: str, device: torch.device) -> Tensor:
    """Make a table once for each device. It is never freed, as a captured CUDA graph may read it."""
    unlisted, listed = json.loads(pairs)
    table = np.full((_TABLE_SIDE, _TABLE_SIDE), unlisted)
    for first, second, cutoff in listed:
        table[first, second] = table[second, first] = cutoff
    return torch.from_numpy(table).to(device)


def _with_slack(cutoff: float | None) -> float:
    return math.inf if cutoff is None else float(cutoff) + CUTOFF_SLACK


class Stage(IntEnum):
    """How far an engine goes. Mirrors `Stage` in csrc/cpu/module.cpp."""

    COUNT = 0
    FILL = 1  # the edges, and for a line graph their `links`
    EXPAND = 2  # the links into triplets


class Capacity(NamedTuple):
    """The lengths of a padded graph's tensors."""

    edges: int
    triplets: int


class Job(NamedTuple):
    """A builder's options, with the defaults that depend on the moment filled in.

    It has no property, which torch 2.4 could not compile.
    """

    rule: FlatRule
    device: torch.device
    dtype: torch.dtype
    index_dtype: torch.dtype
    threads: int
    max_bytes: float | None
    capacity: Capacity | None = None
    label_dtype: torch.dtype = torch.float32

    def working_dtype(self) -> torch.dtype:
        """Return what the kernels write. Half precision is rounded from float32 afterwards."""
        return torch.float64 if self.dtype is torch.float64 else torch.float32

    def dtype_of(self, tensor: Tensor) -> torch.dtype:
        """Return the dtype that a label has in the graph."""
        return self.label_dtype if tensor.is_floating_point() else tensor.dtype

    def copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copy to the device: as a label, unless `dtype` is given."""
        dtype = self.dtype_of(tensor) if dtype is None else dtype
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)


class Engine(Protocol):
    """A back end of the search and the line graph."""

    atoms_counted_at_once: int

    def run(
        self, geometry: list[Tensor], labels: list[Tensor], job: Job, stage: Stage
    ) -> tuple[Fields, list[Tensor]]:
        """Return a graph's tensors as far as `stage`, and copies of the `labels`, on the job's device.

        `geometry` is from `search_inputs`. Floats may be in `working_dtype`, and counts alone on the CPU.
        A refusal raises `RefusedError`. With a capacity nothing is refused: `_status` is among the tensors.
        """
