"""The config of a run: the default, what a restart keeps of its own, and what cannot be trained."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from lazygraph.alignn.atom_features import feature_table
from lazygraph.alignn.checkpoint import Checkpoint
from lazygraph.alignn.config import (
    FADING_RADIUS,
    LAZYGRAPH,
    PREDICTION_KEYS,
    PURE,
    Config,
    ModelConfig,
    read_config,
)
from lazygraph.alignn.label_options import EXTRA_FEATURES
from lazygraph.alignn.train.data import TrainingData
from lazygraph.engine.dispatch import CPU
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.graph import dgl
from lazygraph.labels import TARGET

_GRAPH_KEYS = set(PREDICTION_KEYS) - {"model", "classification_threshold"}
_FINE_TUNING_RATE = 1e-3
# The settings of a model that belong to the run, and not to its weights.
_OF_THE_LOSS = (
    "classification",
    "graphwise_weight",
    "gradwise_weight",
    "stresswise_weight",
    "atomwise_weight",
    "additional_output_weight",
)
# Those that a restart changes only where the config spells them out.
_OF_THE_HEADS = (
    "calculate_gradient",
    "output_features",
    "num_classes",
    "atomwise_output_features",
    "additional_output_features",
)


def read_training_config(path: Path | None, earlier: Checkpoint | None, resumes: bool) -> Config:
    """Read the user's config, if any. One that names no model gets that of the earlier run, or else ours."""
    config = read_config(path or {"dataset": "user_data"})
    if "model" in config.given:
        return config
    spelled = {key: getattr(config, key) for key in config.given - config.unused.keys()}
    if earlier and resumes:
        return replace(earlier.config, **spelled, given=config.given | {"model"})
    ours = read_config(config.unused | spelled | {"model": {"name": LAZYGRAPH}})
    ours.given = config.given
    if earlier is None:
        return ours
    model = replace(earlier.config.model, given=frozenset())
    if earlier.config.neighbor_strategy == FADING_RADIUS:  # The new data decides on forces and stress.
        model.calculate_gradient = True
        model.stresswise_weight = model.stresswise_weight or ours.model.stresswise_weight
    return replace(ours, model=model, learning_rate=spelled.get("learning_rate", _FINE_TUNING_RATE))


def with_model_of(restart: Checkpoint, config: Config) -> Config:
    """Return the config with the restarted model, but for its own loss and heads. ALIGNN does the same."""
    kept, asked = restart.config.model.to_dict(), config.model.to_dict()
    spelled = kept.keys() & config.model.given
    taken = {name: asked[name] for name in _OF_THE_LOSS if name in asked and name in kept}
    taken |= {name: asked[name] for name in _OF_THE_HEADS if name in spelled}
    if changed := sorted(name for name in spelled - taken.keys() if asked[name] != kept[name]):
        warnings.warn(
            f"The model keeps the {', '.join(changed)} of {restart.path}, in place of the config's.",
            stacklevel=1,
        )
    return replace(config, model=replace(ModelConfig.from_dict(kept | taken), given=config.model.given))


def inherit(config: Config, earlier: Checkpoint, resumes: bool) -> None:
    """Give the config what the meaning of the earlier weights depends on."""
    before = earlier.config
    config.energy_per_atom, config.penalty_in_energy = before.energy_per_atom, before.penalty_in_energy
    for key in _GRAPH_KEYS - config.given:
        setattr(config, key, getattr(before, key))
    if config.model.name == before.model.name == LAZYGRAPH:
        config.neighbor_strategy = before.neighbor_strategy
        if config.neighbor_strategy == FADING_RADIUS:
            config.three_body_cutoff = min(config.three_body_cutoff or math.inf, config.cutoff)
        if resumes and "batch_size" not in config.given:
            config.batch_size = before.batch_size
    if not resumes:
        return
    began_with = {"criterion": before.criterion, "warmup_steps": before.warmup_steps}
    if "version" not in earlier.record:  # Neither had any effect then.
        began_with = {"criterion": "l1", "warmup_steps": None}
    for key, value in began_with.items():
        if key in config.given and getattr(config, key) != value:
            warnings.warn(f"The run goes on as it began, without the config's {key}.", stacklevel=1)
        setattr(config, key, value)


