"""`Collate`: structures in, the batch that CGCNN's model takes out."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import threshold

from lazygraph.adapters.base import BuilderCollate, pinnable, read_structures, read_target
from lazygraph.builder import GraphBuilder
from lazygraph.errors import check_length
from lazygraph.features import ElementTable
from lazygraph.features.radial import LARGEST_EXPONENT
from lazygraph.graph import Graph
from lazygraph.graph.edges import tally
from lazygraph.rules import Nearest
from lazygraph.structures.elements import SYMBOLS

__all__ = ["Collate"]

# In Å: how far beyond its radius CGCNN puts the neighbors that it pads with.
_BEYOND = 1.0
# So many atoms' Gaussians take 0.5 MB in float64, which a CPU's cache holds.
_ROWS_IN_CACHE = 128
_LOG2_E = math.log2(math.e)


class Collate(BuilderCollate):
    """Builds what CGCNN's `CIFData` and `collate_pool` give: `(inputs, targets, ids)`.

    Call it on anything that a `GraphBuilder` takes. It is picklable. `inputs` are the model's arguments: the
    atoms' features (N, 92), their neighbors' expanded distances (N, 12, 41) and ids (N, 12), and a list with
    the atom ids of each structure. `targets` is (B, 1), or (B, K) for a property of K numbers.

    Args:
        max_num_nbr, radius: each atom gets this many neighbors, the nearest within `radius` Å. Where there
            are fewer, the first atom of its structure fills the rest, at 1 Å beyond `radius`.
        dmin, step: the first centre of the Gaussians, and their spacing and width, in Å.
        atom_init: an `atom_init.json`. None is the table that CGCNN was published with.
        target: the property to learn. None is "target", or the only property, or else NaN.
        device, threads, max_bytes: as for `GraphBuilder`.
    """

    def __init__(
        self,
        *,
        max_num_nbr: int = 12,
        radius: float = 8.0,
        dmin: float = 0.0,
        step: float = 0.2,
        atom_init: str | os.PathLike[str] | None = None,
        target: str | None = None,
        device: torch.device | str | int | None = None,
        threads: int | None = None,
        max_bytes: float | None = None,
    ) -> None:
        check_length("radius", radius)
        check_length("step", step)
        check_length("radius - dmin", radius - dmin)
        self._width, self._radius, self._target = max_num_nbr, radius, target
        self._centres, self._step = torch.from_numpy(np.arange(dmin, radius + step, step)).double(), step
        self.builder = GraphBuilder(
            Nearest(max_num_nbr, cutoff=radius, ties="cut", symmetric=False),
            atom_features={"rows": ElementTable.cgcnn() if atom_init is None else _read_table(atom_init)},
            device=device,
            dtype=torch.float64,
            threads=threads,
            max_bytes=max_bytes,
        )

    def __repr__(self) -> str:
        return f"Collate(max_num_nbr={self._width}, radius={self._radius}, device={self.device})"

    def __call__(self, items: Any) -> tuple[tuple[Tensor, Tensor, Tensor, list[Tensor]], Tensor, list[str]]:
        structures = read_structures(items, range(len(SYMBOLS)), "CGCNN")
        targets = read_target(structures, self._target)
        if targets.dim() == 1:
            targets = targets.unsqueeze(1)
        graph = self._build(structures, {"target": targets}, {})
        neighbors, distances = self._padded_neighbors(graph)
        atoms = torch.arange(len(graph.numbers), device=graph.device).split(structures.num_atoms.tolist())
        inputs = graph.atom_features["rows"].float(), self._expand(distances), neighbors, list(atoms)
        return pinnable((inputs, graph.properties["target"].float(), list(structures.ids)), graph.device)

    def _expand(self, distances: Tensor) -> Tensor:
        """Return the Gaussians, with exponents in float64 as in CGCNN. Float32 would be off by 2e-6."""
        centres = self._centres.to(distances.device)
        shape = *distances.shape, len(centres)
        if distances.is_cpu:  # NumPy asks for huge pages, which spares most of the page faults.
            expanded, rows = torch.from_numpy(np.empty(shape, np.float32)), _ROWS_IN_CACHE
        else:
            expanded, rows = distances.new_empty(shape, dtype=torch.float32), len(distances)
        for part, out in zip(distances.split(rows), expanded.split(rows), strict=True):
            out.copy_((part.unsqueeze(2) - centres).square_().mul_(-_LOG2_E / self._step**2))
            threshold(out, -LARGEST_EXPONENT * _LOG2_E, -math.inf, inplace=True).exp2_()
        return expanded

    def _padded_neighbors(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Return the (N, max_num_nbr) ids and distances, nearest first."""
        # No atom has more edges than slots, so sorting each row beats `neighbor_table`'s sort of all edges.
        centres, others = graph.edge_index
        degrees = tally(centres, len(graph.numbers))
        is_real = torch.arange(self._width, device=graph.device) < degrees.unsqueeze(1)
        first_atoms = graph.ptr[graph.batch]
        neighbors = first_atoms.unsqueeze(1).repeat(1, self._width).masked_scatter_(is_real, others)
        distances = graph.distances.new_full(is_real.shape, self._radius + _BEYOND)
        distances, order = distances.masked_scatter_(is_real, graph.distances).sort(dim=1, stable=True)
        return neighbors.gather(1, order), distances


def _read_table(path: str | os.PathLike[str]) -> ElementTable:
    try:
        return ElementTable({int(number): row for number, row in json.loads(Path(path).read_bytes()).items()})
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"atom_init is {path}, which must map atomic numbers to lists of one length, in JSON: {error}"
        ) from error
