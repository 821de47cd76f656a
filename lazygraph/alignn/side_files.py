"""The small files that ALIGNN's loaders leave for its trainer and its users."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from lazygraph.alignn.labels import Labels
from lazygraph.alignn.splits import Split
from lazygraph.structures import Structures

SPLIT_NAME = "ids_train_val_test.json"


def side_files(
    structures: Structures, labels: Labels, splits: Mapping[str, Split], prefix: str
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


def refuse_to_replace_split(folder: Path, splits: Mapping[str, Split]) -> None:
    """Raise if `folder` holds weights that were trained on other sets, which only its file remembers."""
    path = folder / SPLIT_NAME
    if not path.exists() or not any(folder.glob("*.pt")):
        return
    with suppress(KeyError, RecursionError, TypeError, ValueError):
        listed = json.loads(path.read_bytes())
        saved = {name: set(map(str, listed[f"id_{name}"])) for name in splits}
        now = {name: set(map(str, split.ids)) for name, split in splits.items()}
        # ALIGNN's own training set can lack a few, which it lost to rounding.
        if saved.pop("train") <= now.pop("train") and saved == now:
            return
    raise ValueError(
        f"{folder} holds a run that was trained on other sets, and its {SPLIT_NAME} would be overwritten. "
        "Pass another output_dir, or delete that run."
    )
