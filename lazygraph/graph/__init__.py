"""`Graph`, its differentiable geometry, the tools on its edges, and running features on it.

It may import `common` and `errors`. Methods such as `to_pyg` import `adapters` when called.
"""

from lazygraph.graph.core import Graph
from lazygraph.graph.pytree import register

register()

__all__ = ["Graph"]
