"""ALIGNN's division into training, validation and test sets."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DistributedSampler, Subset

from lazygraph.structures import Structures
from lazygraph.structures.ids import Ids
from lazygraph.structures.ragged import Integers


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
    """One rank's part of a split. ALIGNN's trainer never sets the epoch, so `Loader` counts them."""

    def __init__(self, split: Split, world_size: int, rank: int, shuffle: bool) -> None:
        super().__init__(split, world_size, rank, shuffle, drop_last=True)
        self.world_size, self._is_epoch_set = world_size, False

    def set_epoch(self, epoch: int) -> None:
        self.epoch, self._is_epoch_set = epoch, True


class Share(NamedTuple):
    """The size of one set: a number, or else a ratio."""

    name: str
    number: int | None
    ratio: float | None

    def size(self, total: int) -> int:
        if self.number is None and self.ratio is None:
            raise ValueError(f"n_{self.name} and {self.name}_ratio are both None. Give one of them.")
        size = int(self.ratio * total) if self.number is None else self.number  # type: ignore[operator]
        if size < 0:
            raise ValueError(
                f"The {self.name} set would have {size} structures. Correct the sizes and ratios."
            )
        return size


def split_rows(
    rows: Integers, train: Share, val: Share, test: Share, seed: int, keep_order: bool
) -> list[Integers]:
    """The training set comes from the front, and the other two from the back."""
    if train.ratio is None and val.ratio is not None and test.ratio is not None:
        train = train._replace(ratio=1 - val.ratio - test.ratio)
    total = len(rows)
    n_train, n_val, n_test = (share.size(total) for share in (train, val, test))
    if n_train + n_val + n_test > total:
        raise ValueError(
            f"The sets would have {n_train:,}, {n_val:,} and {n_test:,} structures, but only {total:,} have "
            "a target. Lower the sizes or the ratios."
        )
    order = list(range(total))
    if not keep_order:
        random.Random(seed).shuffle(order)
    rows = rows[np.array(order, dtype=np.int64)]
    # With neither of the other two sets, ALIGNN validates on everything.
    val_start = total - n_val - n_test if n_val + n_test else 0
    return [rows[:n_train], rows[val_start : total - n_test], rows[total - n_test :]]
