"""A graph on a list of edges from outside, in torch: their checks, their geometry and their triplets."""

from typing import Any

import torch
from torch import Tensor

from lazygraph.engine import dispatch
from lazygraph.engine.job import CPU, CUTOFF_SLACK, EXCLUDE, FlatRule, Job
from lazygraph.engine.limits import explain_size, output_limits
from lazygraph.errors import StructureError
from lazygraph.graph import Graph
from lazygraph.graph.edges import edge_keys, tally
from lazygraph.graph.geometry import cosines_of, vectors_of
from lazygraph.rules import Radius
from lazygraph.structures import Structures
from lazygraph.structures.core import as_field

# A search that finds next to nothing still refuses a broken structure, and copies the atoms and labels.
_NO_SEARCH = FlatRule.from_rules(Radius(1e-3), None)
_MAX_SHIFT = 2**31 - 1


def build_on_edges(edge_index: Any, shifts: Any, structures: Structures, job: Job) -> Graph:
    """Return a graph without features. Its floats are in the job's `working_dtype`."""
    graph = dispatch.build(structures, job._replace(rule=_NO_SEARCH))
    device = job.device if job.device.type == "cuda" else CPU  # Others may lack float64.
    edge_index = as_field("edge_index", edge_index, torch.int64, (2, None)).to(device)
    shifts = as_field("shifts", shifts, torch.int64, (edge_index.shape[1], 3)).to(device)
    batch = graph.batch.to(device, torch.int64)
    _check_edges(graph, edge_index, shifts, batch)
    positions = structures.positions.detach().to(device, torch.float64)
    cell = structures.cell.detach().to(device, torch.float64)
    vectors = vectors_of(positions, cell, batch, edge_index, shifts)
    x, y, z = vectors.unbind(1)
    distances = ((x * x + y * y) + z * z).sqrt()  # summed as in the search, to decide alike at a cutoff
    cause = "has no length, and so no direction. Leave it out"
    _refuse_edges(distances <= min(job.rule.min_distance, CUTOFF_SLACK), cause, graph, edge_index, shifts)

    order = edge_index[0].argsort(stable=True)
    edge_index = edge_index.index_select(1, order)
    shifts, vectors, distances = shifts[order], vectors[order], distances[order]
    owners = batch[edge_index[0]]
    links = _Links(edge_index, shifts, distances, len(batch), job.rule)
    num_edges, num_triplets = tally(owners, len(structures)), tally(owners, len(structures), links.counts)
    limits, total_edges, total_triplets = output_limits(job), len(owners), int(num_triplets.sum())
    if not limits.admit(total_edges, total_triplets):
        largest = limits.largest(num_edges, num_triplets)
        raise explain_size(structures, largest, total_edges, total_triplets, limits)

    real, index = job.working_dtype(), job.index_dtype
    graph.num_edges, graph.num_triplets = num_edges.to(job.device), num_triplets.to(job.device)
    graph.edge_index, graph.shifts = edge_index.to(job.device, index), shifts.to(job.device, torch.int32)
    graph.vectors, graph.distances = vectors.to(job.device, real), distances.to(job.device, real)
    if job.rule.has_line_graph:
        graph.triplet_index = links.expand().to(job.device, index)
        graph.cosines = cosines_of(graph.vectors, graph.distances, graph.triplet_index)
    return graph


class _Links:
    """The run of short edges that can follow each edge, for edges that are grouped by centre.

    Attributes:
        counts: (E,) the triplets that start with each edge.
    """

    def __init__(
        self, edge_index: Tensor, shifts: Tensor, distances: Tensor, atoms: int, rule: FlatRule
    ) -> None:
        centres, neighbors = edge_index
        is_short = distances <= rule.line_cutoff
        self._short = is_short.nonzero()[:, 0]
        degrees = tally(centres[self._short], atoms)
        self._starts = (degrees.cumsum(0) - degrees)[neighbors]
        self._lengths = degrees[neighbors] * is_short
        # An edge cannot be followed by one whose key is the key that it excludes.
        self._keys = self._excluded = torch.arange(len(centres), device=centres.device)
        if rule.exclude == EXCLUDE["reverse"]:
            self._keys, self._excluded = edge_keys(edge_index, shifts)
            num_excluded = tally(self._keys, 2 * len(centres))[self._excluded]
        elif rule.exclude == EXCLUDE["same"]:
            num_excluded = (centres == neighbors).long()
        else:
            self._excluded, num_excluded = torch.full_like(centres, -1), torch.zeros_like(centres)
        self.counts = self._lengths - num_excluded * is_short

    def expand(self) -> Tensor:
        """Return the (2, T) triplets."""
        first = torch.repeat_interleave(self._lengths)
        places = (self._starts - (self._lengths.cumsum(0) - self._lengths))[first]
        second = self._short[places.add_(torch.arange(len(first), device=first.device))]
        kept = self._keys[second] != self._excluded[first]
        return torch.stack([first[kept], second[kept]])


def _check_edges(graph: Graph, edge_index: Tensor, shifts: Tensor, batch: Tensor) -> None:
    """Refuse edges between atoms of no one structure, and shifts that their cell does not allow."""
    edges = graph, edge_index, shifts
    cause = f"names an atom that is not among the {len(batch):,}. Number the atoms from 0, through the batch"
    _refuse_edges(((edge_index < 0) | (edge_index >= len(batch))).any(0), cause, *edges)
    owners, others = batch[edge_index]
    cause = "leads to another structure. Add each structure's `ptr` to the numbers of its atoms"
    _refuse_edges(owners != others, cause, *edges)
    cause = "has a shift along an axis that is not periodic. Make it zero, or set pbc on that axis"
    _refuse_edges(((shifts != 0) & ~graph.pbc.to(batch.device)[owners]).any(1), cause, *edges)
    cause = "has a shift that does not fit in 32 bits. Wrap the atoms into the cell"
    _refuse_edges(((shifts > _MAX_SHIFT) | (shifts < -_MAX_SHIFT)).any(1), cause, *edges)


def _refuse_edges(is_bad: Tensor, cause: str, graph: Graph, edge_index: Tensor, shifts: Tensor) -> None:
    """Raise for the first edge where the (E,) `is_bad` is true, if there is one."""
    if not is_bad.any():
        return
    edge = int(is_bad.nonzero()[0])
    ends = edge_index[:, edge].tolist()
    index = next((int(graph.batch[atom]) for atom in ends if 0 <= atom < len(graph.batch)), None)
    opening = "Edge" if index is None else f"Structure {graph.ids[index]!r}: edge"
    raise StructureError(
        f"{opening} {edge}, from atom {ends[0]} to atom {ends[1]} with the shift {shifts[edge].tolist()}, "
        f"{cause}.",
        index=index,
    )
