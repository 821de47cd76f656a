"""ALIGNN's own trainer on lazygraph's loaders."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lazygraph.adapters import dgl
from lazygraph.alignn import configs
from lazygraph.alignn._imports import import_extra
from lazygraph.alignn.elements import feature_table
from lazygraph.alignn.labels import EXTRA_FEATURES
from lazygraph.alignn.loaders import get_train_val_loaders
from lazygraph.alignn.runs.checkpoints import Checkpoint, write_record
from lazygraph.alignn.runs.reading import Reading
from lazygraph.convert.frames import TARGET
from lazygraph.engine.choice import CPU
from lazygraph.errors import LazygraphError
from lazygraph.structures import Structures

if TYPE_CHECKING:
    from alignn.config import TrainingConfig

# The loaders and the config have these names in common.
_LOADER_OPTIONS = """
    n_train n_val n_test train_ratio val_ratio test_ratio keep_data_order batch_size pin_memory dtype
    classification_threshold target_multiplication_factor standard_scalar_and_pca filename output_dir
    save_dataloader
""".split()  # noqa: SIM905
# The settings of a model that belong to the run, and not to its weights.
_LOSS_OPTIONS = (
    "classification",
    "graphwise_weight",
    "gradwise_weight",
    "stresswise_weight",
    "atomwise_weight",
    "additional_output_weight",
)


@dataclass
class Training:
    """One run. The labels of `structures` have the trainer's names, and `graph_options` are `Collate`'s."""

    config: TrainingConfig
    structures: Structures
    reading: Reading
    graph_options: dict[str, Any]
    restart: Checkpoint | None

    def prepare(self, rank: int = 0, world_size: int = 0) -> Callable[[], None]:
        """Make and check the loaders, and return the call that trains."""
        config = self.config
        targets = self.structures.properties[TARGET]
        if targets.dim() > 1 and not self.restart:
            config.model.output_features = targets.shape[1]
        _check_widths(config, self.structures)
        model = replace(self.restart, config=config).load_model() if self.restart else None
        loaders = get_train_val_loaders(
            dataset_array=self.structures,
            target=TARGET,
            workers=config.num_workers,
            use_pure_torch=configs.is_pure_torch(config),
            world_size=world_size,
            rank=rank,
            **{name: getattr(config, name) for name in _LOADER_OPTIONS},
            **self.graph_options | configs.label_options(config),
        )
        _check_sizes(*loaders[:3], config.batch_size)
        if rank == 0:
            write_record(Path(config.output_dir), self.reading, self.graph_options)
        if config.gpu_memory_fraction is not None and torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(config.gpu_memory_fraction)
        train = import_extra("alignn.train").train_dgl
        return lambda: train(config, model, list(loaders), rank=rank, world_size=world_size)

    def run_rank(self, rank: int, world_size: int) -> None:
        """Train as one of several processes, which ALIGNN joins and gives their GPUs."""
        launcher = import_extra("alignn.train_alignn")
        launcher.setup(rank, world_size)
        try:
            self.prepare(rank, world_size)()
        finally:
            launcher.cleanup(world_size)


def choose_device(name: str | None) -> None:
    """The trainer takes the current GPU if torch sees any, so this must run before CUDA starts."""
    if name == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif name is not None:
        kind, _, index = name.partition(":")
        if kind != "cuda" or not (index or "0").isdigit() or int(index or 0) >= torch.cuda.device_count():
            raise LazygraphError(
                f"device is {name!r}, but ALIGNN's trainer runs on 'cpu' or on one of the "
                f"{torch.cuda.device_count()} GPUs here, such as 'cuda:0'."
            )
        torch.cuda.set_device(int(index or 0))


def with_model_of(restart: Checkpoint, config: TrainingConfig) -> TrainingConfig:
    """As in ALIGNN, a restart keeps its model. The saved config must describe it, for predictions."""
    if restart.is_classifier != replace(restart, config=config).is_classifier:
        kind, remedy = ("a", "Pass") if restart.is_classifier else ("no", "Leave out")
        raise LazygraphError(
            f"{restart.weights} is {kind} classifier. {remedy} --classification_threshold, or train anew."
        )
    kept, asked = dict(restart.config.model), dict(config.model)
    of_loss = {name: asked[name] for name in _LOSS_OPTIONS if name in asked and name in kept}
    shared = kept.keys() & config.model.model_fields_set
    if changed := sorted(name for name in shared - of_loss.keys() if asked[name] != kept[name]):
        warnings.warn(
            f"The model keeps the {', '.join(changed)} of {restart.weights}, in place of the config's.",
            stacklevel=1,
        )
    return config.model_copy(update={"model": restart.config.model.model_copy(update=of_loss)})


def check_model(config: TrainingConfig) -> None:
    if config.model.name == "alignn":
        raise LazygraphError(
            "ALIGNN's trainer no longer trains the model 'alignn'. In the config, name 'alignn_atomwise' and "
            "set calculate_gradient to false."
        )
    width = feature_table(config.atom_features, CPU, torch.float32).shape[1]
    if width != config.model.atom_input_features:
        raise LazygraphError(
            f"atom_features {config.atom_features!r} are {width} features an atom, but the model takes "
            f"{config.model.atom_input_features}. Set its atom_input_features to {width}."
        )
    if configs.is_pure_torch(config):
        return
    dgl.import_dgl()
    if torch.cuda.is_available() and not dgl.runs_on(torch.device("cuda", torch.cuda.current_device())):
        raise LazygraphError(
            f"The trainer would use the GPU, but {dgl.WITHOUT_CUDA}, name the model 'alignn_atomwise_pure' "
            "in the config, or pass --device cpu."
        )


def _check_widths(config: TrainingConfig, structures: Structures) -> None:
    """The trainer's loss would broadcast several outputs against one target."""
    outputs, targets = config.model.output_features, math.prod(structures.properties[TARGET].shape[1:])
    if outputs not in (None, targets) and config.classification_threshold is None:
        raise LazygraphError(
            f"The model's output_features is {outputs}, but each structure has {targets} targets. "
            "Correct it, or restart from a model with that many."
        )
    features = structures.properties.get(EXTRA_FEATURES)
    wanted = getattr(config.model, EXTRA_FEATURES, 0)
    given = 0 if features is None else math.prod(features.shape[1:])
    if wanted and wanted != given:
        raise LazygraphError(
            f"The model takes {wanted} {EXTRA_FEATURES}, but each structure has {given}. Give them as a "
            "label of that name, or correct the config."
        )


def _check_sizes(train: Any, val: Any, test: Any, batch_size: int) -> None:
    if not len(train):
        raise LazygraphError(
            f"The {len(train.dataset)} training structures fill no batch of {batch_size}. Lower --batch_size."
        )
    if test is None:
        raise LazygraphError(
            "The test set is empty, but ALIGNN's trainer needs one. Raise n_test or test_ratio."
        )
    if not len(val):
        warnings.warn(
            f"The {len(val.dataset)} validation structures fill no batch of {batch_size}, so best_model.pt "
            "will be the first epoch's. Lower --batch_size.",
            stacklevel=1,
        )
