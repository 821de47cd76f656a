"""`Run`: all that a training needs, read and checked before any file is written."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lazygraph.alignn.config import Config
from lazygraph.alignn.labels import Labels
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.alignn.runs.reading import Reading
from lazygraph.alignn.runs.set_files import Sets
from lazygraph.alignn.runs.sets import Divided
from lazygraph.common.tf32 import has_tf32
from lazygraph.labels import TARGET
from lazygraph.structures import Structures

_KEPT_ON_RESUMING = (
    *("batch_size", "learning_rate", "weight_decay", "optimizer", "scheduler", "dtype", "random_seed"),
    *("classification_threshold", "target_multiplication_factor"),
)


@dataclass
class Run:
    """The labels of `structures` have the names that ALIGNN's trainer gives them.

    Attributes:
        target_names: as the user gave them, for the report.
        elements: those that the weights will have been trained on, if that is known.
        budget: `BudgetSampler`'s limits, or nothing for batches of the config's size.
        restart: the checkpoint whose weights it starts from.
        state: what was saved after the last whole epoch, if it resumes.
        named: the inputs that stay in place when an earlier run is moved aside. Weights are not among
            them, as they would be read with this run's config and scaling.
    """

    config: Config
    structures: Structures
    target_names: tuple[str, ...]
    divided: Divided
    elements: list[str] | None
    reading: Reading
    budget: dict[str, Any]
    freeze: bool
    fuse: bool
    symmetry: bool
    tf32: bool
    restart: Checkpoint | None
    state: dict[str, Any] | None
    named: list[Path]

    @cached_property
    def sets(self) -> Sets:
        return self.divided.record.sets

    @property
    def folder(self) -> Path:
        return Path(self.config.output_dir)

    @property
    def is_finished(self) -> bool:
        return (
            self.state is not None and self.state["is_finished"] and self.state["epoch"] >= self.config.epochs
        )

    def uses_tf32(self, device: torch.device) -> bool:
        """Tell whether the training steps multiply in TF32. Forces need all of float32's digits."""
        is_suited = self.config.dtype == "float32" and not self.config.model.fits_forces
        return self.tf32 and is_suited and has_tf32(device)

    @property
    def labels(self) -> Labels:
        return labels_of(self.config)

    def identity(self) -> dict[str, Any]:
        """Return what must be the same for a run to resume."""
        labels = self.structures.properties | self.structures.atom_properties
        # The offset hides a zero that another machine's arithmetic leaves as 1e-16.
        geometry = [(values + 1).float() for values in (self.structures.positions, self.structures.cell)]
        parts = [self.structures.numbers, *geometry, *(labels[name].float() for name in sorted(labels))]
        checksums: dict[str, Any] = {
            "the structures or their labels": [part.contiguous().numpy() for part in parts],
            "the ids": [self.structures.ids.data],
        }
        return identity_of(self.config, self.reading) | {
            "max_triplets": self.budget.get("max_triplets"),
            "freeze": self.freeze,
            "the choice of the sets": self.divided.choice,
            **{name: [zlib.crc32(array) for array in arrays] for name, arrays in checksums.items()},
        }


def labels_of(config: Config) -> Labels:
    """Return what makes the targets of a loss. Only a classifier's differ from the user's labels."""
    factor = config.target_multiplication_factor if config.model.classification else None
    return Labels(
        TARGET,
        **config.label_options(),
        classification=config.model.classification,
        classification_threshold=config.classification_threshold,
        target_multiplication_factor=factor,
    )


def identity_of(config: Config, reading: Reading) -> dict[str, Any]:
    """Return the settings that must be the same for a run to resume."""
    of_training = {name: getattr(config, name) for name in _KEPT_ON_RESUMING}
    return of_training | config.model.to_dict() | reading.to_record() | config.graph_options()
