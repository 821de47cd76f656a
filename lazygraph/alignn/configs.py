"""What ALIGNN's `config.json` says about graphs and labels."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lazygraph.alignn._imports import import_extra
from lazygraph.alignn.labels import TRAINER_NAMES

if TYPE_CHECKING:
    from alignn.config import TrainingConfig

DTYPES = {
    "float32": torch.float32,
    "float64": torch.float64,
    "float16": torch.float16,
    "bfloat": torch.bfloat16,
}
_GRAPH_OPTIONS = (
    "neighbor_strategy",
    "cutoff",
    "max_neighbors",
    "use_canonize",
    "cutoff_extra",
    "atom_features",
)


def read_config(config: TrainingConfig | Mapping[str, Any] | str | os.PathLike[str]) -> TrainingConfig:
    """Return the config, checked and completed by ALIGNN."""
    schema = import_extra("alignn.config").TrainingConfig
    if not isinstance(config, Mapping | str | os.PathLike):
        return config
    name = "The config" if isinstance(config, Mapping) else config
    try:
        return schema(**(config if isinstance(config, Mapping) else json.loads(Path(config).read_bytes())))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not one that ALIGNN accepts ({_causes(error)}). Correct it.") from error


def _causes(error: Exception) -> str:
    """Pydantic complains once for each kind of model, but only the one that is named matters."""
    if not hasattr(error, "errors"):
        return str(error)
    faults = error.errors()
    misnamed = {fault["loc"][:2] for fault in faults if fault["loc"][2:] == ("name",)}
    faults = [fault for fault in faults if fault["loc"][:2] not in misnamed] or [
        fault for fault in faults if fault["loc"][2:] == ("name",)
    ]
    return "; ".join(f"{fault['loc'][-1]}: {fault['msg']}" for fault in faults)


def is_pure_torch(config: TrainingConfig) -> bool:
    return "_pure" in config.model.name


def graph_options(config: TrainingConfig) -> dict[str, Any]:
    """Return the options of `Collate` on which a model's predictions depend."""
    return {name: getattr(config, name) for name in _GRAPH_OPTIONS} | {
        "three_body_cutoff": config.three_body_cutoff if config.neighbor_strategy == "pure_torch" else None,
        "line_graph": config.compute_line_graph,
    }


def label_options(config: TrainingConfig) -> dict[str, Any]:
    """Return the options of `Collate` that name the labels, other than the target, in the model's loss."""
    model = dict(config.model)
    has_gradient = model.get("calculate_gradient")
    in_loss = {
        "target_atomwise": model.get("atomwise_weight"),
        "target_grad": has_gradient and model.get("gradwise_weight"),
        "target_stress": has_gradient and model.get("stresswise_weight"),
        "target_additional_output": model.get("additional_output_features")
        and model.get("additional_output_weight"),
    }
    return {option: TRAINER_NAMES[option] for option, weight in in_loss.items() if weight}


def fits_forces(config: TrainingConfig) -> bool:
    return "target_grad" in label_options(config)


def fits_energy_per_atom(config: TrainingConfig) -> bool:
    model = dict(config.model)
    return fits_forces(config) and bool(model.get("energy_mult_natoms")) and not model.get("mlp_first")
