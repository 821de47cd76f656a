"""`LabelOptions`: which of the structures' labels become ALIGNN's targets, and which go on its atoms."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lazygraph.adapters.base import find_label, warn_of_lookalikes
from lazygraph.errors import StructureError
from lazygraph.labels import GPA_PER_EV_PER_CUBIC_ANGSTROM, OTHER_NAMES, TARGET
from lazygraph.structures import Structures

EXTRA_FEATURES = "extra_features"
# For each further label of a model: the option that asks for it, and the name that ALIGNN's trainer gives it.
TRAINER_LABELS = {
    "atomwise": ("target_atomwise", "atomwise_target"),
    "forces": ("target_grad", "atomwise_grad"),
    "stress": ("target_stress", "stresses"),
    "additional": ("target_additional_output", "additional"),
}
# Where the structures have nothing under the trainer's name: the usual name, and the factor to its unit.
_USUAL = {
    "atomwise_grad": ("forces", 1.0),
    "stresses": ("stress", GPA_PER_EV_PER_CUBIC_ANGSTROM),
    "additional": ("additional_output", 1.0),
}


@dataclass(frozen=True)
class LabelOptions:
    """The options that concern labels, under ALIGNN's names. `Collate` describes them.

    Attributes:
        optional: the named labels that may be absent: those of a config, which also serves for predictions.
    """

    target: str | tuple[str, ...] | None = None
    target_atomwise: str | None = None
    target_grad: str | None = None
    target_stress: str | None = None
    target_additional_output: str | None = None
    classification: bool = False
    classification_threshold: float | None = None
    target_multiplication_factor: float | None = None
    optional: frozenset[str] = frozenset()

    @property
    def target_names(self) -> tuple[str, ...]:
        return self.target if isinstance(self.target, tuple) else (self.target or TARGET,)

    @property
    def structure_names(self) -> list[str]:
        return [name for name in (self.target_stress, self.target_additional_output) if name]

    @property
    def atom_names(self) -> list[str]:
        return [name for name in (self.target_atomwise, self.target_grad) if name]

    def keys_read(self) -> tuple[set[str], set[str]]:
        """Return every key that may be looked up, for each structure and for each atom."""
        targets = {*self.target_names, TARGET} if self.target in self.optional else {*self.target_names}
        return targets | _with_usual([*self.structure_names, EXTRA_FEATURES]), _with_usual(self.atom_names)

    def targets(self, structures: Structures) -> Tensor:
        """Return (B,) or (B, K), scaled: int64 classes, or else float64. Without a target they are NaN."""
        values = self.raw_targets(structures)
        if values is None:
            return structures.cell.new_full((len(structures),), torch.nan)
        scaled = self.scale(values)
        if not scaled.is_floating_point() and values.isnan().any():
            row = int(values.isnan().nonzero()[0, 0])
            raise StructureError(
                f"Structure {structures.ids[row]} has the target NaN, which has no class. "
                "Give it a label, or leave it out.",
                index=row,
            )
        if self.classification and self.classification_threshold is None:
            exact = replace(self, classification=False).scale(values)
            is_fraction = exact != scaled
            if is_fraction.any():
                row = int(is_fraction.nonzero()[0, 0])
                raise StructureError(
                    f"Structure {structures.ids[row]} has the target {exact[is_fraction][0]:g}, which is no "
                    "class. Give whole numbers, or pass classification_threshold.",
                    index=row,
                )
        return scaled

    def scale(self, values: Tensor) -> Tensor:
        """Apply the factor, and turn a classifier's targets into int64 classes."""
        factor, threshold = self.target_multiplication_factor, self.classification_threshold
        if values.dim() > 1 and (factor is not None or threshold is not None):
            raise ValueError(
                f"The target has rows of shape {tuple(values.shape[1:])}, but target_multiplication_factor "
                "and classification_threshold apply to a single number. Apply them to the labels yourself."
            )
        if factor is not None:
            values = values * factor
        if threshold is not None:
            return (values > threshold).long()
        return values.long() if self.classification else values

    def raw_targets(self, structures: Structures) -> Tensor | None:
        """Return the float64 targets as the structures have them, or None if they have none."""
        properties = structures.properties
        if isinstance(self.target, tuple):
            columns = [_required(properties, name).double() for name in self.target]
            if len({column.shape for column in columns}) > 1:
                raise StructureError(
                    f"The targets {list(self.target)} differ in shape. Name labels of one shape."
                )
            return torch.stack(columns, 1)
        if self.target and (self.target in properties or self.target not in self.optional):
            return _required(properties, self.target).double()
        if TARGET in properties:
            return properties[TARGET].double()
        if candidates := sorted(properties.keys() - {EXTRA_FEATURES}):
            warnings.warn(
                f"The structures have no {self.target or TARGET!r}, so the targets are NaN. "
                f"To train, pass one of {candidates} as target.",
                stacklevel=1,
            )
        return None

    def of_structures(self, structures: Structures) -> dict[str, Tensor]:
        """Return the float64 labels and inputs that ALIGNN repeats on each atom of a structure."""
        extra = [EXTRA_FEATURES] if EXTRA_FEATURES in structures.properties else []
        return self._select(structures, structures.properties, self.structure_names + extra)

    def of_atoms(self, structures: Structures) -> dict[str, Tensor]:
        return self._select(structures, structures.atom_properties, self.atom_names)

    def _select(
        self, structures: Structures, properties: Mapping[str, Tensor], names: list[str]
    ) -> dict[str, Tensor]:
        selected = {}
        for name in names:
            usual, factor = _USUAL.get(name, (name, 1.0))
            if name != usual and name in properties:
                selected[name] = properties[name].double()
            elif (values := _find(structures, properties, name, usual)) is not None:
                selected[name] = values.double() * factor
            elif name not in self.optional:
                raise missing_label(properties, name)
            elif usual in OTHER_NAMES:
                warn_of_lookalikes(structures, usual, f"Name one {usual!r}, in lazygraph's units and signs.")
        return selected


def _find(structures: Structures, properties: Mapping[str, Tensor], name: str, usual: str) -> Tensor | None:
    """Look a label up by its usual name. One asked for as "stress" keeps its unit, so no virial will do."""
    kind = "forces" if properties is structures.atom_properties else "stress"
    return find_label(structures, kind) if usual == kind and name != "stress" else properties.get(usual)


def _with_usual(names: list[str]) -> set[str]:
    usual = {*names, *(_USUAL[name][0] for name in names if name in _USUAL)}
    return usual.union(*(OTHER_NAMES.get(name, ()) for name in usual))


def _required(properties: Mapping[str, Tensor], name: str) -> Tensor:
    if name not in properties:
        raise missing_label(properties, name)
    return properties[name]


def missing_label(properties: Mapping[str, Tensor], name: str) -> StructureError:
    others = f"Name one of {sorted(properties)}" if properties else "Check the name"
    return StructureError(f"The structures have no label {name!r}. {others}, or add it.")
