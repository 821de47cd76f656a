"""A run from start to end, on each of its ranks: the first weights, the folder, the epochs and the report."""

from __future__ import annotations

import sys

import torch

from lazygraph.alignn import configs
from lazygraph.alignn.runs.distributed import Rank
from lazygraph.alignn.runs.folder import STATE, move_aside, replacing, write_json
from lazygraph.alignn.runs.inference import describe_back_ends
from lazygraph.alignn.runs.loop import Loop
from lazygraph.alignn.runs.network import HEADS, Network
from lazygraph.alignn.runs.report import write_report
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.side_files import side_files
from lazygraph.alignn.splits import Split
from lazygraph.common.printable import printable


def train(run: Run, rank: Rank) -> None:
    config = run.config
    if config.gpu_memory_fraction is not None and rank.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(config.gpu_memory_fraction)
    # The ranks must shuffle alike. By the time that they agree on a seed, each has read its files.
    seed = torch.seed() // 2 if config.random_seed is None else config.random_seed
    torch.manual_seed(int(rank.total(torch.tensor(seed * rank.writes))))
    before = torch.get_rng_state()
    network = Network(config, run.fuse)
    # ALIGNN seeds after it has loaded a restart, but before it draws a new model.
    random_state = before if run.restart else torch.get_rng_state()
    _set_weights(run, network, rank)
    loop = Loop(run, rank, network, random_state)

    if run.state:
        _say(rank, f"Resuming after epoch {run.state['epoch']}.")
    sizes = "{:,} structures train, {:,} validate and {:,} test".format(*map(len, run.sets.values()))
    _say(
        rank,
        f"{sizes}, on {rank.device}" + f" and {rank.world_size - 1} more" * (rank.world_size > 1) + ".",
    )
    precision = " Products: TF32." if run.uses_tf32(rank.device) else ""
    _say(rank, describe_back_ends(network, loop.collate) + precision)
    if rank.writes:
        _prepare_folder(run, rank)
    loop.fit()
    if rank.writes:
        write_report(run, network, rank.device, loop.history, loop.best_epoch)
        loop.save_state(is_finished=True)


def _set_weights(run: Run, network: Network, rank: Rank) -> None:
    if run.state:
        network.load_weights(run.state["model"], run.folder / STATE)
    elif run.restart and run.start is not None:
        fresh = network.weights()
        is_other_kind = configs.is_classifier(run.restart.config) != configs.is_classifier(run.config)
        shapes = [{name: values.shape for name, values in each.items()} for each in (fresh, run.start)]
        replaced = [
            head for head in HEADS if shapes[0].get(f"{head}.weight") != shapes[1].get(f"{head}.weight")
        ]
        replaced = list(dict.fromkeys(["fc"] * is_other_kind + replaced))
        weights = {
            name: values for name, values in run.start.items() if name.partition(".")[0] not in replaced
        }
        weights |= {name: values for name, values in fresh.items() if name.partition(".")[0] in replaced}
        network.load_weights(weights, run.restart.weights)
        if replaced:
            _say(rank, f"The head ({', '.join(replaced)}) is replaced, as this run has other outputs.")
    if run.freeze:
        network.requires_grad_(False)
        for head in network.heads().values():
            head.requires_grad_(True)


def _prepare_folder(run: Run, rank: Rank) -> None:
    config, folder = run.config, run.folder
    folder.mkdir(parents=True, exist_ok=True)
    if not run.state and (aside := move_aside(folder, run.named)):
        _say(rank, f"The files that this run replaces are kept in {aside}.")
        if (folder / configs.CONFIG_NAME).exists():
            _say(
                rank,
                f"{folder / configs.CONFIG_NAME} becomes this run's own, with all that its flags have set.",
            )
    record = {"reading": run.reading.to_record(), "graph": run.graph_options, "world_size": rank.world_size}
    write_json(folder / configs.RECORD_NAME, record, indent=4)
    write_json(folder / configs.CONFIG_NAME, config.model_dump(), indent=4)
    splits = {name: Split(run.structures, rows, run.structures.ids) for name, rows in run.sets.items()}
    for name, content in side_files(
        run.structures, run.labels, splits, config.filename, config.standard_scalar_and_pca
    ):
        with replacing(folder / name, "wb") as file:
            file.write(content)


def _say(rank: Rank, text: str) -> None:
    if rank.writes:
        print(printable(text), file=sys.stderr, flush=True)
