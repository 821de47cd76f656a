"""The layers of ALIGNN's network. They compute again in the backward pass what ALIGNN would keep.

It may import `graph` and `engine`. It imports Triton at the first use on a GPU, and never DGL or ALIGNN.
"""

from lazygraph.alignn.conv.backends import backend_name
from lazygraph.alignn.conv.gating import Edges
from lazygraph.alignn.conv.layers import Dense, EdgeGatedConv, Embedding

__all__ = ["Dense", "EdgeGatedConv", "Edges", "Embedding", "backend_name"]
