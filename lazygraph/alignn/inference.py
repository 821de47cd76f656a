"""A network over many structures, in batches, with the results that it gives each one alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lazygraph.alignn.checkpoint import Network
from lazygraph.alignn.config import CLASSIC
from lazygraph.alignn.conv import backend_name
from lazygraph.alignn.label_options import EXTRA_FEATURES
from lazygraph.alignn.model import Alignn, Outputs
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.common.printable import progress_bar
from lazygraph.common.tf32 import tf32_products
from lazygraph.common.torch_versions import memory_fraction
from lazygraph.data import BudgetSampler, Loader
from lazygraph.engine.dispatch import find_route
from lazygraph.errors import GraphTooLargeError, StructureError
from lazygraph.graph import Graph
from lazygraph.structures import Structures

# A GPU needs large batches to be busy, and a CPU is fastest on those that stay in its cache.
_MOST_TRIPLETS_ON_GPU, _MOST_TRIPLETS_ON_CPU = 1_000_000, 40_000
_TRIPLETS_AN_EDGE = 12
# The rest is left for prefetched batches and for fragmentation.
_SHARE_OF_FREE_MEMORY = 0.5
# ALIGNN's own layer, which needs the most, holds about so many rows of features for each triplet.
_ROWS_A_TRIPLET = 8


def describe_back_ends(network: Network, graphs: NetworkGraphs) -> str:
    """Say which code builds the graphs and runs the convolution. On a GPU, this runs their self-checks."""
    route = find_route(graphs.device, graphs.line_graph is not None)
    line_graph = "" if graphs.line_graph is None else f" Line graph: {route.line_graph}."
    convolution = "plain torch" if isinstance(network, Alignn) else "ALIGNN's own"
    if isinstance(network, Alignn) and network.fused and network.config.name != CLASSIC:
        convolution = backend_name(graphs.device, network.config.hidden_features, network.fc.weight.dtype)
    return f"Search: {route.search}.{line_graph} Convolution: {convolution}."


def triplets_that_fit(network: Network, device: torch.device, with_forces: bool) -> int:
    """Return the budget of a batch for prediction."""
    if device.type != "cuda":
        return _MOST_TRIPLETS_ON_CPU
    free, total = torch.cuda.mem_get_info(device)
    # What torch has cached is free too.
    usable = min(free + torch.cuda.memory_reserved(device), memory_fraction(device) * total)
    usable -= torch.cuda.memory_allocated(device)
    # For forces, autograd keeps the rows of every layer, and of the embedding.
    layers = network.config.alignn_layers + 2 if with_forces else 1
    row_bytes = network.config.hidden_features * next(network.parameters()).element_size()
    fitting = _SHARE_OF_FREE_MEMORY * usable / (layers * _ROWS_A_TRIPLET * row_bytes)
    return max(1, min(int(fitting), _MOST_TRIPLETS_ON_GPU))


def sampler_for(structures: Any, graphs: NetworkGraphs, max_triplets: int, **options: Any) -> BudgetSampler:
    """Return a sampler with this budget. A model without triplets gets the edges that would have so many."""
    if graphs.line_graph is None:
        options["max_edges"] = math.ceil(max_triplets / _TRIPLETS_AN_EDGE)
    else:
        options["max_triplets"] = max_triplets
    return BudgetSampler(structures, graphs, oversize="alone", **options)


def run_in_batches(
    network: Network,
    graphs: NetworkGraphs,
    structures: Structures,
    with_forces: bool,
    batch_size: int | None = None,
    max_triplets: int | None = None,
) -> Iterator[Outputs]:
    """Yield the outputs of each batch, in order, on the CPU.

    `batch_size` is the most structures in a batch. `max_triplets` replaces the budget that suits the device.
    """
    inputs = inputs_of(network, structures)
    budget = max_triplets or triplets_that_fit(network, graphs.device, with_forces)
    sampler = sampler_for(
        inputs, graphs, budget, max_edges=budget, max_structures=batch_size, shuffle=False, world_size=1
    )
    with progress_bar("Predicting", len(inputs)) as bar:
        for graph in Loader(inputs, graphs, batch_sampler=sampler, generator=torch.Generator()):
            yield run_batch(network, graph, with_forces, with_forces and network.config.fits_stress)
            bar.update(graph.num_structures)


def run_batch(network: Network, graph: Graph, with_forces: bool, with_stress: bool) -> Outputs:
    # A force field differentiates within its forward pass.
    with torch.set_grad_enabled(with_forces), tf32_products(False), explaining_lack_of_memory(graph):
        return {
            name: values.detach().cpu() for name, values in network(graph, with_forces, with_stress).items()
        }


@contextmanager
def explaining_lack_of_memory(graph: Graph | None) -> Iterator[None]:
    """Explain a lack of memory while the network runs on `graph`, or else while the network is made."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # On a CPU, and in CUDA's libraries, torch raises a plain RuntimeError.
        is_said = any(words in str(error) for words in ("out of memory", "allocate memory", "_ALLOC_FAILED"))
        if not (is_said or isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)):
            raise
        if graph is None:
            raise GraphTooLargeError(
                "The model does not fit in memory. Lower its hidden_features."
            ) from error
        sizes = (graph.num_edges if graph.triplet_index is None else graph.num_triplets).tolist()
        index = sizes.index(max(sizes))
        largest = f"{graph.ids[index]}, with {int(graph.num_atoms[index]):,} atoms"
        if len(sizes) == 1:
            cause = f"structure {largest}. Leave it out, or use a device with more memory"
        else:
            cause = (
                f"a batch of {len(sizes):,}, whose largest structure is {largest}. Lower --batch_size, or "
                f"pass --max_triplets {max(sum(sizes) // 4, 1)}"
            )
        raise GraphTooLargeError(f"The model ran out of memory on {graph.device}, for {cause}.") from error


def join(parts: Iterable[Outputs], *names: str) -> Outputs:
    """Concatenate the outputs of these `names`, and keep no others meanwhile."""
    kept = [[part[name] for name in names] for part in parts]
    return dict(zip(names, map(torch.cat, zip(*kept, strict=True)), strict=True))


def inputs_of(network: Network, structures: Structures) -> Structures:
    """Return the structures without their labels, having checked that the network can take them."""
    if not network.config.takes_extra_features:
        return structures.replace(properties={}, atom_properties={})
    features = structures.properties.get(EXTRA_FEATURES)
    if features is None or features.isnan().any():
        raise StructureError(f"The model takes {EXTRA_FEATURES!r}, which not every structure has. Add them.")
    return structures.replace(properties={EXTRA_FEATURES: features}, atom_properties={})
