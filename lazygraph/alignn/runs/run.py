"""`Run`: all that a training needs, read and checked before any file is written."""

from __future__ import annotations

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lazygraph.alignn import configs
from lazygraph.alignn.collate import Collate
from lazygraph.alignn.labels import Labels
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.alignn.runs.network import backend_of
from lazygraph.alignn.runs.reading import Reading
from lazygraph.alignn.runs.sets import Sets
from lazygraph.alignn.runs.weights import Weights
from lazygraph.common.tf32 import has_tf32
from lazygraph.convert.frames import TARGET
from lazygraph.structures import Structures

if TYPE_CHECKING:
    from alignn.config import TrainingConfig


@dataclass
class Run:
    """The labels of `structures` have the names that ALIGNN's trainer gives them.

    Attributes:
        target_names: as the user gave them, for the report.
        graph_options: `Collate`'s.
        budget: `BudgetSampler`'s limits, or nothing for batches of the config's size.
        restart, start: the checkpoint whose weights it starts from, and those.
        state: what was saved after the last whole epoch, if it resumes.
        named: the files that the command names.
    """

    config: TrainingConfig
    structures: Structures
    target_names: tuple[str, ...]
    sets: Sets
    reading: Reading
    graph_options: dict[str, Any]
    budget: dict[str, Any]
    freeze: bool
    fuse: bool
    tf32: bool
    restart: Checkpoint | None
    start: Weights | None
    state: dict[str, Any] | None
    named: list[Path]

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
        is_suited = self.config.dtype == "float32" and not configs.fits_forces(self.config)
        return self.tf32 and is_suited and has_tf32(device)

    @property
    def labels(self) -> Labels:
        return Labels(**label_options(self.config))

    def collate(self, device: torch.device, with_labels: bool = True) -> Collate:
        options = self.graph_options | (label_options(self.config) if with_labels else {})
        return Collate(**options, dtype=self.config.dtype, backend=backend_of(self.config), device=device)

    def identity(self) -> dict[str, Any]:
        """Return what must be the same for a run to resume."""
        labels = self.structures.properties | self.structures.atom_properties
        # The offset hides a zero that another machine's arithmetic leaves as 1e-16.
        geometry = [(values + 1).float() for values in (self.structures.positions, self.structures.cell)]
        parts = [self.structures.numbers, *geometry, *(labels[name].float() for name in sorted(labels))]
        checksums: dict[str, Any] = {
            "the structures or their labels": [part.contiguous().numpy() for part in parts],
            "the sets": [self.structures.ids.take(rows).data for rows in self.sets.values()],
        }
        return identity_of(self.config, self.reading, self.graph_options) | {
            "max_triplets": self.budget.get("max_triplets"),
            "freeze": self.freeze,
            **{name: [zlib.crc32(array) for array in arrays] for name, arrays in checksums.items()},
        }


def label_options(config: TrainingConfig) -> dict[str, Any]:
    return configs.label_options(config) | {
        "target": TARGET,
        "classification": configs.is_classifier(config),
        "classification_threshold": config.classification_threshold,
        "target_multiplication_factor": config.target_multiplication_factor,
    }


def identity_of(config: TrainingConfig, reading: Reading, graph_options: dict[str, Any]) -> dict[str, Any]:
    names = "batch_size learning_rate weight_decay optimizer scheduler dtype random_seed"
    of_labels = {
        name: getattr(config, name) for name in ("classification_threshold", "target_multiplication_factor")
    }
    of_training = {name: getattr(config, name) for name in names.split()}
    of_model = dict(config.model) | {"classification": configs.is_classifier(config)}
    return of_training | of_labels | of_model | reading.to_record() | {"tie_tolerance": 0.0} | graph_options
