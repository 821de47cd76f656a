"""How large a graph may be, and the words for each refusal of the native code."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from enum import IntEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lazygraph.common.printable import format_bytes
from lazygraph.engine.job import CPU, FlatRule, Job
from lazygraph.errors import GraphTooLargeError, LazygraphError, StructureError
from lazygraph.structures import Structures

_INT32_MAX = 2**31 - 1
_SHIFT_BYTES = 3 * 4
# What the CPU's search keeps of an edge: its far end, and under the other rules also its distance, perhaps
# its area and, where its centre gains reverse edges, a second copy.
_RADIUS_BYTES_PER_EDGE, _OTHER_BYTES_PER_EDGE = 16, 48

# As in csrc/geometry/batch.hpp.
MAX_NEIGHBORS = 100_000
MAX_COINCIDENT = 10_000
MAX_COORDINATE = 1e12
MAX_FACES = 4000  # as in csrc/geometry/voronoi.hpp

_MOST_NAMED = 3
# A build also needs scratch memory, and a loader holds up to three batches at once.
_SHARE_OF_FREE_MEMORY = 1 / 5


class Limits(NamedTuple):
    """The most that a graph may take, and the bytes of its parts. Mirrors csrc/cpu/size_guard.hpp."""

    max_bytes: float
    max_edges: float
    edge_bytes: float
    triplet_bytes: float

    @property
    def most_edges(self) -> float:
        return min(self.max_edges, self.max_bytes / self.edge_bytes)

    def bytes(self, edges: float, triplets: float) -> float:
        return edges * self.edge_bytes + triplets * self.triplet_bytes

    def admit(self, edges: float, triplets: float) -> bool:
        return self.bytes(edges, triplets) <= self.max_bytes and edges <= self.max_edges

    def largest(self, num_edges: Tensor, num_triplets: Tensor) -> int:
        """Return the index of the structure whose graph takes the most bytes."""
        sizes = list(map(self.bytes, num_edges.tolist(), num_triplets.tolist()))
        return sizes.index(max(sizes))


# Counting on a GPU stores no edge.
NO_LIMITS = Limits(math.inf, math.inf, 1, 1)


@lru_cache(maxsize=64)
def output_limits(job: Job) -> Limits:
    """Return the limits of a job's graph."""
    real, index = job.dtype.itemsize, job.index_dtype.itemsize
    floats_per_edge = 5 if job.rule.is_voronoi else 4  # the vector, the distance and any area
    return Limits(
        max_bytes=float(job.max_bytes or memory_of(job.device) / 2),
        max_edges=_INT32_MAX if job.index_dtype is torch.int32 else math.inf,
        edge_bytes=2 * index + _SHIFT_BYTES + floats_per_edge * real,
        triplet_bytes=2 * index + real,
    )


def counting_limits(job: Job) -> Limits:
    """Return the limits of a count on the CPU. It has no output, but its edges pass through memory."""
    edge_bytes = _OTHER_BYTES_PER_EDGE if job.rule.k or job.rule.is_voronoi else _RADIUS_BYTES_PER_EDGE
    return Limits(memory_of(CPU) / 2, math.inf, edge_bytes, 0)


@cache
def memory_of(device: torch.device) -> int:
    """Return the bytes of a GPU's memory, or else what this process may have of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def free_memory(device: torch.device) -> int:
    """Return the bytes that could be allocated now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    process = psutil.Process().memory_info()
    available = [psutil.virtual_memory().available, memory_of(device) - process.rss]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        available.append(address_space - process.vms)
    return max(0, min(available))


def cgroup_limits(membership: Path, mount: Path) -> list[int]:
    """Return the memory limits of a process's cgroup and of those above it, where SLURM sets a job's."""
    limits = []
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (mount / "memory", "memory.limit_in_bytes") if controllers else (mount, "memory.max")
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            with contextlib.suppress(OSError, ValueError):  # no such level here, or "max"
                limits.append(int((root / folder / name).read_text()))
    return limits


class Fault(IntEnum):
    """Why a batch is refused. Mirrors `Fault` in csrc/geometry/batch.hpp."""

    NONE = 0
    BAD_PTR = 1
    NOT_FINITE = 2
    HUGE_COORDINATE = 3
    DEPENDENT_VECTORS = 4
    SHIFT_OVERFLOW = 5
    TOO_MANY_NEIGHBORS = 6
    TOO_MANY_BYTES = 7
    OVER_CAPACITY = 8
    COINCIDENT_ATOMS = 9
    OPEN_AXIS = 10


