"""A graph's atomic numbers as the host has them, so that checking its elements need not wait for the GPU."""

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

# For each `numbers` on a device: its count of edits, and a copy from then.
_copies = WeakIdKeyDictionary()


def remember_on_host(numbers: Tensor, original: Tensor) -> None:
    if original.is_cpu and not numbers.is_cpu:
        _copies[numbers] = _edits(numbers), original.clone()


def on_host(numbers: Tensor) -> Tensor:
    edits, copy = _copies.get(numbers, (None, None))
    return copy if edits == _edits(numbers) else numbers.cpu()


def _edits(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
