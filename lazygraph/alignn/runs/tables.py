"""The CSV files of predictions, in which users' text stays text."""

import csv
from collections.abc import Iterator, Sequence
from typing import IO

import torch
from torch import Tensor

from lazygraph.alignn.config import Config
from lazygraph.common.printable import one_line

Columns = dict[str, Tensor | Sequence[str]]

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_rows(file: IO[str], columns: Columns, with_header: bool = True) -> None:
    writer = csv.writer(file, lineterminator="\n")
    if with_header:
        writer.writerow(map(one_line, columns))
    writer.writerows(zip(*map(_cells, columns.values()), strict=True))
    file.flush()


def numbered(name: str, values: Tensor) -> Columns:
    """Return the columns of (B, K) `values`. Several are called `name_0`, `name_1` and so on."""
    if values.shape[1] == 1:
        return {name: values[:, 0]}
    return {f"{name}_{number}": column for number, column in enumerate(values.T)}


def class_names(numbers: Tensor, config: Config) -> Tensor | list[str]:
    classes = config.scaling.classes
    return [classes[number] for number in numbers.tolist()] if classes else numbers


def prediction_columns(out: Tensor, config: Config) -> Columns:
    if not config.model.classification:
        return numbered("prediction", out)
    columns: Columns = {"prediction": class_names(out.argmax(1), config), "probability": out.amax(1).exp()}
    names = config.scaling.classes or range(out.shape[1])
    return columns | {f"probability_{name}": each for name, each in zip(names, out.exp().T, strict=True)}


def _cells(column: Tensor | Sequence[str]) -> Iterator[str]:
    """A number gets the fewest digits that give it back in its own precision. NaN leaves its cell empty."""
    if not isinstance(column, Tensor):
        return (
            one_line(f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text) for text in column
        )
    numbers = (column.float() if column.dtype == torch.bfloat16 else column).numpy()
    return (str(number) if number == number else "" for number in numbers)
