"""The rows of each batch that one rank trains and validates on."""

from __future__ import annotations

from typing import Any

import numpy as np
from torch.utils.data import Subset

from lazygraph.alignn.graphs import NetworkGraphs
from lazygraph.alignn.runs.distributed import Rank
from lazygraph.alignn.runs.run import Run
from lazygraph.data import BudgetSampler
from lazygraph.structures.ragged import Integers

Batches = list[list[int]]


class Plan:
    """An epoch's order depends only on its number and on `seed`, so a resumed run has the same."""

    def __init__(self, run: Run, rank: Rank, seed: int) -> None:
        self.run, self.rank, self.seed = run, rank, seed
        rows, size = run.sets["val"], run.config.batch_size
        if run.budget:
            self._budgeted = self._sampler(
                run.sets["train"], seed=seed, rank=rank.index, world_size=rank.world_size
            )
            self.steps = len(self._budgeted)
            batches = [rows[batch] for batch in self._sampler(rows, shuffle=False, world_size=1)]
        else:
            self.steps = len(run.sets["train"]) // (size * rank.world_size)
            batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        self.validation: Batches = [batch.tolist() for batch in batches[rank.index :: rank.world_size]]

    def training(self, epoch: int) -> Batches:
        rows = self.run.sets["train"]
        if self.run.budget:
            self._budgeted.set_epoch(epoch)
            return [rows[batch].tolist() for batch in self._budgeted]
        rows = np.random.default_rng([self.seed, epoch]).permutation(rows)
        shape = self.steps, self.rank.world_size, self.run.config.batch_size
        return rows[: np.prod(shape)].reshape(shape)[:, self.rank.index].tolist()

    def _sampler(self, rows: Integers, **options: Any) -> BudgetSampler:
        part = Subset(self.run.structures, rows)  # type: ignore[arg-type]
        graphs = NetworkGraphs(self.run.config, self.rank.device)
        return BudgetSampler(part, graphs, oversize="alone", **self.run.budget, **options)
