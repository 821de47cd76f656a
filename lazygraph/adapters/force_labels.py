"""Forces and stresses, under lazygraph's names or under those of GAP's, NEP's and DeePMD's files."""

import re
import warnings

import torch
from torch import Tensor

from lazygraph.labels import OTHER_NAMES
from lazygraph.structures import Structures
from lazygraph.structures.cells import volumes

__all__: list[str] = []

# What else may hold each label: its table, a part of its name, and the shapes of its rows.
_LOOKALIKES: dict[str, tuple[str, re.Pattern[str], list[tuple[int, ...]]]] = {
    "energy": ("properties", re.compile("^(?!config_).*energy", re.IGNORECASE), [()]),
    "forces": ("atom_properties", re.compile("force", re.IGNORECASE), [(3,)]),
    "stress": ("properties", re.compile("stress|virial", re.IGNORECASE), [(3, 3), (9,), (6,)]),
}


def find_label(structures: Structures, kind: str) -> Tensor | None:
    """Return "forces" in eV/Å or "stress" in eV/Å³, tension positive. Other names fill its gaps."""
    labels = getattr(structures, _LOOKALIKES[kind][0])
    usual = labels.get(kind)
    for name in filter(labels.__contains__, OTHER_NAMES[kind]):
        other = _as_stress(labels[name], structures.cell) if kind == "stress" else _as_forces(labels[name])
        if usual is None:
            usual = other
        elif other is not None and other.shape == usual.shape:
            usual = torch.where(usual.isnan(), other, usual)
    return usual


def warn_of_lookalikes(structures: Structures, kind: str, remedy: str) -> None:
    """Say that a batch goes without a label that it seems to have under another name."""
    table, pattern, shapes = _LOOKALIKES[kind]
    labels = getattr(structures, table).items()
    if names := [name for name, values in labels if pattern.search(name) and values.shape[1:] in shapes]:
        warnings.warn(f"The batch gets no {kind}, though the structures have {names}. {remedy}", stacklevel=2)


def _as_forces(force: Tensor) -> Tensor | None:
    return force if force.shape[1:] == (3,) else None


def _as_stress(virial: Tensor, cell: Tensor) -> Tensor | None:
    """A virial, in eV, is minus the stress times the volume. Programs differ on the order of six numbers."""
    if virial.shape[1:] not in ((3, 3), (9,)):
        return None
    volume = volumes(cell.detach()).view(-1, 1, 1)
    return torch.where(volume > 0, -virial.reshape(-1, 3, 3) / volume, torch.nan)
