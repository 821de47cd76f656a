"""What ALIGNN's `config.json`, and a run's record beside it, say about graphs and labels."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lazygraph.alignn._imports import import_extra
from lazygraph.alignn.labels import TRAINER_NAMES
from lazygraph.errors import LazygraphError

if TYPE_CHECKING:
    from alignn.config import TrainingConfig

CONFIG_NAME = "config.json"
# A file of its own, because ALIGNN refuses a config with a key that it does not know.
RECORD_NAME = "lazygraph.json"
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


def read_config_or_run(source: Any) -> tuple[TrainingConfig, float]:
    """Return the config, and the one option of the graphs that only a run's record holds: `tie_tolerance`."""
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir():
        config = read_config(path / CONFIG_NAME)
        return config, read_record(path, config)["graph"].get("tie_tolerance", 0.0)
    if path and path.name == CONFIG_NAME and path.with_name(RECORD_NAME).exists():
        warnings.warn(
            f"{path} lacks what {RECORD_NAME} records of the run's graphs. Pass its folder.", stacklevel=3
        )
    return read_config(source), 0.0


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


def read_record(folder: Path, config: TrainingConfig) -> dict[str, Any]:
    """Return how the run in `folder` read its files and made its graphs. ALIGNN leaves no record."""
    path = folder / RECORD_NAME
    if not path.exists():
        return {"reading": {"reader": "alignn"}, "graph": graph_options(config)}
    try:
        record = json.loads(path.read_bytes())
        record |= {name: dict(record[name]) for name in ("reading", "graph")}
    except (KeyError, TypeError, ValueError) as error:
        raise damaged_record(folder, error) from error
    if changed := changed_graph_options(record["graph"], config):
        raise LazygraphError(
            f"{path} and the {CONFIG_NAME} beside it disagree on {changed}. Delete the first if ALIGNN "
            "has since trained into this folder, or else restore the second."
        )
    return record


def damaged_record(folder: Path, error: Exception) -> LazygraphError:
    return LazygraphError(f"{folder / RECORD_NAME} is damaged ({error!r}). Restore it from a copy.")


def changed_graph_options(recorded: Mapping[str, Any], config: TrainingConfig) -> str:
    """Name the options of `config` that give other graphs than the `recorded` ones."""
    return ", ".join(name for name, value in graph_options(config).items() if value != recorded.get(name))


def is_classifier(config: TrainingConfig) -> bool:
    # ALIGNN's trainer sets the model's flag only after it has written the config.
    return config.model.classification or config.classification_threshold is not None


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
    has_gradient = model.get("calculate_gradient") and model.get("gradwise_weight")  # As the models decide.
    in_loss = {
        "target_atomwise": model.get("atomwise_weight"),
        "target_grad": has_gradient,
        "target_stress": has_gradient and model.get("stresswise_weight"),
        "target_additional_output": model.get("additional_output_features")
        and model.get("additional_output_weight"),
    }
    return {option: TRAINER_NAMES[option] for option, weight in in_loss.items() if weight}


def fits_forces(config: TrainingConfig) -> bool:
    return "target_grad" in label_options(config)


def force_multipliers(config: TrainingConfig) -> int:
    """Count how often the model multiplies its output's gradient by the number of atoms, to get forces."""
    model = dict(config.model)
    of_energy = model.get("energy_mult_natoms") and not model.get("mlp_first")
    of_positions = model["name"] == "alignn_atomwise" and model["include_pos_deriv"]
    of_forces = model.get("force_mult_natoms") or model["name"] == "ealignn_atomwise" or of_positions
    return bool(of_energy) + bool(of_forces)


def fits_energy_per_atom(config: TrainingConfig) -> bool:
    return fits_forces(config) and force_multipliers(config) > 0
