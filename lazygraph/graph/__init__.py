"""`Graph` and `ReducedGraph`, their differentiable geometry, the tools on edges, and running features.

It may import `common` and `errors`. Methods such as `to_pyg` import `adapters` or `engine` when called.
"""

from lazygraph.graph.core import Graph, ReducedGraph
from lazygraph.graph.pytree import register

register()

__all__ = ["Graph", "ReducedGraph"]
