"""Puts into words that a batch is too large, and which budget would fit."""

import math

from torch import Tensor

from lazygraph.common.printable import format_bytes
from lazygraph.engine.job import Job
from lazygraph.engine.limits import Limits, free_memory, output_limits
from lazygraph.errors import GraphTooLargeError
from lazygraph.structures import Structures

_NAMED = 3
# A build also needs scratch memory, and a loader holds up to three batches at once.
_SHARE_OF_FREE_MEMORY = 1 / 5


def explain_size(
    structures: Structures, largest: int, edges: float, triplets: float, limits: Limits
) -> GraphTooLargeError:
    """For a batch that was refused before its outputs were allocated. The sizes may be a lower estimate."""
    needed = limits.bytes(edges, triplets)
    if edges > limits.max_edges:
        excess, remedy = "which int32 cannot number", "pass index_dtype=torch.int64"
    else:
        excess, remedy = (
            f"taking {format_bytes(needed)}, over the limit of {format_bytes(limits.max_bytes)}",
            "raise max_bytes",
        )
    share = min(limits.max_bytes / needed, limits.max_edges / edges)
    advice = _advice(share, edges, triplets, len(structures))
    return GraphTooLargeError(
        f"Structure {structures.ids[largest]!r} weighs most in a batch of {len(structures):,} with some "
        f"{_sizes(edges, triplets)} or more, {excess}. {advice}, or {remedy}.",
        index=largest,
    )


def explain_capacity(
    structures: Structures, largest: int, edges: int, triplets: int, job: Job
) -> GraphTooLargeError:
    """For a batch that was counted exactly, and does not fit the tensors of its padded graph."""
    assert job.capacity is not None
    sizes = f"max_edges={edges + 1}" + (f", max_triplets={triplets}" if job.plan.has_line_graph else "")
    return GraphTooLargeError(
        f"Structure {structures.ids[largest]!r} weighs most in a batch of {len(structures):,} with "
        f"{_sizes(edges, triplets)}, which with one edge of padding does not fit in {_sizes(*job.capacity)}. "
        f"Pass {sizes}, or more."
    )


def explain_out_of_memory(structures: Structures, counts: Tensor | None, job: Job) -> GraphTooLargeError:
    """For a batch whose memory could not be had. `counts` is (3, B), or None if counting failed as well."""
    limits, free = output_limits(job), free_memory(job.device)
    room = f"the free memory of {job.device} ({format_bytes(free)})"
    failure = f"A batch of {len(structures):,} did not fit in {room}."
    if counts is None:
        atoms = structures.num_atoms.tolist()
        named = [f"{structures.ids[index]!r} ({atoms[index]:,} atoms)" for index in _largest(atoms)]
        return GraphTooLargeError(
            f"{failure} Its largest are {', '.join(named)}. Free some memory, or use smaller batches.",
            index=next(iter(_largest(atoms)), None),
        )
    _, edges, triplets = counts.tolist()
    sizes = list(map(limits.bytes, edges, triplets))
    named = [
        f"{structures.ids[index]!r} ({_sizes(edges[index], triplets[index])})" for index in _largest(sizes)
    ]
    share = min(1 / 2, _SHARE_OF_FREE_MEMORY * free / max(sum(sizes), 1))
    advice = _advice(share, sum(edges), sum(triplets), len(structures))
    return GraphTooLargeError(
        f"{failure} It needs {format_bytes(sum(sizes))}, and its largest are {', '.join(named)}. {advice}.",
        index=next(iter(_largest(sizes)), None),
    )


def _advice(share: float, edges: float, triplets: float, num_structures: int) -> str:
    """`share` of the batch would fit."""
    if num_structures == 1:
        return "Use a smaller cutoff, or one for the LineGraph" if triplets else "Use a smaller cutoff"
    budgets = {"edges": edges} | ({"triplets": triplets} if triplets else {})
    arguments = ", ".join(
        f"max_{kind}={max(1, math.floor(share * count)):_}" for kind, count in budgets.items()
    )
    return f"Batch with BudgetSampler({arguments}), which would fit"


def _largest(sizes: list[float]) -> list[int]:
    return sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)[:_NAMED]


def _sizes(edges: float, triplets: float) -> str:
    return f"{edges:,.0f} edges" + (f" and {triplets:,.0f} triplets" if triplets else "")
