"""The search in CUDA and the line graph in Triton: one upload and one wait, on torch's current stream."""

import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from lazygraph.engine.devices import allocate, current_device
from lazygraph.engine.inputs import Addresses, search_inputs
from lazygraph.engine.job import Job
from lazygraph.engine.limits import Limits, output_limits
from lazygraph.engine.oversize import explain_size
from lazygraph.engine.parcel import Parcel
from lazygraph.engine.refusals import Fault, explain_fault
from lazygraph.graph import Graph
from lazygraph.structures import GEOMETRY, Structures

# Counting on the device stores no edge.
_NO_LIMITS = Limits(math.inf, math.inf, 1, 1)


class _Search(NamedTuple):
    """A search that has been queued. The native `request` holds addresses within `memory`."""

    request: object
    memory: Tensor
    counts: Tensor
    pinned_address: int


class CudaEngine:
    """`native` is `lazygraph._cuda`, or the same sources compiled for the host, which take CPU tensors."""

    # Enough to fill a GPU, in some 200 MB.
    atoms_counted_at_once = 2**20

    def __init__(self, native: ModuleType) -> None:
        self.native = native
        self._idle_pinned: list[Tensor] = []

    def build(self, structures: Structures, job: Job) -> Graph:
        limits, device = output_limits(job), job.device
        numbers, *inputs = search_inputs(structures, device)
        carried = [
            numbers,
            structures.positions,
            structures.cell,
            *inputs[2:],
            *structures.properties.values(),
            *structures.atom_properties.values(),
        ]
        with current_device(device), Parcel(self.native, job, inputs, carried, self._idle_pinned) as parcel:
            search = self._start(inputs, parcel, job, limits)

            # All that needs no count is done while the device counts.
            copies = iter(parcel.unpack())
            fields = dict(zip(GEOMETRY, copies, strict=False))
            properties = dict(zip(structures.properties, copies, strict=False))
            atom_properties = dict(zip(structures.atom_properties, copies, strict=True))
            fields["batch"] = allocate(numbers.shape, job.index_dtype, device)
            fields["num_atoms"], fields["num_edges"], fields["num_triplets"] = search.counts.unbind()

            num_edges, num_triplets = self._wait(search, structures, job, limits)
            self._fill(search, fields, num_edges, job)
            if "links" in fields:
                from lazygraph.engine.triplets import expand_links

                expand_links(fields, num_triplets)
        return Graph(**fields, ids=structures.ids, properties=properties, atom_properties=atom_properties)

    def count(self, structures: Structures, job: Job) -> Tensor:
        _, *inputs = search_inputs(structures, job.device)
        with current_device(job.device), Parcel(self.native, job, inputs, [], self._idle_pinned) as parcel:
            search = self._start(inputs, parcel, job, _NO_LIMITS)
            self._wait(search, structures, job, _NO_LIMITS)
        return search.counts

    def _start(self, inputs: list[Tensor], parcel: Parcel, job: Job, limits: Limits) -> _Search:
        positions, cell, _, ptr = inputs
        num_atoms, num_structures = positions.shape[0], cell.shape[0]
        workspace_bytes = self.native.workspace_bytes(num_structures, num_atoms)
        memory = allocate((workspace_bytes + parcel.size,), torch.uint8, job.device)
        workspace = memory.data_ptr()
        addresses = Addresses._make([*parcel.send(workspace + workspace_bytes), num_structures, num_atoms])
        counts = allocate((3, num_structures), torch.int64, job.device)
        request = self.native.make_request(addresses, job.plan, workspace, counts.data_ptr(), parcel.queue)
        max_edges = min(limits.max_edges, limits.max_bytes / limits.edge_bytes)
        self.native.start_count(request, ptr.data_ptr() if ptr.is_cpu else 0, max_edges)
        return _Search(request, memory, counts, parcel.pinned_address)

    def _wait(self, search: _Search, structures: Structures, job: Job, limits: Limits) -> tuple[int, int]:
        """Return the numbers of edges and triplets, or raise why there are none."""
        fault, structure, num_edges, num_triplets = self.native.finish_count(
            search.request, search.pinned_address
        )
        if fault:
            if fault == Fault.TOO_MANY_BYTES:
                raise explain_size(structures, structure, num_edges, 0, limits)
            raise explain_fault(fault, structures, structure, job)
        if not limits.admit(num_edges, num_triplets):
            sizes = list(map(limits.bytes, *search.counts[1:].tolist()))
            raise explain_size(structures, sizes.index(max(sizes)), num_edges, num_triplets, limits)
        return num_edges, num_triplets

    def _fill(self, search: _Search, fields: dict[str, Tensor], num_edges: int, job: Job) -> None:
        real, index, device = job.working_dtype, job.index_dtype, job.device
        fields["edge_index"] = allocate((2, num_edges), index, device)
        fields["shifts"] = allocate((num_edges, 3), torch.int32, device)
        fields["vectors"] = allocate((num_edges, 3), real, device)
        fields["distances"] = allocate((num_edges,), real, device)
        if job.plan.repeats:
            fields["_added"] = allocate((num_edges,), torch.bool, device)
        if job.plan.has_line_graph:
            fields["links"] = allocate((self.native.link_words(num_edges),), torch.int64, device)
        self.native.fill(search.request, fields, num_edges, real is torch.float64, index is torch.int64)
