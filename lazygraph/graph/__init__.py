"""`Graph` and `ReducedGraph`, with what their methods do: geometry, edges, features, and PyG and DGL."""

from lazygraph.graph.core import Graph, ReducedGraph

__all__ = ["Graph", "ReducedGraph"]
