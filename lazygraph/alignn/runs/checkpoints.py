"""A trained folder: ALIGNN's config and weights, and the record of how its graphs were made."""

from __future__ import annotations

import json
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lazygraph.adapters.dgl import import_dgl
from lazygraph.alignn import configs
from lazygraph.alignn._imports import import_extra
from lazygraph.alignn.runs.reading import Reading
from lazygraph.errors import LazygraphError

if TYPE_CHECKING:
    from alignn.config import TrainingConfig

# A file of its own, because ALIGNN refuses a config with a key that it does not know.
RECORD_NAME = "lazygraph.json"
_WEIGHTS_BY_PREFERENCE = ("best_model.pt", "last_model.pt", "current_model.pt")
# Each model has a module of its own name.
_MODEL_CLASSES = {
    "alignn": "ALIGNN",
    "alignn_atomwise": "ALIGNNAtomWise",
    "alignn_atomwise_pure": "ALIGNNAtomWisePure",
    "alignn_atomwise_pure_smooth": "ALIGNNAtomWisePureSmooth",
    "ealignn_atomwise": "eALIGNNAtomWise",
}


@dataclass(frozen=True)
class Checkpoint:
    """`graph_options` are `Collate`'s."""

    weights: Path
    config: TrainingConfig
    reading: Reading
    graph_options: dict[str, Any]

    @staticmethod
    def open(path: Path) -> Checkpoint:
        """`path` is a trained folder, or one of the files of weights in it."""
        candidates = [path / name for name in _WEIGHTS_BY_PREFERENCE] if path.is_dir() else [path]
        weights = next(filter(Path.is_file, candidates), None)
        if weights is None:
            raise LazygraphError(
                f"{path} is no file of weights, and no folder with a best_model.pt. Name a training's output."
            )
        config = configs.read_config(weights.with_name("config.json"))
        record = weights.with_name(RECORD_NAME)
        if not record.exists():
            return Checkpoint(weights, config, Reading("alignn"), configs.graph_options(config))
        try:
            recorded = json.loads(record.read_bytes())
            checkpoint = Checkpoint(weights, config, Reading(**recorded["reading"]), dict(recorded["graph"]))
        except (KeyError, TypeError, ValueError) as error:
            raise LazygraphError(f"{record} is damaged ({error!r}). Restore it from a copy.") from error
        if changed := checkpoint.options_changed_in(config):
            raise LazygraphError(
                f"{record} and the config.json beside it disagree on {changed}. Delete the first if ALIGNN "
                "has since trained into this folder, or else restore the second."
            )
        return checkpoint

    def options_changed_in(self, config: TrainingConfig) -> str:
        """Name the options of `config` that give other graphs than the weights were trained on."""
        options = configs.graph_options(config)
        return ", ".join(name for name, value in options.items() if value != self.graph_options.get(name))

    @property
    def is_classifier(self) -> bool:
        # The trainer sets the model's flag only after it has written the config.
        return self.config.model.classification or self.config.classification_threshold is not None

    @property
    def is_force_field(self) -> bool:
        """Whether it gives one energy, and was trained on its gradient."""
        is_energy = self.config.model.output_features == 1 and not self.is_classifier
        return is_energy and configs.fits_forces(self.config)

    def load_model(self) -> torch.nn.Module:
        """Return the model on the CPU."""
        model_config = self.config.model.model_copy()
        model_config.classification = self.is_classifier
        if not configs.is_pure_torch(self.config):
            import_dgl()
        module = import_extra(f"alignn.models.{model_config.name}")
        model = getattr(module, _MODEL_CLASSES[model_config.name])(model_config)
        model.to(configs.DTYPES[self.config.dtype])
        try:
            state = torch.load(self.weights, map_location="cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise LazygraphError(
                f"{self.weights} is damaged, or holds more than weights, which is unsafe to load. "
                "Save the model's state_dict() again."
            ) from error
        try:
            model.load_state_dict(state.get("model", state))  # Older releases save the optimizer as well.
        except (AttributeError, RuntimeError) as error:
            raise LazygraphError(
                f"{self.weights} does not fit the config.json beside it. Restore that config. {error}"
            ) from error
        return model


def write_record(folder: Path, reading: Reading, graph_options: dict[str, Any]) -> None:
    record = {"reading": asdict(reading), "graph": graph_options}
    (folder / RECORD_NAME).write_text(json.dumps(record, indent=4) + "\n")
