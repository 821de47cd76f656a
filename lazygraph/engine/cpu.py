"""The search in C++. It also serves devices that the CUDA kernels cannot run on."""

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.engine.job import CPU, Fields, Job, Stage
from lazygraph.engine.limits import counting_limits, output_limits
from lazygraph.engine.links import add_triplets, expand_links
from lazygraph.engine.refusals import RefusedError, Verdict

# For the capsules that the native code returns. `torch.from_dlpack` takes half as long again to get here.
as_tensor = torch._C._from_dlpack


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
        geometry = [tensor if tensor.is_cpu else tensor.cpu() for tensor in geometry]
        limits = counting_limits(job) if stage is Stage.COUNT else output_limits(job)
        leaves_links = self.triton and stage is Stage.EXPAND and job.plan.has_line_graph and not job.capacity
        result = _cpu.build(
            [tensor.data_ptr() for tensor in geometry],
            geometry[2].shape[0],
            geometry[0].shape[0],
            job.plan,
            limits,
            Stage.FILL if leaves_links else stage,
            job.capacity,
            job.dtype is torch.float64,
            job.index_dtype is torch.int64,
            self.simd,
            job.threads,
        )
        if not isinstance(result, dict):
            raise RefusedError(Verdict(*result), limits)
        fields = dict(zip(result, map(as_tensor, result.values()), strict=True))
        num_triplets = int(fields["num_triplets"].sum()) if leaves_links else 0
        if job.device != CPU and stage is not Stage.COUNT:
            fields = {name: tensor.to(job.device) for name, tensor in fields.items()}
        if leaves_links:
            add_triplets(fields, num_triplets, job.working_dtype(), job.index_dtype, job.device)
            expand_links(fields, job.device)
        return fields, [job.copy(label) for label in labels]
