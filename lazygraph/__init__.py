"""Build each minibatch's graph and line graph when it is needed, on the GPU or the CPU."""

import pkgutil
import sys

# In a checkout this folder hides the installed package, which alone has the compiled modules.
__path__ = pkgutil.extend_path(__path__, __name__)

from lazygraph import features, potential, transforms
from lazygraph.builder import GraphBuilder
from lazygraph.data import BudgetSampler, Loader
from lazygraph.errors import GraphTooLargeError, LazygraphError, StoreError, StructureError
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.io.load import load
from lazygraph.rules import LineGraph, Nearest, Radius, Voronoi
from lazygraph.structures import Structures

# A `Structures` that was pickled with release f979418 names this module.
sys.modules["lazygraph._ids"] = sys.modules["lazygraph.structures.ids"]

__all__ = [
    "BudgetSampler",
    "Graph",
    "GraphBuilder",
    "GraphTooLargeError",
    "LazygraphError",
    "LineGraph",
    "Loader",
    "Nearest",
    "Radius",
    "ReducedGraph",
    "StoreError",
    "StructureError",
    "Structures",
    "Voronoi",
    "features",
    "load",
    "potential",
    "transforms",
]
