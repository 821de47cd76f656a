"""What the benchmark asks of another program that builds graphs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lazygraph.builder import Collate
from lazygraph.rules import LineGraph, Nearest, Radius
from lazygraph.structures import Structures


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
