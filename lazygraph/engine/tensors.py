"""The tensors that native code reads and writes by address: their checks, their streams and their memory."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lazygraph.engine.job import FlatRule
from lazygraph.errors import GraphTooLargeError, StructureError
from lazygraph.structures import GEOMETRY, Structures
from lazygraph.structures.core import as_field
from lazygraph.structures.elements import refuse_mixed

# The native code numbers atoms and structures in int32, with room for a few past the end.
MAX_ATOMS = 2**31 - 1024
_DTYPES = torch.int64, torch.float64, torch.float64, torch.bool, torch.int64

# Torch's allocator packs smaller tensors into segments of one size, where they cannot strand much.
_SMALLEST_ROUNDED_BYTES = 2**20
# Four sizes to each doubling: at most a quarter is wasted, and a freed block fits the next batch.
_SIGNIFICANT_BITS = 3

# Options for every Triton kernel. Its default changes in release 3.10, and 3.9 warns whoever relies on it.
ROUNDING = {"enable_fp_fusion": True}
_UNCHANGED = nullcontext()

# What Triton and torch.compile call for each launch. The public way makes a Stream object each time.
_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def search_inputs(geometry: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return numbers, positions, cell, pbc and ptr as the search assumes them, on the CPU or on `device`.

    The constructor of `Structures` checks shapes and dtypes too, but attributes can be assigned afterwards.
    """
    numbers, _, _, _, ptr = geometry
    num_atoms, num_structures = numbers.shape[0], ptr.shape[0] - 1
    if num_atoms > MAX_ATOMS or num_structures > MAX_ATOMS:
        raise GraphTooLargeError(
            f"The batch has {num_atoms:,} atoms, and the limit is {MAX_ATOMS:,}. Split it."
        )
    if num_structures == 0 and num_atoms > 0:
        raise StructureError(f"ptr gives no structure for the {num_atoms:,} atoms. Use Structures.replace.")
    shapes = (num_atoms,), (num_atoms, 3), (num_structures, 3, 3), (num_structures, 3), (num_structures + 1,)
    inputs = []
    for name, tensor, dtype, shape in zip(GEOMETRY, geometry, _DTYPES, shapes, strict=True):
        if not isinstance(tensor, Tensor) or tensor.shape != shape:
            raise StructureError(
                f"{name} must be a tensor of shape {shape}, but is a {type(tensor).__name__} of shape "
                f"{tuple(getattr(tensor, 'shape', ()))}. Change fields with Structures.replace."
            )
        if tensor.dtype is not dtype or tensor.requires_grad or tensor.is_neg() or not tensor.is_contiguous():
            tensor = materialized(as_field(name, tensor.detach(), dtype, shape))
        inputs.append(tensor if tensor.is_cpu else tensor.to(device))
    return inputs


def check_elements(structures: Structures, rule: FlatRule) -> None:
    """Refuse a mixed site under pair cutoffs, where the search would take it for its main element."""
    if rule.pairs:
        refuse_mixed(structures, "Radius with pairs", "use one cutoff for all pairs")


def geometry_of(structures: Structures) -> list[Tensor]:
    """Return numbers, positions, cell, pbc and ptr, unchecked."""
    return [structures.numbers, structures.positions, structures.cell, structures.pbc, structures.ptr]


def addresses_of(inputs: list[Tensor]) -> tuple[int, ...]:
    """Return the addresses of what `search_inputs` returned."""
    numbers, positions, cell, pbc, ptr = inputs
    return numbers.data_ptr(), positions.data_ptr(), cell.data_ptr(), pbc.data_ptr(), ptr.data_ptr()


def requires_gradients(structures: Structures) -> bool:
    """Whether the positions or the cell require gradients. They need not have passed `search_inputs` yet."""
    positions, cell = structures.positions, structures.cell
    return (
        isinstance(positions, Tensor)
        and isinstance(cell, Tensor)
        and (positions.requires_grad or cell.requires_grad)
    )


def has_derivatives(tensor: Tensor) -> bool:
    """Whether the tensor carries a gradient or a tangent, which a copy of its bytes would lose."""
    may_have_tangent = forward_ad._current_level >= 0  # which is much faster to ask
    return tensor.requires_grad or (may_have_tangent and forward_ad.unpack_dual(tensor).tangent is not None)


def materialized(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values, in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()


def current_stream(device: torch.device) -> int:
    """Return the handle of torch's current stream, as the driver knows it."""
    return 0 if device.index is None else _raw_stream(device.index)


def current_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the one that kernels launch on, whichever was current."""
    is_other = device.index is not None and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_other else _UNCHANGED


def allocate(*shape: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return what `torch.empty` does, but ask the allocator for one of a few regular sizes."""
    count = math.prod(shape)
    if count * dtype.itemsize < _SMALLEST_ROUNDED_BYTES:
        return torch.empty(*shape, dtype=dtype, device=device)
    step = 1 << (count.bit_length() - _SIGNIFICANT_BITS)
    rounded = (count + step - 1) // step * step
    return torch.empty(rounded, dtype=dtype, device=device).resize_(*shape)


def allocator(most_bytes: int) -> Callable[..., Tensor]:
    """Return `allocate`, or where no tensor is large enough to be rounded, the faster `torch.empty`."""
    return allocate if most_bytes >= _SMALLEST_ROUNDED_BYTES else torch.empty
