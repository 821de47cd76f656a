"""A run from start to end, on each of its ranks: the first weights, the folder, the epochs and the report."""

from __future__ import annotations

import sys
from functools import partial

import torch

from lazygraph.alignn import configs
from lazygraph.alignn.runs.folder import STATE, move_aside, replacing, write_json
from lazygraph.alignn.runs.loop import Loop
from lazygraph.alignn.runs.network import HEADS, Network
from lazygraph.alignn.runs.report import write_report
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.runs.team import Member
from lazygraph.alignn.side_files import side_files
from lazygraph.alignn.splits import Split
from lazygraph.common.printable import printable


def train(run: Run, member: Member) -> None:
    if run.state and run.state["is_finished"] and run.state["epoch"] >= run.config.epochs:
        _say(
            member,
            f"The run in {run.folder} has finished its {run.state['epoch']} epochs. Nothing is changed.",
        )
    else:
        member.launch(partial(_train_rank, run))


def _train_rank(run: Run, member: Member) -> None:
    config = run.config
    if config.gpu_memory_fraction is not None and member.device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(config.gpu_memory_fraction)
    # The ranks must shuffle alike. By the time that they agree on a seed, each has read its files.
    seed = torch.seed() // 2 if config.random_seed is None else config.random_seed
    torch.manual_seed(int(member.total(torch.tensor(seed * member.writes))))
    before = torch.get_rng_state()
    network = Network(config, run.fuse)
    # ALIGNN seeds after it has loaded a restart, but before it draws a new model.
    random_state = before if run.restart else torch.get_rng_state()
    _set_weights(run, network, member)
    loop = Loop(run, member, network, random_state)

    if run.state:
        _say(member, f"Resuming after epoch {run.state['epoch']}.")
    sizes = "{:,} structures train, {:,} validate and {:,} test".format(*map(len, run.sets.values()))
    _say(
        member,
        f"{sizes}, on {member.device}" + f" and {member.world_size - 1} more" * (member.world_size > 1) + ".",
    )
    if member.writes:
        _prepare_folder(run, member)
    loop.fit()
    if member.writes:
        write_report(run, network, member.device, loop.history, loop.best_epoch)
        loop.save_state(is_finished=True)


def _set_weights(run: Run, network: Network, member: Member) -> None:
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
            _say(member, f"The head ({', '.join(replaced)}) is replaced, as this run has other outputs.")
    if run.freeze:
        network.requires_grad_(False)
        for head in network.heads().values():
            head.requires_grad_(True)


def _prepare_folder(run: Run, member: Member) -> None:
    config, folder = run.config, run.folder
    folder.mkdir(parents=True, exist_ok=True)
    if not run.state and (aside := move_aside(folder, run.named)):
        _say(member, f"The files that this run replaces are kept in {aside}.")
        if (folder / configs.CONFIG_NAME).exists():
            _say(
                member,
                f"{folder / configs.CONFIG_NAME} becomes this run's own, with all that its flags have set.",
            )
    record = {"reading": run.reading.to_record(), "graph": run.graph_options, "world_size": member.world_size}
    write_json(folder / configs.RECORD_NAME, record, indent=4)
    write_json(folder / configs.CONFIG_NAME, config.model_dump(), indent=4)
    splits = {name: Split(run.structures, rows, run.structures.ids) for name, rows in run.sets.items()}
    for name, content in side_files(
        run.structures, run.labels, splits, config.filename, config.standard_scalar_and_pca
    ):
        with replacing(folder / name, "wb") as file:
            file.write(content)


def _say(member: Member, text: str) -> None:
    if member.writes:
        print(printable(text), file=sys.stderr, flush=True)
