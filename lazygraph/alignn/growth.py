"""Radius graphs whose cutoff grows, for each structure, until its last atom has an edge."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from lazygraph.builder import Counts, GraphBuilder
from lazygraph.engine.job import RadiusBetweenAtoms
from lazygraph.errors import StructureError, taken_from
from lazygraph.graph import Graph
from lazygraph.rules import LineGraph, Radius
from lazygraph.structures import Structures
from lazygraph.structures.datasets import map_chunks

# Enough to cross ALIGNN's box of 500 Å in steps of 0.5 Å.
_MAX_STEPS = 1000
# Their edges within 8 Å take about 25 MB.
_ATOMS_SEARCHED_AT_ONCE = 4096


def build_with_growth(
    structures: Structures,
    rule: Radius,
    line_graph: LineGraph | None,
    step: float,
    placement: dict[str, Any],
) -> Graph:
    """Nearly every batch needs no growth, and takes one build. `step` is in Å."""
    graph = GraphBuilder(rule, line_graph, **placement)(structures)
    runs = _grow(structures, graph, rule, step, placement)
    if not runs:
        return graph
    parts = _for_each(runs, lambda part, grown: GraphBuilder(grown, line_graph, **placement)(part))
    return _concatenate(parts, structures)


def count_with_growth(
    structures: Structures,
    rule: Radius,
    line_graph: LineGraph | None,
    step: float,
    placement: dict[str, Any],
) -> Counts:
    """Only edges show which cutoffs grow, so those are built, for a few structures at a time."""
    counts = []
    groups = structures.ptr[:-1] // _ATOMS_SEARCHED_AT_ONCE
    sizes = groups.unique_consecutive(return_counts=True)[1].tolist() or [0]
    for start, end in pairwise(accumulate(sizes, initial=0)):
        some = structures[start:end]
        with taken_from(range(start, end)):
            runs = _grow(some, GraphBuilder(rule, **placement)(some), rule, step, placement) or [(some, rule)]
            counts += _for_each(
                runs, lambda part, grown: GraphBuilder(grown, line_graph, **placement).count(part)
            )
    return Counts(*map(torch.cat, zip(*counts, strict=True)))


def _for_each(runs: list[tuple[Structures, Radius]], work: Callable[[Structures, Radius], Any]) -> list[Any]:
    rules = (rule for _, rule in runs)
    return list(map_chunks(lambda part: work(part, next(rules)), (part for part, _ in runs)))


def _grow(
    structures: Structures, graph: Graph, rule: Radius, step: float, placement: dict[str, Any]
) -> list[tuple[Structures, Radius]]:
    """Return the runs of structures that end with one rule, or none if their `graph` under `rule` stands."""
    own_images = not isinstance(rule, RadiusBetweenAtoms)
    lonely = _with_lonely_last_atom(graph, own_images)
    if not lonely or not step:
        return []
    cutoffs = [rule.cutoff] * len(structures)
    for _ in range(_MAX_STEPS):
        for index in lonely:
            cutoffs[index] += step
        with taken_from(lonely):
            trial = GraphBuilder(replace(rule, cutoff=cutoffs[lonely[0]]), **placement)(structures[lonely])
        lonely = [lonely[index] for index in _with_lonely_last_atom(trial, own_images)]
        if not lonely:
            runs = groupby(range(len(structures)), cutoffs.__getitem__)
            return [(structures[list(run)], replace(rule, cutoff=cutoff)) for cutoff, run in runs]
    raise StructureError(
        f"The last atom of structure {structures.ids[lonely[0]]} has no neighbor within "
        f"{cutoffs[lonely[0]]:.4g} Å. Check its unit, or raise cutoff and cutoff_extra.",
        index=lonely[0],
    )


def _with_lonely_last_atom(graph: Graph, own_images: bool) -> list[int]:
    """Return the structures whose last atom has no edge, but could have one."""
    centres, last = graph.edge_index[0], graph.ptr[1:] - 1
    has_edge = torch.searchsorted(centres, last) < graph.num_edges.cumsum(0)
    has_partner = graph.num_atoms + (graph.pbc.any(1) & own_images) > 1
    return (has_partner & ~has_edge).nonzero().flatten().tolist()


def _concatenate(parts: list[Graph], structures: Structures) -> Graph:
    def renumber(name: str, counted: str) -> Tensor:
        starts = accumulate((len(getattr(part, counted)) for part in parts), initial=0)
        return torch.cat(
            [getattr(part, name) + start for part, start in zip(parts, starts, strict=False)], -1
        )

    indices = {"batch": renumber("batch", "cell"), "edge_index": renumber("edge_index", "numbers")}
    if parts[0].triplet_index is not None:
        indices["triplet_index"] = renumber("triplet_index", "distances")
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


def _join(parts: list[dict[str, Any]], without: set[str] | None = None) -> dict[str, Tensor]:
    names = [name for name, value in parts[0].items() if isinstance(value, Tensor)]
    return {name: torch.cat([part[name] for part in parts]) for name in names if name not in (without or ())}
