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

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR

from lazygraph.alignn.config import CLASSIC, Config
from lazygraph.alignn.graphs import NetworkGraphs
from lazygraph.alignn.runs import alignn_files
from lazygraph.alignn.runs.batches import Batches, Plan
from lazygraph.alignn.runs.checkpoints import Network, weights_of
from lazygraph.alignn.runs.distributed import Rank
from lazygraph.alignn.runs.folder import BEST_WEIGHTS, CURRENT_WEIGHTS, STATE, write_json, write_tensors
from lazygraph.alignn.runs.inference import naming_what_does_not_fit
from lazygraph.alignn.runs.losses import TERMS, UNITS, Objective, Pairs, terms_of
from lazygraph.alignn.runs.run import Run
from lazygraph.common.printable import printable
from lazygraph.common.tf32 import tf32_products
from lazygraph.data import Loader
from lazygraph.engine.job import CPU
from lazygraph.errors import LazygraphError
from lazygraph.io.jobs import progress_bar
from lazygraph.labels import TARGET

# The share of the steps over which ALIGNN raises the learning rate.
_WARM_UP = 0.3
# Labels and predictions leave the GPU after so many steps. Each time, the host waits for it.
_STEPS_KEPT_ON_DEVICE = 256
# With more targets, an epoch's line shows only the mean of their errors.
_TARGETS_SHOWN = 4


class Pass(NamedTuple):
    """`errors` are an `Objective`'s measures, over all ranks. `results` are those of this rank's batches."""

    errors: list[float]
    results: list[tuple[list[int], Pairs]]


class Loop:
    """Trains `network` for the epochs that are left. `seed` decides the order of the structures."""

    def __init__(self, run: Run, rank: Rank, network: Network, seed: int) -> None:
        self.run, self.rank, config, state = run, rank, run.config, run.state or {}
        self.plan = Plan(run, rank, state.get("seed", seed))
        self.history: dict[str, list[list[float]]] = state.get("history", {"train": [], "val": []})
        self.graphs, self.identity = NetworkGraphs(config, rank.device, run.symmetry), run.identity()
        targets = run.labels.scale(run.structures.properties[TARGET].double())
        labels = run.structures.properties | run.structures.atom_properties | {TARGET: targets}
        has_gaps = any(labels[term.label].isnan().any() for term in terms_of(config))
        self.structures = run.structures.replace(properties=run.structures.properties | {TARGET: targets})
        self.network = network
        self.objective = Objective(network, config, has_gaps).to(rank.device)
        self.shared: torch.nn.Module = self.objective
        if rank.world_size > 1:
            warnings.filterwarnings("ignore", "Grad strides do not match")  # It means a head of one row.
            # Some parameters are unused, as nothing reads what the last layers give their edges.
            self.shared = DistributedDataParallel(
                self.objective, broadcast_buffers=config.model.name == CLASSIC, find_unused_parameters=True
            )

        self.optimizer = _make_optimizer(network, config)
        if state:
            # Spawned ranks share the state's memory, and the optimizer would keep its step counts there.
            self.optimizer.load_state_dict(copy.deepcopy(state["optimizer"]))
        self.schedule = _make_schedule(self.optimizer, config, self.plan.steps, len(self.history["train"]))

    def fit(self) -> None:
        config = self.run.config
        for epoch in range(len(self.history["train"]), config.epochs):
            if epoch and config.n_early_stopping and epoch - self.best_epoch >= config.n_early_stopping:
                if self.rank.writes:
                    print(f"Stopping, as the last {config.n_early_stopping} epochs were no better.")
                break
            start, title = time.monotonic(), f"Epoch {epoch + 1}/{config.epochs}"
            # On a CPU a fixed order of the sums costs next to nothing.
            with _repeatably(config.deterministic or self.rank.device.type == "cpu"):
                with tf32_products(self.run.uses_tf32(self.rank.device)):
                    passes = {"train": self._pass(self.plan.training(epoch), title, is_training=True)}
                with tf32_products(False):
                    passes["val"] = self._pass(self.plan.validation, title, is_training=False)
            for name, (errors, _) in passes.items():
                self.history[name].append(self._losses(errors))
            if not all(math.isfinite(losses[-1][0]) for losses in self.history.values()):
                raise LazygraphError(
                    f"The loss is not finite in epoch {epoch + 1}, which is not saved. Lower the "
                    "learning_rate, and check the labels and the closest atoms with `lazygraph inspect`."
                )
            if self.rank.writes:
                is_best = self.best_epoch == epoch + 1
                self._save(passes, is_best)
                parts = [
                    self._describe(name, errors) for name, (errors, results) in passes.items() if results
                ]
                mark = "  best" if is_best else ""
                print(title, *parts, f"{time.monotonic() - start:.1f} s{mark}", sep="  ", flush=True)

    @property
    def best_epoch(self) -> int:
        """Counted from 1. Without a validation set it is the last."""
        losses = [row[0] for row in self.history["val"]]
        return losses.index(min(losses)) + 1 if len(self.run.sets["val"]) else len(losses)

    def _pass(self, batches: Batches, title: str, is_training: bool) -> Pass:
        objective, device = self.objective.train(is_training), self.rank.device
        model = self.run.config.model
        if self.run.freeze and model.name == CLASSIC:
            objective.eval()  # Batch norm keeps its statistics too.
        # DGL has no kernels for bfloat16 on the CPU.
        is_mixed = self.run.config.use_amp and (device.type == "cuda" or not model.moves_atoms)
        sums, results = torch.zeros(2, objective.num_measures, dtype=torch.float64, device=device), []
        on_host = 0
        loader = Loader(self.structures, self.graphs, batch_sampler=batches)
        is_shown = self.rank.writes and self.run.config.progress
        count = sum(map(len, batches))
        with progress_bar(title, count, is_shown) as bar:
            for batch, rows in zip(loader, batches, strict=True):
                with (
                    naming_what_does_not_fit(batch),
                    torch.set_grad_enabled(is_training or model.fits_forces),
                    torch.autocast(device.type, torch.bfloat16, enabled=is_training and is_mixed),
                ):
                    loss, errors, pairs = (self.shared if is_training else objective)(batch)
                if is_training:
                    with naming_what_does_not_fit(batch):
                        loss.backward()
                        self.optimizer.step()
                    self.optimizer.zero_grad()
                    if self.schedule:
                        self.schedule.step()
                del loss  # A force field's keeps all that its batch computed.
                sums.add_(errors, alpha=len(rows))
                results.append((rows, _copy_to(device, pairs)))
                if len(results) - on_host == _STEPS_KEPT_ON_DEVICE or len(results) == len(batches):
                    results[on_host:] = [(rows, _copy_to(CPU, pairs)) for rows, pairs in results[on_host:]]
                    on_host = len(results)
                bar.update(len(rows))
        sums, counts = self.rank.total(sums)
        return Pass((sums / counts.clamp(min=1e-12)).tolist(), results)

    def _losses(self, errors: list[float]) -> list[float]:
        """Return a row of ALIGNN's history: the total, and each term with its weight."""
        found = dict(zip(self.objective.terms, errors, strict=False))
        weighted = [found.get(term, 0.0) * getattr(self.run.config.model, term.weight) for term in TERMS]
        return [sum(weighted), *weighted]

    def _describe(self, name: str, errors: list[float]) -> str:
        if self.run.config.model.classification:
            return f"{name} loss {errors[0]:.4f}, accuracy {errors[-1]:.1%}"
        terms, targets = self.objective.terms[1:], self.run.target_names
        if self.objective.is_plain:
            of_targets, others = errors[:1], errors[1:]
        else:
            measures = errors[1 + len(terms) :]
            of_targets, others = measures[: len(targets)], measures[len(targets) :]
        if 1 < len(of_targets) <= _TARGETS_SHOWN:
            parts = [f"{target} {error:#.4g}" for target, error in zip(targets, of_targets, strict=True)]
        else:
            parts = [f"{sum(of_targets) / len(of_targets):#.4g}"]
        for term, error in zip(terms, others, strict=True):
            parts.append(f"{term.title} {error:#.4g} {UNITS.get(term.title, '')}".rstrip())
        return printable(f"{name} MAE {', '.join(parts)}")

    def _save(self, passes: dict[str, Pass], is_best: bool) -> None:
        """Write an epoch's files. The state comes last, so a run that is killed here repeats the epoch."""
        folder, weights = self.run.folder, weights_of(self.network)
        for name, (_, results) in passes.items():
            write_json(folder / f"history_{name}.json", self.history[name])
            if is_best:
                alignn_files.write_batches(self.run, name, results)
        for name in (BEST_WEIGHTS, CURRENT_WEIGHTS) if is_best else (CURRENT_WEIGHTS,):
            write_tensors(folder / name, weights)
        self.save_state(is_finished=False)

    def save_state(self, is_finished: bool) -> None:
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
            "seed": self.plan.seed,
            "identity": self.identity,
            "is_finished": is_finished,
        }
        write_tensors(self.run.folder / STATE, state)


