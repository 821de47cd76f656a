"""Reducing a `Graph` by symmetry: finding the classes of its members, and the row that each class gets.

A member is an atom, an edge or a triplet. csrc/geometry/symmetry.hpp has the method. On a GPU it takes two
kernels, and between them one wait for the numbers of classes.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph import _cpu, _cuda
from lazygraph.engine.cuda import CudaEngine
from lazygraph.engine.job import CPU, Engine, Fields
from lazygraph.engine.tensors import allocate, current_stream, has_derivatives, materialized
from lazygraph.errors import GraphTooLargeError, StructureError, taken_from
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.graph.core import is_inexact
from lazygraph.graph.edges import as_column, tally
from lazygraph.graph.featurizer import FeatureError
from lazygraph.structures import Structures
from lazygraph.structures.elements import occupant_columns

# The fields of a graph that hold the two ends and the value of each member.
FIELDS_OF = {"edge": ("edge_index", "distances"), "triplet": ("triplet_index", "cosines")}
KINDS = ("atom", "edge", "triplet")
# Far above any error of rounding or of relaxation, and small enough to keep whole numbers apart.
MAX_TOLERANCE = 0.1
# About 100 MB of graph and classes.
_MEMBERS_COUNTED_AT_ONCE = 2**21
# The fields of a graph that its reduced graph does not have.
_DROPPED = ("positions", "vectors", "shifts", "ptr", "_added", "_featurizer")


class Classes(NamedTuple):
    """The C classes of a batch's M atoms, edges or triplets, in the order of their first members."""

    of: Tensor  # (M,) the class of each member
    first: Tensor  # (C,) the first member of each class
    multiplicity: Tensor  # (C,)
    ends: Tensor  # (2, C) the classes of an edge's atoms, or of a triplet's edges. Atoms have none.
    means: Tensor  # (C,) of the distances or cosines. Atoms have none.


@dataclass
class Members:
    """The tensors of one kind of member. Mirrors `Members` in csrc/geometry/reduction.hpp."""

    count: int
    stops: Tensor
    classes: Tensor
    class_counts: Tensor
    ends: Tensor | None = None
    values: Tensor | None = None
    columns: Tensor | None = None
    num_columns: int = 0
    num_classes: int = 0
    class_stops: Tensor | None = None
    first_members: Tensor | None = None
    multiplicity: Tensor | None = None
    class_ends: Tensor | None = None
    means: Tensor | None = None


@dataclass
class Reduction:
    """What the native code reads and writes. Mirrors `Reduction` in csrc/geometry/reduction.hpp."""

    num_structures: int
    tolerance: float
    int64: bool
    float64: bool
    numbers: Tensor
    atoms: Members
    edges: Members
    triplets: Members
    is_refused: Tensor
    scratch: Tensor | None = None


def check_tolerance(name: str, tolerance: object) -> None:
    """Raise a `ValueError` unless the argument is a tolerance that a reduction can use."""
    if (
        not isinstance(tolerance, Real)
        or isinstance(tolerance, bool)
        or not 0 <= float(tolerance) <= MAX_TOLERANCE
    ):
        raise ValueError(f"{name} is {tolerance!r}, but must be a number from 0 to {MAX_TOLERANCE}.")


def check_reducible(graph: Graph, tolerance: float) -> None:
    """Raise unless the graph can be reduced with this tolerance."""
    check_tolerance("tolerance", tolerance)
    if graph._status is not None:
        raise ValueError("A padded graph cannot be reduced, as its shapes would change. Build it unpadded.")
    if graph._is_deferred:
        raise FeatureError(
            "The graph's features are deferred, and members whose features differ must stay apart. "
            "Call with_geometry first, which computes them."
        )


def reduce_graph(graph: Graph, tolerance: float, engine: Engine, threads: int) -> ReducedGraph:
    """Return the graph with one atom, edge and triplet for each class."""
    columns = {}
    for kind in _kinds_of(graph):
        parts = _columns_of(graph, kind, tolerance)
        if parts:
            columns[kind] = torch.cat(parts, 1)
    return _graph_of_classes(graph, find_classes(engine, vars(graph), columns, tolerance, threads))


def count_classes(build: Callable[[Structures], Graph], structures: Structures, sizes: Tensor) -> Tensor:
    """Return the (3, B) rows of each structure in the reduced graphs that `build` makes, in bounded memory.

    `sizes` are the (3, B) atoms, edges and triplets. Those stand for structures that are too large to build.
    """
    counts, begin = sizes.clone(), 0
    chunks = sizes.sum(0).cumsum(0) // _MEMBERS_COUNTED_AT_ONCE
    for length in chunks.unique_consecutive(return_counts=True)[1].tolist():
        end = begin + length
        with suppress(GraphTooLargeError), taken_from(range(begin, end)):
            reduced = build(structures[begin:end])
            for row, kind in enumerate(_kinds_of(reduced)):
                counts[row, begin:end] = tally(_structure_of(reduced, kind), length)
        begin = end
    return counts


