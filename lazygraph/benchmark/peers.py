"""The other programs that build graphs, and the check that they find the same edges as lazygraph."""

import itertools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lazygraph.alignn import Collate
from lazygraph.alignn.batches import Backend
from lazygraph.builder import GraphBuilder
from lazygraph.engine.job import CUTOFF_SLACK, RepeatingNearest
from lazygraph.graph import Graph
from lazygraph.graph.dgl import runs_on
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import Structures
from lazygraph.structures.elements import SYMBOLS

Array = NDArray[Any]

# In Å. ALIGNN measures in float32, and in a lattice rounded to five decimals.
_DISTANCE_TOLERANCE = 1e-3
# In Å: the cutoff of ALIGNN's published models, and the distance under which JARVIS ignores a pair.
_ALIGNN_CUTOFF = 8.0
_JARVIS_MIN_DISTANCE = 0.15


class UnsuitableError(Exception):
    """A peer cannot do this work. The message says why, and follows the peer's name."""


class OtherEdgesError(Exception):
    """A peer and lazygraph disagree. The message says where, and follows the peer's name."""


class NeighborPairs(NamedTuple):
    """One structure's edges, in any order."""

    centres: Array  # (E,)
    neighbors: Array  # (E,)
    shifts: Array  # (E, 3)
    distances: Array  # (E,) in Å

    def select(self, rows: NDArray[np.bool_] | slice) -> "NeighborPairs":
        return NeighborPairs(*(column[rows] for column in self))


class Peer(ABC):
    """Another program that builds graphs, called in its fastest way. Creating one imports it.

    Attributes:
        package: the distribution whose version is reported.
        neighbors, line_graph: the rules under which lazygraph builds the same graph.
        breaks_ties_freely: which of several equally far neighbors it keeps is arbitrary.
    """

    name: ClassVar[str]
    package: ClassVar[str]
    breaks_ties_freely: ClassVar[bool] = False
    neighbors: Radius | Nearest
    line_graph: LineGraph | None

    @abstractmethod
    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        """Get ready for the peer's nearest equivalent of these rules, or raise `UnsuitableError`."""

    @abstractmethod
    def prepare(self, structure: Structures) -> Any:
        """Return one structure in the form that the peer starts from. This is not timed."""

    @abstractmethod
    def build(self, prepared: Sequence[Any]) -> Any:
        """Build one batch. This is timed."""

    @abstractmethod
    def read_edges(self, built: Any) -> NeighborPairs:
        """Return the edges in what `build` gave for a batch of one."""

    def collate(self, device: torch.device, threads: int) -> Collate | None:
        """Return lazygraph's collate function for the peer's form of batch, if a model takes that form."""
        return None


def prepare_checked(peer: Peer, build: GraphBuilder, batch: Structures) -> Iterator[Any]:
    """Yield each structure in the peer's form, after checking that the peer finds the edges of `build`."""
    for structure, ours in zip(batch, _split_edges(build(batch).to("cpu")), strict=True):
        prepared = peer.prepare(structure)
        theirs = peer.read_edges(peer.build([prepared]))
        difference = _find_difference(ours, theirs, up_to_ties=peer.breaks_ties_freely)
        if difference is not None:
            raise OtherEdgesError(f"found other edges in {structure.ids[0]}: {difference}")
        yield prepared


def _split_edges(graph: Graph) -> Iterator[NeighborPairs]:
    """Yield each structure's edges, with its atoms numbered from zero."""
    first_atoms = graph.ptr[graph.batch[graph.edge_index[0]]]
    centres, neighbors = (graph.edge_index - first_atoms).numpy()
    edges = NeighborPairs(centres, neighbors, graph.shifts.numpy(), graph.distances.numpy())
    for begin, end in itertools.pairwise([0, *graph.num_edges.cumsum(0).tolist()]):
        yield edges.select(slice(begin, end))


