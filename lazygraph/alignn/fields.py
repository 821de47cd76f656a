"""The data on ALIGNN's nodes and edges, which differ from one strategy to the next."""

from typing import NamedTuple

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.alignn.labels import Labels
from lazygraph.alignn.strategies import Strategy
from lazygraph.graph import Graph
from lazygraph.structures.elements import MAIN_OCCUPANT, is_mixed, is_occupant

# A fractional coordinate this close under a whole number was that number before it became Cartesian.
_WRAP_SLACK = 1e-9
# Besides `frac_coords`. The other strategies have only `V`, the volume.
_GEOMETRY_OF_ATOMS = {"radius_graph_jarvis": ["home", "pos", "Z"], "pure_torch": ["V", "Z"]}


class Fields(NamedTuple):
    """Tensors with a row for each atom, each edge and each triplet, under ALIGNN's names."""

    atoms: dict[str, Tensor]
    edges: dict[str, Tensor]
    triplets: dict[str, Tensor]


def check_label_names(strategy: Strategy, labels: Labels) -> None:
    """Labels go among the atoms' data, where each would replace whatever else has its name."""
    taken = {"frac_coords", *_GEOMETRY_OF_ATOMS.get(strategy.neighbor_strategy, ["V"])}
    of_structures, of_atoms = set(labels.structure_names), set(labels.atom_names)
    if clashes := (taken & (of_structures | of_atoms)) | (of_structures & of_atoms):
        raise ValueError(
            f"The label {min(clashes)!r} cannot go into g.ndata, where the name is taken by the geometry "
            f"({', '.join(sorted(taken))}) or by another label. Rename it."
        )


def geometry_inputs(
    strategy: Strategy, fractions: Tensor, volumes: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return what the builder must carry, for each structure and for each atom, from float64 tensors."""
    if strategy.neighbor_strategy == "radius_graph_jarvis":
        return {}, {"frac_coords": fractions, "home": (fractions.detach() + _WRAP_SLACK).floor()}
    return {"V": volumes}, {"frac_coords": fractions}


def fields_of(graph: Graph, strategy: Strategy, atom_features: Tensor) -> Fields:
    """Each of the graph's properties is repeated for its structure's atoms."""
    atoms = {"atom_features": atom_features}
    atoms |= {name: values for name, values in graph.atom_properties.items() if not is_occupant(name)}
    atoms |= {name: values.index_select(0, graph.batch) for name, values in graph.properties.items()}
    edges = {"r": graph.vectors, "images": _images(graph, strategy)}
    fields = Fields(atoms, edges, {} if graph.cosines is None else {"h": graph.cosines})
    match strategy.neighbor_strategy:
        case "radius_graph_jarvis":
            _follow_jarvis(graph, fields)
        case "pure_torch":
            atoms["Z"] = graph.numbers
            if MAIN_OCCUPANT in graph.atom_properties:
                # Without any Z, a model would leave out the repulsion of nuclei in silence.
                atoms["Z"] = graph.numbers.to(graph.vectors.dtype).masked_fill(is_mixed(graph), torch.nan)
    return fields


def _images(graph: Graph, strategy: Strategy) -> Tensor:
    """Return the (E, 3) shifts as floats. In "k-nearest" a reverse edge repeats its forward's."""
    if graph._added is None:
        return graph.shifts.to(graph.vectors.dtype)
    orient = _orient_natively if graph.shifts.is_cpu else _orient
    return orient(graph, graph._added, strategy.use_canonize)


def _orient(graph: Graph, added: Tensor, use_canonize: bool) -> Tensor:
    # A canonical edge leads to the higher atom. To an atom's own image, it is the one that was selected.
    is_reverse = graph.edge_index[0] + added > graph.edge_index[1] if use_canonize else added
    images = graph.shifts.to(graph.vectors.dtype)
    return torch.where(is_reverse.unsqueeze(1), -images, images)


def _orient_natively(graph: Graph, added: Tensor, use_canonize: bool) -> Tensor:
    addresses, dtype = (
        (graph.shifts.data_ptr(), graph.edge_index.data_ptr(), added.data_ptr()),
        graph.vectors.dtype,
    )
    return _cpu.forward_shifts(*addresses, bool(use_canonize), added.shape[0], dtype is torch.float64).to(
        dtype
    )


def _follow_jarvis(graph: Graph, fields: Fields) -> None:
    """JARVIS squares each vector's components in place, and ALIGNN's weights are trained on those."""
    atoms, edges, triplets = fields
    atoms |= {"pos": graph.positions, "Z": atoms["atom_features"].long()}
    # Its images count from the neighbor wrapped into the cell.
    edges["images"] += atoms.pop("home")[graph.edge_index[1]]
    edges |= {"r": graph.vectors.square(), "d": graph.distances}
    if graph.triplet_index is not None:
        first, second = torch.nn.functional.normalize(edges["r"], dim=1)[graph.triplet_index]
        triplets["h"] = -(first * second).sum(1).clamp(-1, 1)
