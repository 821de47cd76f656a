"""The training loop, whose steps do not wait for the GPU."""

from __future__ import annotations

import copy
import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR
from torch.utils.data import Subset

from lazygraph.alignn.checkpoint import Network, weights_of
from lazygraph.alignn.config import CLASSIC, Config
from lazygraph.alignn.inference import explaining_lack_of_memory, sampler_for
from lazygraph.alignn.metrics import UNITS, Pairs, Term
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.alignn.run_folder import BEST_WEIGHTS, CURRENT_WEIGHTS, STATE, write_json, write_tensors
from lazygraph.alignn.train.distributed import Rank
from lazygraph.alignn.train.loss import BatchLoss, Objective
from lazygraph.alignn.train.planning import History, Run
from lazygraph.alignn.train.report import write_batch_results
from lazygraph.common.printable import printable, progress_bar
from lazygraph.common.tf32 import tf32_products
from lazygraph.data import BudgetSampler, Loader
from lazygraph.engine.job import CPU
from lazygraph.errors import LazygraphError
from lazygraph.graph import Graph
from lazygraph.labels import TARGET
from lazygraph.structures.ragged import Integers

# The share of the steps over which ALIGNN raises the learning rate.
_WARM_UP = 0.3
# Labels and predictions leave the GPU after so many steps. Each time, the host waits for it.
_STEPS_KEPT_ON_DEVICE = 256
# With more targets, an epoch's line shows only the mean of their errors.
_TARGETS_SHOWN = 4

Batches = list[list[int]]  # The rows of each.


class BatchOrder:
    """The batches of one rank. They depend only on the epoch and on `seed`, so a resumed run has the same."""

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
        return sampler_for(part, graphs, **self.run.budget, **options)


class SetResults(NamedTuple):
    """What an epoch gave on one set. The first two are over all ranks, and the rest is this rank's."""

    losses: list[float]  # A row of the history.
    errors: dict[Term, list[float]]  # The mean absolute error of each target, and of each further term.
    batches: Batches
    pairs: list[Pairs]


class Trainer:
    """Trains `network` for the epochs that are left. `seed` decides the order of the structures."""

    def __init__(self, run: Run, rank: Rank, network: Network, seed: int) -> None:
        config, state = run.config, run.state or {}
        self.run, self.rank, self.network = run, rank, network
        self.order = BatchOrder(run, rank, state.get("seed", seed))
        self.history: History = state.get("history", {"train": [], "val": []})
        self.graphs = NetworkGraphs(config, rank.device, run.symmetry)
        self.identity = run.identity()
        targets = config.target_options().scale(run.structures.properties[TARGET].double())
        self.structures = run.structures.replace(properties=run.structures.properties | {TARGET: targets})
        self.objective = Objective(network, config).to(rank.device)
        self.shared_objective: torch.nn.Module = self.objective
        if rank.world_size > 1:
            warnings.filterwarnings("ignore", "Grad strides do not match")  # It means a head of one row.
            # Some parameters are unused, as nothing reads what the last layers give their edges.
            self.shared_objective = DistributedDataParallel(
                self.objective, broadcast_buffers=config.model.name == CLASSIC, find_unused_parameters=True
            )

        self.optimizer = _make_optimizer(network, config)
        if state:
            # Spawned ranks share the state's memory, and the optimizer would keep its step counts there.
            self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.schedule = _make_schedule(self.optimizer, config, self.order.steps, len(self.history["train"]))

    def fit(self) -> None:
        config = self.run.config
        for epoch in range(len(self.history["train"]), config.epochs):
            if self.run.stops_early(self.history):
                if self.rank.is_main:
                    print(f"Stopping, as the last {config.n_early_stopping} epochs were no better.")
                break
            self._run_epoch(epoch)

    def _run_epoch(self, epoch: int) -> None:
        config, device = self.run.config, self.rank.device
        start, title = time.monotonic(), f"Epoch {epoch + 1}/{config.epochs}"
        # On a CPU a fixed order of the sums costs next to nothing.
        with _deterministic(config.deterministic or device.type == "cpu"):
            with tf32_products(self.run.uses_tf32(device)):
                results = {"train": self._run_set(self.order.training(epoch), title, is_training=True)}
            with tf32_products(False):
                results["val"] = self._run_set(self.order.validation, title, is_training=False)
        for name, each in results.items():
            self.history[name].append(each.losses)
            if not math.isfinite(each.losses[0]):
                raise LazygraphError(
                    f"The loss is not finite in epoch {epoch + 1}, which is not saved. Lower the "
                    "learning_rate, and check the labels and the closest atoms with `lazygraph inspect`."
                )
        if self.rank.is_main:
            is_best = self.run.best_epoch(self.history) == epoch + 1
            self._save(results, is_best)
            parts = [self._describe(name, each) for name, each in results.items() if each.batches]
            mark = "  best" if is_best else ""
            print(title, *parts, f"{time.monotonic() - start:.1f} s{mark}", sep="  ", flush=True)

    def _run_set(self, batches: Batches, title: str, is_training: bool) -> SetResults:
        is_frozen_batch_norm = self.run.freeze and self.run.config.model.name == CLASSIC
        self.objective.train(is_training and not is_frozen_batch_norm)
        terms = torch.zeros(2, len(self.objective.terms), dtype=torch.float64, device=self.rank.device)
        on_host: list[Pairs] = []
        on_device: list[Pairs] = []
        is_shown = self.rank.is_main and self.run.config.progress
        with progress_bar(title, sum(map(len, batches)), is_shown) as bar:
            for step, graph in enumerate(Loader(self.structures, self.graphs, batch_sampler=batches), 1):
                with explaining_lack_of_memory(graph):
                    loss = self._step(graph, is_training)
                terms.add_(loss.terms, alpha=graph.num_structures)
                on_device.append(_copy_to(graph.device, loss.pairs))
                del loss  # A force field's keeps all that its batch computed.
                if step % _STEPS_KEPT_ON_DEVICE == 0 or step == len(batches):
                    on_host += [_copy_to(CPU, pairs) for pairs in on_device]
                    on_device.clear()
                bar.update(graph.num_structures)
        errors = {}
        for term in self.objective.terms:
            sums, counts = self.rank.total(self.objective.sum_errors(term, on_host))
            errors[term] = (sums / counts.clamp(min=1)).tolist()
        return SetResults(self.objective.history_row(self.rank.total(terms)), errors, batches, on_host)

    def _step(self, graph: Graph, is_training: bool) -> BatchLoss:
        config, device_type = self.run.config, self.rank.device.type
        if not is_training:
            with torch.set_grad_enabled(config.model.fits_forces):
                return self.objective(graph)
        # DGL has no kernels for bfloat16 on the CPU.
        is_mixed = config.use_amp and (device_type == "cuda" or not config.model.moves_atoms)
        with torch.enable_grad(), torch.autocast(device_type, torch.bfloat16, enabled=is_mixed):
            loss = self.shared_objective(graph)
        loss.total.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.schedule:
            self.schedule.step()
        return loss

    def _describe(self, name: str, results: SetResults) -> str:
        """Return one set's part of an epoch's line."""
        target_term, *further_terms = self.objective.terms
        of_targets = results.errors[target_term]
        if self.run.config.model.classification:
            return f"{name} loss {results.losses[0]:.4f}, accuracy {1 - of_targets[0]:.1%}"
        if 1 < len(of_targets) <= _TARGETS_SHOWN:
            named = zip(self.run.target_names, of_targets, strict=True)
            parts = [f"{target} {error:#.4g}" for target, error in named]
        else:
            parts = [f"{sum(of_targets) / len(of_targets):#.4g}"]
        for term in further_terms:
            (error,) = results.errors[term]
            parts.append(f"{term.title} {error:#.4g} {UNITS.get(term.title, '')}".rstrip())
        return printable(f"{name} MAE {', '.join(parts)}")

    def _save(self, results: dict[str, SetResults], is_best: bool) -> None:
        """Write an epoch's files. The state comes last, so a run that is killed here repeats the epoch."""
        folder, weights = self.run.folder, weights_of(self.network)
        for name, each in results.items():
            write_json(folder / f"history_{name}.json", self.history[name])
            if is_best:
                write_batch_results(self.run, name, each.batches, each.pairs)
        if is_best:
            write_tensors(folder / BEST_WEIGHTS, weights)
        write_tensors(folder / CURRENT_WEIGHTS, weights)
        self.save_state(is_finished=False)

    def save_state(self, is_finished: bool) -> None:
        """Write all that a run needs to resume."""
        schedule = self.schedule.state_dict() if self.schedule else {"lr_lambdas": [None, None]}
        state: dict[str, Any] = {
            # ALIGNN resumes from these four. Older releases of torch put a method in the scheduler's state.
            "epoch": len(self.history["train"]),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": {name: value for name, value in schedule.items() if not callable(value)},
            "best_loss": min(losses[0] for losses in self.history["val"]),
            # Without the scaling, whose rounding would change a resumed run.
            "model": {name: values.cpu() for name, values in self.network.state_dict().items()},
            "history": self.history,
            "seed": self.order.seed,
            "identity": self.identity,
            "is_finished": is_finished,
        }
        write_tensors(self.run.folder / STATE, state)


