"""`NetworkGraphs`: from structures to the `Graph` that a config's network reads."""

import math
from typing import Any

import torch
from torch import Tensor

from lazygraph.alignn.atom_features import check_elements, features_of
from lazygraph.alignn.batches import fractions_and_volumes, geometry_inputs
from lazygraph.alignn.config import CLASSIC, DTYPES, FADING_NEAREST, LAZYGRAPH, Config
from lazygraph.alignn.graphs import Strategy
from lazygraph.alignn.model import ELEMENT_FEATURES, KTH_DISTANCE, NEAREST_FADE, REDUCED
from lazygraph.builder import Counts, GraphBuilder
from lazygraph.errors import check_whole_number
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.graph.core import DEFAULT_TOLERANCE
from lazygraph.graph.geometry import cosines_of
from lazygraph.rules import MAX_K, LineGraph, Nearest, Radius
from lazygraph.structures import Structures
from lazygraph.structures.cells import complete_cells
from lazygraph.structures.core import unchecked
from lazygraph.structures.elements import refuse_mixed

# A batch norm that weighs its rows makes a training step a sixth slower, which fewer rows must make up for.
_MOST_KEPT_UNDER_BATCH_NORM = 0.85


def alignns_strategy(config: Config) -> Strategy:
    """Return the strategy of a config that names one of ALIGNN's models."""
    options = config.graph_options()
    del options["atom_features"]
    options["line_graph"] |= config.model.alignn_layers > 0
    return Strategy(**options)


class FadingStrategy:
    """The edges and triplets of our own model, behind the methods of `Strategy`."""

    def __init__(self, config: Config, device: torch.device) -> None:
        rule: Nearest | Radius
        if config.neighbor_strategy == FADING_NEAREST:
            check_whole_number("max_neighbors", config.max_neighbors, highest=MAX_K)
            assert config.max_neighbors is not None
            rule, triplets = Nearest(config.max_neighbors, tie_tolerance=NEAREST_FADE), LineGraph()
        else:
            rule, triplets = Radius(config.cutoff), LineGraph(config.three_body_cutoff)
        self._line_graph = triplets if config.model.alignn_layers else None
        # The labels stay in float64, for the sake of large energies.
        self._builder = GraphBuilder(
            rule, self._line_graph, device=device, dtype=DTYPES[config.dtype], label_dtype=torch.float64
        )

    def line_graph_rule(self) -> LineGraph | None:
        return self._line_graph

    def build(self, structures: Structures, **_: Any) -> Graph:
        return self._builder(structures)

    def count(self, structures: Structures, **_: Any) -> Counts:
        return self._builder.count(structures)


class NetworkGraphs:
    """Builds graphs by the config's neighbor strategy, with their atoms' features and their labels.

    With `symmetry`, a graph carries its reduced one, which our network then runs on.
    """

    def __init__(self, config: Config, device: torch.device, symmetry: bool = True) -> None:
        self.config, self.device = config, device
        self.reduces = symmetry and not config.model.is_wrapped
        is_ours = config.model.name == LAZYGRAPH
        self.strategy = FadingStrategy(config, device) if is_ours else alignns_strategy(config)
        self.line_graph = self.strategy.line_graph_rule()

    def count(self, structures: Structures) -> Counts:
        return self.strategy.count(structures, device=self.device)

    def __call__(self, items: Structures, tolerance: float = DEFAULT_TOLERANCE) -> Graph:
        """Return the graph. Within `tolerance`, symmetry takes two distances or cosines as equal."""
        config = self.config
        graph = self.strategy.build(self._inputs(items), device=self.device, dtype=DTYPES[config.dtype])
        if config.neighbor_strategy == "radius_graph_jarvis" and not config.model.is_wrapped:
            _square_vectors(graph)
        convolved = graph
        if self.reduces:
            reduced = graph.reduce_symmetry(tolerance)
            is_smaller = len(reduced.distances) <= _MOST_KEPT_UNDER_BATCH_NORM * len(graph.distances)
            if is_smaller or config.model.name != CLASSIC:
                vars(graph)[REDUCED] = reduced
                convolved = reduced
        convolved.atom_features[ELEMENT_FEATURES] = features_of(convolved, config.atom_features)
        if config.neighbor_strategy == FADING_NEAREST:
            assert config.max_neighbors is not None
            distances = _kth_distances(graph, config.max_neighbors)
            if isinstance(convolved, ReducedGraph):
                of_classes = distances.new_zeros(len(convolved.numbers))
                distances = of_classes.scatter_reduce_(0, convolved.atom_class, distances, "amax")
            convolved.atom_features[KTH_DISTANCE] = distances
        return graph

    def _inputs(self, structures: Structures) -> Structures:
        """Check that the network can take the structures, and return a copy with whole cells."""
        config = self.config
        check_elements(structures)
        if config.uses_zbl:
            refuse_mixed(structures, "a pure_torch force field, for the repulsion of its nuclei,")
        inputs = unchecked(**vars(structures))
        inputs.cell = complete_cells(structures)
        if config.model.is_wrapped:  # ALIGNN's own classes also read volumes and fractional coordinates.
            of_cells, of_atoms = geometry_inputs(config.neighbor_strategy, *fractions_and_volumes(inputs))
            inputs.properties = inputs.properties | of_cells
            inputs.atom_properties = inputs.atom_properties | of_atoms
        return inputs


def _square_vectors(graph: Graph) -> None:
    """Square each vector's components, as JARVIS does by mistake. The weights are trained on those."""
    graph.vectors = graph.vectors.square()
    graph.distances = torch.linalg.vector_norm(graph.vectors, dim=1)
    if graph.triplet_index is not None:
        graph.cosines = cosines_of(graph.vectors, graph.distances, graph.triplet_index)


def _kth_distances(graph: Graph, k: int) -> Tensor:
    """Return (N,): how far each atom's k-th neighbor is, or infinity if it has fewer. It does not wait."""
    centres = graph.edge_index[0].contiguous()
    ascending, order = graph.distances.sort()
    by_centre = ascending.index_select(0, centres.index_select(0, order).argsort(stable=True))
    ptr = torch.searchsorted(centres, torch.arange(len(graph.numbers) + 1, device=graph.device))
    places = (ptr[:-1] + (k - 1)).where(ptr.diff() >= k, len(centres))
    return torch.nn.functional.pad(by_centre, (0, 1), value=math.inf).index_select(0, places)
