"""The names of the files that a training writes. `load` must not take them for data."""

import fnmatch
import re
from collections.abc import Collection

# The state comes first: once it is moved away, nothing can resume from a run that is half moved.
RUN_FILES = (
    "current_state.pt",
    *("best_model.pt", "current_model.pt", "last_model.pt"),
    *("config.json", "lazygraph.json", "folds.json", "ids_train_val_test.json", "sets.npz"),
    *("history_train.json", "history_val.json"),
    *("Train_results.json", "Val_results.json", "Test_results.json"),
    *("*train_data_data_range", "*val_data_data_range", "*test_data_data_range", "mad", "sc.pkl"),
    *("prediction_results_train_set.csv", "prediction_results_test_set.csv", "multi_out_predictions.json"),
    *("predictions.csv", "metrics.json", "learning_curve.png", "parity.png"),
)
# Each marks a folder as a run's.
_MARKS = ("lazygraph.json", "folds.json", "history_train.json")
_RUN_FILE = re.compile("|".join(map(fnmatch.translate, RUN_FILES)))


def written_by_a_run(folder: str, names: Collection[str]) -> set[str]:
    """Return those of a folder's `names` that are a training's results."""
    if not re.fullmatch(r"old_run_\d+", folder) and not any(mark in names for mark in _MARKS):
        return set()
    return {name for name in names if _RUN_FILE.match(name.removesuffix(".partial"))}
