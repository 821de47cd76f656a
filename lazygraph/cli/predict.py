"""`lazygraph predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lazygraph.alignn import Predictor
from lazygraph.alignn.inference import describe_back_ends
from lazygraph.alignn.predict_command import Destinations, input_files, write_predictions
from lazygraph.alignn.scoring import Scorer
from lazygraph.cli import _loading as loading
from lazygraph.cli._alignn import COMPLAINTS, FileFormat, Fuse, Symmetry, describe
from lazygraph.cli._loading import in_plain_words
from lazygraph.common.printable import one_line


def predict(
    model: Annotated[
        Path, typer.Argument(help="A trained folder, one of folds, a file of weights, or a zip.")
    ],
    sources: Annotated[list[str], typer.Argument(help="Files, folders, archives, quoted globs or stores.")],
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
    disorder: loading.Disorder = "raise",
    errors: loading.Errors = "raise",
    forces: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Also write energies, forces and stresses, as extended XYZ."),
    ] = None,
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: Annotated[loading.OnMissing, typer.Option(hidden=True)] = "keep",
    targets: loading.Targets = None,
    target_key: Annotated[
        list[str] | None,
        typer.Option("--target_key", "--target-key", help="The label to score on. By default the run's."),
    ] = None,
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
    """Write a trained model's prediction for each structure, and score it on the labels that there are."""
    options: dict[str, Any] = {"format": file_format, "disorder": disorder, "errors": errors}
    options |= loading.label_options(labels, units, missing) | {"elements": elements, "targets": targets}
    source = sources[0] if len(sources) == 1 else sources
    destinations = Destinations(output, forces, embeddings)
    with in_plain_words(*COMPLAINTS):
        predictor = Predictor(model, device=device, fuse=fuse, symmetry=symmetry)
        destinations.check(input_files(predictor, source, file_format, targets))
        if forces:
            predictor._check_force_field("Leave out --forces.")
        scorer = Scorer(predictor, target_key or ())
        structures = scorer.load(source, reader=reader, primitive=primitive, **options)
        if not len(structures):
            raise ValueError(
                f"{sources[0]} holds no structure that can be predicted. Check it with `lazygraph inspect`."
            )
        typer.echo(describe_back_ends(predictor._network, predictor._graphs), err=True)
        limits = {"batch_size": batch_size, "max_triplets": max_triplets}
        outputs = write_predictions(predictor, structures, destinations, list(scorer.labels), **limits)
    typer.echo(f"Predicted {describe(structures)}.", err=True)
    if predictor._is_force_field and not forces:
        typer.echo("This is a force field: --forces FILE.extxyz writes its forces and stresses.", err=True)
    if outputs:
        for line in scorer.describe(structures, outputs):
            typer.echo(one_line(line), err=True)