def _find_difference(ours: NeighborPairs, theirs: NeighborPairs, *, up_to_ties: bool) -> str | None:
    count = len(ours.centres)
    if len(theirs.centres) != count:
        return f"{len(theirs.centres):,} against lazygraph's {count:,}"
    gaps = np.abs(_sorted_rows(ours, up_to_ties) - _sorted_rows(theirs, up_to_ties))
    if not (gaps <= _DISTANCE_TOLERANCE).all():
        return f"{count:,} like lazygraph, but with other atoms, shifts or lengths"
    return None


def _sorted_rows(edges: NeighborPairs, up_to_ties: bool) -> Array:
    """Return a row for each edge, in a fixed order. Up to ties, only its centre and length count."""
    rows = np.column_stack([edges.centres, edges.distances] if up_to_ties else edges)
    return rows[np.lexsort(rows.T[::-1])]


class _RadiusPeer(Peer):
    """A library that finds the pairs within a radius.

    It is timed on the search alone, one structure after another. Joining the results into a batch of tensors
    is left out, in its favor.
    """

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        if not isinstance(neighbors, Radius):
            raise UnsuitableError("only for --radius")
        if line_graph is not None:
            raise UnsuitableError("only for --no-line-graph")
        self.neighbors, self.line_graph = neighbors, None
        self.cutoff = neighbors.cutoff + CUTOFF_SLACK

    @abstractmethod
    def search(self, positions: Array, cell: Array, pbc: Array) -> Sequence[Array]:
        """Return the columns of `NeighborPairs`, and then the vectors if the library offers them."""

    def prepare(self, structure: Structures) -> tuple[Array, Array, Array]:
        """Return the positions, cell and pbc. These libraries need a box along the open axes too."""
        positions, cell = structure.positions.numpy().copy(), structure.cell[0].numpy().copy()
        pbc = structure.pbc[0].numpy()
        if not pbc.all():
            _, _, directions = np.linalg.svd(cell * pbc[:, None])
            normals = directions[pbc.sum() :]  # to all the periodic vectors
            heights = positions @ normals.T
            positions -= heights.min(axis=0) @ normals
            cell[~pbc] = (np.ptp(heights, axis=0) + self.cutoff)[:, None] * normals
        return positions, cell, pbc

    def build(self, prepared: Sequence[tuple[Array, Array, Array]]) -> Sequence[Array]:
        for arrays in prepared:
            pairs = self.search(*arrays)
        return pairs

    def read_edges(self, built: Sequence[Array]) -> NeighborPairs:
        edges = NeighborPairs(*built[:4])
        return edges.select(edges.distances > self.neighbors.min_distance)


class Vesin(_RadiusPeer):
    name = package = "vesin"

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        super().__init__(neighbors, line_graph, threads)
        from vesin import NeighborList

        self._list = NeighborList(cutoff=self.cutoff, full_list=True, n_threads=threads)

    def search(self, positions: Array, cell: Array, pbc: Array) -> Sequence[Array]:
        return self._list.compute(positions, cell, pbc, "ijSdD", copy=False)


class Pymatgen(_RadiusPeer):
    name = package = "pymatgen"

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        super().__init__(neighbors, line_graph, threads)
        from pymatgen.optimization.neighbors import find_points_in_spheres

        self._find = find_points_in_spheres

    def prepare(self, structure: Structures) -> tuple[Array, Array, Array]:
        positions, cell, pbc = super().prepare(structure)
        return positions, cell, pbc.astype(np.int64)

    def search(self, positions: Array, cell: Array, pbc: Array) -> Sequence[Array]:
        return self._find(positions, positions, self.cutoff, pbc, cell)


class Matscipy(_RadiusPeer):
    name = package = "matscipy"

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        super().__init__(neighbors, line_graph, threads)
        from matscipy.neighbours import neighbour_list

        self._find = neighbour_list

    def search(self, positions: Array, cell: Array, pbc: Array) -> Sequence[Array]:
        return self._find("ijSdD", positions=positions, cell=cell, pbc=pbc, cutoff=self.cutoff)


