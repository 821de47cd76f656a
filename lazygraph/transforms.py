"""Augmentation that runs before the search, so the graph follows the moved atoms.

A transform is any callable `Structures -> Structures`. These draw anew for each structure, on the CPU, so a
seed gives the same numbers on every device.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lazygraph.common.processes import find_rank
from lazygraph.errors import StructureError, check_length
from lazygraph.graph.geometry import times_matrix
from lazygraph.labels import CARTESIAN, VOIGT, VOIGT_COLUMNS, VOIGT_ROWS, as_tensor
from lazygraph.structures import Structures

__all__ = ["Rattle", "Rotate", "Strain", "generator_for"]

_CARTESIAN_SHAPES = ((3,), (3, 3), (6,), (9,))


def generator_for(structures: Structures) -> torch.Generator:
    """Return a CPU generator for one batch, seeded from torch's and from the rank."""
    entropy = [int(torch.randint(2**62, (), device="cpu")), find_rank(None, None)[0]]
    if get_worker_info() is not None:
        # A spawned worker has no process group to ask, but no other rank has its structures.
        entropy.append(zlib.crc32(structures.ids.data.tobytes()))
    seed = np.random.SeedSequence(entropy).generate_state(1, np.uint64)
    return torch.Generator("cpu").manual_seed(int(seed[0]))


@dataclass(frozen=True)
class Rattle:
    """Adds Gaussian noise of `std` Å to each coordinate. Labels stay as they are."""

    std: float

    def __post_init__(self) -> None:
        check_length("std", self.std, allow_zero=True)

    def __call__(self, structures: Structures) -> Structures:
        noise = _empty(*structures.positions.shape).normal_(generator=generator_for(structures))
        return structures.replace(positions=structures.positions + self.std * noise.to(structures.device))


@dataclass(frozen=True)
class Strain:
    """Deforms cell and positions by a symmetric strain, its six parts uniform in ±`limit`. Labels stay."""

    limit: float

    def __post_init__(self) -> None:
        if not 0 <= self.limit < 1 / 3:
            raise ValueError(
                f"limit is {self.limit!r}, but must be from 0 to below 1/3, where a cell can collapse. "
                "Pass 0.02 for 2%."
            )

    def __call__(self, structures: Structures) -> Structures:
        parts = _empty(len(structures), 6).uniform_(-1, 1, generator=generator_for(structures))
        deformation = torch.eye(3, device="cpu") + self.limit * parts[:, VOIGT]
        return _deform(structures, deformation.to(structures.device))


@dataclass(frozen=True)
class Rotate:
    """Turns each structure about the origin, uniformly at random, with its forces, stresses and the like.

    A float property whose rows have the shape of a vector or a tensor, but whose name is not a usual one,
    must be in `turn` or in `keep`.

    Args:
        turn: more properties that are Cartesian: rows of (3,), (3, 3), (9,), or (6,) in Voigt's order for
            a stress.
        keep: properties to leave alone.
    """

    turn: Collection[str] = ()
    keep: Collection[str] = ()

    def __post_init__(self) -> None:
        if isinstance(self.turn, str) or isinstance(self.keep, str) or set(self.turn) & set(self.keep):
            raise ValueError(f"{self} must have lists of names in turn and keep, and no name in both.")

    def __call__(self, structures: Structures) -> Structures:
        rotations = _random_rotations(len(structures), generator_for(structures)).to(structures.device)
        return _deform(structures, rotations).replace(
            properties=self._rotate_properties(structures.properties, rotations),
            atom_properties=self._rotate_properties(
                structures.atom_properties, _for_atoms(rotations, structures)
            ),
        )

    def _rotate_properties(self, properties: dict[str, Tensor], rotations: Tensor) -> dict[str, Tensor]:
        return {
            name: _rotate(values, rotations) if self._is_cartesian(name, values) else values
            for name, values in properties.items()
        }

    def _is_cartesian(self, name: str, values: Tensor) -> bool:
        """Whether the property turns with its structure. Raise if that cannot be told."""
        shape = tuple(values.shape[1:])
        has_cartesian_shape = shape in _CARTESIAN_SHAPES
        if name in self.keep:
            return False
        if name in self.turn or name in CARTESIAN:
            if not has_cartesian_shape and (name in self.turn or shape not in ((), (1,))):
                raise StructureError(
                    f"Property {name!r} has rows of shape {shape}, but Rotate turns only "
                    f"{_CARTESIAN_SHAPES}. Reshape it, or pass keep=[{name!r}]."
                )
            return has_cartesian_shape
        if has_cartesian_shape and values.is_floating_point():
            raise StructureError(
                f"Property {name!r} has rows of shape {shape}, so it may be a vector or a tensor. "
                f"Pass Rotate(turn=[{name!r}]) if it is Cartesian, or else Rotate(keep=[{name!r}])."
            )
        return False


def _empty(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float64, device="cpu")


def _for_atoms(matrices: Tensor, structures: Structures) -> Tensor:
    """Return (N, 3, 3): each structure's matrix, once for each of its atoms."""
    return matrices.repeat_interleave(structures.num_atoms, dim=0, output_size=len(structures.numbers))


def _deform(structures: Structures, matrices: Tensor) -> Structures:
    """Multiply positions and cell by the (B, 3, 3) matrices, from the right."""
    return structures.replace(
        positions=times_matrix(structures.positions, _for_atoms(matrices, structures)),
        cell=times_matrix(structures.cell, matrices.unsqueeze(1)),
    )


def _random_rotations(count: int, generator: torch.Generator) -> Tensor:
    """Return (count, 3, 3). Two Gaussian vectors have no preferred direction, so neither has their frame."""
    first, other = _empty(2, count, 3).normal_(generator=generator)
    second = torch.linalg.cross(first, other)
    frames = torch.stack([first, second, torch.linalg.cross(first, second)], dim=1)
    return torch.nn.functional.normalize(frames, dim=2)


def _rotate(values: Tensor, rotations: Tensor) -> Tensor:
    """Return `v @ R` for vectors, and `R.T @ t @ R` for tensors."""
    if values.shape[1:] == (3,):
        turned = times_matrix(values, rotations)
    else:
        is_voigt = values.shape[1:] == (6,)
        half_turned = times_matrix(as_tensor(values, row_axes=1), rotations.unsqueeze(1)).mT
        turned = times_matrix(half_turned, rotations.unsqueeze(1)).mT
        turned = turned[:, VOIGT_ROWS, VOIGT_COLUMNS] if is_voigt else turned.reshape(values.shape)
    return turned.to(values.dtype) if values.is_floating_point() else turned