class Status(NamedTuple):
    """What a count found. Mirrors `Status` in csrc/geometry/outputs.hpp."""

    fault: int
    structure: int
    edges: int
    triplets: int


class RefusedError(Exception):
    """The native code refused a batch. An engine knows only tensors, so `explain` finds the words."""

    def __init__(self, status: Status, limits: Limits) -> None:
        self.status, self.limits = status, limits


def explain(status: Status, limits: Limits, structures: Structures, job: Job) -> LazygraphError:
    """Return the error for a refusal of the native code. It names the structure, the cause and the remedy."""
    fault, index, edges, triplets = status
    if fault == Fault.OVER_CAPACITY and limits.admit(edges, triplets):
        return _explain_capacity(structures, index, edges, triplets, job)
    if fault in (Fault.TOO_MANY_BYTES, Fault.OVER_CAPACITY):
        return explain_size(structures, index, edges, triplets, limits)
    error = _explain_structure(fault, structures, index, job.rule)
    error.index = index
    return error


def _explain_structure(fault: int, structures: Structures, index: int, rule: FlatRule) -> LazygraphError:
    """Return the error for a structure that is refused whatever its batch."""
    name = f"Structure {structures.ids[index]!r}"
    begin, end = structures.ptr[index : index + 2].tolist()
    if fault == Fault.BAD_PTR:
        return StructureError(
            f"{name}: ptr gives it the atoms {begin}:{end} of {len(structures.numbers)}. "
            "ptr must rise from 0 to the number of atoms."
        )
    positions = structures.positions[begin:end].numpy(force=True)
    cell = structures.cell[index].numpy(force=True)
    pbc = structures.pbc[index].bool().numpy(force=True)
    periodic = cell[pbc]
    if fault == Fault.NOT_FINITE and np.isfinite(positions).all() and np.isfinite(cell).all():
        return StructureError(
            f"{name} had a number that is not finite, and has changed since. Build it again."
        )
    if fault == Fault.NOT_FINITE:
        return StructureError(
            f"{name}: {_worst_row(positions, cell)}, which is not finite. Fix or remove it."
        )
    if fault == Fault.HUGE_COORDINATE:
        row = _worst_row(positions, cell * pbc[:, None])
        return StructureError(f"{name}: {row}, past the limit of {MAX_COORDINATE:g} Å. Check the unit.")
    if fault == Fault.DEPENDENT_VECTORS:
        return StructureError(
            f"{name}: its periodic cell vectors {periodic.tolist()} are zero or linearly dependent. "
            "Give it a cell, or set pbc to False on the axes that do not repeat."
        )
    if fault == Fault.OPEN_AXIS:
        return StructureError(
            f"{name} has pbc={pbc.tolist()}, but Voronoi needs three periodic axes, or its outer cells would "
            "have no end. Put it in a periodic cell with vacuum, or use Radius or Nearest."
        )
    lengths = ", ".join(f"{length:.4g}" for length in np.linalg.norm(periodic, axis=1))
    shape = f"{len(positions):,} atoms spanning {np.ptp(positions, axis=0).max():.4g} Å"
    if lengths:
        shape += f", with periodic vectors of {lengths} Å"
    if fault == Fault.SHIFT_OVERFLOW:
        return StructureError(
            f"{name} ({shape}): its shifts would not fit in 32 bits. "
            "Wrap the atoms into the cell, reduce the cell, and check that both are in Å."
        )
    if rule.is_voronoi and fault == Fault.COINCIDENT_ATOMS:
        return StructureError(
            f"{name} ({shape}): two atoms, or their images, are in one place, so no Voronoi face lies "
            "between them. Remove one of them, and check that all lengths are in Å."
        )
    if rule.is_voronoi:
        return GraphTooLargeError(
            f"{name} ({shape}): an atom's Voronoi cell needs more than {MAX_FACES:,} faces. "
            "Check for a lone atom in a wide void, or use Radius or Nearest."
        )
    if fault == Fault.COINCIDENT_ATOMS:
        return GraphTooLargeError(
            f"{name} ({shape}): more than {MAX_COINCIDENT:,} atoms lie within {rule.min_distance:g} Å of "
            "one. Check that the positions are filled in, and are in Å."
        )
    reach = f"tied with the {rule.k} nearest" if rule.k else f"within {rule.cutoff:g} Å"
    return GraphTooLargeError(
        f"{name} ({shape}): an atom has more than {MAX_NEIGHBORS:,} neighbors {reach}. "
        f"Check that all lengths are in Å, or lower the {'tie_tolerance' if rule.k else 'cutoff'}."
    )


