"""ALIGNN's own graph builders, and the caches that it trains from.

Each is timed up to a batch, like lazygraph. They look up the lightest atom feature there is, the atomic
number, as that is all that a plain `Graph` carries. So does the `Collate` that finishes lazygraph's batch.
"""

import pickle
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch

from lazygraph.alignn.backends import Backend
from lazygraph.alignn.collate import Collate
from lazygraph.benchmark.peers import Edges, Peer, UnsuitableError
from lazygraph.engine.job import RepeatingNearest
from lazygraph.graph.dgl import runs_on
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import Structures
from lazygraph.structures.elements import SYMBOLS

# In Å: the cutoff of ALIGNN's published models, and the distance under which JARVIS ignores a pair.
_CUTOFF = 8.0
_MIN_DISTANCE = 0.15


class _AlignnPeer(Peer):
    package = "alignn"
    strategy: ClassVar[str]
    backend: ClassVar[Backend] = "dgl"

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        if not isinstance(neighbors, Nearest):
            raise UnsuitableError("only for --nearest")
        self.k = neighbors.k
        self.neighbors = Nearest(self.k, cutoff=_CUTOFF, ties="cut", symmetric=False)
        self.line_graph = line_graph and LineGraph(exclude="same")

    def prepare(self, structure: Structures) -> Any:
        from jarvis.core.atoms import Atoms

        if not structure.pbc.all():
            raise UnsuitableError("only for structures that are periodic along all three axes")
        elements = [SYMBOLS[number] for number in structure.numbers.tolist()]
        return Atoms(structure.cell[0].numpy(), structure.positions.numpy(), elements, cartesian=True)

    def collate(self, device: torch.device, threads: int) -> Collate:
        return Collate(
            neighbor_strategy=self.strategy,
            cutoff=_CUTOFF,
            max_neighbors=self.k,
            tie_tolerance=0.0,
            atom_features="atomic_number",
            line_graph=self.line_graph is not None,
            backend=self.backend,
            device=device if self.backend == "torch" or runs_on(device) else "cpu",
            threads=threads,
        )


class _DglPeer(_AlignnPeer):
    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        super().__init__(neighbors, line_graph, threads)
        import dgl
        from alignn.graphs import Graph

        dgl.utils.set_num_threads(threads)
        self._batch, self._multigraph = dgl.batch, Graph.atom_dgl_multigraph

    def build_graphs(self, atoms: Any) -> tuple[Any, ...]:
        """Return one structure's graph, and its line graph if there is to be one."""
        graphs = self._multigraph(
            atoms,
            neighbor_strategy=self.strategy,
            cutoff=_CUTOFF,
            max_neighbors=self.k,
            atom_features="atomic_number",
            compute_line_graph=self.line_graph is not None,
        )
        return graphs if self.line_graph else (graphs,)

    def fetch(self, prepared: Any) -> tuple[Any, ...]:
        """Do what a dataset does for one item."""
        return self.build_graphs(prepared)

    def build(self, prepared: Sequence[Any]) -> list[Any]:
        return [self._batch(list(graphs)) for graphs in zip(*map(self.fetch, prepared), strict=True)]

    def read_edges(self, built: list[Any]) -> Edges:
        centres, neighbors = built[0].edges()
        return _as_edges(centres, neighbors, built[0].edata)


class KNearest(_DglPeer):
    name = "ALIGNN k-nearest"
    strategy = "k-nearest"

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        super().__init__(neighbors, line_graph, threads)
        self.neighbors = RepeatingNearest(
            self.k, tie_tolerance=0, min_distance=_MIN_DISTANCE, shift_first=True, repeats="own_images"
        )

    def read_edges(self, built: list[Any]) -> Edges:
        edges = super().read_edges(built)
        # Every second edge is the reverse of the one before, but repeats its shift.
        return edges._replace(shifts=edges.shifts * np.resize([1, -1], (len(edges.shifts), 1)))


class CacheInRam(KNearest):
    name = "ALIGNN cache in RAM"

    def prepare(self, structure: Structures) -> tuple[Any, ...]:
        return self.build_graphs(super().prepare(structure))

    def fetch(self, prepared: tuple[Any, ...]) -> tuple[Any, ...]:
        return prepared


class PickledCache(KNearest):
    """What ALIGNN does with each record of its LMDB cache, without reading the disk."""

    name = "ALIGNN pickled cache"

    def prepare(self, structure: Structures) -> bytes:
        return pickle.dumps(self.build_graphs(super().prepare(structure)))

    def fetch(self, prepared: bytes) -> tuple[Any, ...]:
        return pickle.loads(prepared)


class FastGraph(_DglPeer):
    name = "ALIGNN fast_graph"
    strategy = "fast_graph"
    breaks_ties_freely = True


class PureTorch(_AlignnPeer):
    name = "ALIGNN pure_torch"
    strategy = "pure_torch"
    backend = "torch"
    breaks_ties_freely = True

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        super().__init__(neighbors, line_graph, threads)
        from alignn import torch_graph_builder

        self._builder = torch_graph_builder
        self.line_graph = line_graph and LineGraph(exclude=None)

    def build(self, prepared: Sequence[Any]) -> tuple[Any, ...]:
        graphs = [
            self._builder.build_pure_torch_graph(
                atoms,
                two_body_cutoff=_CUTOFF,
                max_neighbors=self.k,
                atom_features="atomic_number",
                compute_line_graph=self.line_graph is not None,
            )
            for atoms in prepared
        ]
        if self.line_graph:
            return self._builder.batch_torch_graph_pairs(graphs)
        return (self._builder.batch_torch_graphs(graphs),)

    def read_edges(self, built: tuple[Any, ...]) -> Edges:
        return _as_edges(built[0].src, built[0].dst, built[0].edata)


ALIGNN_PEERS = (KNearest, FastGraph, PureTorch, CacheInRam, PickledCache)


def _as_edges(centres: Any, neighbors: Any, fields: Any) -> Edges:
    return Edges(
        centres.numpy(), neighbors.numpy(), fields["images"].numpy(), fields["r"].norm(dim=1).numpy()
    )
