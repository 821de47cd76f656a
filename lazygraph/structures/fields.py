"""Conversion and checks of the arrays that a user hands to `Structures`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazygraph.errors import StructureError


def as_tensor(name: str, values: Any) -> Tensor:
    """Return `values` as a tensor, with Python floats kept in float64."""
    if isinstance(values, Tensor):
        return values
    try:
        array = np.asarray(values)
        # Torch takes neither read-only memory, negative strides nor a foreign byte order.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W", "A"]))
    except (TypeError, ValueError) as error:
        raise StructureError(f"{name} must be a rectangular array of numbers: {error}") from error


def as_field(name: str, values: Any, dtype: torch.dtype, shape: tuple[int | None, ...]) -> Tensor:
    """Return `values` in `dtype`, checked against `shape`, where None admits any length."""
    tensor = as_tensor(name, values)
    if tensor.numel() == 0 and shape[0] == 0:
        tensor = tensor.reshape([size or 0 for size in shape])
    fits = tensor.dim() == len(shape) and all(
        wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
    )
    if not fits:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise StructureError(f"{name} has shape {tuple(tensor.shape)}, but must have shape ({wanted}).")
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex():
        raise StructureError(f"{name} is complex. Pass real numbers.")
    converted = tensor.to(dtype)
    # Comparing waits for a GPU, so it is left to conversions that can lose something.
    can_lose = dtype is torch.bool or (tensor.is_floating_point() and not dtype.is_floating_point)
    if can_lose and not torch.equal(converted.to(tensor.dtype), tensor):
        wanted = "booleans" if dtype == torch.bool else "whole numbers"
        raise StructureError(f"{name} must hold {wanted}, but holds other values.")
    return converted


def as_properties(properties: Mapping[str, Any] | None, rows: int, unit: str) -> dict[str, Tensor]:
    """Return `properties` as tensors that each have a row for every `unit`."""
    tensors = {name: as_tensor(f"Property {name!r}", values) for name, values in (properties or {}).items()}
    for name, tensor in tensors.items():
        if tensor.shape[:1] != (rows,):
            raise StructureError(
                f"Property {name!r} has shape {tuple(tensor.shape)}, "
                f"but needs {rows} rows: one for each {unit}."
            )
    return tensors


def check_ptr(ptr: Tensor, num_atoms: int) -> None:
    offsets = ptr.numpy(force=True)
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != num_atoms or (offsets[1:] < offsets[:-1]).any():
        raise StructureError(
            f"ptr is {offsets}, but must rise from 0 to the number of atoms, {num_atoms}: "
            "structure b owns the atoms ptr[b]:ptr[b + 1]."
        )
