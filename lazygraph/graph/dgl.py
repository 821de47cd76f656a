"""A `Graph` as DGL batches that share its memory."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lazygraph.errors import LazygraphError

if TYPE_CHECKING:
    from dgl import DGLGraph

    from lazygraph.graph.core import Graph


WITHOUT_CUDA = (
    "this DGL was built without CUDA, as those on PyPI are. Install a CUDA build of DGL for your torch"
)


class DGLImportError(LazygraphError, ImportError):
    """DGL is missing, or does not work with this torch."""


def import_dgl() -> ModuleType:
    """Return the module `dgl`, or raise an error that says which release to install."""
    try:
        return importlib.import_module("dgl")
    except Exception as error:  # A DGL made for another torch fails with OSError, RuntimeError and others.
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "dgl"
        cause = "is not installed" if is_missing else f"does not import ({type(error).__name__}: {error})"
        raise DGLImportError(
            f"DGL {cause}. DGL 1.1.3 works with torch 2.2 and with 2.13, and you have {torch.__version__}: "
            "run `pip install dgl==1.1.3`.",
            name="dgl" if is_missing else None,
        ) from error


@cache
def runs_on(device: torch.device) -> bool:
    """Whether this build of DGL can hold a graph on `device`."""
    if device.type == "cpu":
        return True
    dgl = import_dgl()
    try:
        dgl.graph(([0], [0])).to(device)
    except (dgl.DGLError, KeyError):
        return False
    return True


def atom_graph(graph: Graph) -> DGLGraph:
    """Return the DGL batch whose nodes are the atoms.

    Nodes carry `numbers`, `positions` and the atom properties. Edges carry `shifts`, `vectors`, `distances`
    and any `face_areas`. Both carry their features too.
    """
    fields = {**graph._numbers_as("numbers", "to_dgl"), "positions": graph.positions}
    atoms = _merge("atom", fields, graph.atom_properties, graph.atom_features)
    return make_batch(graph.edge_index, graph.num_atoms, graph.num_edges, atoms, _edge_fields(graph))


def line_graph(graph: Graph) -> DGLGraph:
    """Return the DGL batch whose nodes are the edges, with `cosines` and the triplet features on its own."""
    if graph.triplet_index is None or graph.cosines is None:
        raise ValueError("This graph has no line graph. Give its GraphBuilder a LineGraph().")
    triplets = _merge("triplet", {"cosines": graph.cosines}, graph.triplet_features)
    return make_batch(graph.triplet_index, graph.num_edges, graph.num_triplets, _edge_fields(graph), triplets)


def make_batch(
    index: Tensor,
    num_nodes: Tensor,
    num_edges: Tensor,
    ndata: Mapping[str, Tensor],
    edata: Mapping[str, Tensor],
) -> DGLGraph:
    """Return what `dgl.batch` would, without ever making the single graphs.

    Args:
        index: (2, E) sources and destinations, sorted by source.
        num_nodes, num_edges: (B,) for each graph.
        ndata: at least one tensor with a row for each node.
        edata: tensors with a row for each edge.
    """
    dgl = import_dgl()
    if not runs_on(index.device):
        raise LazygraphError(f"The graph is on {index.device}, but {WITHOUT_CUDA}, or build on the CPU.")
    size = next(iter(ndata.values())).shape[0]
    # `dgl.graph` would read all of `index` to find its largest entry, and wait for the GPU to do so.
    edges = dgl.heterograph_index.create_unitgraph_from_coo(
        1, size, size, *index.unbind(), _all_formats(), row_sorted=True
    )
    # As `dgl.batch` does: assigning to `ndata` and `edata` takes several times as long.
    batch = dgl.DGLGraph(
        edges, ["_N"], ["_E"], [dgl.frame.Frame(ndata, size)], [dgl.frame.Frame(edata, index.shape[1])]
    )
    if index.dtype is not num_nodes.dtype:
        num_nodes, num_edges = num_nodes.to(index.dtype), num_edges.to(index.dtype)
    batch.set_batch_num_nodes(num_nodes)
    batch.set_batch_num_edges(num_edges)
    if index.is_cuda:
        # DGL keeps it out of Python's sight, but `Loader` must tell the allocator which streams use it.
        batch._lazygraph_index = index
    return batch


@cache
def _all_formats() -> object:
    """Return the sparse formats as DGL's own list, which takes longer to make than a graph does."""
    return import_dgl()._ffi.object_generic.convert_to_object(["coo", "csr", "csc"])


def _edge_fields(graph: Graph) -> dict[str, Tensor]:
    fields = {"shifts": graph.shifts, "vectors": graph.vectors, "distances": graph.distances}
    if graph.face_areas is not None:
        fields["face_areas"] = graph.face_areas
    return _merge("edge", fields, graph.edge_features)


def _merge(kind: str, *tables: dict[str, Tensor]) -> dict[str, Tensor]:
    """Join tables of named tensors, and refuse a name that is used twice."""
    merged: dict[str, Tensor] = {}
    for table in tables:
        taken = merged.keys() & table.keys()
        if taken:
            raise LazygraphError(
                f"The name {min(taken)!r} is used twice, but in a DGL batch the {kind}s' fields, properties "
                "and features share one set of names. Rename the property or the feature."
            )
        merged |= table
    return merged
