"""`Graph`, its differentiable geometry, and running features on it.

It may import `common` and `errors`. Methods such as `to_pyg` import `adapters` when called.
"""

from lazygraph.graph.core import Graph

__all__ = ["Graph"]
