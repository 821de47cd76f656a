"""Predictions as CSV and extended XYZ, in which users' text stays text."""

from __future__ import annotations

import bz2
import csv
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from lazygraph.alignn.config import Config
from lazygraph.alignn.model import Outputs
from lazygraph.alignn.run_folder import naming_failures, writing
from lazygraph.common.files import partial_of
from lazygraph.common.printable import one_line, printable
from lazygraph.structures import Structures

Columns = dict[str, Tensor | Sequence[str]]

# A spreadsheet runs a cell that starts with one of these.
_FORMULA_STARTS = ("=", "+", "-", "@")
_COMPRESSORS: dict[str, Any] = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
# Besides the results of ASE's calculators, readers expect a certain form or meaning of these.
_KEYS_OF_XYZ = ("id", "lattice", "properties", "pbc", "virial", "virials", "origin")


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
    """Return a column as text. A number gets the fewest digits that give it back, and NaN an empty cell."""
    if not isinstance(column, Tensor):
        return (
            one_line(f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text) for text in column
        )
    numbers = (column.float() if column.dtype == torch.bfloat16 else column).numpy()
    return (str(number) if number == number else "" for number in numbers)


def result_columns(outputs: Outputs, config: Config) -> Columns:
    """Return the columns of the predictions, and of an ensemble's spread."""
    columns = prediction_columns(outputs["out"], config)
    if "spread" not in outputs:
        return columns
    spread = outputs["spread"]
    if config.model.classification:  # That of the predicted class's probability.
        spread = spread.gather(1, outputs["out"].argmax(1, keepdim=True))
    return columns | numbered("spread", spread)


@contextmanager
def appending(path: Path) -> Iterator[Callable[[str], None]]:
    """Yield a function that appends text. It compresses each piece by itself, as all three formats allow."""
    compress = _COMPRESSORS.get(path.suffix.lower(), bytes)
    # A pipe or a device cannot be replaced.
    is_special = path.exists() and not path.is_file()
    opened = path.open("wb") if is_special else _keeping_rows(path.resolve() if path.is_symlink() else path)
    with naming_failures(path), opened as file:

        def write(text: str) -> None:
            with naming_failures(path):
                file.write(compress(text.encode()))
                file.flush()

        yield write


@contextmanager
def _keeping_rows(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that replaces `path` once it is whole. If it never is, say where its rows are."""
    try:
        with writing(path, "wb") as file:
            yield file
    finally:
        partial = partial_of(path)
        if partial.exists() and partial.stat().st_size:
            print(one_line(f"What was finished is in {partial}."), file=sys.stderr)
        else:
            partial.unlink(missing_ok=True)


def as_csv(columns: Columns, with_header: bool) -> str:
    text = io.StringIO()
    write_rows(text, columns, with_header)
    return text.getvalue()


def as_frames(structures: Structures) -> str:
    """Return extended XYZ. Some ids and tags would not read back as ASE writes them, so this does."""
    import ase.io

    keys = {name: _as_key(name) for name in structures.tags}
    texts = []
    for row, atoms in enumerate(structures.replace(tags={}).to_ase()):
        if atoms.cell.rank < 3:  # Its stress is that of the box in which the model saw it.
            atoms.calc.results.pop("stress", None)
        fields = {key: structures.tags[name][row] for name, key in keys.items()}
        fields["id"] = atoms.info.pop("id")
        pairs = "".join(f" {key}={_quoted(str(value))}" for key, value in fields.items() if value)
        text = io.StringIO()
        ase.io.write(text, atoms, format="extxyz")
        size, comment, rows = text.getvalue().split("\n", 2)
        texts.append(f"{size}\n{comment}{pairs}\n{rows}")
    return "".join(texts)


def _as_key(name: str) -> str:
    """Return a tag's name as one word, which means nothing else in extended XYZ."""
    from ase.calculators.calculator import all_properties

    key = re.sub(r"[^\w.-]", "_", name)
    is_taken = key.lower() in (*_KEYS_OF_XYZ, *all_properties) or key.lower().endswith("-unit")
    return f"{key}_tag" if is_taken or not key else key


def _quoted(text: str) -> str:
    escaped = printable(" ".join(text.splitlines())).replace("\\", "\\\\").replace('"', '\\"')
    # To ASE, this start announces JSON.
    return '"' + escaped.replace("_JSON ", "_JSON_") + '"'
