"""The batches that ALIGNN's classes take: DGL's graphs or its own, and the data on their nodes and edges."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.alignn.graphs import Strategy
from lazygraph.alignn.label_options import LabelOptions
from lazygraph.engine.dispatch import default_gpu
from lazygraph.engine.job import CPU
from lazygraph.engine.tensors import addresses_of, geometry_of, has_derivatives, search_inputs
from lazygraph.errors import check_choice, needs_extra
from lazygraph.graph import Graph, dgl
from lazygraph.structures import Structures
from lazygraph.structures.cells import fractions_in, volumes
from lazygraph.structures.elements import MAIN_OCCUPANT, is_mixed, is_occupant
from lazygraph.structures.objects import JARVIS_DECIMALS

Backend = Literal["dgl", "torch"]


def choose_backend(name: str) -> Backend:
    check_choice("backend", name, ("auto", "dgl", "torch"))
    if name != "torch":
        try:
            dgl.import_dgl()
        except dgl.DGLImportError as error:
            if name == "dgl":
                raise
            if error.name != "dgl":
                warnings.warn(f"{error} Until then the graphs are pure torch.", stacklevel=3)
        else:
            return "dgl"
    with needs_extra("alignn"):
        import alignn.torch_graph_builder  # noqa: F401
    return "torch"


def default_device(backend: Backend) -> torch.device | None:
    """Return the CPU if DGL cannot use the GPU, or else None, which leaves the choice to the builder."""
    if backend == "torch" or (gpu := default_gpu()) is None or dgl.runs_on(gpu):
        return None
    # Not a RuntimeWarning, since ALIGNN's trainer hides all of those.
    warnings.warn(
        f"lazygraph builds on the CPU, because {dgl.WITHOUT_CUDA}, or pass backend='torch'.",
        stacklevel=1,
    )
    return torch.device("cpu")


def batch_maker(backend: Backend) -> Callable[..., Any]:
    return dgl.make_batch if backend == "dgl" else _make_torch_batch


def _make_torch_batch(
    index: Tensor,
    num_nodes: Tensor,
    num_edges: Tensor,
    ndata: Mapping[str, Tensor],
    edata: Mapping[str, Tensor],
) -> Any:
    from alignn.torch_graph_builder import TorchGraph

    size = len(next(iter(ndata.values())))
    return TorchGraph(size, index[0], index[1], dict(ndata), dict(edata), num_nodes, num_edges)


# A fractional coordinate this close under a whole number was that number before it became Cartesian.
_WRAP_SLACK = 1e-9
# Besides `frac_coords`. The other strategies have only `V`, the volume.
_GEOMETRY_OF_ATOMS = {"radius_graph_jarvis": ["home", "pos", "Z"], "pure_torch": ["V", "Z"]}


class Fields(NamedTuple):
    """Tensors with a row for each atom, each edge and each triplet, under ALIGNN's names."""

    atoms: dict[str, Tensor]
    edges: dict[str, Tensor]
    triplets: dict[str, Tensor]


def check_label_names(strategy: Strategy, labels: LabelOptions) -> None:
    """Refuse a label that would replace other data of the same name in `g.ndata`."""
    taken = {"frac_coords", *_GEOMETRY_OF_ATOMS.get(strategy.neighbor_strategy, ["V"])}
    of_structures, of_atoms = set(labels.structure_names), set(labels.atom_names)
    if clashes := (taken & (of_structures | of_atoms)) | (of_structures & of_atoms):
        raise ValueError(
            f"The label {min(clashes)!r} cannot go into g.ndata, where the name is taken by the geometry "
            f"({', '.join(sorted(taken))}) or by another label. Rename it."
        )


def geometry_inputs(
    neighbor_strategy: str, fractions: Tensor, volumes: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Return what the builder must carry, for each structure and for each atom, from float64 tensors."""
    if neighbor_strategy == "radius_graph_jarvis":
        return {}, {"frac_coords": fractions, "home": (fractions.detach() + _WRAP_SLACK).floor()}
    return {"V": volumes}, {"frac_coords": fractions}


def fields_of(graph: Graph, strategy: Strategy, atom_features: Tensor) -> Fields:
    """Return the data of ALIGNN's nodes and edges. A structure's labels are repeated on its atoms."""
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
    addresses = graph.shifts.data_ptr(), graph.edge_index.data_ptr(), added.data_ptr()
    dtype = graph.vectors.dtype
    return _cpu.forward_shifts(*addresses, bool(use_canonize), len(added), dtype is torch.float64).to(dtype)


def _follow_jarvis(graph: Graph, fields: Fields) -> None:
    """Change the fields to JARVIS's, whose vectors are squared. ALIGNN's weights are trained on those."""
    atoms, edges, triplets = fields
    atoms |= {"pos": graph.positions, "Z": atoms["atom_features"].long()}
    # Its images count from the neighbor wrapped into the cell.
    edges["images"] += atoms.pop("home")[graph.edge_index[1]]
    edges |= {"r": graph.vectors.square(), "d": graph.distances}
    if graph.triplet_index is not None:
        first, second = torch.nn.functional.normalize(edges["r"], dim=1)[graph.triplet_index]
        triplets["h"] = -(first * second).sum(1).clamp(-1, 1)


def fractions_and_volumes(structures: Structures) -> tuple[Tensor, Tensor]:
    """Return (N, 3) coordinates in JARVIS's rounded lattice, not wrapped, and (B,) volumes in Å³."""
    cell = structures.cell
    if not cell.is_cpu or has_derivatives(cell) or has_derivatives(structures.positions):
        return fractions_in(structures, cell.round(decimals=JARVIS_DECIMALS)), volumes(cell)
    geometry = search_inputs(geometry_of(structures), CPU)
    return _cpu.fractions(
        addresses_of(geometry), geometry[2].shape[0], geometry[0].shape[0], 10.0**JARVIS_DECIMALS
    )


def lengths_and_angles(cell: Tensor) -> Tensor:
    """Return (B, 6): a, b, c in Å, then alpha, beta, gamma in degrees."""
    cell = cell.round(decimals=JARVIS_DECIMALS)
    lengths = cell.norm(dim=2)
    directions = cell / lengths.unsqueeze(2)
    cosines = (directions.roll(1, 1) * directions.roll(2, 1)).sum(2)
    return torch.cat([lengths, cosines.acos().rad2deg()], 1)
