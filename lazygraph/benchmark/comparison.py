"""Times each peer against lazygraph on the same structures, having checked that both find the same edges."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Literal

import numpy as np

from lazygraph.benchmark.alignn_peers import ALIGNN_PEERS
from lazygraph.benchmark.machine import installed_version
from lazygraph.benchmark.peers import RADIUS_PEERS, Edges, Peer, UnsuitableError
from lazygraph.benchmark.timing import one_pass, time_interleaved
from lazygraph.benchmark.workload import Workload
from lazygraph.builder import GraphBuilder
from lazygraph.graph import Graph
from lazygraph.structures import Structures

PEERS: tuple[type[Peer], ...] = (*ALIGNN_PEERS, *RADIUS_PEERS)

# A peer may take this many times the allotted seconds to finish one batch, before the batch is cut short.
_PATIENCE = 10

# In Å. ALIGNN measures in float32, and in a lattice rounded to five decimals.
_DISTANCE_TOLERANCE = 1e-3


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
        structures=count,
        peer_seconds_per_structure=theirs,
        lazygraph_seconds_per_structure=ours,
        speedup=theirs / ours,
        finished_seconds_per_structure=finished,
        finished_speedup=theirs / finished if finished else None,
    )


def _time_all(peer: Peer, workload: Workload) -> tuple[int, dict[str, float]]:
    """Return the size of the sample, and the seconds that each side takes for one of its structures."""
    build = GraphBuilder(peer.neighbors, peer.line_graph, device=workload.device, threads=workload.threads)
    prepared = _prepare_sample(peer, build, workload.batches, workload.seconds)
    batches = [batch[: len(items)] for batch, items in zip(workload.batches, prepared, strict=False)]
    work = {"peer": one_pass(peer.build, prepared), "graph": one_pass(build, batches)}
    collate = peer.collate(workload.device, workload.threads)
    if collate is not None:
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


class OtherEdgesError(Exception):
    """A peer and lazygraph disagree. The message says where, and follows the peer's name."""


def prepare_checked(peer: Peer, build: GraphBuilder, batch: Structures) -> Iterator[Any]:
    """Yield each structure in the peer's form, once the peer has found in it the edges that `build` does."""
    for structure, ours in zip(batch, _split_edges(build(batch).to("cpu")), strict=True):
        prepared = peer.prepare(structure)
        theirs = peer.read_edges(peer.build([prepared]))
        difference = _find_difference(ours, theirs, up_to_ties=peer.breaks_ties_freely)
        if difference is not None:
            raise OtherEdgesError(f"found other edges in {structure.ids[0]}: {difference}")
        yield prepared


def _split_edges(graph: Graph) -> Iterator[Edges]:
    centres, neighbors = (graph.edge_index - graph.ptr[graph.batch[graph.edge_index[0]]]).numpy()
    edges = Edges(centres, neighbors, graph.shifts.numpy(), graph.distances.numpy())
    for begin, end in itertools.pairwise([0, *graph.num_edges.cumsum(0).tolist()]):
        yield edges.select(slice(begin, end))


def _find_difference(ours: Edges, theirs: Edges, *, up_to_ties: bool) -> str | None:
    count = len(ours.centres)
    if len(theirs.centres) != count:
        return f"{len(theirs.centres):,} against lazygraph's {count:,}"
    gaps = np.abs(_sorted_rows(ours, up_to_ties) - _sorted_rows(theirs, up_to_ties))
    if not (gaps <= _DISTANCE_TOLERANCE).all():
        return f"{count:,} like lazygraph, but with other atoms, shifts or lengths"
    return None


def _sorted_rows(edges: Edges, up_to_ties: bool) -> np.ndarray:
    """Return a row for each edge. Tied neighbors differ in nothing but their atom and shift."""
    rows = np.column_stack([edges.centres, edges.distances] if up_to_ties else edges)
    return rows[np.lexsort(rows.T[::-1])]
