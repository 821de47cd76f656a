"""A `Graph` as a PyG batch that shares its memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from lazygraph.errors import LazygraphError, needs_extra
from lazygraph.labels import CHARGE_AND_SPIN

if TYPE_CHECKING:
    from lazygraph.graph.core import Graph

with needs_extra("pyg"):
    from torch_geometric.data import Batch, Data


# What PyG's batch calls its own.
_RESERVED = ("batch", "ptr", "num_nodes", "num_edges", "num_graphs")


class StructureData(Data):
    """One structure's graph.

    PyG takes any name with "index" or "batch" in it for atom ids, which would garble `triplet_index`, and a
    property such as `refractive_index`. It also knows no triplets, and tells what a tensor has a row for by
    its length, which fails where two counts are equal. So `_levels` says that, by name.
    """

    def __cat_dim__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__cat_dim__(key, value, *args, **kwargs) if _holds_indices(key) else 0

    def __inc__(self, key: str, value: Any, *args: Any, **kwargs: Any) -> Any:
        if key == "triplet_index":
            return self.num_edges
        return super().__inc__(key, value, *args, **kwargs) if _holds_indices(key) else 0

    def stores_as(self, data: Data) -> Any:
        """Take over the levels of `data`. PyG calls this when it splits a batch and when it joins one."""
        self._levels = getattr(data, "_levels", {})
        return self

    def is_node_attr(self, key: str) -> bool:
        return self._level_of(key) == "atom"

    def is_edge_attr(self, key: str) -> bool:
        return self._level_of(key) == "edge"

    def subgraph(self, subset: Tensor) -> Any:
        is_kept = self.edge_index.new_zeros(self.num_nodes, dtype=torch.bool)
        is_kept[subset] = True
        return self._keep_triplets(super().subgraph(subset), is_kept[self.edge_index].all(0))

    def edge_subgraph(self, subset: Tensor) -> Any:
        return self._keep_triplets(super().edge_subgraph(subset), subset)

    def _keep_triplets(self, part: Data, edges: Tensor) -> Data:
        """Give `part`, which has only `edges`, the triplets among those."""
        if "triplet_index" not in self:
            return part
        new_ids = self.edge_index.new_full((self.num_edges,), -1)
        new_ids[edges] = torch.arange(part.num_edges, device=new_ids.device)
        triplets = new_ids[self.triplet_index]
        is_kept = (triplets >= 0).all(0)
        for key, values in self:
            if self._level_of(key) == "triplet":
                part[key] = triplets[:, is_kept] if key == "triplet_index" else values[is_kept]
        return part

    def _level_of(self, key: str) -> str | None:
        """Return what the field has a row for: "atom", "edge", "triplet", "structure" or None."""
        levels = getattr(self, "_levels", {})
        if key in levels:
            return levels[key]
        if key == "triplet_index":
            return "triplet"
        # The user added it, so its length must tell.
        if super().is_node_attr(key):
            return "atom"
        if super().is_edge_attr(key):
            return "edge"
        has_rows = "triplet_index" in self and isinstance(self[key], Tensor)
        return "triplet" if has_rows and self[key].shape[:1] == self.triplet_index.shape[1:] else None

    def pin_memory(self, *keys: str) -> Any:
        """Pin the tensors that are on the CPU, as `Graph.pin_memory` does."""
        return self.apply(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor, *keys)


def _holds_indices(key: str) -> bool:
    """Whether a field of this name numbers atoms or edges, and so needs an offset in a batch."""
    return key == "triplet_index" or (key.startswith("edge_") and key.endswith("_index"))


def to_batch(graph: Graph) -> Batch:
    """Return every field, property and feature under its own name, but for PyG's `z` and `pos`."""
    fields: dict[str, dict[str, Any]] = {
        "atom": {**graph._numbers_as("z", "to_pyg"), "pos": graph.positions},
        "edge": {
            "edge_index": graph.edge_index.long(),
            "shifts": graph.shifts,
            "vectors": graph.vectors,
            "distances": graph.distances,
        },
        "triplet": {},
        "structure": {"cell": graph.cell, "pbc": graph.pbc, "ids": list(graph.ids)},
    }
    if graph.face_areas is not None:
        fields["edge"]["face_areas"] = graph.face_areas
    if graph.triplet_index is not None:
        fields["triplet"] = {"triplet_index": graph.triplet_index.long(), "cosines": graph.cosines}
    additions = [
        ("atom", "atom property", graph.atom_properties),
        ("structure", "property", _structure_properties(graph)),
        ("atom", "atom feature", graph.atom_features),
        ("edge", "edge feature", graph.edge_features),
        ("triplet", "triplet feature", graph.triplet_features),
        ("structure", "structure feature", graph.structure_features),
    ]
    for level, kind, named in additions:
        for name, values in named.items():
            if name in _RESERVED or _holds_indices(name) or any(name in taken for taken in fields.values()):
                raise LazygraphError(
                    f"The {kind} {name!r} has a name that is already taken in a PyG batch, where fields, "
                    "properties and features share one set of names. Rename it."
                )
            fields[level][name] = values
    batch = make_batch(StructureData, graph, fields)
    levels = {name: level for level, named in fields.items() for name in named}
    batch._levels = levels | {"batch": "atom", "ptr": "structure"}
    return batch


def _structure_properties(graph: Graph) -> dict[str, Tensor]:
    """Return the properties, with "total_" before a charge or spin whose name the atoms use too.

    A molecule brings those two unasked, so a clash of their names is not the user's fault.
    """
    properties = {}
    for name, values in graph.properties.items():
        clashes = name in CHARGE_AND_SPIN and (name in graph.atom_properties or name in graph.atom_features)
        is_renamed = clashes and f"total_{name}" not in graph.properties
        properties[f"total_{name}" if is_renamed else name] = values
    return properties


def make_batch(data_class: type[Data], graph: Graph, fields: Mapping[str, Mapping[str, Any]]) -> Batch:
    """Return what `Batch.from_data_list` would, without making the single graphs or waiting for the device.

    Args:
        data_class: of the single graphs, on unbatching.
        graph: gives the sizes.
        fields: "atom", "edge", "triplet" or "structure" -> name -> values with a row for each of those.
    """
    ptrs = {
        "atom": graph.ptr,
        "edge": pad(graph.num_edges.cumsum(0), (1, 0)),
        "triplet": pad(graph.num_triplets.cumsum(0), (1, 0)),
        "structure": torch.arange(graph.num_structures + 1),
    }
    offsets: dict[str, Tensor] = {"edge_index": ptrs["atom"][:-1], "triplet_index": ptrs["edge"][:-1]}
    batch = Batch(_base_cls=data_class)
    batch._num_graphs = graph.num_structures
    batch._slice_dict = {name: ptrs[level] for level, named in fields.items() for name in named}
    batch._inc_dict = {name: offsets.get(name) for name in batch._slice_dict}
    for named in (*fields.values(), {"batch": graph.batch.long(), "ptr": graph.ptr}):
        batch.update(named)
    return batch
