"""Many small tensors in one upload. Each call into torch costs more than moving a typical batch does."""

from __future__ import annotations

from types import ModuleType

import torch
from torch import Tensor

from lazygraph.engine.devices import allocate, current_queue
from lazygraph.engine.inputs import has_derivatives, plain
from lazygraph.engine.job import Job

# The copying kernel moves 16 bytes at a time.
_ALIGNMENT = 16
# Enough for a typical batch, and for the totals that come back even where nothing is sent.
_SMALLEST_PINNED_BYTES = 2**17


class Parcel:
    """Takes to the device the `inputs` that a search reads in place, and the `carried` that a graph copies.

    Torch does not know that the device uses the pinned memory. So a `with` block must wait for the stream
    before it ends, which is done for it if it raises. The memory then joins `idle`, for the next parcel.
    """

    def __init__(
        self, native: ModuleType, job: Job, inputs: list[Tensor], carried: list[Tensor], idle: list[Tensor]
    ) -> None:
        self._native, self._job, self._idle = native, job, idle
        self.queue = current_queue(job.device)
        self.size = 0
        self._address = 0
        self._offsets: dict[int, int] = {}  # by the identity of a tensor that travels
        self._pieces: list[tuple[int, int, int]] = []
        self._inputs = [self._pack(tensor) for tensor in inputs]
        self._carried = [self._carry(tensor) for tensor in carried]

    def __enter__(self) -> Parcel:
        try:
            pinned = self._idle.pop()
        except IndexError:
            pinned = None
        if pinned is None or pinned.nbytes < self.size:
            size = max(_SMALLEST_PINNED_BYTES, 1 << self.size.bit_length())
            is_gpu = self._job.device.type == "cuda"
            pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
        self._pinned, self.pinned_address = pinned, pinned.data_ptr()
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        if error is not None:
            self._native.wait(self.queue)
        self._idle.append(self._pinned)

    def send(self, address: int) -> list[int]:
        """Queue the copy to `size` bytes at `address` on the device. Return the inputs' addresses there."""
        self._address = address
        if self.size > 0:
            self._native.upload(self._pieces, self.pinned_address, address, self.size, self.queue)
        return [self._address_of(tensor) for tensor in self._inputs]

    def unpack(self) -> list[Tensor]:
        """Return a copy of each carried tensor on the device, in its dtype in the graph."""
        device, copies, results = self._job.device, [], []
        for tensor, dtype in self._carried:
            if dtype is None:
                results.append(self._job.copy(tensor))
                continue
            result = allocate(tensor.shape, dtype, device)
            results.append(result)
            copies.append(
                (self._address_of(tensor), result.data_ptr(), tensor.nbytes, tensor.dtype is not dtype)
            )
        self._native.copy_on_device(copies, self.queue)
        return results

    def _carry(self, tensor: Tensor) -> tuple[Tensor, torch.dtype | None]:
        """Return what to copy, and the dtype that the kernel writes. None leaves the copy to torch."""
        if has_derivatives(tensor) or not (tensor.is_cpu or tensor.device == self._job.device):
            return tensor, None
        given, wanted = tensor.dtype, self._job.dtype_of(tensor)
        # The kernel converts only float64 to float32.
        if given is not wanted and not (given is torch.float64 and wanted is torch.float32):
            tensor = tensor.to(wanted)
        # A tensor that is packed already is plain.
        return (tensor if id(tensor) in self._offsets else self._pack(plain(tensor))), wanted

    def _pack(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            size = tensor.nbytes
            self._offsets[id(tensor)] = self.size
            self._pieces.append((tensor.data_ptr(), size, self.size))
            self.size += -(-size // _ALIGNMENT) * _ALIGNMENT
        return tensor

    def _address_of(self, tensor: Tensor) -> int:
        offset = self._offsets.get(id(tensor))
        return tensor.data_ptr() if offset is None else self._address + offset
