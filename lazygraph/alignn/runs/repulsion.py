"""The terms by which ALIGNN's two main models push close atoms apart, for each structure of a batch.

The models sum them over a whole batch, and differ in which of them their output shows. So they run without,
and these are added to what their last layer gives.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lazygraph.alignn._imports import import_extra


def repulsion(settings: Mapping[str, Any], g: Any, sizes: Tensor, owners: Tensor, is_shared: bool) -> Tensor:
    """Return (B, 1), whose value is what the model adds to its output, and whose gradient is what it feels.

    Args:
        settings: the model's.
        sizes: (B,) the number of atoms of each structure.
        owners: (E,) the structure of each edge.
        is_shared: give each structure the whole batch's, as ALIGNN does.
    """
    lengths, pure = g.edata["r"].norm(dim=1), import_extra("alignn.models.alignn_atomwise_pure")
    shown = felt = zeros = lengths.new_zeros(len(sizes))
    if settings["use_penalty"]:
        is_dgl, measure = settings["name"] == "alignn_atomwise", lengths
        if is_dgl and settings["use_cutoff_function"] and not settings["multiply_cutoff"]:
            measure = pure.cutoff_function_based_edges(
                lengths, settings["inner_cutoff"], settings["exponent"]
            )
        felt = zeros.index_add(
            0, owners, settings["penalty_factor"] * (settings["penalty_threshold"] - measure).relu()
        )
        if is_dgl and not settings["energy_mult_natoms"]:
            shown = felt.sum() if is_shared else felt
    has_gradient = settings["calculate_gradient"] and settings["gradwise_weight"]
    if settings.get("use_zbl", False) is not False and has_gradient and "Z" in g.ndata and len(lengths):
        charges = g.ndata["Z"].to(lengths.dtype)
        of_each_edge = torch.vmap(pure.zbl_edge_energy, in_dims=(0, 0, 0, None))
        zbl = zeros.index_add(
            0, owners, of_each_edge(charges[g.src], charges[g.dst], lengths, settings["zbl_cutoff"])
        )
        shown, felt = shown + (zbl.sum() / sizes.sum() if is_shared else zbl / sizes), felt + zbl
    # A shared sum is in each of the B energies. `Network` multiplies the forces by the sizes again.
    slope = (felt - felt.detach()) * (len(sizes) if is_shared else 1)
    return (shown.detach() + (slope / sizes if settings["energy_mult_natoms"] else slope)).unsqueeze(1)
