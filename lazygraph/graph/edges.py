"""The tools on a graph's edges, in plain torch, so that they run on any device."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_OF_EDGES = ("shifts", "vectors", "distances", "face_areas", "_added")


def tally(owners: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """Return (size,) int64: how often each index occurs in `owners`, or the sum of its `weights`."""
    weights = torch.ones_like(owners) if weights is None else weights
    return owners.new_zeros(size, dtype=torch.int64).index_add(0, owners, weights.long())


def as_column(factors: Tensor, values: Tensor) -> Tensor:
    """Return the (M,) factors in a shape that broadcasts over the rows of the (M, ...) values."""
    return factors.view((-1,) + (1,) * (values.dim() - 1))


def sum_rows(values: Tensor, owners: Tensor, size: int, weights: Tensor | None = None) -> Tensor:
    """Return (size, ...): for each owner the sum of its rows of `values`, each times its weight."""
    if values.shape[:1] != owners.shape:
        raise ValueError(f"values has shape {tuple(values.shape)}, but needs {owners.shape[0]:,} rows.")
    # In half precision a sum stops growing after a few hundred.
    least_dtype = torch.float32 if values.is_floating_point() else torch.int64
    terms = values.to(torch.promote_types(values.dtype, least_dtype))
    if weights is not None:
        terms = terms * as_column(weights, values)
    sums = terms.new_zeros(size, *values.shape[1:]).index_add(0, owners, terms)
    return sums.to(values.dtype) if values.is_floating_point() else sums


def edge_keys(edge_index: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """Return two (E,) keys below 2 E: of each edge, and of its reverse. Only equal edges share a key."""
    centres, neighbors = edge_index.long()
    shifts = shifts.long()
    if centres.numel() == 0:
        return centres, centres
    forward = torch.stack([centres, neighbors, *shifts.T])
    backward = torch.stack([neighbors, centres, *-shifts.T])
    columns = torch.cat([forward, backward], 1)
    columns -= columns.amin(1, keepdim=True)
    # One number for each edge sorts many times as fast as a row of five.
    keys, bound = torch.zeros_like(columns[0]), 1
    for column, span in zip(columns, (columns.amax(1) + 1).tolist(), strict=True):
        if bound * span >= 2**63:
            _, keys = keys.unique(return_inverse=True)
            bound = keys.numel()
        keys, bound = keys * span + column, bound * span
    _, ranks = keys.unique(return_inverse=True)
    own, reverse = ranks.view(2, -1)
    return own, reverse


def reverse_index(edge_index: Tensor, shifts: Tensor) -> Tensor:
    """Return (E,): the id of each edge's reverse, or -1."""
    own, reverse = edge_keys(edge_index, shifts)
    order, copies = own.argsort(stable=True), tally(own, 2 * own.numel())
    starts = copies.cumsum(0) - copies
    # The n-th copy of an edge gets the n-th copy of its reverse, so that the two point at each other.
    ranks = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=order.device))
    places = starts[reverse] + torch.minimum(ranks - starts[own], copies[reverse] - 1)
    return order[places].masked_fill(copies[reverse] == 0, -1).to(edge_index.dtype)


def neighbor_table(
    centres: Tensor, distances: Tensor, num_atoms: int, width: int | None
) -> tuple[Tensor, Tensor]:
    """Return the (N, width) ids of each atom's edges, nearest first, and a mask of the slots in use."""
    degrees = tally(centres, num_atoms)
    if width is None:
        width = int(degrees.max()) if num_atoms else 0
    order = distances.argsort(stable=True)
    order = order[centres[order].argsort(stable=True)]
    slots = torch.arange(width, device=centres.device)
    mask = slots < degrees.unsqueeze(1)
    # Place 0 is for the masked slots, and exists even without edges.
    places = ((degrees.cumsum(0) - degrees + 1).unsqueeze(1) + slots) * mask
    return torch.cat([order.new_zeros(1), order])[places].to(centres.dtype), mask


def select_edges(graph: Mapping[str, Any], mask: Any) -> dict[str, Any]:
    """Return those of a graph's fields that change when only the edges of `mask` are left."""
    batch, edge_index = graph["batch"], graph["edge_index"]
    mask = _as_mask(mask, edge_index)
    edges, num_structures = mask.nonzero()[:, 0], graph["cell"].shape[0]
    fields = {name: graph[name][edges] for name in _OF_EDGES if graph.get(name) is not None}
    fields["edge_index"] = edge_index.index_select(1, edges)
    fields["edge_features"] = {name: values[edges] for name, values in graph["edge_features"].items()}
    owners = batch[fields["edge_index"][0]]
    fields["num_edges"] = tally(owners, num_structures)
    pairs = graph.get("triplet_index")
    if pairs is not None:
        triplets = (mask[pairs[0]] & mask[pairs[1]]).nonzero()[:, 0]
        pairs = (mask.cumsum(0) - 1).to(pairs.dtype)[pairs.index_select(1, triplets)]
        fields["triplet_index"], fields["cosines"] = pairs, graph["cosines"][triplets]
        fields["triplet_features"] = {
            name: values[triplets] for name, values in graph["triplet_features"].items()
        }
        fields["num_triplets"] = tally(owners[pairs[0]], num_structures)
    return fields


def _as_mask(mask: Any, edge_index: Tensor) -> Tensor:
    if not isinstance(mask, Tensor):
        # Torch takes no array with negative strides, and a copy has none.
        mask = torch.tensor(mask.copy() if hasattr(mask, "copy") else mask)
    # An empty list has become floats.
    if mask.shape != edge_index.shape[1:] or (mask.dtype is not torch.bool and mask.numel()):
        raise ValueError(
            f"mask is {mask.dtype} of shape {tuple(mask.shape)}, but must hold one boolean for each of the "
            f"{edge_index.shape[1]:,} edges, as `graph.distances < 3` does."
        )
    return mask.to(edge_index.device, torch.bool)
