"""A trained folder: ALIGNN's config and weights, and the record of how its graphs were made."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lazygraph.alignn import configs
from lazygraph.alignn.runs.folder import BEST_WEIGHTS, CURRENT_WEIGHTS, LAST_WEIGHTS
from lazygraph.alignn.runs.reading import Reading
from lazygraph.errors import LazygraphError

if TYPE_CHECKING:
    from alignn.config import TrainingConfig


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
        weights = next(filter(Path.is_file, _by_preference(path) if path.is_dir() else [path]), None)
        if weights is None:
            raise LazygraphError(
                f"{path} is no file of weights, and no folder with a best_model.pt. Name a training's output."
            )
        config = configs.read_config(weights.with_name(configs.CONFIG_NAME))
        record = configs.read_record(weights.parent, config)
        try:
            return Checkpoint(weights, config, Reading(**record["reading"]), record["graph"])
        except (TypeError, ValueError) as error:
            raise configs.damaged_record(weights.parent, error) from error


def _by_preference(folder: Path) -> list[Path]:
    """Before 2024, ALIGNN numbered its checkpoints by their epoch."""
    numbered = sorted(folder.glob("checkpoint_[0-9]*.pt"), key=lambda path: (len(path.name), path.name))
    return [folder / name for name in (BEST_WEIGHTS, LAST_WEIGHTS, CURRENT_WEIGHTS)] + numbered[::-1]
