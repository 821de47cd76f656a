"""The rows of each batch that one rank trains and validates on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from lazygraph.alignn.runs.distributed import Rank
from lazygraph.alignn.runs.run import Run
from lazygraph.structures.ragged import Integers
from lazygraph.training import BudgetSampler

Batches = list[list[int]]


@dataclass
class Plan:
    """An epoch's order depends only on its number and on `random_state`, so a resumed run has the same."""

    run: Run
    rank: Rank
    random_state: Tensor

    def __post_init__(self) -> None:
        run, rank, size = self.run, self.rank, self.run.config.batch_size
        self._budgeted = None
        rows = run.sets["val"]
        if run.budget:
            ranks = {"rank": rank.index, "world_size": rank.world_size}
            self._budgeted = self._sampler(run.sets["train"], seed=self._shuffle_seed(0), **ranks)
            batches = [rows[batch] for batch in self._sampler(rows, shuffle=False, world_size=1)]
        else:
            # ALIGNN leaves out a last batch that is not full, and its losses are to be repeated.
            end = (
                len(rows) - len(rows) % size
                if run.reading.reader == "alignn" and len(rows) > size
                else len(rows)
            )
            batches = [rows[start : start + size] for start in range(0, end, size)]
        self.validation: Batches = [batch.tolist() for batch in batches[rank.index :: rank.world_size]]

    @property
    def steps(self) -> int:
        if self._budgeted is not None:
            return len(self._budgeted)
        return len(self.run.sets["train"]) // (self.run.config.batch_size * self.rank.world_size)

    def training(self, epoch: int) -> Batches:
        rows = self.run.sets["train"]
        if self._budgeted is not None:
            self._budgeted.set_epoch(epoch)
            return [rows[batch].tolist() for batch in self._budgeted]
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(self._shuffle_seed(epoch)))
        shape = self.steps, self.rank.world_size, self.run.config.batch_size
        return rows[order.numpy()[: np.prod(shape)]].reshape(shape)[:, self.rank.index].tolist()

    def _shuffle_seed(self, epoch: int) -> int:
        """Draw as ALIGNN's two `DataLoader`s do, which also draw a seed whenever their workers start."""
        workers_persist = self.run.config.num_workers > 0
        earlier = epoch + 2 if workers_persist and epoch else 3 * epoch + 1
        generator = torch.Generator().set_state(self.random_state)
        return int(torch.empty(earlier + 1, dtype=torch.int64).random_(generator=generator)[-1])

    def _sampler(self, rows: Integers, **options: Any) -> BudgetSampler:
        part = Subset(self.run.structures, rows)  # type: ignore[arg-type]
        collate = self.run.collate(self.rank.device)
        return BudgetSampler(part, collate, oversize="alone", **self.run.budget, **options)
