"""`lazygraph predict`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from lazygraph.alignn import Predictor
from lazygraph.alignn.config import CONFIG_NAME, RECORD_NAME
from lazygraph.alignn.runs.inference import describe_back_ends
from lazygraph.alignn.runs.prediction_files import Destinations, write_predictions
from lazygraph.alignn.runs.reading import files_of
from lazygraph.cli import _loading as loading
from lazygraph.cli._alignn import COMPLAINTS, FileFormat, Fuse, Symmetry, describe
from lazygraph.cli._wording import in_plain_words


def predict(
    model: Annotated[Path, typer.Argument(help="A trained folder, a file of weights in it, or a zip.")],
    source: loading.Source,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", dir_okay=False, help="The CSV. By default it is printed.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option("--batch_size", "--batch-size", min=1, help="The most structures in a batch."),
    ] = None,
    max_triplets: Annotated[
        int | None,
        typer.Option(
            "--max_triplets",
            "--max-triplets",
            min=1,
            help="The most in a batch. By default what fits the GPU.",
        ),
    ] = None,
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
    embeddings: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Also write each structure's pooled features, as a CSV."),
    ] = None,
    reader: Annotated[
        loading.Reader | None, typer.Option(help="By default the one that the run used.")
    ] = None,
    primitive: Annotated[
        bool | None, typer.Option(help="Whether to reduce cells. By default as the run did.")
    ] = None,
    elements: loading.Elements = None,
    fuse: Fuse = True,
    symmetry: Symmetry = True,
) -> None:
    """Write the id and a trained ALIGNN model's prediction for each structure, in the order of the input."""
    options = {"format": file_format, "disorder": disorder.value, "errors": errors.value}
    options |= loading.label_options(labels, units, missing) | {"elements": elements}
    destinations = Destinations(output, forces, embeddings)
    with in_plain_words(*COMPLAINTS):
        predictor = Predictor(model, device=device, fuse=fuse, symmetry=symmetry)
        destinations.check(_inputs(predictor._path, source, file_format))
        if forces:
            predictor._check_force_field("Leave out --forces.")
        structures = predictor.load(source, reader=reader and reader.value, primitive=primitive, **options)
        if not len(structures):
            raise ValueError(
                f"{source} holds no structure that can be read. Check it with `lazygraph inspect`."
            )
    with in_plain_words(*COMPLAINTS):
        typer.echo(describe_back_ends(predictor._network, predictor._graphs), err=True)
        write_predictions(
            predictor, structures, destinations, batch_size=batch_size, max_triplets=max_triplets
        )
    typer.echo(f"Predicted {describe(structures)}.", err=True)
    if predictor._is_force_field and not forces:
        typer.echo("This is a force field: --forces FILE.extxyz writes its forces and stresses.", err=True)


def _inputs(weights: Path, source: str, format: str | None) -> Iterator[Path]:
    yield from (weights, weights.with_name(CONFIG_NAME), weights.with_name(RECORD_NAME))
    yield from map(Path, files_of(source, format))
