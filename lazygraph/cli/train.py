"""`lazygraph train`, with the flags of ALIGNN's train_alignn.py."""

import os
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from lazygraph.alignn import configs
from lazygraph.alignn.runs import training
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.alignn.runs.reading import Reading
from lazygraph.alignn.runs.training_data import Keys, read_training_data
from lazygraph.cli import _loading as loading
from lazygraph.cli._alignn import COMPLAINTS, FileFormat, Reader, describe
from lazygraph.cli._wording import in_plain_words


def _flag(name: str, help: str, **options: Any) -> Any:
    """Typer would spell the underscores as hyphens."""
    return typer.Option(f"--{name}", help=help, **options)


def train(
    config_name: Annotated[Path, _flag("config_name", "ALIGNN's config.json.")],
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
    id_key: Annotated[str, _flag("id_key", "The key of a record's id.")] = Keys.id,
    force_key: Annotated[str, _flag("force_key", "The key of the forces.")] = Keys.target_grad,
    atomwise_key: Annotated[
        str, _flag("atomwise_key", "The key of the atoms' targets.")
    ] = Keys.target_atomwise,
    stresswise_key: Annotated[str, _flag("stresswise_key", "The key of the stress.")] = Keys.target_stress,
    additional_output_key: Annotated[
        str, _flag("additional_output_key", "The key of a further output, such as a DOS.")
    ] = Keys.target_additional_output,
    restart_model_path: Annotated[Path | None, _flag("restart_model_path", "Weights to start from.")] = None,
    device: Annotated[str | None, _flag("device", "cpu, cuda or cuda:N. By default all GPUs.")] = None,
    reader: Annotated[
        Reader | None, _flag("reader", "By default lazygraph, or the one that the restarted model used.")
    ] = None,
    primitive: Annotated[
        bool | None, typer.Option(help="Whether the reader lazygraph reduces cells, as it does by default.")
    ] = None,
    tie_tolerance: Annotated[
        float | None, _flag("tie_tolerance", "In Å. With 1e-4, k-nearest graphs survive rotation.")
    ] = None,
    disorder: loading.Disorder = loading.OnDisorder.RAISE,
    errors: loading.Errors = loading.OnError.RAISE,
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: loading.Missing = loading.OnMissing.RAISE,
) -> None:
    """Train with ALIGNN's own trainer, building each batch's graphs when they are needed."""
    overrides = {
        "epochs": epochs,
        "batch_size": batch_size,
        "classification_threshold": classification_threshold,
    }
    keys = Keys(
        id_key, tuple(target_key or ()), atomwise_key, force_key, stresswise_key, additional_output_key
    )
    label_options = loading.label_options(labels, units, missing)
    with in_plain_words(*COMPLAINTS):
        training.choose_device(device)
        config = configs.read_config(config_name).model_copy(
            update={name: value for name, value in overrides.items() if value is not None}
            | {"output_dir": output_dir}
        )
        restart = Checkpoint.open(restart_model_path) if restart_model_path else None
        config = training.with_model_of(restart, config) if restart else config
        training.check_model(config)
        if restart and (changed := restart.options_changed_in(config)):
            warnings.warn(
                f"The config changes {changed}, with which {restart.weights} was trained.", stacklevel=1
            )
        structures, reading = read_training_data(
            root_dir,
            config,
            _choose_reading(reader, primitive, restart),
            keys,
            format=file_format,
            disorder=disorder.value,
            errors=errors.value,
            **label_options,
        )
        if tie_tolerance is None:
            tie_tolerance = restart.graph_options.get("tie_tolerance", 0.0) if restart else 0.0
        graph_options = configs.graph_options(config) | {"tie_tolerance": tie_tolerance}
    typer.echo(f"Read {describe(structures)}.", err=True)
    if structures.report.reduced:
        typer.echo("Their labels are unchanged: pass --no-primitive if those grow with the cell.", err=True)
    _launch(training.Training(config, structures, reading, graph_options, restart), every_gpu=device is None)


def _choose_reading(reader: Reader | None, primitive: bool | None, restart: Checkpoint | None) -> Reading:
    usual = restart.reading if restart else Reading("lazygraph", primitive=True)
    if (reader or usual.reader) == Reader.ALIGNN:
        if primitive is not None:
            raise ValueError(
                "ALIGNN's reader reduces CIFs and nothing else. To choose, pass --reader lazygraph."
            )
        return Reading("alignn")
    if primitive is None:
        primitive = usual.primitive or usual.reader == "alignn"
    return Reading("lazygraph", primitive)


def _launch(run: training.Training, every_gpu: bool) -> None:
    """As train_alignn.py does, take one process for each of Slurm's tasks, or else for each GPU."""
    tasks = int(os.environ.get("SLURM_NTASKS", "1"))
    gpus = torch.cuda.device_count() if every_gpu else 0
    if tasks > 1 and "SLURM_PROCID" in os.environ:
        run.run_rank(int(os.environ["SLURM_PROCID"]), tasks)
    elif gpus > 1:
        torch.multiprocessing.spawn(run.run_rank, (gpus,), nprocs=gpus)
    else:
        with in_plain_words(*COMPLAINTS):
            start = run.prepare()
        start()
