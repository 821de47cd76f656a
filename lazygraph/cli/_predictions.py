"""The files that `lazygraph predict` writes."""

import csv
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from lazygraph.alignn.runs.prediction import Prediction
from lazygraph.common.printable import printable
from lazygraph.structures import Structures

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_table(path: Path | None, ids: Sequence[str], outputs: Tensor, is_classifier: bool) -> None:
    """Write a CSV with a row for each structure, or print it."""
    columns = _columns(outputs, is_classifier)
    with path.open("w", newline="", encoding="utf-8") if path else nullcontext(sys.stdout) as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(["id", *columns])
        writer.writerows(zip(map(_as_text, ids), *map(_digits, columns.values()), strict=True))


def write_frames(path: Path, structures: Structures, prediction: Prediction, is_per_atom: bool) -> None:
    """Write extended XYZ, with the energy of each whole cell, the forces and the stress in ASE's units."""
    import ase.io

    energies = prediction.outputs[:, 0].double() * (structures.num_atoms if is_per_atom else 1)
    stresses = {} if prediction.stresses is None else {"stress": prediction.stresses}
    frames = structures.replace(
        ids=[printable(name).replace("\n", " ") for name in structures.ids],
        properties={"energy": energies} | stresses,
        atom_properties={"forces": prediction.forces},
    ).to_ase()
    for atoms in frames:
        if atoms.cell.rank < 3:  # Its stress is that of the box in which the model saw it.
            atoms.calc.results.pop("stress", None)
    ase.io.write(path, frames, format="extxyz")


def _columns(outputs: Tensor, is_classifier: bool) -> dict[str, Tensor]:
    if is_classifier:
        return {"prediction": outputs.argmax(1), "probability": outputs.amax(1).exp()}
    if outputs.shape[1] == 1:
        return {"prediction": outputs[:, 0]}
    return {f"prediction_{number}": column for number, column in enumerate(outputs.T)}


def _digits(values: Tensor) -> Iterator[str]:
    """The fewest digits that give each value back in its own precision."""
    return map(str, (values.float() if values.dtype == torch.bfloat16 else values).numpy())


def _as_text(name: str) -> str:
    return printable(f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name)