class _AlignnPeer(Peer):
    """One of ALIGNN's graph builders or caches, timed up to a batch.

    Both sides look up the lightest atom feature, the atomic number, as that is all that a `Graph` carries.
    """

    package = "alignn"
    strategy: ClassVar[str]
    backend: ClassVar[Backend] = "dgl"

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        if not isinstance(neighbors, Nearest):
            raise UnsuitableError("only for --nearest")
        self.k = neighbors.k
        self.neighbors = Nearest(self.k, cutoff=_ALIGNN_CUTOFF, ties="cut", symmetric=False)
        self.line_graph = LineGraph(exclude="same") if line_graph else None

    def prepare(self, structure: Structures) -> Any:
        from jarvis.core.atoms import Atoms

        if not structure.pbc.all():
            raise UnsuitableError("only for structures that are periodic along all three axes")
        elements = [SYMBOLS[number] for number in structure.numbers.tolist()]
        return Atoms(structure.cell[0].numpy(), structure.positions.numpy(), elements, cartesian=True)

    def collate(self, device: torch.device, threads: int) -> Collate:
        return Collate(
            neighbor_strategy=self.strategy,
            cutoff=_ALIGNN_CUTOFF,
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
            cutoff=_ALIGNN_CUTOFF,
            max_neighbors=self.k,
            atom_features="atomic_number",
            compute_line_graph=self.line_graph is not None,
        )
        return graphs if self.line_graph else (graphs,)

    def fetch(self, prepared: Any) -> tuple[Any, ...]:
        """Return one structure's graphs, as ALIGNN's dataset does for an item."""
        return self.build_graphs(prepared)

    def build(self, prepared: Sequence[Any]) -> list[Any]:
        items = [self.fetch(each) for each in prepared]
        return [self._batch(list(graphs)) for graphs in zip(*items, strict=True)]

    def read_edges(self, built: list[Any]) -> NeighborPairs:
        centres, neighbors = built[0].edges()
        return _as_edges(centres, neighbors, built[0].edata)


class KNearest(_DglPeer):
    name = "ALIGNN k-nearest"
    strategy = "k-nearest"

    def __init__(self, neighbors: Radius | Nearest, line_graph: LineGraph | None, threads: int) -> None:
        super().__init__(neighbors, line_graph, threads)
        self.neighbors = RepeatingNearest(
            self.k, tie_tolerance=0, min_distance=_JARVIS_MIN_DISTANCE, shift_first=True, repeats="own_images"
        )

    def read_edges(self, built: list[Any]) -> NeighborPairs:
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
    """Unpickles each item, as ALIGNN's LMDB cache does, but without reading the disk."""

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
        self.line_graph = LineGraph(exclude=None) if line_graph else None

    def build(self, prepared: Sequence[Any]) -> tuple[Any, ...]:
        graphs = [
            self._builder.build_pure_torch_graph(
                atoms,
                two_body_cutoff=_ALIGNN_CUTOFF,
                max_neighbors=self.k,
                atom_features="atomic_number",
                compute_line_graph=self.line_graph is not None,
            )
            for atoms in prepared
        ]
        if self.line_graph:
            return self._builder.batch_torch_graph_pairs(graphs)
        return (self._builder.batch_torch_graphs(graphs),)

    def read_edges(self, built: tuple[Any, ...]) -> NeighborPairs:
        return _as_edges(built[0].src, built[0].dst, built[0].edata)


def _as_edges(centres: Any, neighbors: Any, fields: Any) -> NeighborPairs:
    return NeighborPairs(
        centres.numpy(), neighbors.numpy(), fields["images"].numpy(), fields["r"].norm(dim=1).numpy()
    )


ALIGNN_PEERS = (KNearest, FastGraph, PureTorch, CacheInRam, PickledCache)
RADIUS_PEERS = (Vesin, Pymatgen, Matscipy)
