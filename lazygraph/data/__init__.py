"""Batches for long training runs: of even size, shared among ranks, and built ahead."""

from lazygraph.common.processes import send_in_one_segment
from lazygraph.data.loader import Loader
from lazygraph.data.sampler import BudgetSampler
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.structures import Structures

__all__ = ["BudgetSampler", "Loader"]

send_in_one_segment(Structures, Graph, ReducedGraph)
