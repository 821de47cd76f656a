"""`lazygraph train`, with the flags of ALIGNN's train_alignn.py."""

import signal
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from lazygraph.alignn.train import command
from lazygraph.alignn.train.data import LabelKeys
from lazygraph.alignn.train.distributed import Rank
from lazygraph.alignn.train.planning import Run, TrainOptions, plan_run
from lazygraph.alignn.train.sets import SplitOptions
from lazygraph.cli import _loading as loading
from lazygraph.cli._alignn import COMPLAINTS, FileFormat, Fuse, Symmetry, describe
from lazygraph.cli._loading import in_plain_words
from lazygraph.common.printable import printable
from lazygraph.labels import TARGET

# Those of train_alignn.py. A start that only one of them has means that one, whatever other flags we add.
_ALIGNNS_FLAGS = (
    "--root_dir --config_name --output_dir --file_format --epochs --batch_size --device "
    "--classification_threshold --restart_model_path --target_key --id_key --force_key --atomwise_key "
    "--stresswise_key --additional_output_key"
).split()


class CommandWithShortFlags(TyperCommand):
    """Takes any unambiguous start of a flag for the flag, as argparse does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            flag: option for option in self.get_params(ctx) for flag in option.opts + option.secondary_opts
        }
        words, is_value = [], False
        for word in args:
            flag, equals, value = word.partition("=")
            if not is_value and flag.startswith("--") and flag != "--" and flag not in options:
                meant = [each for each in _ALIGNNS_FLAGS if each.startswith(flag)]
                meant = meant or [each for each in options if each.startswith(flag)]
                if len(meant) > 1:
                    ctx.fail(printable(f"{flag} could be {' or '.join(meant)}. Spell it out."))
                flag = meant[0] if meant else flag
            words.append(flag + equals + value)
            is_value = not is_value and not equals and not getattr(options.get(flag), "is_flag", True)
        return super().parse_args(ctx, words)


def _flag(name: str, help: str, **options: Any) -> Any:
    """Typer would spell the underscores as hyphens."""
    return typer.Option(f"--{name}", help=help, **options)


def train(
    config_name: Annotated[
        Path | None,
        _flag("config_name", "The settings, as in ALIGNN's config.json. By default our own model."),
    ] = None,
    root_dir: Annotated[str, _flag("root_dir", "A folder with id_prop.csv or .json, or any source.")] = "./",
    output_dir: Annotated[str, _flag("output_dir", "Where the outputs go.")] = "./",
    file_format: FileFormat = None,
    epochs: Annotated[int | None, _flag("epochs", "Overrides the config.", min=1)] = None,
    batch_size: Annotated[int | None, _flag("batch_size", "Overrides the config.", min=1)] = None,
    classification_threshold: Annotated[
        float | None, _flag("classification_threshold", "Targets above it are class 1, the rest class 0.")
    ] = None,
    target_key: Annotated[
        list[str] | None,
        _flag("target_key", "By default total_energy, or the only label. Repeat it for several."),
    ] = None,
    id_key: Annotated[str, _flag("id_key", "The key of a record's id.")] = LabelKeys.id,
    force_key: Annotated[str | None, _flag("force_key", "The key of the forces, by default forces.")] = None,
    atomwise_key: Annotated[
        str, _flag("atomwise_key", "The key of the atoms' targets.")
    ] = LabelKeys.atomwise,
    stresswise_key: Annotated[
        str | None, _flag("stresswise_key", "The key of the stress, by default stresses or stress.")
    ] = None,
    additional_output_key: Annotated[
        str, _flag("additional_output_key", "The key of a further output, such as a DOS.")
    ] = LabelKeys.additional,
    restart_model_path: Annotated[Path | None, _flag("restart_model_path", "Weights to start from.")] = None,
    device: Annotated[str | None, _flag("device", "cpu, cuda or cuda:N. By default all GPUs.")] = None,
    reader: Annotated[
        loading.Reader | None,
        _flag("reader", "By default lazygraph, or the one that the restarted model used."),
    ] = None,
    primitive: Annotated[
        bool | None, typer.Option(help="Whether the reader lazygraph reduces cells, as it does by default.")
    ] = None,
    extensive: Annotated[
        list[str] | None, typer.Option(help="A target that is a total, and grows with the cell. Repeat it.")
    ] = None,
    tie_tolerance: Annotated[
        float | None,
        _flag("tie_tolerance", "In Å, for k-nearest. A new run with the reader lazygraph takes 1e-4."),
    ] = None,
    disorder: loading.Disorder = "raise",
    errors: loading.Errors = "raise",
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: loading.Missing = "raise",
    targets: loading.Targets = None,
    split: Annotated[
        str | None,
        _flag("split", "A column of train, val and test, by default split, or an ids_train_val_test.json."),
    ] = None,
    group: Annotated[
        str | None, _flag("group", "A column whose equal values stay in one set. '' groups only copies.")
    ] = None,
    folds: Annotated[int | None, _flag("folds", "Cross-validate in this many folds.", min=2)] = None,
    fold: Annotated[int | None, _flag("fold", "Train only this fold, counted from 0.")] = None,
    max_triplets: Annotated[
        int | None, _flag("max_triplets", "Fill each batch up to this, in place of the config's size.", min=1)
    ] = None,
    resume: Annotated[
        bool, _flag("resume", "Go on after the last whole epoch in --output_dir, if any.")
    ] = False,
    freeze: Annotated[bool, _flag("freeze", "Train only the head of the restarted model.")] = False,
    elements: loading.Elements = None,
    fuse: Fuse = True,
    symmetry: Symmetry = True,
    tf32: Annotated[
        bool, typer.Option(help="Train a property model with TF32 products, on a GPU that has them.")
    ] = True,
) -> None:
    """Train a model of a property or a force field, building each batch's graphs when they are needed."""
    overrides = {
        "epochs": epochs,
        "batch_size": batch_size,
        "classification_threshold": classification_threshold,
    }
    keys = LabelKeys(
        id=id_key,
        targets=tuple(dict.fromkeys(target_key or ())),
        atomwise=atomwise_key,
        forces=force_key,
        stress=stresswise_key,
        additional=additional_output_key,
        extensive=tuple(filter(None, extensive)) if extensive else None,
    )
    reading: dict[str, Any] = {
        "targets": targets,
        "format": file_format,
        "disorder": disorder,
        "errors": errors,
    }
    reading |= loading.label_options(labels, units, missing) | {"elements": elements}
    with in_plain_words(*COMPLAINTS):
        rank = Rank.find(device)
        options = TrainOptions(
            root_dir=root_dir,
            output_dir=output_dir,
            config_name=config_name,
            overrides={name: value for name, value in overrides.items() if value is not None},
            keys=keys,
            split=SplitOptions(split=split, folds=folds, fold=fold, group=group),
            reading_options=reading,
            reader=reader,
            primitive=primitive,
            tie_tolerance=tie_tolerance,
            restart_model_path=restart_model_path,
            resume=resume,
            freeze=freeze,
            fuse=fuse,
            symmetry=symmetry,
            tf32=tf32,
            max_triplets=max_triplets,
        )
    try:
        with rank.in_job(), in_plain_words(*COMPLAINTS):
            command.run_command(options, rank, partial(_plan, rank), _train_rank)
    except KeyboardInterrupt:
        rank.say("Stopped. To go on after the last whole epoch, repeat the command with --resume.")
        raise typer.Exit(128 + signal.SIGINT) from None


def _plan(rank: Rank, options: TrainOptions, is_first: bool) -> Run:
    speaks = rank.is_main and is_first
    with in_plain_words(*COMPLAINTS, is_quiet=not speaks):
        run = plan_run(options, rank)
    if speaks:
        typer.echo(f"Read {describe(run.structures)}.", err=True)
        is_decided = options.primitive or options.keys.extensive is not None
        if run.structures.report.reduced and run.target_names == (TARGET,) and not is_decided:
            typer.echo(f"If the unnamed target grows with the cell, pass --extensive {TARGET}.", err=True)
    return run


def _train_rank(run: Run, rank: Rank) -> None:
    # No rank is quiet here, as a failed self-check concerns its GPU alone.
    with in_plain_words(*COMPLAINTS):
        command.train(run, rank)
