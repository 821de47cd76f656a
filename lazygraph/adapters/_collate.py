"""The `Collate` protocol, for a collate function around one builder."""

from typing import Any

import torch

from lazygraph.builder import Counts, GraphBuilder
from lazygraph.rules import LineGraph


class BuilderCollate:
    """A collate function that recasts the graphs of its `builder`."""

    builder: GraphBuilder

    @property
    def device(self) -> torch.device | None:
        return self.builder.device

    @property
    def line_graph(self) -> LineGraph | None:
        return self.builder.line_graph

    def count(self, structures: Any) -> Counts:
        """Return each structure's atoms, edges and triplets, as `GraphBuilder.count` does."""
        return self.builder.count(structures)
