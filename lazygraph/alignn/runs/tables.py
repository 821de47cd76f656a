"""The CSV files of predictions, in which users' text stays text."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

import torch
from torch import Tensor

from lazygraph.common.printable import printable

Columns = Mapping[str, Tensor | Sequence[str]]

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_rows(file: IO[str], columns: Columns, with_header: bool = True) -> None:
    writer = csv.writer(file, lineterminator="\n")
    if with_header:
        writer.writerow(columns)
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    file.flush()


def numbered(name: str, values: Tensor) -> dict[str, Tensor]:
    """Return the columns of (B, K) `values`. Several are called `name_0`, `name_1` and so on."""
    if values.shape[1] == 1:
        return {name: values[:, 0]}
    return {f"{name}_{number}": column for number, column in enumerate(values.T)}


def prediction_columns(out: Tensor, is_classifier: bool) -> dict[str, Tensor]:
    if not is_classifier:
        return numbered("prediction", out)
    return {"prediction": out.argmax(1), "probability": out.amax(1).exp()} | numbered(
        "probability", out.exp()
    )


def _cells(column: Tensor | Sequence[str]) -> Iterator[str]:
    """A number gets the fewest digits that give it back in its own precision. NaN leaves its cell empty."""
    if not isinstance(column, Tensor):
        return (
            printable(f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text) for text in column
        )
    numbers = (column.float() if column.dtype == torch.bfloat16 else column).numpy()
    return (str(number) if number == number else "" for number in numbers)
