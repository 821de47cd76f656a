"""A network over many structures, in batches, with the results that it gives each one alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lazygraph.alignn.collate import Collate
from lazygraph.alignn.labels import EXTRA_FEATURES
from lazygraph.alignn.runs.network import Network, Outputs
from lazygraph.common.tf32 import tf32_products
from lazygraph.engine.choice import find_route
from lazygraph.errors import StructureError
from lazygraph.io.progress import progress_bar
from lazygraph.structures import Structures
from lazygraph.training import BudgetSampler, Loader

# A GPU needs large batches to be busy, and a CPU is fastest on those that stay in its cache.
_MOST_TRIPLETS_ON_GPU, _MOST_TRIPLETS_ON_CPU = 1_000_000, 40_000
_TRIPLETS_AN_EDGE = 12
# The rest is left for prefetched batches and for fragmentation.
_SHARE_OF_FREE_MEMORY = 0.5
# ALIGNN's own layer, which needs the most, holds about so many rows of features for each triplet.
_ROWS_A_TRIPLET = 8


def describe_back_ends(network: Network, collate: Collate) -> str:
    """Say which code builds the graphs and runs the convolution. On a GPU, this runs their self-checks."""
    assert collate.device is not None
    route = find_route(collate.device, collate.line_graph is not None)
    line_graph = "" if collate.line_graph is None else f" Line graph: {route.line_graph}."
    return f"Search: {route.search}.{line_graph} Convolution: {network.convolution(collate.device)}."


def triplets_that_fit(network: Network, device: torch.device, with_forces: bool) -> int:
    """Return the budget of a batch for prediction."""
    if device.type != "cuda":
        return _MOST_TRIPLETS_ON_CPU
    free, total = torch.cuda.mem_get_info(device)
    # What torch has cached is free too. Older releases cannot tell a process's share.
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)(device)
    usable = min(free + torch.cuda.memory_reserved(device), share * total)
    usable -= torch.cuda.memory_allocated(device)
    settings = network.settings
    # For forces, autograd keeps the rows of every layer, and of the embedding.
    layers = settings["alignn_layers"] + 2 if with_forces else 1
    row_bytes = settings["hidden_features"] * next(network.parameters()).element_size()
    fitting = _SHARE_OF_FREE_MEMORY * usable / (layers * _ROWS_A_TRIPLET * row_bytes)
    return max(1, min(int(fitting), _MOST_TRIPLETS_ON_GPU))


def run_in_batches(
    network: Network,
    collate: Collate,
    structures: Structures,
    with_forces: bool,
    batch_size: int | None = None,
    max_triplets: int | None = None,
) -> Iterator[Outputs]:
    """Yield the outputs of each batch, in order, on the CPU.

    `batch_size` is the most structures in a batch. `max_triplets` replaces the budget that suits the device.
    """
    inputs = inputs_of(network, structures, with_forces)
    assert collate.device is not None
    budget = max_triplets or triplets_that_fit(network, collate.device, with_forces)
    sampler = BudgetSampler(
        inputs,
        collate,
        max_edges=math.ceil(budget / _TRIPLETS_AN_EDGE) if collate.line_graph is None else budget,
        max_triplets=None if collate.line_graph is None else budget,
        max_structures=1 if network.mixes_structures(with_forces) else batch_size,
        oversize="alone",
        shuffle=False,
        world_size=1,
    )
    with progress_bar("Predicting", len(inputs)) as bar:
        for batch in Loader(inputs, collate, batch_sampler=sampler, generator=torch.Generator()):
            yield run_batch(network, batch, with_forces)
            bar.update(len(batch[-1]))


def run_batch(network: Network, batch: Sequence[Any], with_forces: bool) -> Outputs:
    # A force field differentiates within its forward pass.
    with torch.set_grad_enabled(with_forces), tf32_products(False):
        return {name: values.detach().cpu() for name, values in network(batch, with_forces).items()}


def join(parts: Iterable[Outputs], *names: str) -> Outputs:
    """Concatenate the outputs of these `names`, and keep no others meanwhile."""
    kept = [[part[name] for name in names] for part in parts]
    return dict(zip(names, map(torch.cat, zip(*kept, strict=True)), strict=True))


def takes_extra_features(network: Network) -> bool:
    return network.backend == "dgl" and bool(network.settings["extra_features"])


def inputs_of(network: Network, structures: Structures, with_forces: bool) -> Structures:
    """Return the structures without their labels, having checked that the network can take them."""
    # The equations by which ALIGNN removes a torque are singular for one atom or two.
    if with_forces and network.settings.get("remove_torque") and (is_small := structures.num_atoms < 3).any():
        raise StructureError(
            f"Structure {structures.ids[int(is_small.nonzero()[0])]} has fewer than three atoms, so this "
            "model cannot remove its torque. Give a supercell, or leave the structure out."
        )
    if not takes_extra_features(network):
        return structures.replace(properties={}, atom_properties={})
    features = structures.properties.get(EXTRA_FEATURES)
    if features is None or features.isnan().any():
        raise StructureError(f"The model takes {EXTRA_FEATURES!r}, which not every structure has. Add them.")
    return structures.replace(properties={EXTRA_FEATURES: features}, atom_properties={})
