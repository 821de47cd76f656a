"""The config of a run: the default, what a restart keeps of its own, and what cannot be trained."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any

import torch

from lazygraph.adapters import dgl
from lazygraph.alignn.config import PREDICTION_KEYS, Config, ModelConfig, read_config
from lazygraph.alignn.elements import feature_table
from lazygraph.alignn.labels import EXTRA_FEATURES, TRAINER_NAMES
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.engine.choice import CPU
from lazygraph.errors import LazygraphError
from lazygraph.labels import TARGET, is_total_energy
from lazygraph.structures import Structures

# ALIGNN's published model of a property, as in examples/config.json.
_DEFAULT: dict[str, Any] = {
    "dataset": "user_data",
    "target": "target",
    "cutoff": 8.0,
    "keep_data_order": False,
    "epochs": 100,
    "learning_rate": 0.001,
    "weight_decay": 1e-05,
    "num_workers": 0,
    "model": {
        "name": "alignn_atomwise_pure",
        "alignn_layers": 4,
        "gcn_layers": 4,
        "atom_input_features": 92,
        "hidden_features": 256,
        "calculate_gradient": False,
        "gradwise_weight": 0.0,
        "energy_mult_natoms": False,
        "use_penalty": False,
    },
}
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


def default_config(restart: Checkpoint | None) -> Config:
    """A restart keeps its model and its graphs."""
    config = read_config(_DEFAULT)
    if restart is None:
        return config
    kept = {key: getattr(restart.config, key) for key in PREDICTION_KEYS if key != "classification_threshold"}
    return replace(config, **kept)


def with_model_of(restart: Checkpoint, config: Config) -> Config:
    """As in ALIGNN, a restart keeps its model. The saved config must describe it, for predictions."""
    kept, asked = restart.config.model.to_dict(), config.model.to_dict()
    spelled = kept.keys() & config.model.given
    taken = {name: asked[name] for name in _OF_THE_LOSS if name in asked and name in kept}
    taken |= {name: asked[name] for name in _OF_THE_HEADS if name in spelled}
    if changed := sorted(name for name in spelled - taken.keys() if asked[name] != kept[name]):
        warnings.warn(
            f"The model keeps the {', '.join(changed)} of {restart.path}, in place of the config's.",
            stacklevel=1,
        )
    if changed_graphs := config.changed_graph_options(restart.config.graph_options()):
        warnings.warn(
            f"The config changes {changed_graphs}, with which {restart.path} was trained.", stacklevel=1
        )
    return replace(config, model=ModelConfig.from_dict(kept | taken))


def warn_of_another_scale(restart: Checkpoint, config: Config, targets: tuple[str, ...]) -> None:
    then, now = (each.target_multiplication_factor or 1 for each in (restart.config, config))
    if then != now:
        warnings.warn(
            f"The target_multiplication_factor is {now}, but was {then} for {restart.path}.", stacklevel=1
        )
    is_total = all(map(is_total_energy, targets)) and not config.model.fits_forces
    if is_total and restart.config.fits_energy_per_atom:
        warnings.warn(f"{restart.path} gives an energy per atom, but this run fits the total.", stacklevel=1)


def check_model(config: Config, earlier: Checkpoint | None, device: torch.device) -> None:
    """Refuse a model that cannot be trained, and warn of settings without effect."""
    model = config.model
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
        if is_unused and getattr(model, option):
            warnings.warn(f"The config's {option} is not used, as {cause}.", stacklevel=1)


def fit_to_labels(config: Config, structures: Structures, is_restart: bool) -> None:
    """Give the model as many outputs as there are targets, and refuse what else does not fit."""
    model, labels = config.model, structures.properties | structures.atom_properties
    widths = {name: math.prod(values.shape[1:]) for name, values in labels.items()}
    if model.classification:
        if model.takes_extra_features or model.fits_forces:
            raise LazygraphError(
                "ALIGNN has no classifier with forces or with extra_features. "
                "Set the config's gradwise_weight and extra_features to 0."
            )
        if widths[TARGET] > 1:
            raise LazygraphError(f"A classifier has one target, and not {widths[TARGET]}. Pass --target_key.")
    elif widths[TARGET] > 1 or is_restart:
        model.output_features = widths[TARGET]
    if widths[TARGET] == 1:
        structures.properties[TARGET] = structures.properties[TARGET].flatten()
    if model.fits_forces and model.output_features > 1:
        raise LazygraphError(
            "A force field has one target, its energy. Pass --target_key, or set gradwise_weight to 0."
        )
    needs = {
        "output_features": None if model.classification else TARGET,
        "atomwise_output_features": TRAINER_NAMES["target_atomwise"],
        "additional_output_features": TRAINER_NAMES["target_additional_output"],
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
