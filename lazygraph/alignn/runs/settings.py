"""The config of a run: the default, what a restart keeps of its own, and what cannot be trained."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import torch

from lazygraph.adapters import dgl
from lazygraph.alignn import configs
from lazygraph.alignn.elements import feature_table
from lazygraph.alignn.labels import EXTRA_FEATURES, TRAINER_NAMES
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.alignn.runs.network import backend_of, what_needs_dgl, what_needs_one_output
from lazygraph.convert.frames import TARGET
from lazygraph.convert.toolkits import TOTAL_ENERGIES
from lazygraph.engine.choice import CPU
from lazygraph.errors import LazygraphError
from lazygraph.structures import Structures

if TYPE_CHECKING:
    from alignn.config import TrainingConfig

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
    "atomwise_output_features",
    "additional_output_features",
)


def default_config(restart: Checkpoint | None) -> TrainingConfig:
    """A restart keeps its model and its graphs."""
    if restart is None:
        return configs.read_config(_DEFAULT)
    kept = {*configs.graph_options(restart.config), "compute_line_graph", "dtype", "model"}
    return configs.read_config(_DEFAULT | restart.config.model_dump(include=kept))


def with_model_of(restart: Checkpoint, config: TrainingConfig) -> TrainingConfig:
    """As in ALIGNN, a restart keeps its model. The saved config must describe it, for predictions."""
    if restart.config.model.name == "alignn":
        raise LazygraphError(
            f"{restart.weights} is of the model 'alignn', which can predict but no longer be trained. Its "
            "weights fit no newer model, so leave out --restart_model_path."
        )
    kept, asked = dict(restart.config.model), dict(config.model)
    spelled = kept.keys() & config.model.model_fields_set
    taken = {name: asked[name] for name in _OF_THE_LOSS if name in asked and name in kept}
    taken |= {name: asked[name] for name in _OF_THE_HEADS if name in spelled}
    if changed := sorted(name for name in spelled - taken.keys() if asked[name] != kept[name]):
        warnings.warn(
            f"The model keeps the {', '.join(changed)} of {restart.weights}, in place of the config's.",
            stacklevel=1,
        )
    if changed_graphs := configs.changed_graph_options(restart.graph_options, config):
        warnings.warn(
            f"The config changes {changed_graphs}, with which {restart.weights} was trained.", stacklevel=1
        )
    return config.model_copy(update={"model": restart.config.model.model_copy(update=taken)})


def warn_of_another_scale(restart: Checkpoint, config: TrainingConfig, targets: tuple[str, ...]) -> None:
    then, now = (each.target_multiplication_factor or 1 for each in (restart.config, config))
    if then != now:
        warnings.warn(
            f"The target_multiplication_factor is {now}, but was {then} for {restart.weights}.", stacklevel=1
        )
    is_total = set(targets) <= set(TOTAL_ENERGIES) and not configs.fits_forces(config)
    if is_total and configs.fits_energy_per_atom(restart.config):
        warnings.warn(
            f"{restart.weights} gives an energy per atom, but this run fits the total.", stacklevel=1
        )


def check_model(config: TrainingConfig, device: torch.device) -> None:
    model = dict(config.model)
    if model["name"] == "alignn":
        raise LazygraphError(
            "ALIGNN's trainer no longer trains the model 'alignn'. In the config, name 'alignn_atomwise' and "
            "set calculate_gradient to false."
        )
    if config.save_dataloader:
        raise LazygraphError("save_dataloader is true, but there is no graph to save. Set it to false.")
    width = feature_table(config.atom_features, CPU, torch.float32).shape[1]
    if width != model["atom_input_features"]:
        raise LazygraphError(
            f"atom_features {config.atom_features!r} are {width} features an atom, but the model takes "
            f"{model['atom_input_features']}. Set its atom_input_features to {width}."
        )
    if configs.is_pure_torch(config) and model["alignn_layers"] and not config.compute_line_graph:
        raise LazygraphError("The model's alignn_layers need a line graph. Set compute_line_graph to true.")
    if backend_of(config) == "dgl" and not dgl.runs_on(device):
        raise LazygraphError(
            f"DGL is needed for {what_needs_dgl(config)}, but {dgl.WITHOUT_CUDA}, or pass --device cpu."
        )
    unused = {
        "stresswise_weight": (not configs.fits_forces(config), "the model fits no forces"),
        "atomwise_weight": (not model["atomwise_output_features"], "atomwise_output_features is 0"),
        "extra_features": (configs.is_pure_torch(config), "the pure models have no place for them"),
    }
    for option, (is_unused, cause) in unused.items():
        if is_unused and model[option]:
            warnings.warn(f"The config's {option} is not used, as {cause}.", stacklevel=1)


def fit_to_labels(config: TrainingConfig, structures: Structures, is_restart: bool) -> None:
    """Give the model as many outputs as there are targets, and refuse what else does not fit."""
    model, labels = config.model, structures.properties | structures.atom_properties
    widths = {name: math.prod(values.shape[1:]) for name, values in labels.items()}
    model.classification = configs.is_classifier(config)
    has_extra_features = model.extra_features and not configs.is_pure_torch(config)
    if model.classification:
        if model.name == "ealignn_atomwise" or has_extra_features or configs.fits_forces(config):
            raise LazygraphError(
                "ALIGNN has no classifier with forces, with extra_features, or of 'ealignn_atomwise'. "
                "Name 'alignn_atomwise' in the config, and set its gradwise_weight and extra_features to 0."
            )
        if widths[TARGET] > 1:
            raise LazygraphError(f"A classifier has one target, and not {widths[TARGET]}. Pass --target_key.")
    elif widths[TARGET] > 1 or is_restart:
        model.output_features = widths[TARGET]
    if widths[TARGET] == 1:
        structures.properties[TARGET] = structures.properties[TARGET].flatten()
    if cause := what_needs_one_output(dict(model)):
        raise LazygraphError(f"With {cause}, {model.name!r} has one output only. Set that to false.")
    if configs.fits_forces(config) and model.output_features > 1:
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
    if has_extra_features and model.extra_features != widths.get(EXTRA_FEATURES):
        raise LazygraphError(
            f"The model takes {model.extra_features} {EXTRA_FEATURES}, but each structure has "
            f"{widths.get(EXTRA_FEATURES, 0)}. Give them as a label of that name, or correct the config."
        )
