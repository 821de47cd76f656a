"""The search in C++. It also serves devices that the CUDA kernels cannot run on."""

from enum import IntEnum

import torch
from torch import Tensor

from lazygraph import _cpu
from lazygraph.engine.inputs import Addresses, has_derivatives, search_inputs
from lazygraph.engine.job import CPU, Job
from lazygraph.engine.limits import Limits, counting_limits, output_limits
from lazygraph.engine.oversize import explain_size
from lazygraph.engine.refusals import Fault, explain_fault
from lazygraph.graph import Graph
from lazygraph.structures import Structures


class Stage(IntEnum):
    """How far the native call goes. Mirrors `Stage` in csrc/cpu/module.cpp."""

    COUNTS = 0
    LINKS = 1
    TRIPLETS = 2


class CpuEngine:
    """With `triton`, only edges and links are moved to the device, and the triplets are written there."""

    # Enough to fill many threads, and some tens of MB of edges.
    atoms_counted_at_once = 2**14

    def __init__(self, simd: str, *, triton: bool = False) -> None:
        self.simd = simd
        self.triton = triton

    def build(self, structures: Structures, job: Job) -> Graph:
        stage = Stage.LINKS if self.triton or not job.plan.has_line_graph else Stage.TRIPLETS
        fields = self._run(structures, job, output_limits(job), stage)
        num_triplets = int(fields["num_triplets"].sum()) if "links" in fields else None
        if job.device != CPU:
            fields = {name: tensor.to(job.device) for name, tensor in fields.items()}
        if num_triplets is not None:
            from lazygraph.engine.triplets import expand_links

            expand_links(fields, num_triplets)
        if has_derivatives(structures.positions) or has_derivatives(structures.cell):
            fields.update(positions=job.copy(structures.positions), cell=job.copy(structures.cell))
        return Graph(
            **fields,
            ids=structures.ids,
            properties={name: job.copy(values) for name, values in structures.properties.items()},
            atom_properties={name: job.copy(values) for name, values in structures.atom_properties.items()},
        )

    def count(self, structures: Structures, job: Job) -> Tensor:
        fields = self._run(structures, job, counting_limits(job), Stage.COUNTS)
        return torch.stack([fields["num_atoms"], fields["num_edges"], fields["num_triplets"]])

    def _run(self, structures: Structures, job: Job, limits: Limits, stage: Stage) -> dict[str, Tensor]:
        numbers, positions, cell, pbc, ptr = search_inputs(structures, CPU)
        addresses = Addresses(
            positions.data_ptr(),
            cell.data_ptr(),
            pbc.data_ptr(),
            ptr.data_ptr(),
            cell.shape[0],
            numbers.shape[0],
        )
        float64, int64 = job.dtype is torch.float64, job.index_dtype is torch.int64
        result = _cpu.build(
            addresses, numbers.data_ptr(), job.plan, limits, stage, float64, int64, self.simd, job.threads
        )
        if isinstance(result, dict):
            return dict(zip(result, map(torch.from_dlpack, result.values()), strict=True))
        fault, structure, edges, triplets = result
        if fault == Fault.TOO_MANY_BYTES:
            raise explain_size(structures, structure, edges, triplets, limits)
        raise explain_fault(fault, structures, structure, job)
