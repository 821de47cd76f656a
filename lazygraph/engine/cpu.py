"""The search in C++. It also serves devices that the CUDA kernels cannot run on."""

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.engine.inputs import addresses_of
from lazygraph.engine.job import CPU, Fields, Job, Stage
from lazygraph.engine.limits import counting_limits, output_limits
from lazygraph.engine.links import add_triplets, expand_links
from lazygraph.engine.refusals import RefusedError, Verdict


class CpuEngine:
    """With `triton`, only edges and links are moved to the device, and the triplets are written there."""

    # Enough to fill many threads, and some tens of MB of edges.
    atoms_counted_at_once = 2**14

    def __init__(self, simd: str, *, triton: bool = False) -> None:
        self.simd = simd
        self.triton = triton

    def run(
        self, geometry: list[Tensor], labels: list[Tensor], job: Job, stage: Stage
    ) -> tuple[Fields, list[Tensor]]:
        plan, device, capacity = job.plan, job.device, job.capacity
        if is_moved := device != CPU:
            geometry = [tensor.cpu() for tensor in geometry]
        is_count = stage is Stage.COUNT
        limits = counting_limits(job) if is_count else output_limits(job)
        leaves_links = self.triton and stage is Stage.EXPAND and plan.has_line_graph and not capacity
        fields = _cpu.build(
            addresses_of(geometry),
            geometry[2].shape[0],
            geometry[0].shape[0],
            plan,
            plan.pair_cutoffs(CPU),
            limits,
            Stage.FILL if leaves_links else stage,
            capacity,
            job.dtype is torch.float64,
            job.index_dtype is torch.int64,
            self.simd,
            job.threads,
        )
        if not isinstance(fields, dict):
            raise RefusedError(Verdict(*fields), limits)
        num_triplets = int(fields["num_triplets"].sum()) if leaves_links else 0
        if is_moved and not is_count:
            fields = {name: tensor.to(device) for name, tensor in fields.items()}
        if leaves_links:
            add_triplets(fields, num_triplets, job.working_dtype(), job.index_dtype, device)
            expand_links(fields, device)
        return fields, list(map(job.copy, labels))