def _worst_row(positions: np.ndarray, cell: np.ndarray) -> str:
    """Name the atom or the cell vector with the largest coordinate, and give its value."""
    rows = np.concatenate([cell, positions])
    row = int(np.abs(rows).max(axis=1).argmax())  # NaN counts as the largest
    if row < 3:
        return f"cell vector {'abc'[row]} is {rows[row].tolist()}"
    return f"atom {row - 3} is at {rows[row].tolist()}"


def explain_size(
    structures: Structures, largest: int, edges: float, triplets: float, limits: Limits
) -> GraphTooLargeError:
    """Return the error for a batch that is over its limits. The sizes may be a lower estimate."""
    needed = limits.bytes(edges, triplets)
    if edges > limits.max_edges:
        excess, remedy = "which int32 cannot number", "pass index_dtype=torch.int64"
    else:
        excess = f"taking {format_bytes(needed)}, over the limit of {format_bytes(limits.max_bytes)}"
        remedy = "raise max_bytes"
    share = min(limits.max_bytes / needed, limits.max_edges / edges)
    advice = _advice(share, edges, triplets, len(structures))
    return GraphTooLargeError(
        f"Structure {structures.ids[largest]!r} weighs most in a batch of {len(structures):,} with some "
        f"{_describe_sizes(edges, triplets)} or more, {excess}. {advice}, or {remedy}.",
        index=largest,
    )


def _explain_capacity(
    structures: Structures, largest: int, edges: int, triplets: int, job: Job
) -> GraphTooLargeError:
    """Return the error for a batch that does not fit the tensors of its padded graph."""
    assert job.capacity is not None
    sizes = f"max_edges={edges + 1}"
    if job.rule.has_line_graph:
        sizes += f", max_triplets={triplets}"
    return GraphTooLargeError(
        f"Structure {structures.ids[largest]!r} weighs most in a batch of {len(structures):,} with "
        f"{_describe_sizes(edges, triplets)}, which with one edge of padding does not fit in "
        f"{_describe_sizes(*job.capacity)}. Pass {sizes}, or more.",
        index=largest,
    )


def explain_out_of_memory(structures: Structures, counts: Tensor | None, job: Job) -> GraphTooLargeError:
    """Return the error for a failed allocation. `counts` is (3, B), or None if counting failed as well."""
    limits, free = output_limits(job), free_memory(job.device)
    memory = f"the free memory of {job.device} ({format_bytes(free)})"
    failure = f"A batch of {len(structures):,} did not fit in {memory}."
    if counts is None:
        atoms = structures.num_atoms.tolist()
        named = [f"{structures.ids[index]!r} ({atoms[index]:,} atoms)" for index in _largest_few(atoms)]
        return GraphTooLargeError(
            f"{failure} Its largest are {', '.join(named)}. Free some memory, or use smaller batches.",
            index=next(iter(_largest_few(atoms)), None),
        )
    _, edges, triplets = counts.tolist()
    sizes = list(map(limits.bytes, edges, triplets))
    named = [
        f"{structures.ids[index]!r} ({_describe_sizes(edges[index], triplets[index])})"
        for index in _largest_few(sizes)
    ]
    share = min(1 / 2, _SHARE_OF_FREE_MEMORY * free / max(sum(sizes), 1))
    advice = _advice(share, sum(edges), sum(triplets), len(structures))
    return GraphTooLargeError(
        f"{failure} It needs {format_bytes(sum(sizes))}, and its largest are {', '.join(named)}. {advice}.",
        index=next(iter(_largest_few(sizes)), None),
    )


def _advice(share: float, edges: float, triplets: float, num_structures: int) -> str:
    """Say what to do, given that `share` of the batch would fit."""
    if num_structures == 1:
        return "Use a smaller cutoff, or one for the LineGraph" if triplets else "Use a smaller cutoff"
    budgets = {"edges": edges}
    if triplets:
        budgets["triplets"] = triplets
    arguments = ", ".join(
        f"max_{kind}={max(1, math.floor(share * count)):_}" for kind, count in budgets.items()
    )
    return f"Batch with BudgetSampler({arguments}), which would fit"


def _largest_few(sizes: list[float]) -> list[int]:
    """Return the indices of the largest sizes, as many as a message names."""
    return sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)[:_MOST_NAMED]


def _describe_sizes(edges: float, triplets: float) -> str:
    return f"{edges:,.0f} edges" + (f" and {triplets:,.0f} triplets" if triplets else "")
