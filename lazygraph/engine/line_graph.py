"""Launches the Triton kernel of triplets.py, which is imported when it is first needed.

A search gives each edge three numbers, its `links`: the first edge that can follow it, the one to skip, and
where its triplets end. The kernel expands those into triplets.
"""

from typing import Any

import torch

from lazygraph.engine.job import Fields
from lazygraph.engine.tensors import ROUNDING, allocate, current_device, current_stream

# Each compiled kernel with its edges for a program. Launching it spares Triton's look at every argument,
# which takes longer than the launch.
compiled: dict[tuple[object, ...], tuple[Any, int]] = {}


def add_triplets(
    fields: Fields, count: int, real: torch.dtype, index: torch.dtype, device: torch.device
) -> None:
    """Give the fields empty tensors for `count` triplets."""
    fields["triplet_index"] = allocate(2, count, dtype=index, device=device)
    fields["cosines"] = allocate(count, dtype=real, device=device)


def expand_links(fields: Fields, device: torch.device) -> None:
    """Write the triplets of the `links`, and remove the links from the fields."""
    links, distances = fields.pop("links"), fields["distances"]
    triplet_index, cosines = fields["triplet_index"], fields["cosines"]
    num_edges, num_triplets = distances.numel(), cosines.numel()
    if num_triplets == 0:
        return
    # Older releases of Triton type a whole number by its value, whatever its annotation.
    variant = device, cosines.dtype, triplet_index.dtype, num_edges < 2**31, num_triplets < 2**31
    arguments = links, fields["vectors"], distances, triplet_index, cosines, num_edges, num_triplets
    with current_device(device):
        known = compiled.get(variant)
        if known is not None:
            kernel, edges = known
            programs = (num_edges + edges - 1) // edges
            kernel[programs, 1, 1](*arguments, stream=current_stream(device))
            return
        from lazygraph.engine.triplets import EDGES, WARPS, write_triplets

        programs = (num_edges + EDGES.value - 1) // EDGES.value
        kernel = write_triplets[(programs,)](*arguments, num_warps=WARPS, **ROUNDING)
        if kernel is not None:  # the interpreter compiles none
            compiled[variant] = kernel, EDGES.value