def check_model(config: Config, earlier: Checkpoint | None, device: torch.device) -> None:
    """Refuse a model that cannot be trained, and warn of settings without effect."""
    model = config.model
    if earlier and (changed := config.changed_graph_options(earlier.config.graph_options())):
        warnings.warn(f"The config changes {changed}, with which {earlier.path} was trained.", stacklevel=1)
    if config.target_multiplication_factor == 0:
        raise LazygraphError("target_multiplication_factor is 0, which leaves nothing to learn. Remove it.")
    if config.save_dataloader:
        raise LazygraphError("save_dataloader is true, but there is no graph to save. Set it to false.")
    width = feature_table(config.atom_features, CPU, torch.float32).shape[1]
    if width != model.atom_input_features:
        raise LazygraphError(
            f"atom_features {config.atom_features!r} are {width} features an atom, but the model takes "
            f"{model.atom_input_features}. Set its atom_input_features to {width}."
        )
    if model.moves_atoms and not dgl.runs_on(device):
        raise LazygraphError(f"This {model.name} needs DGL, but {dgl.WITHOUT_CUDA}, or pass --device cpu.")
    if model.fits_stress and not config.has_stress:
        raise LazygraphError(
            "radius_graph_jarvis and include_pos_deriv give no stress. Set stresswise_weight to 0."
        )
    if config.neighbor_strategy == "radius_graph_jarvis" and earlier is None:
        raise LazygraphError(
            "radius_graph_jarvis gives wrong lengths and angles, and serves only existing weights. "
            "Set neighbor_strategy to radius_graph."
        )
    if model.moves_atoms:
        warnings.warn(
            f"As in ALIGNN, this {model.name} takes a neighbor's cell for a shift in Å, so it sees wrong "
            f'lengths and angles in a crystal. For crystals, name the model "{LAZYGRAPH}" or "{PURE}".',
            stacklevel=1,
        )
    is_trained_so = earlier and earlier.config.model.force_multipliers > 1
    if model.is_wrapped and model.fits_forces and model.force_multipliers > 1 and not is_trained_so:
        if "energy_mult_natoms" in model.given:
            raise LazygraphError(
                f"This {model.name} would multiply its forces by the number of atoms twice. "
                "Set energy_mult_natoms to false."
            )
        model.energy_mult_natoms = False
    unused = {
        "stresswise_weight": (not model.fits_forces, "the model fits no forces"),
        "atomwise_weight": (not model.atomwise_output_features, "atomwise_output_features is 0"),
        "extra_features": (model.is_pure, "the pure models have no place for them"),
    }
    for option, (is_unused, cause) in unused.items():
        if is_unused and option in model.given and getattr(model, option):
            warnings.warn(f"The config's {option} is not used, as {cause}.", stacklevel=1)


def fit_to_labels(config: Config, data: TrainingData, is_restart: bool) -> None:
    """Give the model as many outputs as there are targets, and refuse what else does not fit."""
    model, labels = config.model, data.structures.properties | data.structures.atom_properties
    widths = {name: math.prod(values.shape[1:]) for name, values in labels.items()}
    is_inherited = (
        "model" not in config.given and config.classification_threshold is None and not data.classes
    )
    if model.classification and is_inherited and len(stray_classes(model, labels[TARGET])):
        model.classification = False
    if model.classification:
        if model.takes_extra_features or model.fits_forces:
            raise LazygraphError(
                "A classifier takes neither forces nor extra_features. "
                "Set the config's gradwise_weight and extra_features to 0."
            )
        if widths[TARGET] > 1:
            raise LazygraphError(f"A classifier has one target, and not {widths[TARGET]}. Pass --target_key.")
        _count_classes(config, data)
    elif widths[TARGET] > 1 or is_restart:
        model.output_features = widths[TARGET]
    if model.fits_forces and model.output_features > 1:
        raise LazygraphError(
            "A force field has one target, its energy. Pass --target_key, or set gradwise_weight to 0."
        )
    needs = {
        "output_features": None if model.classification else TARGET,
        "atomwise_output_features": "atomwise",
        "additional_output_features": "additional",
    }
    for option, label in needs.items():
        if label in widths and getattr(model, option) not in (0, widths[label]):
            raise LazygraphError(
                f"The model's {option} is {getattr(model, option)}, but its label has {widths[label]} "
                "numbers a row. Correct the config."
            )
    if model.takes_extra_features and model.extra_features != widths.get(EXTRA_FEATURES):
        raise LazygraphError(
            f"The model takes {model.extra_features} {EXTRA_FEATURES}, but each structure has "
            f"{widths.get(EXTRA_FEATURES, 0)}. Give them as a label of that name, or correct the config."
        )


def stray_classes(model: ModelConfig, targets: Tensor) -> Tensor:
    """Return the rows whose target is none of the model's classes."""
    return torch.isin(targets.nan_to_num(), torch.arange(model.num_classes), invert=True).nonzero()[:, 0]


def _count_classes(config: Config, data: TrainingData) -> None:
    """Give a classifier an output for each class."""
    model = config.model
    if config.classification_threshold is not None:
        if data.classes:
            raise StructureError(f"{data.targets[0]!r} holds text. Leave out the classification_threshold.")
        if "num_classes" not in model.given:
            model.num_classes = 2
        return
    if not data.classes:
        return
    if "num_classes" in model.to_dict():
        model.num_classes = len(data.classes)
    elif len(data.classes) > 2:
        raise LazygraphError(
            f"{data.targets[0]!r} has {len(data.classes):,} classes, but {model.name} can tell only two "
            f'apart. Name the model "{LAZYGRAPH}" in the config.'
        )
