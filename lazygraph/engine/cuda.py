"""The search in CUDA and the line graph in Triton, on torch's current stream.

A batch takes one upload, unless it is on the GPU already, and one wait, unless it is padded. For a typical
batch this file takes longer than the kernels, so it makes as few calls as it can.
"""

import torch
from torch import Tensor

from lazygraph import _cuda
from lazygraph.engine.devices import allocate, allocator, current_stream
from lazygraph.engine.inputs import has_derivatives, plain
from lazygraph.engine.job import Fields, Job, Stage
from lazygraph.engine.limits import NO_LIMITS, Limits, output_limits
from lazygraph.engine.links import add_triplets, expand_links
from lazygraph.engine.refusals import Fault, RefusedError, Verdict

DRIVER = "libcuda.so.1"
# Of the widest tensor with a row for each edge: the links, or vectors in float64.
_MOST_BYTES_PER_EDGE = 25


class CudaEngine:
    """`gpu` holds the loaded kernels. With the tests' stand-in for the driver, it takes CPU tensors."""

    # Enough to fill a GPU, in some 200 MB.
    atoms_counted_at_once = 2**20

    def __init__(self, gpu: _cuda.Gpu) -> None:
        self.gpu = gpu

    def run(
        self, geometry: list[Tensor], labels: list[Tensor], job: Job, stage: Stage
    ) -> tuple[Fields, list[Tensor]]:
        device, capacity, real, index = job.device, job.capacity, job.working_dtype, job.index_dtype
        limits = NO_LIMITS if stage is Stage.COUNT else output_limits(job)
        num_atoms, num_structures = geometry[0].shape[0], geometry[2].shape[0]
        sources = geometry + [_copyable(label, real, device) for label in labels]
        places = [(source.data_ptr(), source.nbytes, source.is_cpu) for source in sources]
        steps = self.gpu.start(current_stream(device), job.plan, num_structures, num_atoms, places)

        if capacity:
            num_atoms, num_structures = num_atoms + 1, num_structures + 1
        empty = allocator(size := steps.bytes)
        memory = empty(size, dtype=torch.uint8, device=device)
        fields = {
            "num_atoms": empty(num_structures, dtype=torch.int64, device=device),
            "num_edges": empty(num_structures, dtype=torch.int64, device=device),
            "num_triplets": empty(num_structures, dtype=torch.int64, device=device),
        }
        steps.count(memory.data_ptr(), fields, limits.most_edges, not capacity)
        if stage is Stage.COUNT:
            _wait(steps, fields, limits)
            return fields, []

        # All that needs no count is done while the device counts.
        copies = [
            fields.setdefault("numbers", empty(num_atoms, dtype=torch.int64, device=device)),
            fields.setdefault("positions", empty(num_atoms, 3, dtype=real, device=device)),
            fields.setdefault("cell", empty(num_structures, 3, 3, dtype=real, device=device)),
            fields.setdefault("pbc", empty(num_structures, 3, dtype=torch.bool, device=device)),
            fields.setdefault("ptr", empty(num_structures + 1, dtype=torch.int64, device=device)),
        ]
        for label in sources[5:]:
            dtype = real if label.dtype is torch.float64 else label.dtype
            copies.append(allocate(*label.shape, dtype=dtype, device=device))
        steps.copy(
            [
                (copy.data_ptr(), copy.dtype is not source.dtype)
                for copy, source in zip(copies, sources, strict=True)
            ]
        )
        fields["batch"] = empty(num_atoms, dtype=index, device=device)
        copies = [
            job.copy(label) if has_derivatives(label) else copy
            for label, copy in zip(labels, copies[5:], strict=True)
        ]

        num_edges, num_triplets = capacity or _wait(steps, fields, limits)
        _add_edges(fields, num_edges, job)
        expands = stage is Stage.EXPAND and job.plan.has_line_graph
        if expands:
            add_triplets(fields, num_triplets)
        if capacity:
            fields["_verdict"] = empty(len(Verdict._fields), dtype=torch.int64, device=device)
        float64, int64 = real is torch.float64, index is torch.int64
        steps.fill(fields, num_edges, num_triplets, float64, int64, job.plan.padding_length)
        if expands:
            expand_links(fields)
        return fields, copies


def _copyable(label: Tensor, real: torch.dtype, device: torch.device) -> Tensor:
    """Return the label as the copying kernel takes it, which converts only float64 to float32."""
    if label.is_floating_point() and label.dtype is not torch.float64:
        label = label.to(real)
    return plain(label if label.is_cpu else label.to(device))


def _wait(steps: _cuda.Steps, counts: Fields, limits: Limits) -> tuple[int, int]:
    """Return the numbers of edges and triplets, or raise why there are none."""
    fault, structure, edges, triplets = steps.wait()
    if not fault:
        if limits.admit(edges, triplets):
            return edges, triplets
        sizes = list(map(limits.bytes, counts["num_edges"].tolist(), counts["num_triplets"].tolist()))
        fault, structure = Fault.TOO_MANY_BYTES, sizes.index(max(sizes))
    raise RefusedError(Verdict(fault, structure, edges, triplets), limits)


def _add_edges(fields: Fields, count: int, job: Job) -> None:
    empty, real, device = allocator(count * _MOST_BYTES_PER_EDGE), job.working_dtype, job.device
    fields["edge_index"] = empty(2, count, dtype=job.index_dtype, device=device)
    fields["shifts"] = empty(count, 3, dtype=torch.int32, device=device)
    fields["vectors"] = empty(count, 3, dtype=real, device=device)
    fields["distances"] = empty(count, dtype=real, device=device)
    if job.plan.repeats:
        fields["_added"] = empty(count, dtype=torch.bool, device=device)
    if job.plan.has_line_graph:
        # Three for each edge, and behind them the sums of a scan.
        fields["links"] = empty(3 * count - (-count // _cuda.TILE_SIZE), dtype=torch.int64, device=device)