def _make_schedule(
    optimizer: torch.optim.Optimizer, config: Config, steps: int, done: int
) -> LRScheduler | None:
    """`steps` are those of one epoch, and `done` is the number of epochs that are over."""
    total, warmup = (config.lr_total_epochs or config.epochs) * steps, config.warmup_steps
    if warmup is not None and warmup >= total:
        warnings.warn(
            f"The run has only {total:,} steps, so warmup_steps ({warmup:,}) is not used.", stacklevel=1
        )
        warmup = None
    if config.scheduler == "onecycle":
        # A warm-up of exactly one step makes torch divide by zero.
        share = _WARM_UP if warmup is None else (warmup - 1e-9) / total if warmup else 0.0
        return OneCycleLR(
            optimizer, config.learning_rate, total_steps=total, pct_start=share, last_epoch=done * steps - 1
        )
    if warmup:
        return LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / warmup), last_epoch=done * steps - 1)
    return None


def _make_optimizer(network: Network, config: Config) -> torch.optim.Optimizer:
    """As in ALIGNN, biases and the convolutions' norms are spared the weight decay."""
    groups: list[dict[str, Any]] = [{"params": []}, {"params": [], "weight_decay": 0}]
    for name, parameter in network.named_parameters():
        is_spared = any(word in name for word in ("bias", "bn", "norm"))
        groups[is_spared]["params"].append(parameter)
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, config.learning_rate, momentum=0.9, weight_decay=config.weight_decay)
    return torch.optim.AdamW(groups, config.learning_rate, weight_decay=config.weight_decay)


@contextmanager
def _repeatably(is_asked: bool) -> Iterator[None]:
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
