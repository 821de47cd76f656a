"""Finds the classes of a batch's atoms, edges and triplets. csrc/geometry/symmetry.hpp has the method.

On a GPU that takes two kernels, and between them one wait for the numbers of classes.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph import _cpu, _cuda
from lazygraph.engine.cuda import CudaEngine
from lazygraph.engine.job import CPU, Engine, Fields
from lazygraph.engine.tensors import allocate, current_stream, materialized
from lazygraph.errors import StructureError

# The fields of a graph that hold the two ends and the value of each member.
FIELDS_OF = {"edge": ("edge_index", "distances"), "triplet": ("triplet_index", "cosines")}
KINDS = ("atom", "edge", "triplet")


class Classes(NamedTuple):
    """The C classes of a batch's M atoms, edges or triplets, in the order of their first members."""

    of: Tensor  # (M,) the class of each member
    first: Tensor  # (C,) the first member of each class
    multiplicity: Tensor  # (C,)
    ends: Tensor  # (2, C) the classes of an edge's atoms, or of a triplet's edges. Atoms have none.
    means: Tensor  # (C,) of the distances or cosines. Atoms have none.


@dataclass
class Members:
    """Mirrors `Members` in csrc/geometry/reduction.hpp, which describes the fields."""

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
    """Mirrors `Reduction` in csrc/geometry/reduction.hpp."""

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
    sizes = len(fields["numbers"]), len(fields["distances"]), len(fields["cosines"]) if has_triplets else 0
    stops = counts.cumsum(1)
    if not has_triplets:
        stops[2] = 0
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
    # All totals come in one download. A batch without structures has none.
    totals = torch.cat([stops[:, -1:], class_stops[:, -1:]]).flatten().tolist() or [0] * 7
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
    device, rows = stops.device, 0 if members.ends is None else count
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
