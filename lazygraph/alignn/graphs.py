"""`NetworkGraphs`: from structures to the `Graph` that a config's network reads."""

import torch

from lazygraph.alignn import cells
from lazygraph.alignn.config import DTYPES, Config
from lazygraph.alignn.elements import check_elements, features_of
from lazygraph.alignn.fields import geometry_inputs
from lazygraph.alignn.model import ELEMENT_FEATURES, REDUCED
from lazygraph.alignn.strategies import Strategy
from lazygraph.builder import Counts
from lazygraph.graph import Graph
from lazygraph.graph.core import DEFAULT_TOLERANCE
from lazygraph.graph.geometry import cosines_of
from lazygraph.structures import Structures
from lazygraph.structures.cells import complete_cells
from lazygraph.structures.core import unchecked
from lazygraph.structures.elements import refuse_mixed


class NetworkGraphs:
    """Builds graphs by the config's neighbor strategy, with their atoms' features and their labels.

    With `symmetry`, a graph carries its reduced one, which our network then runs on.
    """

    def __init__(self, config: Config, device: torch.device, symmetry: bool = True) -> None:
        self.config, self.device = config, device
        self.reduces = symmetry and not config.model.is_wrapped
        options = config.graph_options()
        del options["atom_features"]
        options["line_graph"] |= config.model.alignn_layers > 0
        self.strategy = Strategy(**options)
        self.line_graph = self.strategy.line_graph_rule()

    def count(self, structures: Structures) -> Counts:
        return self.strategy.count(structures, device=self.device)

    def __call__(self, items: Structures, tolerance: float = DEFAULT_TOLERANCE) -> Graph:
        config = self.config
        check_elements(items)
        if config.uses_zbl:
            refuse_mixed(items, "a pure_torch force field, for the repulsion of its nuclei,")
        inputs = unchecked(**vars(items))
        inputs.cell = complete_cells(items)
        if config.model.is_wrapped:  # ALIGNN's own classes also read volumes and fractional coordinates.
            of_cells, of_atoms = geometry_inputs(self.strategy, *cells.fractions_and_volumes(inputs))
            inputs.properties = inputs.properties | of_cells
            inputs.atom_properties = inputs.atom_properties | of_atoms
        graph = self.strategy.build(inputs, device=self.device, dtype=DTYPES[config.dtype])
        if config.neighbor_strategy == "radius_graph_jarvis" and not config.model.is_wrapped:
            # JARVIS squares each vector's components, and the weights are trained on those.
            graph.vectors = graph.vectors.square()
            graph.distances = torch.linalg.vector_norm(graph.vectors, dim=1)
            if graph.triplet_index is not None:
                graph.cosines = cosines_of(graph.vectors, graph.distances, graph.triplet_index)
        read: Graph = graph
        if self.reduces:
            read = vars(graph)[REDUCED] = graph.reduce_symmetry(tolerance)
        read.atom_features[ELEMENT_FEATURES] = features_of(read, config.atom_features)
        return graph