def _make_schedule(
    optimizer: torch.optim.Optimizer, config: Config, steps: int, done: int
) -> LRScheduler | None:
    """Return the learning rate's schedule after `done` epochs, each of so many `steps`."""
    total, warmup = (config.lr_total_epochs or config.epochs) * steps, config.warmup_steps
    if warmup is not None and warmup >= total:
        warnings.warn(
            f"The run has only {total:,} steps, so warmup_steps ({warmup:,}) is not used.", stacklevel=1
        )
        warmup = None
    if config.scheduler == "onecycle":
        # A warm-up of exactly one step makes torch divide by zero.
        share = _WARM_UP if warmup is None else max(warmup - 1e-9, 0.0) / total
        return OneCycleLR(
            optimizer, config.learning_rate, total_steps=total, pct_start=share, last_epoch=done * steps - 1
        )
    if warmup:
        return LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / warmup), last_epoch=done * steps - 1)
    return None


def _make_optimizer(network: Network, config: Config) -> torch.optim.Optimizer:
    """Return the config's optimizer. As in ALIGNN, biases and the convolutions' norms do not decay."""
    decaying, spared = [], []
    for name, parameter in network.named_parameters():
        if any(word in name for word in ("bias", "bn", "norm")):
            spared.append(parameter)
        else:
            decaying.append(parameter)
    groups: list[dict[str, Any]] = [{"params": decaying}, {"params": spared, "weight_decay": 0}]
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, config.learning_rate, momentum=0.9, weight_decay=config.weight_decay)
    return torch.optim.AdamW(groups, config.learning_rate, weight_decay=config.weight_decay)


@contextmanager
def _deterministic(is_asked: bool) -> Iterator[None]:
    """Have torch use only algorithms that give the same bits on every run."""
    if not is_asked or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    settings: Any = torch.utils.deterministic
    fills, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, False
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        settings.fill_uninitialized_memory = fills


def _copy_to(device: torch.device, pairs: Pairs) -> Pairs:
    """Copy labels and predictions, which lets go of their batch's memory."""
    return {
        name: (label.to(device, copy=True), prediction.to(device, copy=True))
        for name, (label, prediction) in pairs.items()
    }
