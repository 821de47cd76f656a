"""`lazygraph predict`."""

from pathlib import Path
from typing import Annotated

import typer

from lazygraph.alignn import configs
from lazygraph.alignn.runs.checkpoints import Checkpoint
from lazygraph.alignn.runs.prediction import Prediction, run_model
from lazygraph.cli import _loading as loading
from lazygraph.cli._alignn import COMPLAINTS, FileFormat, describe
from lazygraph.cli._predictions import write_frames, write_table
from lazygraph.cli._wording import in_plain_words
from lazygraph.io.progress import progress_bar


def predict(
    model: Annotated[Path, typer.Argument(help="A trained folder, or one of the files of weights in it.")],
    source: loading.Source,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="The CSV. By default it is printed.")
    ] = None,
    batch_size: Annotated[int, typer.Option("--batch_size", "--batch-size", min=1)] = 64,
    device: Annotated[str | None, typer.Option(help="By default the GPU, where there is one.")] = None,
    file_format: FileFormat = None,
    disorder: loading.Disorder = loading.OnDisorder.RAISE,
    errors: loading.Errors = loading.OnError.RAISE,
    forces: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Also write energies, forces and stresses, as extended XYZ."),
    ] = None,
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: loading.Missing = loading.OnMissing.RAISE,
) -> None:
    """Write the id and a trained ALIGNN model's prediction for each structure, in the order of the input."""
    label_options = loading.label_options(labels, units, missing)
    with in_plain_words(*COMPLAINTS):
        _check_paths(output, forces)
        checkpoint = Checkpoint.open(model)
        if forces and not checkpoint.is_force_field:
            raise ValueError(
                f"{checkpoint.weights} was not trained on an energy and forces. Leave out --forces."
            )
        network = checkpoint.load_model()
        structures = checkpoint.reading.read(
            source, format=file_format, disorder=disorder.value, errors=errors.value, **label_options
        )
        if not len(structures):
            raise ValueError(
                f"{source} holds no structure that can be read. Check it with `lazygraph inspect`."
            )
        batches = []
        with progress_bar("Predicting", len(structures)) as bar:
            for batch in run_model(checkpoint, network, structures, batch_size, device, bool(forces)):
                batches.append(batch)
                bar.update(len(batch.outputs))
        prediction = Prediction.join(batches)
        write_table(output, structures.ids, prediction.outputs, checkpoint.is_classifier)
        if forces:
            write_frames(forces, structures, prediction, configs.fits_energy_per_atom(checkpoint.config))
    typer.echo(f"Predicted {describe(structures)}.", err=True)
    if checkpoint.is_force_field and not forces:
        typer.echo("This is a force field: --forces FILE.extxyz writes its forces and stresses.", err=True)


def _check_paths(output: Path | None, forces: Path | None) -> None:
    for path in filter(None, (output, forces)):
        if not path.absolute().parent.is_dir():
            raise ValueError(f"The folder of {path} does not exist. Create it.")
    if output and forces and output.resolve() == forces.resolve():
        raise ValueError(f"--output and --forces are both {output}. Give each its own file.")
