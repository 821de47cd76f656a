"""How large a graph may be."""

from __future__ import annotations

import contextlib
import math
import os
import resource
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from lazygraph.engine.job import CPU, Job

_INT32_MAX = 2**31 - 1
# What the CPU's search keeps of an edge: its far end, and under the other rules also its distance, perhaps
# its area and, where its centre gains reverse edges, a second copy.
_RADIUS_BYTES_PER_EDGE, _OTHER_BYTES_PER_EDGE = 16, 48


class Limits(NamedTuple):
    """Read as `Limits` in csrc/cpu/budget.hpp."""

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


# Counting on a GPU stores no edge.
NO_LIMITS = Limits(math.inf, math.inf, 1, 1)


@lru_cache(maxsize=64)
def output_limits(job: Job) -> Limits:
    real, index = job.dtype.itemsize, job.index_dtype.itemsize
    return Limits(
        max_bytes=float(job.max_bytes or memory_of(job.device) / 2),
        max_edges=_INT32_MAX if job.index_dtype is torch.int32 else math.inf,
        edge_bytes=2 * index + 3 * 4 + (5 if job.plan.is_voronoi else 4) * real,
        triplet_bytes=2 * index + real,
    )


def counting_limits(job: Job) -> Limits:
    """Counting has no output, but on the CPU its edges pass through memory."""
    edge_bytes = _OTHER_BYTES_PER_EDGE if job.plan.k or job.plan.is_voronoi else _RADIUS_BYTES_PER_EDGE
    return Limits(memory_of(CPU) / 2, math.inf, edge_bytes, 0)


@cache
def memory_of(device: torch.device) -> int:
    """In bytes: a GPU's memory, or else what this process may have of the host's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *cgroup_limits(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))])


def free_memory(device: torch.device) -> int:
    """In bytes: what could be allocated now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    process = psutil.Process().memory_info()
    rooms = [psutil.virtual_memory().available, memory_of(device) - process.rss]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        rooms.append(address_space - process.vms)
    return max(0, min(rooms))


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
