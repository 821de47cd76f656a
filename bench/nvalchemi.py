"""NVIDIA's nvalchemi-toolkit-ops as a peer on the GPU, written against release 0.6.

It finds pairs within a radius, and has no k nearest and no line graph. It is given every advantage: inputs
that are already pinned, in float32 and int32; the exact number of neighbors to make room for; no vectors or
distances to write; and whichever of its methods is the fastest on these batches.
"""

from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph import Graph, GraphBuilder, Radius, Structures
from lazygraph.benchmark.measure import Work, one_pass
from lazygraph.benchmark.peers import OtherEdgesError

METHODS = ("naive_scalar", "naive_tile", "cell_list_atom_centric", "cell_list_pair_centric", "cluster_tile")
# In Å. A pair this near to the cutoff may fall on either side of it in float32.
_MARGIN = 1e-3


class Prepared(NamedTuple):
    """A batch as the peer takes it, and lazygraph's graph out to just past the cutoff."""

    tensors: dict[str, Tensor]
    options: dict[str, Any]
    most_atoms: int
    expected: Graph


def is_installed() -> bool:
    return find_spec("nvalchemiops") is not None


def prepare(batch: Structures, cutoff: float, device: torch.device) -> Prepared:
    expected = GraphBuilder(Radius(cutoff + _MARGIN), device=device, dtype=torch.float64)(batch)
    tensors = {"positions": batch.positions.float(), "cell": batch.cell.float(), "pbc": batch.pbc}
    options = {"cutoff": cutoff, "max_neighbors": int(expected.edge_index[0].bincount().max())}
    if len(batch) > 1:  # or else it has other kernels, for one system
        tensors |= {"batch_idx": expected.batch.int().cpu(), "batch_ptr": batch.ptr.int()}
    pinned = {name: tensor.pin_memory() for name, tensor in tensors.items()}
    return Prepared(pinned, options, int(batch.num_atoms.max()), expected)


def search(prepared: Prepared, method: str, padded: bool) -> tuple[Tensor, ...]:
    """Upload and search. `padded` is the form that it recommends: a row of fixed length for each atom."""
    from nvalchemiops.torch.neighbors import neighbor_list

    device, options = prepared.expected.device, prepared.options
    tensors = {name: tensor.to(device, non_blocking=True) for name, tensor in prepared.tensors.items()}
    if method.startswith("naive") and "batch_ptr" in tensors:  # spares it a wait for the device
        options = options | {"max_atoms_per_system": prepared.most_atoms}
    return neighbor_list(**tensors, **options, method=method, return_neighbor_list=not padded)


def check_methods(batches: list[Prepared], padded: bool) -> tuple[dict[str, Work], dict[str, Exception]]:
    """Return a pass over the batches for each method that finds lazygraph's edges, and why the rest fail."""
    passes, failures = {}, {}
    for method in METHODS:
        call = partial(search, method=method, padded=padded)
        try:
            for prepared in batches:
                check_edges(prepared, *_read_edges(call(prepared), padded))
        except Exception as error:  # each method refuses some inputs, and with errors of its own
            failures[method] = error
        else:
            passes[method] = one_pass(call, batches)
    return passes, failures


def check_edges(prepared: Prepared, edge_index: Tensor, shifts: Tensor) -> None:
    expected = prepared.expected
    reach = int(torch.cat([shifts, expected.shifts]).abs().max())

    def number(edge_index: Tensor, shifts: Tensor) -> Tensor:
        numbers = edge_index[0].long() * len(expected.numbers) + edge_index[1]
        for steps in shifts.T:
            numbers = numbers * (2 * reach + 1) + (steps + reach)
        return numbers

    theirs, allowed = number(edge_index, shifts), number(expected.edge_index, expected.shifts)
    required = allowed[expected.distances < prepared.options["cutoff"] - _MARGIN]
    missing = int(torch.isin(required, theirs, invert=True).sum())
    extra = len(theirs) - int(torch.isin(allowed, theirs).sum())
    if missing or extra:
        raise OtherEdgesError(f"it misses {missing:,} of {len(required):,} edges, and has {extra:,} too many")


def _read_edges(found: tuple[Tensor, ...], padded: bool) -> tuple[Tensor, Tensor]:
    neighbors, counts, shifts = found
    if not padded:
        return neighbors, shifts
    is_used = torch.arange(neighbors.shape[1], device=counts.device) < counts[:, None]
    return torch.stack([is_used.nonzero()[:, 0], neighbors[is_used].long()]), shifts[is_used]
