"""A run from start to end, on each of its ranks: the first weights, the folder, the epochs and the report."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from lazygraph.alignn.config import CONFIG_NAME, RECORD_NAME
from lazygraph.alignn.model import HEADS
from lazygraph.alignn.runs.checkpoints import Network, load_earlier, load_state, make_network
from lazygraph.alignn.runs.distributed import Rank
from lazygraph.alignn.runs.folder import FOLDS_RECORD, STATE, move_aside, write_json, writing
from lazygraph.alignn.runs.inference import describe_back_ends, naming_what_does_not_fit
from lazygraph.alignn.runs.loop import Loop
from lazygraph.alignn.runs.report import write_report
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.side_files import side_files
from lazygraph.alignn.splits import Split
from lazygraph.common.printable import one_line


def train(run: Run, rank: Rank) -> None:
    config = run.config
    if config.gpu_memory_fraction is not None and rank.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(config.gpu_memory_fraction)
    # The ranks must shuffle alike. By the time that they agree on a seed, each has read its files.
    seed = (torch.seed() if config.random_seed is None else config.random_seed) % 2**63
    seed = int(rank.total(torch.tensor(seed * rank.writes)))
    torch.manual_seed(seed)
    with naming_what_does_not_fit(None):
        network = make_network(config, run.fuse)
        _set_weights(run, network, rank)
        loop = Loop(run, rank, network, seed)

    if run.state:
        say(rank, f"Resuming after epoch {run.state['epoch']}.")
    for note in run.divided.notes:
        say(rank, note)
    if not len(run.sets["val"]):
        say(rank, "The validation set is empty, so best_model.pt will be the last epoch's.")
    sizes = "{:,} structures train, {:,} validate and {:,} test".format(*map(len, run.sets.values()))
    others = f" and {rank.world_size - 1} more" if rank.world_size > 1 else ""
    say(rank, f"{sizes}, on {rank.device}{others}.")
    precision = " Products: TF32." if run.uses_tf32(rank.device) else ""
    say(rank, describe_back_ends(network, loop.graphs) + precision)
    if rank.writes:
        _prepare_folder(run, rank)
    loop.fit()
    if rank.writes:
        write_report(run, network, rank.device, loop.history, loop.best_epoch)
        loop.save_state(is_finished=True)


def _set_weights(run: Run, network: Network, rank: Rank) -> None:
    if run.state:
        load_state(network, run.state["model"], run.folder / STATE)
    elif run.restart and (replaced := load_earlier(network, run.restart)):
        say(rank, f"The head ({', '.join(replaced)}) is replaced, as this run has other outputs.")
    if run.freeze:
        for name, module in network.named_modules():  # A module comes before those within it.
            module.requires_grad_(name.rpartition(".")[2] in HEADS)


def _prepare_folder(run: Run, rank: Rank) -> None:
    config, folder = run.config, run.folder
    if not run.state:
        clear_folder(folder, run.named, rank, with_folds=(folder / FOLDS_RECORD).exists())
        if (folder / CONFIG_NAME).exists():
            say(rank, f"{folder / CONFIG_NAME} becomes this run's own, with all that its flags have set.")
    record = config.record() | {"reading": run.reading.to_record(), "world_size": rank.world_size}
    record["elements"] = run.elements
    write_json(folder / RECORD_NAME, record, indent=4)
    write_json(folder / CONFIG_NAME, config.to_dict(), indent=4)
    run.divided.record.write(folder)
    splits = {name: Split(run.structures, rows, run.structures.ids) for name, rows in run.sets.items()}
    for name, content in side_files(run.structures, run.labels, splits, config.filename):
        with writing(folder / name, "wb") as file:
            file.write(content)


def clear_folder(folder: Path, named: list[Path], rank: Rank, with_folds: bool) -> None:
    if aside := move_aside(folder, named, with_folds):
        say(rank, f"The files that this run replaces are kept in {aside}.")


def say(rank: Rank, text: str) -> None:
    if rank.writes:
        print(one_line(text), file=sys.stderr, flush=True)