def find_classes(
    engine: Engine, fields: Fields, columns: Fields, tolerance: float, threads: int
) -> dict[str, Classes]:
    """Return the classes of each of the `KINDS`, on the device of the graph's `fields`.

    `columns` may give a kind an (M, K) tensor of further values that must agree within the tolerance.
    """
    home = fields["edge_index"].device
    device = home if isinstance(engine, CudaEngine) else CPU
    index = torch.int32 if fields["edge_index"].dtype is torch.int32 else torch.int64
    real = torch.float64 if fields["distances"].dtype is torch.float64 else torch.float32

    def native(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return materialized(tensor.detach().to(device, dtype))

    has_triplets = fields.get("triplet_index") is not None
    counts = native(torch.stack([fields[f"num_{kind}s"] for kind in KINDS]), torch.int64)
    # The rows count the classes of each kind, and the refused structures.
    class_counts = torch.zeros(len(KINDS) + 1, counts.shape[1], dtype=torch.int64, device=device)
    stops = counts.cumsum(1)
    if not has_triplets:
        stops[KINDS.index("triplet")] = 0
    sizes = len(fields["numbers"]), len(fields["distances"]), len(fields["cosines"]) if has_triplets else 0
    members = {}
    for kind, size, own_stops, own_counts in zip(KINDS, sizes, stops, class_counts, strict=False):
        classes = allocate(size, dtype=index, device=device)
        each = Members(count=size, stops=own_stops, classes=classes, class_counts=own_counts)
        members[kind] = each
        if kind in FIELDS_OF and size:
            ends, values = FIELDS_OF[kind]
            each.ends = native(_checked(ends, fields[ends], (2, size)), index)
            each.values = native(_checked(values, fields[values], (size,)), real)
        if kind in columns:
            each.columns, each.num_columns = native(columns[kind], torch.float64), columns[kind].shape[1]
    reduction = Reduction(
        num_structures=counts.shape[1],
        tolerance=float(tolerance),
        int64=index is torch.int64,
        float64=real is torch.float64,
        numbers=native(_checked("numbers", fields["numbers"], sizes[:1]), torch.int64),
        atoms=members["atom"],
        edges=members["edge"],
        triplets=members["triplet"],
        is_refused=class_counts[-1],
    )
    steps: Any = _cpu
    threads_or_stream = threads
    if isinstance(engine, CudaEngine):
        steps, threads_or_stream = engine.gpu, current_stream(device)
        scratch_bytes = sum(sizes) * _cuda.SCRATCH_BYTES_PER_MEMBER
        reduction.scratch = allocate(scratch_bytes, dtype=torch.uint8, device=device)

    steps.find_classes(reduction, threads_or_stream)
    class_stops = class_counts.cumsum(1)
    if reduction.num_structures:  # All totals come in one download.
        totals = torch.cat([stops[:, -1], class_stops[:, -1]]).tolist()
    else:
        totals = [0] * (len(stops) + len(class_stops))
    num_atoms, num_edges, num_triplets, *num_classes, num_refused = totals
    if (num_atoms, num_edges, num_triplets) != sizes or num_refused:
        raise StructureError(
            "The graph's edge_index and triplet_index do not fit its num_atoms, num_edges and num_triplets, "
            "or a structure has over 500 million triplets. To leave out edges, use Graph.select_edges."
        )
    found = {}
    for kind, count, own_stops in zip(KINDS, num_classes, class_stops, strict=False):
        found[kind] = _allocate_rows(members[kind], count, own_stops, real)
    steps.write_classes(reduction, threads_or_stream)
    if device == home:
        return found
    return {kind: Classes(*(tensor.to(home) for tensor in classes)) for kind, classes in found.items()}


def _allocate_rows(members: Members, count: int, stops: Tensor, real: torch.dtype) -> Classes:
    """Give the members the tensors that the second step writes, and return those."""
    device = stops.device
    rows = 0 if members.ends is None else count  # Atoms have no ends and no means.
    members.num_classes, members.class_stops = count, stops
    members.first_members = first = allocate(count, dtype=torch.int64, device=device)
    members.multiplicity = multiplicity = allocate(count, dtype=torch.int64, device=device)
    members.class_ends = ends = allocate(2, rows, dtype=members.classes.dtype, device=device)
    members.means = means = allocate(rows, dtype=real, device=device)
    return Classes(members.classes, first, multiplicity, ends, means)


def _checked(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise StructureError(
            f"The graph's {name} has shape {tuple(tensor.shape)}, but its other fields need {shape}. "
            "To leave out edges, use Graph.select_edges."
        )
    return tensor


def _graph_of_classes(graph: Graph, classes: dict[str, Classes]) -> ReducedGraph:
    """Return the graph of the classes. Its floats are the means of their members', differentiably."""
    fields: dict[str, Any] = {name: value for name, value in vars(graph).items() if name not in _DROPPED}
    atoms = classes["atom"]
    fields["numbers"] = graph.numbers.index_select(0, atoms.first)
    fields["batch"] = graph.batch.index_select(0, atoms.first)
    for kind in _kinds_of(graph):
        own = classes[kind]
        fields[f"{kind}_class"], fields[f"{kind}_multiplicity"] = own.of, own.multiplicity
        features = fields[f"{kind}_features"]
        fields[f"{kind}_features"] = {name: _class_means(values, own) for name, values in features.items()}
        if kind in FIELDS_OF:
            ends, name = FIELDS_OF[kind]
            means = own.means.to(fields[name].dtype)
            fields[ends], fields[name] = own.ends, tie_means(means, fields[name], own.of, own.multiplicity)
    if graph.face_areas is not None:
        fields["face_areas"] = _class_means(graph.face_areas, classes["edge"])
    # The occupants describe the sites, as the numbers do. Labels may have a direction, and stay whole.
    occupants = occupant_columns(graph.atom_properties)
    fields["atom_properties"] = graph.atom_properties | {
        name: _class_means(values, atoms) for name, values in occupants.items()
    }
    reduced = ReducedGraph()
    for name, value in fields.items():
        setattr(reduced, name, value.copy() if type(value) is dict else value)
    return reduced


def _class_means(values: Tensor, classes: Classes) -> Tensor:
    """Return a row for each class. A mean, unlike one member's row, gives each its share of the gradient."""
    first = values.detach().index_select(0, classes.first)
    if not is_inexact(values):
        return first
    # Offsets from the first member are small, so equal rows give that very row.
    offsets = values - first.index_select(0, classes.of)
    return first + _average(offsets.where(offsets.isfinite(), 0), classes.of, classes.multiplicity)


def tie_means(means: Tensor, values: Tensor, of: Tensor, multiplicity: Tensor) -> Tensor:
    """Return the classes' known `means`, which autograd then follows to the members' `values`."""
    return means + _average(values - values.detach(), of, multiplicity) if has_derivatives(values) else means


def _average(values: Tensor, of: Tensor, multiplicity: Tensor) -> Tensor:
    """Return the mean of each class's rows, summed in float32 at least."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = wide.new_zeros(len(multiplicity), *values.shape[1:]).index_add(0, of, wide)
    return (sums / as_column(multiplicity, values)).to(values.dtype)


def _columns_of(graph: Graph, kind: str, tolerance: float) -> list[Tensor]:
    """Return all that a network may read of each member, besides its element or its geometry, as (M, K)."""
    members = graph.numbers if kind == "atom" else getattr(graph, FIELDS_OF[kind][1])
    size = len(members)
    given: Fields = dict(occupant_columns(graph.atom_properties)) if kind == "atom" else {}
    if kind == "edge" and graph.face_areas is not None:
        given["face_areas"] = graph.face_areas
    columns = []
    for name, values in [*given.items(), *getattr(graph, f"{kind}_features").items()]:
        if not isinstance(values, Tensor) or values.shape[:1] != (size,):
            raise FeatureError(
                f"The {kind} feature {name!r} must be a tensor with {size} rows: one for each {kind}."
            )
        if not values.numel():
            continue
        values = values.detach()
        basis = None if graph._featurizer is None or kind == "atom" else graph._featurizer.basis(kind, name)
        rows = None if basis is None else basis(members.detach())
        if rows is not None and rows.shape == values.shape and values.is_floating_point():
            columns.append(_mark_changed_rows(values, rows, tolerance))
        elif is_inexact(values):
            columns.append(_scale_up(values, _structure_of(graph, kind), graph.num_structures))
        else:  # In two halves, which float64 holds exactly.
            values = values.reshape(size, -1).long()
            columns += [(values >> 32).double(), (values & 0xFFFFFFFF).double()]
    return columns


def _mark_changed_rows(values: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """Return (M, 1): a number of its own for each row that is not the expected one, and zero for the rest.

    A basis of equal distances or cosines is equal, so only a row that was changed must stay apart.
    """
    errors = (values - expected).reshape(len(values), -1).abs_().amax(1)
    is_changed = ~(errors <= tolerance)
    return (is_changed * torch.arange(1, len(values) + 1, device=values.device)).double().unsqueeze(1)


def _scale_up(values: Tensor, structures: Tensor, num_structures: int) -> Tensor:
    """Return the feature as (M, K) in float64, over its largest value in a structure if that is below 1.

    For such a feature the tolerance is then relative.
    """
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values.reshape(len(values), -1).double()
    peaks = values.abs().nan_to_num_(0, 0).amax(1)
    scales = peaks.new_zeros(num_structures).scatter_reduce_(0, structures.long(), peaks, "amax")
    return values / scales.clamp_(torch.finfo(torch.float64).tiny, 1).index_select(0, structures).unsqueeze(1)


def _kinds_of(graph: Graph) -> tuple[str, ...]:
    return KINDS[:2] if graph.triplet_index is None else KINDS


def _structure_of(graph: Graph, kind: str) -> Tensor:
    """Return the structure of each atom, edge or triplet."""
    structures = graph.batch
    if kind != "atom":
        structures = structures.index_select(0, graph.edge_index[0])
    if kind == "triplet" and graph.triplet_index is not None:
        structures = structures.index_select(0, graph.triplet_index[0])
    return structures
