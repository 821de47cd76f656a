"""A trained model: its config, its weights and its record, in a folder or in ALIGNN's zip."""

from __future__ import annotations

import io
import re
import warnings
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lazygraph.alignn.config import ATOMWISE, CLASSIC, CONFIG_NAME, LAZYGRAPH, RECORD_NAME, Config, read_run
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.reading import Reading
from lazygraph.alignn.run_folder import (
    BEST_WEIGHTS,
    CURRENT_WEIGHTS,
    FOLDS_RECORD,
    LAST_WEIGHTS,
    RECORD_IN_WEIGHTS,
)
from lazygraph.alignn.weights import Weights, read_saved, weights_in
from lazygraph.alignn.wrapper import Wrapper
from lazygraph.errors import LazygraphError

Network = Alignn | Wrapper


def make_network(config: Config, fused: bool) -> Network:
    return Wrapper(config) if config.model.is_wrapped else Alignn(config, fused)


def weights_of(network: Network) -> Weights:
    """Return the weights for a file. Those of ALIGNN's models include the scaling, to serve there."""
    weights = {name: values.cpu() for name, values in network.state_dict().items()}
    if network.config.name == LAZYGRAPH:
        return weights
    return network.scaler.scaling.fold(weights, network.config.head)


def load_weights(network: Network, weights: Weights, path: Path) -> None:
    """Undo `weights_of`. `path` is the file that they come from."""
    load_state(network, unfolded(network, weights), path)


def load_state(network: Network, state: Weights, path: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise LazygraphError(f"{path} does not fit its config.json. Restore that config. {error}") from error


def unfolded(network: Network, weights: Weights) -> Weights:
    """Take the scaling out of the head. One that does not fit stays as it is, for `load_state` to refuse."""
    head = network.config.head
    fits = len(weights.get(f"{head}.weight", ())) == network.config.num_outputs and f"{head}.bias" in weights
    if network.config.name == LAZYGRAPH or not fits:
        return weights
    return network.scaler.scaling.unfold(weights, head)


@dataclass(frozen=True)
class Checkpoint:
    """A trained model. `path` is the file of its weights, and `record` is empty if ALIGNN trained them."""

    path: Path
    weights: Weights
    config: Config
    reading: Reading
    record: dict[str, Any]

    @staticmethod
    def open(path: Path) -> Checkpoint:
        """Read a trained folder, one of the files of weights in it, or a zip of one."""
        if (path / FOLDS_RECORD).is_file():
            raise LazygraphError(f"{path} holds a model for each fold. Name one, such as {path / 'fold_0'}.")
        if path.suffix.lower() != ".zip" or not path.is_file():
            file = _best_weights(path) if path.is_dir() else path
            if not file.is_file():
                raise LazygraphError(
                    f"{path} is no file of weights, and no folder with a {BEST_WEIGHTS}. "
                    "Name a training's output."
                )
            return _read(file, file)
        try:
            with zipfile.ZipFile(path) as archive:
                configs = [name for name in archive.namelist() if name.rpartition("/")[2] == CONFIG_NAME]
                folders = [zipfile.Path(archive, name.removesuffix(CONFIG_NAME)) for name in configs]
                files = [file for file in map(_best_weights, folders) if file.exists()]
                if len(files) != 1:
                    raise LazygraphError(
                        f"{path} holds {len(files)} models, each a {CONFIG_NAME} beside its weights. "
                        "Unpack it, and name one model's folder."
                    )
                return _read(files[0], path)
        except (EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise LazygraphError(f"{path} is damaged or locked ({error}). Download it again.") from error

    def network(self, device: torch.device, fused: bool) -> Network:
        """Return the model, ready to predict. It leaves torch's random numbers as they were."""
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            network = make_network(self.config, fused)
            load_weights(network, self.weights, self.path)
            return network.eval().requires_grad_(False).to(device)


def _best_weights(folder: Any) -> Any:
    """Return the file that stands for a folder. Before 2024, ALIGNN numbered them by their epoch."""
    numbered = [file for file in folder.iterdir() if re.fullmatch(r"checkpoint_\d+\.pt", file.name)]
    numbered.sort(key=lambda file: (len(file.name), file.name), reverse=True)
    files = [folder / name for name in (BEST_WEIGHTS, LAST_WEIGHTS, CURRENT_WEIGHTS)] + numbered
    return next((file for file in files if file.exists()), files[0])


def _read(file: Any, path: Path) -> Checkpoint:
    if not (file.parent / CONFIG_NAME).exists():
        raise LazygraphError(f"{path} has no {CONFIG_NAME} beside it. Put the one of its training there.")
    saved = read_saved(file)
    weights, (config, record) = weights_in(saved, file), _read_settings(file)
    model = config.model
    if "identity" in saved and model.name != LAZYGRAPH:  # A state for resuming leaves the scaling out.
        weights = config.scaling.fold(weights, model.head)
    # From 2024.3 to 2025.4, ALIGNN's classifiers end in one output, and their config does not say so.
    if model.classification and model.name != CLASSIC and len(weights.get("fc.weight", ())) == 1:
        model.num_classes = 1
    if model.name == ATOMWISE and model.use_penalty and "use_penalty" not in model.given:
        warnings.warn(
            f"The config of {path} is not a whole one, as ALIGNN saves it, so the keys that it lacks take "
            "the defaults of ALIGNN 2024.10 and later. For older weights, use the config of their training.",
            stacklevel=1,
        )
    try:
        reading = Reading(**record.get("reading", {"reader": "alignn"}))
    except (TypeError, ValueError) as error:
        raise LazygraphError(f"The {RECORD_NAME} of {path} is damaged ({error!r}). Restore it.") from error
    return Checkpoint(path, weights, config, reading, record)


def _read_settings(file: Any) -> tuple[Config, dict[str, Any]]:
    """Return the config and the record beside a file of weights, or with the record that the file holds.

    That one counts if the folder has none, or if a later run has left another scaling there.
    """
    with zipfile.ZipFile(file if isinstance(file, Path) else io.BytesIO(file.read_bytes())) as archive:
        if RECORD_IN_WEIGHTS not in archive.namelist():
            return read_run(file.parent)
        archive.filename = str(file)  # For the messages.
        copy = zipfile.Path(archive, RECORD_IN_WEIGHTS)
        if not (file.parent / RECORD_NAME).exists():
            return read_run(file.parent, copy)
        of_folder = read_run(file.parent)
        try:
            of_file = read_run(file.parent, copy)
        except LazygraphError as error:
            raise LazygraphError(
                f"{file} is of another run than the {CONFIG_NAME} beside it. "
                "Put it with the files of its own."
            ) from error
    return of_folder if of_folder[0].scaling == of_file[0].scaling else of_file
