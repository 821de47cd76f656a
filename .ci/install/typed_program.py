"""Passes `mypy --strict` only if the installed package gives its types."""

from torch import Tensor
from typing_extensions import assert_type

import lazygraph
from lazygraph import Graph, GraphBuilder, Nearest, Structures, _cpu

structures = assert_type(lazygraph.load("cifs/"), Structures)
graph = assert_type(GraphBuilder(Nearest(12))(structures), Graph)
assert_type(graph.edge_index, Tensor)
assert_type(_cpu.simd_levels(), list[str])
Nearest("twelve")  # type: ignore[arg-type]
