"""CHGNet's bonds: the pairs of edges that are each other's reverse. This needs no CHGNet."""

import torch
from torch import Tensor

from lazygraph.graph import Graph


def bond_tables(graph: Graph) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return CHGNet's tables of an int32 `Radius` graph. Each structure counts atoms, edges and bonds from 0.

    Returns:
        (E, 2) the centre and the neighbor of each edge.
        (E,) the bond of each edge.
        (E / 2,) the earlier edge of each bond.
        (T, 5) the middle atom of each triplet, then the bond and the edge that leave it on either side.
    """
    assert graph.triplet_index is not None
    num_edges = len(graph.shifts)
    starts = torch.stack([graph.ptr[:-1], graph.num_edges.cumsum(0) - graph.num_edges]).int()
    owners = torch.repeat_interleave(graph.num_edges, output_size=num_edges)
    first_atom, first_edge = (row.index_select(0, owners) for row in starts)
    centres, neighbors = graph.edge_index - first_atom
    edges = torch.arange(num_edges, dtype=torch.int32, device=graph.device) - first_edge

    # A structure's bonds take the same stretch of `pairs` as its edges do of the batch.
    pairs = _pair_edges(graph)
    paired_edges = pairs.int() - first_edge.view(-1, 2)
    bonds = torch.empty_like(edges).scatter_(0, pairs.flatten(), edges >> 1)
    reverses = torch.empty_like(edges).scatter_(0, pairs.flatten(), paired_edges.flip(1).flatten())

    # Both of CHGNet's bonds leave the middle atom, so its first is the reverse of our incoming edge.
    incoming, outgoing = graph.triplet_index
    columns = [table.index_select(0, incoming) for table in (neighbors, bonds, reverses)]
    columns += [table.index_select(0, outgoing) for table in (bonds, edges)]
    return (
        torch.stack([centres, neighbors], 1),
        bonds,
        paired_edges[:, 0].contiguous(),
        torch.stack(columns, 1),
    )


def _pair_edges(graph: Graph) -> Tensor:
    """Return (E / 2, 2) int64: each bond's two edges, the earlier first. Every edge must have its reverse.

    Bonds are grouped by structure, in an order that does not depend on the batch.
    """
    centres, neighbors = graph.edge_index.long()
    if len(centres) == 0:
        return centres.view(0, 2)
    # Reversing an edge keeps i + j and negates its step, and no other edge shares both up to that sign.
    steps, bound = _signed_steps(neighbors - centres, graph.shifts, len(graph.numbers))
    keys = steps.abs_().add_(centres + neighbors, alpha=bound)
    return keys.argsort(stable=True).view(-1, 2)


def _signed_steps(hops: Tensor, shifts: Tensor, num_atoms: int) -> tuple[Tensor, int]:
    """Number the rows `(hop, *shift)` in order, with `-n` for the negated row. Also return a bound on `n`."""
    base = 2 * int(shifts.max()) + 1
    bound = num_atoms * base**3
    if 2 * num_atoms * bound < torch.iinfo(torch.int64).max:
        for shift in shifts.unbind(1):
            hops = hops.mul_(base).add_(shift)
        return hops, bound
    # Atoms far outside their cell: the digits do not fit in one integer, but the ranks of the rows do.
    rows, ranks = torch.column_stack([hops, shifts]).unique(dim=0, return_inverse=True)
    return 2 * ranks - (len(rows) - 1), len(rows)
