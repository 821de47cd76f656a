"""`Graph` and `ReducedGraph`, their differentiable geometry, the tools on edges, and running features."""

from lazygraph.graph.core import Graph, ReducedGraph
from lazygraph.graph.pytree import register

register()

__all__ = ["Graph", "ReducedGraph"]
