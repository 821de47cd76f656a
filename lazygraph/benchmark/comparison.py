"""Times each peer against lazygraph, on the same structures and for the same edges."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

from lazygraph.benchmark.agreement import OtherEdgesError, prepare_checked
from lazygraph.benchmark.alignn_peers import ALIGNN_PEERS
from lazygraph.benchmark.machine import installed_version
from lazygraph.benchmark.peer import Peer, UnsuitableError
from lazygraph.benchmark.radius_peers import RADIUS_PEERS
from lazygraph.benchmark.timing import one_pass, time_interleaved
from lazygraph.benchmark.workload import Workload
from lazygraph.builder import GraphBuilder
from lazygraph.structures import Structures

PEERS: tuple[type[Peer], ...] = (*ALIGNN_PEERS, *RADIUS_PEERS)

# A peer may take this many times the allotted seconds to finish one batch, before the batch is cut short.
_PATIENCE = 10


@dataclass(frozen=True)
class Comparison:
    """A peer's time and ours on a sample of `structures`, or else the `reason` why there are none.

    Ours is the time to a `Graph`. The `finished` one is to the batch that the peer's models take, if any.
    """

    peer: str
    version: str | None
    status: Literal["timed", "unsuitable", "not_installed", "other_edges", "failed"]
    reason: str | None = None
    structures: int | None = None
    peer_seconds_per_structure: float | None = None
    lazygraph_seconds_per_structure: float | None = None
    speedup: float | None = None
    finished_seconds_per_structure: float | None = None
    finished_speedup: float | None = None


def compare_with(peer_type: type[Peer], workload: Workload) -> Comparison:
    name, version = peer_type.name, installed_version(peer_type.package)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a peer's deprecations are nothing that our user can act on
            peer = peer_type(workload.neighbors, workload.line_graph, workload.threads)
            count, times = _time_all(peer, workload)
    except UnsuitableError as error:
        return Comparison(name, version, "unsuitable", str(error))
    except OtherEdgesError as error:
        return Comparison(name, version, "other_edges", str(error))
    except ModuleNotFoundError as error:
        return Comparison(name, version, "not_installed", f"{error.name} is not installed")
    except Exception as error:  # whatever breaks in one peer must not cost the figures of the others
        return Comparison(name, version, "failed", f"failed with {type(error).__name__}: {error}")
    theirs, ours, finished = times["peer"], times["graph"], times.get("finished")
    return Comparison(
        name,
        version,
        "timed",
        None,
        count,
        theirs,
        ours,
        theirs / ours,
        finished,
        finished and theirs / finished,
    )


def _time_all(peer: Peer, workload: Workload) -> tuple[int, dict[str, float]]:
    """Return the size of the sample, and the seconds that each side takes for one of its structures."""
    build = GraphBuilder(peer.neighbors, peer.line_graph, device=workload.device, threads=workload.threads)
    prepared = _prepare_sample(peer, build, workload.batches, workload.seconds)
    batches = [batch[: len(items)] for batch, items in zip(workload.batches, prepared, strict=False)]
    work = {"peer": one_pass(peer.build, prepared), "graph": one_pass(build, batches)}
    if collate := peer.collate(workload.device, workload.threads):
        work["finished"] = one_pass(collate, batches)
    timings = time_interleaved(work, seconds=workload.seconds, synchronize=workload.synchronize)
    count = sum(map(len, batches))
    return count, {side: timing.median / count for side, timing in timings.items()}


def _prepare_sample(
    peer: Peer, build: GraphBuilder, batches: Sequence[Structures], seconds: float
) -> list[list[Any]]:
    """Return as many of the first batches as the peer gets through in about `seconds`, in its own form."""
    sample: list[list[Any]] = []
    start = perf_counter()
    for batch in batches:
        sample.append([])
        for prepared in prepare_checked(peer, build, batch):
            sample[-1].append(prepared)
            if perf_counter() - start > _PATIENCE * seconds:
                break
        if perf_counter() - start > seconds:
            break
    return sample
