"""The atomic numbers that a PyG or DGL batch may have."""

from torch import Tensor

from lazygraph.graph import Graph
from lazygraph.structures.elements import has_mixed_site, refuse_mixed


def numbers_as(name: str, graph: Graph, method: str) -> dict[str, Tensor]:
    """A model would take a mixed site for its main element, so there only features may describe the atoms."""
    if not graph.atom_features:
        refuse_mixed(graph, f"`{name}` of {method}", "give the builder an ElementTable in atom_features")
    elif has_mixed_site(graph):
        return {}
    return {name: graph.numbers}
