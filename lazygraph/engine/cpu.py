"""The search in C++. It also serves devices that the CUDA kernels cannot run on."""

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.engine.job import CPU, Fields, Job, Stage
from lazygraph.engine.limits import RefusedError, Status, counting_limits, output_limits
from lazygraph.engine.line_graph import add_triplets, expand_links
from lazygraph.engine.tensors import addresses_of


class CpuEngine:
    """Searches on the CPU. With `triton`, it moves only edges and links, and the device writes triplets."""

    # Enough to fill many threads, and some tens of MB of edges.
    atoms_counted_at_once = 2**14

    def __init__(self, simd: str, *, triton: bool = False) -> None:
        self.simd = simd
        self.triton = triton

    def run(
        self, geometry: list[Tensor], labels: list[Tensor], job: Job, stage: Stage
    ) -> tuple[Fields, list[Tensor]]:
        rule, device, capacity = job.rule, job.device, job.capacity
        is_for_other_device = device != CPU
        if is_for_other_device:
            geometry = [tensor.cpu() for tensor in geometry]
        numbers, _, cell, _, _ = geometry
        is_count = stage is Stage.COUNT
        limits = counting_limits(job) if is_count else output_limits(job)
        triton_expands = self.triton and stage is Stage.EXPAND and rule.has_line_graph and not capacity
        fields = _cpu.build(
            addresses=addresses_of(geometry),
            num_structures=cell.shape[0],
            num_atoms=numbers.shape[0],
            rule=rule,
            pair_cutoffs=rule.pair_cutoffs(CPU),
            limits=limits,
            stage=Stage.FILL if triton_expands else stage,
            capacity=capacity,
            float64=job.dtype is torch.float64,
            int64=job.index_dtype is torch.int64,
            simd=self.simd,
            threads=job.threads,
        )
        if not isinstance(fields, dict):
            raise RefusedError(Status(*fields), limits)
        num_triplets = int(fields["num_triplets"].sum()) if triton_expands else 0
        if is_for_other_device and not is_count:
            fields = {name: tensor.to(device) for name, tensor in fields.items()}
        if triton_expands:
            add_triplets(fields, num_triplets, job.working_dtype(), job.index_dtype, device)
            expand_links(fields, device)
        return fields, list(map(job.copy, labels))
