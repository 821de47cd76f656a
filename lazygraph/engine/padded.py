"""Graphs of fixed shapes, and the operator as which `torch.compile` sees their search.

csrc/geometry/padding.hpp writes the padding.
"""

from typing import Any

import torch
from torch import Tensor

from lazygraph.common.printable import format_bytes
from lazygraph.common.torch_versions import HAS_CUSTOM_OP, is_compiling
from lazygraph.engine import dispatch
from lazygraph.engine.job import COUNTS, Capacity, Fields, FlatRule, Job, Stage
from lazygraph.engine.limits import Status, explain, output_limits
from lazygraph.engine.tensors import check_elements, geometry_of, has_derivatives, search_inputs
from lazygraph.errors import GraphTooLargeError
from lazygraph.graph import Graph
from lazygraph.graph.geometry import nan_if_refused
from lazygraph.structures.core import GEOMETRY, Structures, unchecked
from lazygraph.structures.ids import Ids, PaddedIds


class _StatusCheck:
    """Raises the error, if any, that a padded graph's status stands for."""

    def __init__(self, geometry: list[Tensor], ids: Ids, job: Job) -> None:
        # No copies: after a replay, the tensors that it read are the ones to describe.
        self.geometry, self.ids, self.job = [tensor.detach() for tensor in geometry], ids, job

    def __call__(self, found: Tensor) -> None:
        status = Status(*found.tolist())
        if status.fault:
            structures = unchecked(**dict(zip(GEOMETRY, self.geometry, strict=True)), ids=self.ids)
            raise explain(status, output_limits(self.job), structures, self.job)


def build_padded(structures: Structures, job: Job) -> Graph:
    """Return a graph without features. Its floats may be in the job's `working_dtype`."""
    check_elements(structures, job.rule)
    geometry = geometry_of(structures)
    fields = _search_by_operator(geometry, job) if is_compiling() else _search(geometry, job)
    if has_derivatives(structures.positions) or has_derivatives(structures.cell):
        for name in ("positions", "cell"):
            real = nan_if_refused(job.copy(getattr(structures, name), job.working_dtype()), fields["_status"])
            fields[name] = torch.cat([real, fields[name][-1:]])
    return Graph(
        **fields,
        ids=PaddedIds(structures.ids, "padding"),
        tags={name: PaddedIds(texts, "") for name, texts in structures.tags.items()},
        properties={name: _pad(values, job) for name, values in structures.properties.items()},
        atom_properties={name: _pad(values, job) for name, values in structures.atom_properties.items()},
        _check_status=_StatusCheck(geometry, structures.ids, job),
    )


def _pad(label: Tensor, job: Job) -> Tensor:
    """Return a copy of the label with a row of zeros for the padding."""
    padded = torch.zeros(label.shape[0] + 1, *label.shape[1:], dtype=job.dtype_of(label), device=job.device)
    padded[:-1].copy_(label)
    return padded


def _search(geometry: list[Tensor], job: Job) -> Fields:
    """Run the engine for a padded graph, whose capacity must be within the limits."""
    assert job.capacity is not None
    limits = output_limits(job)
    edges, triplets = job.capacity
    if edges > limits.max_edges:
        raise GraphTooLargeError(
            f"max_edges is {edges:,}, which int32 cannot number. Pass index_dtype=torch.int64."
        )
    if not limits.admit(edges, triplets):
        raise GraphTooLargeError(
            f"{edges:,} edges and {triplets:,} triplets take {format_bytes(limits.bytes(edges, triplets))}, "
            f"over the limit of {format_bytes(limits.max_bytes)}. Pad to less, or raise max_bytes."
        )
    return dispatch.choose_engine(job).run(search_inputs(geometry, job.device), [], job, Stage.EXPAND)[0]


def _result_layout(atoms: int, structures: int, job: Job) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and the dtype of each of the operator's results, given the sizes with the padding."""
    assert job.capacity is not None
    edges, triplets = job.capacity
    real, index = job.working_dtype(), job.index_dtype
    layout: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        "numbers": ((atoms,), torch.int64),
        "positions": ((atoms, 3), real),
        "cell": ((structures, 3, 3), real),
        "pbc": ((structures, 3), torch.bool),
        "ptr": ((structures + 1,), torch.int64),
        "batch": ((atoms,), index),
        "edge_index": ((2, edges), index),
        "shifts": ((edges, 3), torch.int32),
        "vectors": ((edges, 3), real),
        "distances": ((edges,), real),
        "_status": ((4,), torch.int64),
    }
    for name in COUNTS:
        layout[name] = (structures,), torch.int64
    if job.rule.is_voronoi:
        layout["face_areas"] = (edges,), real
    if job.rule.repeats:
        layout["_added"] = (edges,), torch.bool
    if job.rule.has_line_graph:
        layout["triplet_index"], layout["cosines"] = ((2, triplets), index), ((triplets,), real)
    return layout


def _search_by_operator(geometry: list[Tensor], job: Job) -> Fields:
    """Return what `_search` does, through the operator that a compiler can record."""
    assert job.capacity is not None
    options = job.rule.text, job.device, job.dtype, job.index_dtype, job.threads, job.max_bytes
    results = torch.ops.lazygraph.padded([tensor.detach() for tensor in geometry], *options, *job.capacity)
    return dict(zip(_result_layout(0, 0, job), results, strict=True))


def _job_from(rule: str, *options: Any) -> Job:
    """Return the job that the operator's plain arguments describe."""
    device, dtype, index_dtype, threads, max_bytes, *capacity = options
    return Job(FlatRule.from_text(rule), device, dtype, index_dtype, threads, max_bytes, Capacity(*capacity))


def _run_operator(geometry: list[Tensor], *options: Any) -> list[Tensor]:
    job = _job_from(*options)
    device, threads = dispatch.place_work(job.device, job.threads)
    fields = _search(geometry, job._replace(device=device, threads=threads))
    return [fields[name] for name in _result_layout(0, 0, job)]


def _shape_operator(geometry: list[Tensor], *options: Any) -> list[Tensor]:
    """Return empty tensors like the operator's results, for a compiler."""
    job = _job_from(*options)
    numbers, _, cell, _, _ = geometry
    layout = _result_layout(numbers.shape[0] + 1, cell.shape[0] + 1, job)
    return [torch.empty(shape, dtype=dtype, device=job.device) for shape, dtype in layout.values()]


if HAS_CUSTOM_OP:
    torch.library.custom_op(
        "lazygraph::padded",
        _run_operator,
        mutates_args=(),
        schema="(Tensor[] geometry, str rule, Device device, ScalarType dtype, ScalarType index_dtype, "
        "SymInt threads, float? max_bytes, SymInt max_edges, SymInt max_triplets) -> Tensor[]",
    ).register_fake(_shape_operator)
