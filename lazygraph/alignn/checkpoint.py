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

from lazygraph.alignn.config import ATOMWISE, CLASSIC, CONFIG_NAME, LAZYGRAPH, RECORD_NAME, Config, read_run
from lazygraph.alignn.model import HEADS, Alignn
from lazygraph.alignn.reading import Reading
from lazygraph.alignn.run_folder import (
    BEST_WEIGHTS,
    CURRENT_WEIGHTS,
    FOLDS_RECORD,
    LAST_WEIGHTS,
    RECORD_IN_WEIGHTS,
)
from lazygraph.alignn.scaling import Scaling
from lazygraph.alignn.weights import Weights, read_weights
from lazygraph.alignn.wrapper import Wrapper
from lazygraph.errors import LazygraphError

Network = Alignn | Wrapper

# In units of the new labels' spread. A head whose largest weight lies outside this range was trained on
# labels of another size, and one with a larger bias on labels with another zero.
_SMALLEST_WEIGHT, _LARGEST_WEIGHT = 0.005, 10.0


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
    load_state(network, _unfolded(network, weights), path)


def load_state(network: Network, state: Weights, path: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise LazygraphError(f"{path} does not fit its config.json. Restore that config. {error}") from error


def load_earlier(network: Network, earlier: Checkpoint) -> list[str]:
    """Start from another run's weights. Return the last layers that stay new, as those do not suit."""
    fresh, saved, head = network.state_dict(), earlier.weights, network.config.head
    before, scaling = earlier.config, network.scaler.scaling
    replaced = {name for name in HEADS if _shape_of(fresh, name) != _shape_of(saved, name)}
    is_same_task = before.model.classification == network.config.classification
    if not is_same_task or before.scaling.classes != scaling.classes:
        replaced.add(head)
    if head not in replaced:
        saved = _unfolded(network, _without_factor(saved, before, network))
        # ALIGNN's models hold the size and the zero of their old labels in the head.
        if scaling.scale and before.model.name != LAZYGRAPH:
            bias = saved[f"{head}.bias"]
            saved[f"{head}.bias"] = bias.where(bias.abs() <= _LARGEST_WEIGHT, 0)
            if not _SMALLEST_WEIGHT <= saved[f"{head}.weight"].abs().max() <= _LARGEST_WEIGHT:
                replaced.add(head)
    state = {name: values for name, values in saved.items() if name.partition(".")[0] not in replaced}
    state |= {name: values for name, values in fresh.items() if name.partition(".")[0] in replaced}
    load_state(network, state, earlier.path)
    return sorted(replaced)


def _without_factor(weights: Weights, before: Config, network: Network) -> Weights:
    """Divide the head by the `target_multiplication_factor` with which it was trained."""
    if before.scaling.factor == 1 or before.model.link != "identity":
        return weights
    width = network.config.num_outputs
    division = Scaling(scale=(1 / before.scaling.factor,) * width, mean=(0.0,) * width)
    return division.fold(weights, network.config.head)


def _shape_of(weights: Weights, layer: str) -> tuple[int, ...] | None:
    return weights[f"{layer}.weight"].shape if f"{layer}.weight" in weights else None


def _unfolded(network: Network, weights: Weights) -> Weights:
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


def _best_weights(folder: Any) -> Any:
    """Return the file that stands for a folder. Before 2024, ALIGNN numbered them by their epoch."""
    numbered = [file for file in folder.iterdir() if re.fullmatch(r"checkpoint_\d+\.pt", file.name)]
    numbered.sort(key=lambda file: (len(file.name), file.name), reverse=True)
    files = [folder / name for name in (BEST_WEIGHTS, LAST_WEIGHTS, CURRENT_WEIGHTS)] + numbered
    return next((file for file in files if file.exists()), files[0])


def _read(file: Any, path: Path) -> Checkpoint:
    if not (file.parent / CONFIG_NAME).exists():
        raise LazygraphError(f"{path} has no {CONFIG_NAME} beside it. Put the one of its training there.")
    weights, record_path = read_weights(file), None
    if not (file.parent / RECORD_NAME).exists():
        copy = zipfile.Path(io.BytesIO(file.read_bytes()), RECORD_IN_WEIGHTS)
        record_path = copy if RECORD_IN_WEIGHTS in copy.root.namelist() else None
    config, record = read_run(file.parent, record_path)
    model = config.model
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
