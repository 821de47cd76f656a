"""The last check before native code reads tensors by their addresses."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from lazygraph.engine.plan import Plan
from lazygraph.errors import GraphTooLargeError, StructureError
from lazygraph.structures import GEOMETRY, Structures
from lazygraph.structures.core import as_field
from lazygraph.structures.elements import refuse_mixed

# The native code numbers atoms and structures in int32, with room for a few past the end.
MAX_ATOMS = 2**31 - 1024
_DTYPES = torch.int64, torch.float64, torch.float64, torch.bool, torch.int64


def search_inputs(geometry: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Return numbers, positions, cell, pbc and ptr as the search assumes them, on the CPU or on `device`.

    The constructor of `Structures` checks shapes and dtypes too, but attributes can be assigned afterwards.
    """
    num_atoms, num_structures = geometry[0].shape[0], geometry[4].shape[0] - 1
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
            tensor = plain(as_field(name, tensor.detach(), dtype, shape))
        inputs.append(tensor if tensor.is_cpu else tensor.to(device))
    return inputs


def check_elements(structures: Structures, plan: Plan) -> None:
    """Refuse a mixed site under pair cutoffs, where the search would take it for its main element."""
    if plan.pairs:
        refuse_mixed(structures, "Radius with pairs", "use one cutoff for all pairs")


def geometry_of(structures: Structures) -> list[Tensor]:
    return [structures.numbers, structures.positions, structures.cell, structures.pbc, structures.ptr]


def addresses_of(inputs: list[Tensor]) -> tuple[int, ...]:
    numbers, positions, cell, pbc, ptr = inputs
    return numbers.data_ptr(), positions.data_ptr(), cell.data_ptr(), pbc.data_ptr(), ptr.data_ptr()


def requires_gradients(structures: Structures) -> bool:
    """Safe to ask before `search_inputs` has found that the fields are tensors."""
    positions, cell = structures.positions, structures.cell
    return (
        isinstance(positions, Tensor)
        and isinstance(cell, Tensor)
        and (positions.requires_grad or cell.requires_grad)
    )


def has_derivatives(tensor: Tensor) -> bool:
    """Whether a copy must be torch's, as one of the bytes alone would lose a gradient or a tangent."""
    may_have_tangent = forward_ad._current_level >= 0  # which is much faster to ask
    return tensor.requires_grad or (may_have_tangent and forward_ad.unpack_dual(tensor).tangent is not None)


def plain(tensor: Tensor) -> Tensor:
    """Return a tensor whose memory holds its values, in order."""
    return tensor.resolve_conj().resolve_neg().contiguous()
