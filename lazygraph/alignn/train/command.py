"""The steps of `lazygraph train`: plan a run and train it on its ranks, once or for each fold."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from lazygraph.alignn.checkpoint import Network, load_state, make_network
from lazygraph.alignn.config import CONFIG_NAME, RECORD_NAME
from lazygraph.alignn.inference import describe_back_ends, explaining_lack_of_memory
from lazygraph.alignn.model import HEADS
from lazygraph.alignn.run_folder import (
    FOLDS_RECORD,
    STATE,
    fold_folder,
    locked,
    move_aside,
    read_folds,
    write_json,
    writing,
)
from lazygraph.alignn.splits import Split, side_files
from lazygraph.alignn.train import folds
from lazygraph.alignn.train.distributed import Rank
from lazygraph.alignn.train.fine_tuning import load_earlier
from lazygraph.alignn.train.loop import Trainer
from lazygraph.alignn.train.planning import Run, TrainOptions
from lazygraph.alignn.train.report import write_report
from lazygraph.errors import LazygraphError

# The command line wraps `plan_run` and `train`, to word their warnings. The flag marks the first run.
PlanStep = Callable[[TrainOptions, bool], Run]
TrainStep = Callable[[Run, Rank], None]


def run_command(options: TrainOptions, rank: Rank, plan: PlanStep, train: TrainStep) -> None:
    """Train one run, or each fold of a cross-validation in turn."""
    count = options.split.folds if options.split.fold is None else None
    restart = options.restart_model_path and str(options.restart_model_path)
    record = None if count is None else {"folds": count, "restart_model_path": restart}
    resumes = options.asks_to_resume()
    saved = read_folds(options.folder) if resumes else None
    if resumes and saved != record and (saved or (options.folder / STATE).exists()):
        flags = " ".join(f"--{name} {value}" for name, value in (saved or {}).items() if value)
        raise LazygraphError(
            f"The run in {options.folder} cannot resume, as it had {flags or 'no folds'}. Repeat its "
            "command, or start a new run without --resume and resume_checkpoint."
        )
    if count is None:
        _launch(plan(options, True), rank, train)
        return

    _check_restart_outlasts_the_folds(options, count)
    with ExitStack() as lock:
        for fold in range(count):
            # Each fold reads the data anew, so that only one copy is in memory.
            run = plan(_options_of_fold(options, fold), fold == 0)
            if rank.is_main and fold == 0:
                lock.enter_context(locked(options.folder))
                if saved is None:
                    _clear_folder(options.folder, run.inputs, rank, with_folds=not resumes)
                    write_json(options.folder / FOLDS_RECORD, record, indent=4)
            rank.say(f"Fold {fold}, of the folds 0 to {count - 1}:")
            _launch(run, rank, train)
            names = run.target_names
            del run
        if rank.is_main:
            folds.summarize(options.folder, names)


def _check_restart_outlasts_the_folds(options: TrainOptions, count: int) -> None:
    """Refuse to replace the restarted run, which each fold reads again."""
    if options.restart_model_path is None:
        return
    path = options.restart_model_path.resolve()
    source = path if path.is_dir() else path.parent
    folders = [options.folder, *options.folder.glob("fold_[0-9]*")]
    if source in [folder.resolve() for folder in folders]:
        raise LazygraphError(
            f"All {count} folds start from {options.restart_model_path}, but the files in "
            f"{options.folder} would be replaced. Choose another --output_dir."
        )


def _options_of_fold(options: TrainOptions, fold: int) -> TrainOptions:
    """Return one fold's options. Without a config, a new fold takes the first's, which may have resumed."""
    config_name, folder = options.config_name, fold_folder(options.folder, fold)
    if config_name is None and fold > 0 and not (options.resume and (folder / STATE).exists()):
        config_name = fold_folder(options.folder, 0) / CONFIG_NAME
    return replace(
        options,
        output_dir=str(folder),
        config_name=config_name,
        split=replace(options.split, fold=fold),
    )


def _launch(run: Run, rank: Rank, train: TrainStep) -> None:
    if run.is_finished:
        rank.say(f"The run in {run.folder} has finished. Nothing is changed.")
        return
    with ExitStack() as lock:
        if rank.is_main:
            lock.enter_context(locked(run.folder))
        rank.launch(partial(train, run))


def train(run: Run, rank: Rank) -> None:
    """Do one rank's part of a run: the first weights, the folder, the epochs and the report."""
    config = run.config
    if config.gpu_memory_fraction is not None and rank.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(config.gpu_memory_fraction)
    # The ranks must shuffle alike. By the time that they agree on a seed, each has read its files.
    seed = (torch.seed() if config.random_seed is None else config.random_seed) % 2**63
    seed = int(rank.total(torch.tensor(seed if rank.is_main else 0)))
    torch.manual_seed(seed)
    with explaining_lack_of_memory(None):
        network = make_network(config, run.fuse)
        _set_weights(run, network, rank)
        trainer = Trainer(run, rank, network, seed)

    if run.state:
        rank.say(f"Resuming after epoch {run.state['epoch']}.")
    for note in run.chosen.notes:
        rank.say(note)
    if not len(run.sets["val"]):
        rank.say("The validation set is empty, so best_model.pt will be the last epoch's.")
    sizes = "{:,} structures train, {:,} validate and {:,} test".format(*map(len, run.sets.values()))
    others = f" and {rank.world_size - 1} more" if rank.world_size > 1 else ""
    rank.say(f"{sizes}, on {rank.device}{others}.")
    precision = " Products: TF32." if run.uses_tf32(rank.device) else ""
    rank.say(describe_back_ends(network, trainer.graphs) + precision)
    if rank.is_main:
        _prepare_folder(run, rank)
    trainer.fit()
    if rank.is_main:
        write_report(run, network, rank.device, trainer.history)
        trainer.save_state(is_finished=True)


def _set_weights(run: Run, network: Network, rank: Rank) -> None:
    if run.state:
        load_state(network, run.state["model"], run.folder / STATE)
    elif run.restart and (replaced := load_earlier(network, run.restart)):
        rank.say(f"The head ({', '.join(replaced)}) is replaced, as it does not suit the new targets.")
    if run.freeze:
        for name, module in network.named_modules():  # A module comes before those within it.
            module.requires_grad_(name.rpartition(".")[2] in HEADS)


def _prepare_folder(run: Run, rank: Rank) -> None:
    config, folder = run.config, run.folder
    if not run.state:
        _clear_folder(folder, run.inputs, rank, with_folds=(folder / FOLDS_RECORD).exists())
        if (folder / CONFIG_NAME).exists():
            rank.say(f"{folder / CONFIG_NAME} becomes this run's own, with all that its flags have set.")
    record = config.record() | {"reading": run.reading.to_record(), "world_size": rank.world_size}
    record |= {"elements": run.elements, "keys": run.keys.to_record()}
    write_json(folder / RECORD_NAME, record, indent=4)
    write_json(folder / CONFIG_NAME, config.to_dict(), indent=4)
    run.chosen.record.write(folder)
    splits = {name: Split(run.structures, rows, run.structures.ids) for name, rows in run.sets.items()}
    for name, content in side_files(run.structures, config.target_options(), splits, config.filename):
        with writing(folder / name, "wb") as file:
            file.write(content)


def _clear_folder(folder: Path, inputs: list[Path], rank: Rank, with_folds: bool) -> None:
    if aside := move_aside(folder, inputs, with_folds):
        rank.say(f"The files that this run replaces are kept in {aside}.")
