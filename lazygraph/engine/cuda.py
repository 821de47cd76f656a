"""The search in CUDA and the line graph in Triton, on torch's current stream.

A batch takes one upload, unless it is on the GPU already, and one wait, unless it is padded. For a typical
batch this file takes longer than the kernels, so it makes as few calls as it can.
"""

import torch
from torch import Tensor

from lazygraph import _cuda
from lazygraph.engine.job import Fields, Job, Stage
from lazygraph.engine.limits import NO_LIMITS, Fault, Limits, RefusedError, Status, output_limits
from lazygraph.engine.line_graph import add_triplets, expand_links
from lazygraph.engine.tensors import allocate, allocator, current_stream, has_derivatives, materialized

DRIVER = "libcuda.so.1"
# Of the widest tensor with a row for each edge: the links, or vectors in float64.
_MOST_BYTES_PER_EDGE = 25


class CudaEngine:
    """Searches with the kernels loaded in `gpu`. Under the tests' emulated driver, it takes CPU tensors."""

    # Enough to fill a GPU, in some 200 MB.
    atoms_counted_at_once = 2**20

    def __init__(self, gpu: _cuda.Gpu) -> None:
        self.gpu = gpu

    def run(
        self, geometry: list[Tensor], labels: list[Tensor], job: Job, stage: Stage
    ) -> tuple[Fields, list[Tensor]]:
        rule, device, capacity = job.rule, job.device, job.capacity
        index, label_dtype = job.index_dtype, job.label_dtype
        real, int64 = job.working_dtype(), torch.int64
        limits = NO_LIMITS if stage is Stage.COUNT else output_limits(job)
        label_sources = [_copyable(label, label_dtype, device) for label in labels]
        sources = geometry + label_sources
        steps = self.gpu.start(current_stream(device), rule, rule.pair_cutoffs(device), sources)

        padding = 1 if capacity else 0
        numbers, _, _, _, ptr = geometry
        atoms, structures = numbers.numel() + padding, ptr.numel() - 1 + padding
        scratch_bytes = steps.bytes
        empty = allocator(scratch_bytes)
        memory = empty(scratch_bytes, dtype=torch.uint8, device=device)
        fields = {
            "num_atoms": empty(structures, dtype=int64, device=device),
            "num_edges": empty(structures, dtype=int64, device=device),
            "num_triplets": empty(structures, dtype=int64, device=device),
        }
        steps.count(memory, fields, limits.most_edges, not capacity)
        if stage is Stage.COUNT:
            _wait(steps, fields, limits)
            return fields, []

        # All that needs no count is done while the device counts.
        copies = [
            empty(atoms, dtype=int64, device=device),
            empty(atoms, 3, dtype=real, device=device),
            empty(structures, 3, 3, dtype=real, device=device),
            empty(structures, 3, dtype=torch.bool, device=device),
            empty(structures + 1, dtype=int64, device=device),
        ]
        fields["numbers"], fields["positions"], fields["cell"], fields["pbc"], fields["ptr"] = copies
        fields["batch"] = empty(atoms, dtype=index, device=device)
        moved = [_allocate_copy(label, label_dtype, device) for label in label_sources]
        steps.copy(sources, copies + moved)
        for place, label in enumerate(labels):
            if has_derivatives(label):
                moved[place] = job.copy(label)

        edges, triplets = capacity or _wait(steps, fields, limits)
        empty = allocator(edges * _MOST_BYTES_PER_EDGE)
        fields["edge_index"] = empty(2, edges, dtype=index, device=device)
        fields["shifts"] = empty(edges, 3, dtype=torch.int32, device=device)
        fields["vectors"] = empty(edges, 3, dtype=real, device=device)
        fields["distances"] = empty(edges, dtype=real, device=device)
        if rule.is_voronoi:
            fields["face_areas"] = empty(edges, dtype=real, device=device)
            fields["faces"] = allocate(edges * _cuda.FACE_BYTES, dtype=torch.uint8, device=device)
        if rule.repeats:
            fields["_added"] = empty(edges, dtype=torch.bool, device=device)
        if capacity:
            fields["_status"] = empty(len(Status._fields), dtype=int64, device=device)
        if rule.has_line_graph:
            # Three for each edge, and behind them the sums of a scan.
            tiles = (edges + _cuda.TILE_SIZE - 1) // _cuda.TILE_SIZE
            fields["links"] = empty(3 * edges + tiles, dtype=int64, device=device)
        expands = "links" in fields and stage is Stage.EXPAND
        if expands:
            add_triplets(fields, triplets, real, index, device)
        steps.fill(fields, edges, triplets, real is torch.float64, index is int64)
        fields.pop("faces", None)
        if expands:
            expand_links(fields, device)
        return fields, moved


def _allocate_copy(label: Tensor, real: torch.dtype, device: torch.device) -> Tensor:
    return allocate(*label.shape, dtype=real if label.dtype is torch.float64 else label.dtype, device=device)


def _copyable(label: Tensor, real: torch.dtype, device: torch.device) -> Tensor:
    """Return the label as the copying kernel takes it, which converts only float64 to float32."""
    if label.dtype is not torch.float64 and label.is_floating_point():
        label = label.to(real)
    return materialized(label if label.is_cpu else label.to(device))


def _wait(steps: _cuda.Steps, counts: Fields, limits: Limits) -> tuple[int, int]:
    """Return the numbers of edges and triplets, or raise why there are none."""
    fault, structure, edges, triplets = steps.wait()
    if not fault:
        if limits.admit(edges, triplets):
            return edges, triplets
        fault, structure = Fault.TOO_MANY_BYTES, limits.largest(counts["num_edges"], counts["num_triplets"])
    raise RefusedError(Status(fault, structure, edges, triplets), limits)
