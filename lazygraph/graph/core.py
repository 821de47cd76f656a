"""The graphs of a batch of structures, as flat tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import Tensor
from torch.fx import _pytree as fx_pytree
from torch.utils import _pytree as pytree

from lazygraph.common.torch_versions import HAS_PYTREE_KEYS, is_compiling, is_recording
from lazygraph.errors import check_choice, check_whole_number
from lazygraph.graph import dgl
from lazygraph.graph.edges import neighbor_table, reverse_index, select_edges, sum_rows
from lazygraph.graph.featurizer import FeaturizerHandle
from lazygraph.graph.geometry import recompute
from lazygraph.structures.elements import has_mixed_site, refuse_mixed

if TYPE_CHECKING:
    from dgl import DGLGraph
    from numpy.typing import ArrayLike
    from torch_geometric.data import Batch
    from typing_extensions import Self

# Of a reduction by symmetry: above the rounding of most files, and far below any real distortion.
DEFAULT_TOLERANCE = 1e-4

EdgeEnd = Literal["centre", "neighbor"]
TripletEnd = Literal["first", "second"]


class Graph:
    """B structures with N atoms, E edges and T triplets in all, as a `GraphBuilder` returns them.

    Labels are in the builder's `label_dtype`, other floats in its `dtype`, and lengths in Å. This is no
    dataclass, which Lightning would take apart.

    Attributes:
        numbers: (N,) atomic numbers.
        positions: (N, 3) as given, wrapped or not.
        cell: (B, 3, 3) with the vectors as rows.
        pbc: (B, 3) true for a periodic axis.
        ptr: (B + 1,) structure `b` owns the atoms `ptr[b]:ptr[b + 1]`.
        batch: (N,) the structure of each atom.
        edge_index: (2, E) the centre `i` and the neighbor `j`, grouped by centre, ascending.
        shifts: (E, 3) int32, the image of the neighbor.
        vectors: (E, 3) `positions[j] + shifts @ cell - positions[i]`.
        distances: (E,) the lengths of `vectors`.
        face_areas: (E,) in Å², under `Voronoi`. They have no gradient, so they are None wherever the geometry
            has one, and after `with_geometry`.
        triplet_index: (2, T) the edges `i -> j` and `j -> k`, grouped by the first. None if not asked for.
        cosines: (T,) of the angle at `j`: -1 straight on, +1 straight back. None likewise.
        num_atoms, num_edges, num_triplets: (B,) for each structure.
        ids: B texts.
        tags: name -> B texts.
        properties: name -> a tensor with a row for each structure.
        atom_properties: name -> a tensor with a row for each atom.
        atom_features, edge_features, triplet_features, structure_features: name -> what the builder's
            feature of that name returned.
    """

    numbers: Tensor
    positions: Tensor
    cell: Tensor
    pbc: Tensor
    ptr: Tensor
    batch: Tensor
    edge_index: Tensor
    shifts: Tensor
    vectors: Tensor
    distances: Tensor
    face_areas: Tensor | None = None
    triplet_index: Tensor | None = None
    cosines: Tensor | None = None
    num_atoms: Tensor
    num_edges: Tensor
    num_triplets: Tensor
    ids: Sequence[str]
    tags: Mapping[str, Sequence[str]]
    properties: dict[str, Tensor]
    atom_properties: dict[str, Tensor]
    atom_features: dict[str, Tensor]
    edge_features: dict[str, Tensor]
    triplet_features: dict[str, Tensor]
    structure_features: dict[str, Tensor]
    _featurizer: FeaturizerHandle | None = None
    # The builder's, if it was given one. `to` then leaves the labels in it.
    _label_dtype: torch.dtype | None = None
    # Whether the builder's features are still to be computed, by `with_geometry`.
    _is_deferred: bool = False
    # Whether torch computed the geometry, which may then carry tangents that a fused kernel would drop.
    _is_recomputed: bool = False
    # (E,) bool, under a rule that repeats edges: true for the copy that the other end added.
    _added: Tensor | None = None
    # Of a padded graph: the search's `Status`, whose first number is zero if all is well.
    _status: Tensor | None = None
    # Of a padded graph: raises the error that a status stands for.
    _check_status: Callable[[Tensor], None] | None = None

    _is_reduced = False

    def __init__(self, **fields: Any) -> None:
        self.tags, self.atom_features, self.edge_features = {}, {}, {}
        self.triplet_features, self.structure_features = {}, {}
        if fields:
            self._set(fields)
            if not is_compiling():
                _warn_of_misspellings(fields)

    @property
    def num_structures(self) -> int:
        # A program exported on the length of `ptr` would refuse a batch of one.
        return self.cell.shape[0] if hasattr(self, "cell") else self.ptr.shape[0] - 1

    @property
    def device(self) -> torch.device:
        return self.edge_index.device

    def __repr__(self) -> str:
        sizes = {"structures": self.num_structures, "atoms": len(self.numbers), "edges": len(self.distances)}
        if self.cosines is not None:
            sizes["triplets"] = len(self.cosines)
        listed = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
        return f"{type(self).__name__}({listed}, on {self.device})"

    def with_geometry(
        self, positions: Tensor | None = None, cell: Tensor | None = None, strain: Tensor | None = None
    ) -> Graph:
        """Return the same edges and triplets, with geometry and features recomputed differentiably.

        Floating-point edge and triplet features that no builder made cannot be recomputed. They are dropped,
        with a warning. `face_areas` becomes None.

        Args:
            positions: (N, 3) Cartesian, so they do not follow `cell`. None is this graph's.
            cell: (B, 3, 3). None is this graph's.
            strain: (B, 3, 3), or (3, 3) for all. Positions and cell are multiplied by `1 + strain` from the
                right. At zero, the energy's gradient in it is the stress times the volume.
        """
        positions = self.positions if positions is None else positions
        fields = _copy_dicts(self._fields())
        fields.update(recompute(fields, positions, self.cell if cell is None else cell, strain))
        fields.pop("face_areas", None)
        graph = _assemble(fields)
        graph._is_recomputed, graph._is_deferred = True, False
        graph._drop_stale_features()
        if self._featurizer is not None:
            self._featurizer.fill(graph)
        return graph._round_floats(self.vectors.dtype)

    def select_edges(self, mask: Tensor | ArrayLike) -> Graph:
        """Return the graph of the edges where the (E,) boolean `mask` is true, in their order.

        A triplet stays if both of its edges do. The builder's features are brought up to date, as they may
        depend on the set of edges. Other edge and triplet features keep their rows. Gradients pass through.
        """
        fields = _copy_dicts(self._fields())
        graph = _assemble(fields | select_edges(fields, mask))
        if self._featurizer is None or self._is_deferred:
            return graph
        graph = graph._round_floats(torch.promote_types(self.vectors.dtype, torch.float32))
        self._featurizer.fill(graph, same_geometry=True)
        return graph._round_floats(self.vectors.dtype)

    def reduce_symmetry(self, tolerance: float = DEFAULT_TOLERANCE) -> ReducedGraph:
        """Return a graph with one atom, edge and triplet for each class that a network cannot tell apart.

        Members of a class have the same element, occupants and features, distances (in Å) and cosines within
        `tolerance`, and the same classes before and after them. Gradients reach this graph's geometry.
        """
        from lazygraph.engine.dispatch import reduce_symmetry  # The engine imports this module.

        return reduce_symmetry(self, tolerance)

    def sum_atoms(self, values: Tensor) -> Tensor:
        """Return (B, ...): for each structure, the sum of its atoms' rows of `values`."""
        return sum_rows(values, self.batch, self.num_structures)

    def sum_edges(self, values: Tensor, into: EdgeEnd = "centre") -> Tensor:
        """Return (N, ...): for each atom, the sum of the rows of the edges that have it at that end."""
        return sum_rows(values, self._atoms_at(into), self.numbers.shape[0])

    def sum_triplets(self, values: Tensor, into: TripletEnd = "first") -> Tensor:
        """Return (E, ...): for each edge, the sum of the rows of the triplets that have it in that place."""
        return sum_rows(values, self._edges_at(into), self.distances.shape[0])

    def reverse_index(self) -> Tensor:
        """Return (E,): for each edge `i -> j`, the id of `j -> i` with the opposite shift, or -1."""
        return reverse_index(self.edge_index, self.shifts)

    def neighbor_table(self, width: int | None = None) -> tuple[Tensor, Tensor]:
        """Return the (N, width) ids of each atom's edges, nearest first, and a mask of the slots in use.

        An atom with more edges keeps the nearest. Masked ids are 0. None is the most that any atom has.
        """
        if width is not None:
            check_whole_number("width", width, lowest=0, highest=2**31 - 1)
        return neighbor_table(self.edge_index[0], self.distances, self.batch.shape[0], width)

    def check(self) -> None:
        """Wait for a padded graph, and raise the error that building it would have. Other graphs pass.

        The error describes the structures as they are now, even if a NaN force has moved their atoms since.
        """
        if self._check_status is None or self._status is None:
            return
        self._check_status(self._status)
        # In a padded graph a feature does not wait to refuse a structure, so each is asked again.
        if self._featurizer is not None:
            waiting = self._map_tensors(Tensor.detach)
            waiting._status = None
            self._featurizer.fill(waiting)

    def to(
        self,
        device: torch.device | str | int | torch.dtype | None = None,
        dtype: torch.dtype | bool | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """Return the graph on another device, or with its floats in another dtype, or both.

        Labels go no lower than float32, and stay in the builder's `label_dtype` if it has one.
        """
        if isinstance(dtype, int):  # as in to(device, True)
            non_blocking = dtype
            dtype = None
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype is {dtype!r}, but must be a floating-point one, such as torch.float64.")
        graph = self
        if dtype is not None:
            graph = self._convert(dtype, self._label_dtype or torch.promote_types(dtype, torch.float32))
        return graph._map_tensors(lambda tensor: tensor.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> Self:
        """Pin the tensors that are on the CPU, so that `DataLoader(pin_memory=True)` suits any builder."""
        return self._map_tensors(lambda tensor: tensor.pin_memory() if tensor.is_cpu else tensor)

    def to_dgl(self) -> DGLGraph:
        """Return a DGL batch whose nodes are the atoms, and whose edges lead from centre to neighbor."""
        return dgl.atom_graph(self)

    def to_dgl_line_graph(self) -> DGLGraph:
        """Return a DGL batch whose nodes are the edges, and whose edges are the triplets."""
        return dgl.line_graph(self)

    def to_pyg(self) -> Batch:
        """Return a PyG batch with every field, property and feature. Row 0 of `edge_index` is the centre."""
        from lazygraph.graph.pyg import to_batch  # which imports PyG

        return to_batch(self)

    def _atoms_at(self, end: EdgeEnd) -> Tensor:
        check_choice("into", end, ("centre", "neighbor"))
        return self.edge_index[0 if end == "centre" else 1]

    def _edges_at(self, end: TripletEnd) -> Tensor:
        check_choice("into", end, ("first", "second"))
        if self.triplet_index is None:
            raise ValueError("This graph has no triplets. Give the GraphBuilder a LineGraph().")
        return self.triplet_index[0 if end == "first" else 1]

    def _numbers_as(self, name: str, method: str) -> dict[str, Tensor]:
        """Return the atomic numbers of a PyG or DGL batch under `name`, or nothing if there are mixed sites.

        A model would take such a site for its main element, so only features may describe it.
        """
        if not self.atom_features:
            refuse_mixed(self, f"`{name}` of {method}", "give the builder an ElementTable in atom_features")
        elif has_mixed_site(self):
            return {}
        return {name: self.numbers}

    def _drop_stale_features(self) -> None:
        """Drop the floating-point features of edges and triplets that the featurizer will not recompute."""
        for kind, features in (("edge", self.edge_features), ("triplet", self.triplet_features)):
            renewed = () if self._featurizer is None else self._featurizer.names(kind)
            stale = [name for name, values in features.items() if name not in renewed and is_inexact(values)]
            for name in stale:
                del features[name]
            if stale and not is_compiling():  # A warning would break the compiled graph.
                warnings.warn(
                    f"with_geometry drops the {kind} features {stale}, which it cannot recompute, as forces "
                    "would be wrong with their old values. Give them to the GraphBuilder, or assign them to "
                    "the graph that with_geometry returns.",
                    stacklevel=3,
                )

    def _set(self, fields: dict[str, Any]) -> None:
        """Set the fields, in the fastest way that a compiler can still follow."""
        if not is_compiling():
            vars(self).update(fields)
            return
        for name, value in fields.items():
            setattr(self, name, value)

    def _round_floats(self, dtype: torch.dtype) -> Self:
        """Return the graph with its geometry and features in `dtype`. Labels are left as they are."""
        return self if self.distances.dtype is dtype else self._convert(dtype, None)

    def _convert(self, dtype: torch.dtype, label_dtype: torch.dtype | None) -> Self:
        """Return the graph with its floats in `dtype` and its labels in `label_dtype`. None leaves those."""
        fields = {
            name: _floats_as(label_dtype if name in _LABELS else dtype, value)
            for name, value in self._fields().items()
        }
        return _assemble(fields, self._is_reduced)

    def _map_tensors(self, change: Callable[[Tensor], Tensor]) -> Self:
        return _assemble(_map_values(change, self._fields()), self._is_reduced)

    def _fields(self) -> dict[str, Any]:
        """Return all attributes by name."""
        # Older releases of the compiler cannot list the attributes of a graph that it saw being made.
        if self._status is not None and is_compiling():
            return {name: getattr(self, name) for name in _DECLARED}
        return vars(self)


class _Absent:
    """A descriptor for what a `Graph` has and a `ReducedGraph` cannot have. Reading it raises the reason."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, graph: object, owner: type | None = None) -> NoReturn:
        raise AttributeError(
            f"A ReducedGraph has no {self.name}, as each of its atoms and edges stands for several, "
            "in different places and directions. Use the whole Graph, and call reduce_symmetry last."
        )


class ReducedGraph(Graph):
    """A graph with one atom, edge and triplet for each class, as `Graph.reduce_symmetry` returns it.

    `numbers`, `batch`, `edge_index`, `distances`, `triplet_index`, `cosines`, the features and the occupants
    of mixed sites have a row for each class. Floats are the means of the members'. `num_atoms`, `num_edges`,
    `num_triplets` and the labels are those of the whole graph, and so are the results of the `sum_` methods.

    Attributes:
        atom_multiplicity, edge_multiplicity, triplet_multiplicity: int64, the members of each class.
        atom_class, edge_class, triplet_class: the class of each atom, edge and triplet of the whole graph.
    """

    atom_multiplicity: Tensor
    edge_multiplicity: Tensor
    triplet_multiplicity: Tensor | None = None
    atom_class: Tensor
    edge_class: Tensor
    triplet_class: Tensor | None = None
    _is_reduced = True

    if not TYPE_CHECKING:
        positions, vectors, shifts, ptr = _Absent(), _Absent(), _Absent(), _Absent()
        with_geometry, select_edges, reverse_index, neighbor_table = (_Absent() for _ in range(4))
        reduce_symmetry, to_dgl, to_dgl_line_graph, to_pyg = (_Absent() for _ in range(4))

    def edge_weights(self, into: EdgeEnd = "centre") -> Tensor:
        """Return, as int64, how many edges of each class have one given atom at that end."""
        return self.edge_multiplicity // self.atom_multiplicity.index_select(0, self._atoms_at(into))

    def triplet_weights(self, into: TripletEnd = "first") -> Tensor:
        """Return, as int64, how many triplets of each class have one given edge in that place."""
        edges = self._edges_at(into)
        assert self.triplet_multiplicity is not None
        return self.triplet_multiplicity // self.edge_multiplicity.index_select(0, edges)

    def sum_atoms(self, values: Tensor) -> Tensor:
        return sum_rows(values, self.batch, self.num_structures, self.atom_multiplicity)

    def sum_edges(self, values: Tensor, into: EdgeEnd = "centre") -> Tensor:
        return sum_rows(values, self._atoms_at(into), self.numbers.shape[0], self.edge_weights(into))

    def sum_triplets(self, values: Tensor, into: TripletEnd = "first") -> Tensor:
        return sum_rows(values, self._edges_at(into), self.distances.shape[0], self.triplet_weights(into))


_DECLARED = tuple(Graph.__annotations__)
_LABELS = ("properties", "atom_properties")


def _assemble(fields: dict[str, Any], is_reduced: bool = False) -> Any:
    """Make a graph of another's fields, whose names were checked when that was made."""
    graph = ReducedGraph() if is_reduced else Graph()
    graph._set(fields)
    return graph


def _warn_of_misspellings(fields: dict[str, Any]) -> None:
    for name in sorted(fields.keys() - _DECLARED):
        public = [known for known in _DECLARED if not known.startswith("_")]
        meant = get_close_matches(name.lower(), public, 1, cutoff=0.8)
        if meant:
            warnings.warn(
                f"Graph keeps {name!r} as an extra field, which lazygraph does not use. "
                f"Did you mean {meant[0]!r}?",
                stacklevel=3,
            )


def is_inexact(values: object) -> bool:
    """Whether it is a tensor of real or complex floats."""
    return isinstance(values, Tensor) and (values.is_floating_point() or values.is_complex())


def _copy_dicts(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the same tensors in new dicts, so that a graph made of them leaves the old one alone."""
    return _map_values(lambda tensor: tensor, fields)


def _floats_as(dtype: torch.dtype | None, value: Any) -> Any:
    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype is not None and tensor.is_floating_point() else tensor

    return _map_values(convert, value)


def _map_values(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_values(change, item) for name, item in value.items()}
    if isinstance(value, Graph):  # as an extra field of another
        return value._map_tensors(change)
    return change(value) if isinstance(value, Tensor) else value


_NOT_LEAVES = (
    "ids",
    "tags",
    "_featurizer",
    "_label_dtype",
    "_is_deferred",
    "_is_recomputed",
    "_check_status",
)


@dataclass(frozen=True)
class _PytreeContext:
    """What a pytree keeps of a graph besides its tensors.

    Graphs with equal contexts fit one traced program, so ids and tags are not compared.
    """

    names: tuple[str, ...]  # of the tensors, and of the dicts of them
    constants: str  # a user's other fields, which a trace takes for fixed
    rest: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)


def _register_pytree(kind: type[Graph]) -> None:
    """Let `torch.export`, `make_fx` and `tree_map` take a graph apart into its tensors."""
    options: dict[str, Any] = {
        "serialized_type_name": f"lazygraph.{kind.__name__}",
        "to_dumpable_context": lambda context: [context.names, context.constants],
        "from_dumpable_context": lambda dumped: _PytreeContext(tuple(dumped[0]), dumped[1]),
    }
    if HAS_PYTREE_KEYS:
        options["flatten_with_keys_fn"] = _flatten_with_keys
    pytree.register_pytree_node(kind, _flatten, partial(_unflatten, is_reduced=kind._is_reduced), **options)
    fx_pytree.register_pytree_flatten_spec(
        kind, lambda graph, spec: [getattr(graph, name) for name in spec.context.names]
    )


def _flatten(graph: Graph) -> tuple[list[Any], _PytreeContext]:
    fields = graph._fields()
    # In a fixed order, as each back end and tool sets the fields in its own.
    extras = sorted(name for name in fields if name not in _DECLARED)
    names = [name for name in _DECLARED if name not in _NOT_LEAVES and fields.get(name) is not None]
    names += [name for name in extras if isinstance(fields[name], Tensor | dict)]
    rest = {name: value for name, value in fields.items() if name not in names}
    if is_recording():  # A program that returns a graph must not give it the ids of its example.
        rest |= {"ids": (), "tags": {}}
    constants = ", ".join([f"{name}={rest[name]!r}" for name in extras if name in rest])
    return [fields[name] for name in names], _PytreeContext(tuple(names), constants, rest)


def _flatten_with_keys(graph: Graph) -> tuple[list[tuple[Any, Any]], _PytreeContext]:
    values, context = _flatten(graph)
    return list(zip(map(pytree.GetAttrKey, context.names), values, strict=True)), context


def _unflatten(values: Iterable[Any], context: _PytreeContext, is_reduced: bool) -> Graph:
    leaves = dict(zip(context.names, values, strict=True))
    graph = _assemble({"ids": (), **context.rest, **leaves}, is_reduced)
    graph.tags = dict(graph.tags)
    return graph


_register_pytree(Graph)
_register_pytree(ReducedGraph)
