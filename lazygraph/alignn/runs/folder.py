"""The files of a run: their names, writing each whole or not at all, and moving an old run aside."""

from __future__ import annotations

import glob
import json
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

from lazygraph.alignn.config import CONFIG_NAME, RECORD_NAME
from lazygraph.alignn.side_files import SPLIT_NAME
from lazygraph.common.files import replacing

BEST_WEIGHTS, CURRENT_WEIGHTS, LAST_WEIGHTS = "best_model.pt", "current_model.pt", "last_model.pt"
STATE = "current_state.pt"
SETS = ("train", "val", "test")
# The state comes first: once it is gone, nothing can resume from a run that is half moved.
_WRITTEN = (
    STATE,
    BEST_WEIGHTS,
    CURRENT_WEIGHTS,
    LAST_WEIGHTS,
    CONFIG_NAME,
    RECORD_NAME,
    SPLIT_NAME,
    *(f"history_{name}.json" for name in SETS[:2]),
    *(f"{name.title()}_results.json" for name in SETS),
    *(f"*{name}_data_data_range" for name in SETS),
    "prediction_results_train_set.csv",
    "prediction_results_test_set.csv",
    "multi_out_predictions.json",
    "mad",
    "sc.pkl",
    "predictions.csv",
    "metrics.json",
    "learning_curve.png",
    "parity.png",
)
_OF_OLDER_ALIGNN = ("checkpoint_[0-9]*.pt",)


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    with replacing(path) as file:
        file.write(json.dumps(content, indent=indent) + "\n" * bool(indent))


def write_tensors(path: Path, content: Any) -> None:
    with replacing(path, "wb") as file:
        torch.save(content, file)


def move_aside(folder: Path, named: Sequence[Path]) -> Path | None:
    """Move all that a run wrote in `folder`, or would overwrite, to a new folder in it, and return that.

    The `named` files are copied, so that the command that names them can run again.
    """
    # Unlike Path.glob, this one finds a broken link in every release of Python.
    patterns = _WRITTEN + _OF_OLDER_ALIGNN * (folder / "history_val.json").exists()
    names = (name for pattern in patterns for name in glob.glob(pattern, root_dir=folder))  # noqa: PTH207
    old = [folder / name for name in names if not (folder / name).is_dir()]
    if not old:
        return None
    aside = next(path for number in count(1) if not (path := folder / f"old_run_{number}").exists())
    aside.mkdir()
    for path in old:
        if path.resolve() in map(Path.resolve, named):
            shutil.copy2(path, aside)
        else:
            path.rename(aside / path.name)
    return aside
