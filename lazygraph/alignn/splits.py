"""ALIGNN's division into training, validation and test sets, and the small files that describe it."""

from __future__ import annotations

import json
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Subset

from lazygraph.alignn.label_options import LabelOptions
from lazygraph.structures import Structures
from lazygraph.structures.ids import Ids
from lazygraph.structures.ragged import Integers

SPLIT_NAME = "ids_train_val_test.json"


def prepare_batch(
    batch: Sequence[Any], device: torch.device | str | None = None, non_blocking: bool = False
) -> tuple[Any, torch.Tensor]:
    """Return `((g, lg), targets)` on `device`, or `(g, targets)` without a line graph."""
    *graphs, _, targets = batch
    graphs = [graph.to(device) for graph in graphs]
    return tuple(graphs) if len(graphs) > 1 else graphs[0], targets.to(device, non_blocking=non_blocking)


class Split(Subset[Structures]):
    """Some of the structures, not copied, with what ALIGNN's trainer asks of a dataset."""

    prepare_batch = staticmethod(prepare_batch)

    def __init__(self, structures: Structures, rows: Integers, ids: Sequence[Any]) -> None:
        super().__init__(structures, rows)  # type: ignore[arg-type]
        self.ids = ids.take(rows) if isinstance(ids, Ids) else [ids[row] for row in rows]

    def close(self) -> None:
        """The trainer closes ALIGNN's cache here, and there is none."""


class RankSampler(DistributedSampler[int]):
    """One rank's part of the training set. ALIGNN's trainer never sets the epoch, so `Loader` counts them."""

    def __init__(self, split: Split, world_size: int, rank: int) -> None:
        super().__init__(split, world_size, rank, shuffle=True, drop_last=True)
        self.world_size, self._is_epoch_set = world_size, False

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._is_epoch_set = epoch, True


class SetSize(NamedTuple):
    """The size of one set: a number, or else a ratio."""

    name: str
    number: int | None
    ratio: float | None

    def size(self, total: int) -> int:
        """Return the set's size. A ratio is rounded down, but not to zero if all sets can have one."""
        if self.number is not None:
            size = self.number
        elif self.ratio is not None:
            size = int(self.ratio * total)
            if self.ratio > 0 and total >= 3:
                size = max(size, 1)
        else:
            raise ValueError(f"n_{self.name} and {self.name}_ratio are both None. Give one of them.")
        if size < 0:
            raise ValueError(
                f"The {self.name} set would have {size} structures. Correct the sizes and ratios."
            )
        return size


def set_sizes(total: int, train: SetSize, val: SetSize, test: SetSize) -> tuple[int, int, int]:
    """Return the three sizes. Training takes what is left, unless its number or the ratios ask for less."""
    num_val, num_test = val.size(total), test.size(total)
    ratios = round(sum(size.ratio or 0 for size in (train, val, test)), 6)
    num_train = max(0, total - num_val - num_test)
    if train.number is not None or (train.ratio is not None and ratios > 1):
        num_train = train.size(total)
    elif train.ratio is not None and ratios < 1:
        num_train = min(num_train, train.size(total))
    if num_train + num_val + num_test > total:
        raise ValueError(
            f"The sets would have {num_train:,}, {num_val:,} and {num_test:,} structures, but only {total:,} "
            "have a target. Lower the sizes or the ratios."
        )
    return num_train, num_val, num_test


def shuffled(rows: Integers, seed: int) -> Integers:
    """Return the rows in the order that ALIGNN gives them."""
    order = list(range(len(rows)))
    random.Random(seed).shuffle(order)
    return rows[np.array(order, dtype=np.int64)]


def split_rows(rows: Integers, train: SetSize, val: SetSize, test: SetSize) -> list[Integers]:
    """Cut the rows into sets. The training set comes from the front, and the other two from the back."""
    num_train, num_val, num_test = set_sizes(len(rows), train, val, test)
    test_start = len(rows) - num_test
    return [rows[:num_train], rows[test_start - num_val : test_start], rows[test_start:]]


def side_files(
    structures: Structures, labels: LabelOptions, splits: Mapping[str, Split], prefix: str
) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file that ALIGNN's loaders leave for its trainer."""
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
