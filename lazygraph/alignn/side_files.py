"""The small files that ALIGNN's loaders leave for its trainer and its users."""

import json
import pickle
from collections.abc import Iterator, Mapping

import numpy as np

from lazygraph.alignn.labels import Labels
from lazygraph.alignn.splits import Split
from lazygraph.common.extras import needs_extra
from lazygraph.structures import Structures

SPLIT_NAME = "ids_train_val_test.json"


def side_files(
    structures: Structures, labels: Labels, splits: Mapping[str, Split], prefix: str, with_scaler: bool
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each."""
    raw_targets = labels.raw_targets(structures)
    assert raw_targets is not None
    targets = labels.scale(raw_targets).numpy(force=True)
    ids = {f"id_{name}": list(split.ids) for name, split in splits.items()}
    yield SPLIT_NAME, json.dumps(ids, default=lambda number: number.item()).encode()
    for name, split in splits.items():
        if len(values := targets[split.indices]):
            extremes = f"Max={np.nanmax(values)}\nMin={np.nanmin(values)}\n"
            yield f"{prefix}{name}_data_data_range", extremes.encode()
    if labels.classification_threshold is None and targets.ndim == 1:
        # The mean absolute deviation, against which a model's error is judged.
        known = targets[~raw_targets.isnan().numpy(force=True)]
        deviation = np.abs(known - known.mean()).mean()
        yield "mad", f"MAX val:{known.max()}\nMIN val:{known.min()}\nMAD val:{deviation}\n".encode()
    if with_scaler:
        rows = np.asarray(splits["train"].indices)
        with needs_extra("alignn"):
            from sklearn.preprocessing import StandardScaler
        scaler = StandardScaler()
        yield "sc.pkl", pickle.dumps(scaler.fit(targets[rows].reshape(len(rows), -1)))
