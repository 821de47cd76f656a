"""Puts into words why the native code refused a structure."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from lazygraph.engine.job import Job
from lazygraph.engine.limits import Limits
from lazygraph.engine.oversize import explain_capacity, explain_size
from lazygraph.errors import GraphTooLargeError, LazygraphError, StructureError
from lazygraph.structures import Structures

# As in csrc/geometry/batch.hpp.
MAX_NEIGHBORS = 100_000
MAX_COINCIDENT = 10_000
MAX_COORDINATE = 1e12
MAX_FACES = 4000  # as in csrc/geometry/voronoi.hpp


class Fault(IntEnum):
    """Mirrors `Fault` in csrc/geometry/batch.hpp."""

    NONE = 0
    BAD_PTR = 1
    NOT_FINITE = 2
    HUGE_COORDINATE = 3
    DEPENDENT_VECTORS = 4
    SHIFT_OVERFLOW = 5
    TOO_MANY_NEIGHBORS = 6
    TOO_MANY_BYTES = 7
    OVER_CAPACITY = 8
    COINCIDENT_ATOMS = 9
    OPEN_AXIS = 10


class Verdict(NamedTuple):
    """Mirrors `Verdict` in csrc/geometry/outputs.hpp."""

    fault: int
    structure: int
    edges: int
    triplets: int


class RefusedError(Exception):
    """An engine knows only tensors, so it leaves the words to `explain`."""

    def __init__(self, verdict: Verdict, limits: Limits) -> None:
        self.verdict, self.limits = verdict, limits


def explain(verdict: Verdict, limits: Limits, structures: Structures, job: Job) -> LazygraphError:
    error = _describe(verdict, limits, structures, job)
    error.index = verdict.structure
    return error


def _describe(verdict: Verdict, limits: Limits, structures: Structures, job: Job) -> LazygraphError:
    fault, index, edges, triplets = verdict
    if fault == Fault.OVER_CAPACITY and limits.admit(edges, triplets):
        return explain_capacity(structures, index, edges, triplets, job)
    if fault in (Fault.TOO_MANY_BYTES, Fault.OVER_CAPACITY):
        return explain_size(structures, index, edges, triplets, limits)
    name = f"Structure {structures.ids[index]!r}"
    begin, end = structures.ptr[index : index + 2].tolist()
    if fault == Fault.BAD_PTR:
        return StructureError(
            f"{name}: ptr gives it the atoms {begin}:{end} of {len(structures.numbers)}. "
            "ptr must rise from 0 to the number of atoms."
        )
    positions = structures.positions[begin:end].numpy(force=True)
    cell = structures.cell[index].numpy(force=True)
    pbc = structures.pbc[index].bool().numpy(force=True)
    periodic = cell[pbc]
    if fault == Fault.NOT_FINITE and np.isfinite(positions).all() and np.isfinite(cell).all():
        return StructureError(
            f"{name} had a number that is not finite, and has changed since. Build it again."
        )
    if fault == Fault.NOT_FINITE:
        return StructureError(
            f"{name}: {_worst_row(positions, cell)}, which is not finite. Fix or remove it."
        )
    if fault == Fault.HUGE_COORDINATE:
        row = _worst_row(positions, cell * pbc[:, None])
        return StructureError(f"{name}: {row}, past the limit of {MAX_COORDINATE:g} Å. Check the unit.")
    if fault == Fault.DEPENDENT_VECTORS:
        return StructureError(
            f"{name}: its periodic cell vectors {periodic.tolist()} are zero or linearly dependent. "
            "Give it a cell, or set pbc to False on the axes that do not repeat."
        )
    if fault == Fault.OPEN_AXIS:
        return StructureError(
            f"{name} has pbc={pbc.tolist()}, but Voronoi needs three periodic axes, or its outer cells would "
            "have no end. Put it in a periodic cell with vacuum, or use Radius or Nearest."
        )
    lengths = ", ".join(f"{length:.4g}" for length in np.linalg.norm(periodic, axis=1))
    shape = f"{len(positions):,} atoms spanning {np.ptp(positions, axis=0).max():.4g} Å"
    shape += f", with periodic vectors of {lengths} Å" if lengths else ""
    if fault == Fault.SHIFT_OVERFLOW:
        return StructureError(
            f"{name} ({shape}): its shifts would not fit in 32 bits. "
            "Wrap the atoms into the cell, reduce the cell, and check that both are in Å."
        )
    if job.plan.is_voronoi and fault == Fault.COINCIDENT_ATOMS:
        return StructureError(
            f"{name} ({shape}): two atoms, or their images, are in one place, so no Voronoi face lies "
            "between them. Remove one of them, and check that all lengths are in Å."
        )
    if job.plan.is_voronoi:
        return GraphTooLargeError(
            f"{name} ({shape}): an atom's Voronoi cell needs more than {MAX_FACES:,} faces. "
            "Check for a lone atom in a wide void, or use Radius or Nearest."
        )
    if fault == Fault.COINCIDENT_ATOMS:
        return GraphTooLargeError(
            f"{name} ({shape}): more than {MAX_COINCIDENT:,} atoms lie within {job.plan.min_distance:g} Å of "
            "one. Check that the positions are filled in, and are in Å."
        )
    reach = f"tied with the {job.plan.k} nearest" if job.plan.k else f"within {job.plan.cutoff:g} Å"
    return GraphTooLargeError(
        f"{name} ({shape}): an atom has more than {MAX_NEIGHBORS:,} neighbors {reach}. "
        f"Check that all lengths are in Å, or lower the {'tie_tolerance' if job.plan.k else 'cutoff'}."
    )


def _worst_row(positions: np.ndarray, cell: np.ndarray) -> str:
    rows = np.concatenate([cell, positions])
    row = int(np.abs(rows).max(axis=1).argmax())  # NaN counts as the largest
    return (f"cell vector {'abc'[row]} is" if row < 3 else f"atom {row - 3} is at") + f" {rows[row].tolist()}"
