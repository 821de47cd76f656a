"""`lazygraph predict`."""

import csv
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import Tensor

from lazygraph._printable import printable
from lazygraph.alignn.checkpoints import Checkpoint
from lazygraph.alignn.prediction import predict_batches
from lazygraph.cli import _loading as loading
from lazygraph.cli._alignn import COMPLAINTS, FileFormat, describe
from lazygraph.cli._wording import in_plain_words

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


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
) -> None:
    """Write the id and a trained ALIGNN model's prediction for each structure, in the order of the input."""
    from tqdm import tqdm

    with in_plain_words(*COMPLAINTS):
        if output and not output.absolute().parent.is_dir():
            raise ValueError(f"The folder of {output} does not exist. Create it.")
        checkpoint = Checkpoint.open(model)
        network = checkpoint.load_model()
        structures = checkpoint.reading.read(
            source, format=file_format, disorder=disorder.value, errors=errors.value
        )
        if not len(structures):
            raise ValueError(
                f"{source} holds no structure that can be read. Check it with `lazygraph inspect`."
            )
        batches = []
        with tqdm(
            desc="Predicting", total=len(structures), unit=" structures", leave=False, disable=None
        ) as bar:
            for batch in predict_batches(checkpoint, network, structures, batch_size, device):
                batches.append(batch)
                bar.update(len(batch))
        columns = _columns(torch.cat(batches), checkpoint.is_classifier)
        with output.open("w", newline="", encoding="utf-8") if output else nullcontext(sys.stdout) as stream:
            writer = csv.writer(stream, lineterminator="\n")
            writer.writerow(["id", *columns])
            writer.writerows(zip(map(_as_text, structures.ids), *map(_digits, columns.values()), strict=True))
    typer.echo(f"Predicted {describe(structures)}.", err=True)


def _columns(outputs: Tensor, is_classifier: bool) -> dict[str, Tensor]:
    if is_classifier:
        return {"prediction": outputs.argmax(1), "probability": outputs.amax(1).exp()}
    if outputs.shape[1] == 1:
        return {"prediction": outputs[:, 0]}
    return {f"prediction_{number}": column for number, column in enumerate(outputs.T)}


def _digits(values: Tensor) -> Iterator[str]:
    """The fewest digits that give each value back in its own precision."""
    return map(str, (values.float() if values.dtype == torch.bfloat16 else values).numpy())


def _as_text(name: str) -> str:
    return printable(f"'{name}" if name.lstrip().startswith(_FORMULA_STARTS) else name)
