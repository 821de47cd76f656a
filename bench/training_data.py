"""The graphs and the budget that the training benchmarks share."""

from lazygraph import GraphBuilder, LineGraph, Nearest, Structures

BUILD = GraphBuilder(Nearest(12), LineGraph(), device="cpu", threads=1)


def twice_the_largest(structures: Structures) -> int:
    """The tightest budget of triplets that the targets speak of."""
    return 2 * int(BUILD.count(structures).num_triplets.max())
