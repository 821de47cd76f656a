"""From a `Graph` to its `ReducedGraph`: what must agree within a class, and the row that each class gets."""

from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lazygraph.engine import dispatch
from lazygraph.engine.classes import FIELDS_OF, KINDS, Classes, find_classes
from lazygraph.engine.job import Fields
from lazygraph.engine.tensors import has_derivatives
from lazygraph.errors import GraphTooLargeError, taken_from
from lazygraph.graph import Graph, ReducedGraph
from lazygraph.graph.edges import tally
from lazygraph.graph.featurizer import FeatureError
from lazygraph.structures import Structures
from lazygraph.structures.elements import occupant_columns

# Far above any error of rounding or of relaxation, and small enough to keep whole numbers apart.
MAX_TOLERANCE = 0.1
# About 100 MB of graph and classes.
_MEMBERS_COUNTED_AT_ONCE = 2**21
_DROPPED = ("positions", "vectors", "shifts", "ptr", "_added", "_recipe")


def check_tolerance(name: str, tolerance: object) -> None:
    if (
        not isinstance(tolerance, Real)
        or isinstance(tolerance, bool)
        or not 0 <= float(tolerance) <= MAX_TOLERANCE
    ):
        raise ValueError(f"{name} is {tolerance!r}, but must be a number from 0 to {MAX_TOLERANCE}.")


def classify(graph: Graph, tolerance: float, threads: int | None = None) -> dict[str, Classes]:
    """Return the classes of the graph's atoms, edges and triplets."""
    check_tolerance("tolerance", tolerance)
    if graph._status is not None:
        raise ValueError("A padded graph cannot be reduced, as its shapes would change. Build it unpadded.")
    if graph._is_deferred:
        raise FeatureError(
            "The graph's features are deferred, and members whose features differ must stay apart. "
            "Call with_geometry first, which computes them."
        )
    columns = {}
    for kind in _kinds_of(graph):
        parts = _columns_of(graph, kind, tolerance)
        if parts:
            columns[kind] = torch.cat(parts, 1)
    _, threads = dispatch.place_work(graph.device, threads)
    engine = dispatch.engine_for(graph.device, graph.triplet_index is not None)
    return find_classes(engine, vars(graph), columns, tolerance, threads)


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


def reduce_graph(graph: Graph, classes: dict[str, Classes]) -> ReducedGraph:
    """Return the graph of the classes. Its floats are the means of their members', differentiably."""
    fields: dict[str, Any] = {name: value for name, value in vars(graph).items() if name not in _DROPPED}
    atoms = classes["atom"]
    fields["numbers"] = graph.numbers.index_select(0, atoms.first)
    fields["batch"] = graph.batch.index_select(0, atoms.first)
    for kind in _kinds_of(graph):
        own = classes[kind]
        fields[f"{kind}_class"], fields[f"{kind}_multiplicity"] = own.of, own.multiplicity
        features = fields[f"{kind}_features"]
        fields[f"{kind}_features"] = {name: class_means(values, own) for name, values in features.items()}
        if kind in FIELDS_OF:
            ends, name = FIELDS_OF[kind]
            means = own.means.to(fields[name].dtype)
            fields[ends], fields[name] = own.ends, tie_means(means, fields[name], own.of, own.multiplicity)
    if graph.face_areas is not None:
        fields["face_areas"] = class_means(graph.face_areas, classes["edge"])
    # The occupants describe the sites, as the numbers do. Labels may have a direction, and stay whole.
    occupants = occupant_columns(graph.atom_properties)
    fields["atom_properties"] = graph.atom_properties | {
        name: class_means(values, atoms) for name, values in occupants.items()
    }
    reduced = ReducedGraph()
    vars(reduced).update(
        {name: value.copy() if type(value) is dict else value for name, value in fields.items()}
    )
    return reduced


def class_means(values: Tensor, classes: Classes) -> Tensor:
    """Return a row for each class. A mean, unlike one member's row, gives each its share of the gradient."""
    first = values.detach().index_select(0, classes.first)
    if not _is_inexact(values):
        return first
    # Offsets from the first member are small, so equal rows give that very row.
    offsets = values - first.index_select(0, classes.of)
    return first + _average(offsets.where(offsets.isfinite(), 0), classes.of, classes.multiplicity)


def tie_means(means: Tensor, values: Tensor, of: Tensor, multiplicity: Tensor) -> Tensor:
    """Return the classes' known `means`, which autograd then follows to the members' `values`."""
    return means + _average(values - values.detach(), of, multiplicity) if has_derivatives(values) else means


def _average(values: Tensor, of: Tensor, multiplicity: Tensor) -> Tensor:
    sizes = multiplicity.view(-1, *[1] * (values.dim() - 1))
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = wide.new_zeros(len(sizes), *values.shape[1:]).index_add(0, of, wide)
    return (sums / sizes).to(values.dtype)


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
        basis = None if graph._recipe is None or kind == "atom" else graph._recipe.basis(kind, name)
        rows = None if basis is None else basis(members.detach())
        if rows is not None and rows.shape == values.shape and values.is_floating_point():
            columns.append(_mark_changed_rows(values, rows, tolerance))
        elif _is_inexact(values):
            columns.append(_scale_up(values, _structure_of(graph, kind), graph.num_structures))
        else:  # In two halves, which float64 holds exactly.
            values = values.reshape(size, -1).long()
            columns += [(values >> 32).double(), (values & 0xFFFFFFFF).double()]
    return columns


def _mark_changed_rows(values: Tensor, expected: Tensor, tolerance: float) -> Tensor:
    """A basis of equal distances or cosines is equal, so only a row that was changed must stay apart."""
    errors = (values - expected).reshape(len(values), -1).abs_().amax(1)
    is_changed = ~(errors <= tolerance)
    return (is_changed * torch.arange(1, len(values) + 1, device=values.device)).double().unsqueeze(1)


def _scale_up(values: Tensor, structures: Tensor, num_structures: int) -> Tensor:
    """Where a feature is small throughout a structure, make the tolerance relative to its largest value."""
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values.reshape(len(values), -1).double()
    peaks = values.abs().nan_to_num_(0, 0).amax(1)
    scales = peaks.new_zeros(num_structures).scatter_reduce_(0, structures.long(), peaks, "amax")
    return values / scales.clamp_(torch.finfo(torch.float64).tiny, 1).index_select(0, structures).unsqueeze(1)


def _kinds_of(graph: Graph) -> tuple[str, ...]:
    return KINDS[:2] if graph.triplet_index is None else KINDS


def _structure_of(graph: Graph, kind: str) -> Tensor:
    structures = graph.batch
    if kind != "atom":
        structures = structures.index_select(0, graph.edge_index[0])
    if kind == "triplet" and graph.triplet_index is not None:
        structures = structures.index_select(0, graph.triplet_index[0])
    return structures


def _is_inexact(values: Tensor) -> bool:
    return values.is_floating_point() or values.is_complex()
