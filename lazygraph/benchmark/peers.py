"""What the benchmark asks of another program that builds graphs, and the libraries for pairs in a radius."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lazygraph.builder import Collate
from lazygraph.engine.job import CUTOFF_SLACK
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import Structures

Array = NDArray[Any]


class UnsuitableError(Exception):
    """A peer cannot do this work. The message says why, and follows the peer's name."""


class Edges(NamedTuple):
    """One structure's edges, in any order."""

    centres: NDArray[Any]  # (E,)
    neighbors: NDArray[Any]  # (E,)
    shifts: NDArray[Any]  # (E, 3)
    distances: NDArray[Any]  # (E,) in Å

    def select(self, rows: NDArray[np.bool_] | slice) -> "Edges":
        return Edges(*(column[rows] for column in self))


class Peer(ABC):
    """Another program, called in the way that suits it best. Creating one imports it.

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
    def read_edges(self, built: Any) -> Edges:
        """Return the edges in what `build` gave for a batch of one."""

    def collate(self, device: torch.device, threads: int) -> Collate | None:
        """Return what makes lazygraph's batch in the peer's own form, if a model takes that form."""
        return None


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
        """Return the columns of `Edges`, and then the vectors if the library offers them."""

    def prepare(self, structure: Structures) -> tuple[Array, Array, Array]:
        """Box the atoms in along the axes that do not repeat, as these libraries need a whole cell."""
        positions, cell = structure.positions.numpy().copy(), structure.cell[0].numpy().copy()
        pbc = structure.pbc[0].numpy()
        if not pbc.all():
            normals = np.linalg.svd(cell * pbc[:, None])[2][pbc.sum() :]
            heights = positions @ normals.T
            positions -= heights.min(axis=0) @ normals
            cell[~pbc] = (np.ptp(heights, axis=0) + self.cutoff)[:, None] * normals
        return positions, cell, pbc

    def build(self, prepared: Sequence[tuple[Array, Array, Array]]) -> Sequence[Array]:
        for arrays in prepared:
            pairs = self.search(*arrays)
        return pairs

    def read_edges(self, built: Sequence[Array]) -> Edges:
        edges = Edges(*built[:4])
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


RADIUS_PEERS = (Vesin, Pymatgen, Matscipy)
