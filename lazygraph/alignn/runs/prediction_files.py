"""The files of `lazygraph predict`, which grow batch by batch and replace older ones only when whole."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import combinations
from pathlib import Path
from typing import IO, Any, NamedTuple

from lazygraph.alignn.runs.predictor import Predictor
from lazygraph.alignn.runs.tables import numbered, prediction_columns, write_rows
from lazygraph.common.files import partial_of, replacing
from lazygraph.common.printable import printable
from lazygraph.structures import Structures

_COMPRESSORS: dict[str, Any] = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


class Destinations(NamedTuple):
    """Each has the name of its flag. Without `output` the predictions are printed."""

    output: Path | None
    forces: Path | None
    embeddings: Path | None

    def check(self, inputs: Iterable[Path]) -> None:
        given = {flag: path for flag, path in self._asdict().items() if path}
        for path in given.values():
            if not path.resolve().parent.is_dir():
                raise ValueError(f"The folder of {path} does not exist. Create it.")
        for (first, path), (second, other) in combinations(given.items(), 2):
            if path.resolve() == other.resolve():
                raise ValueError(f"--{first} and --{second} are both {path}. Give each its own file.")
        taken = {flag: path for flag, path in given.items() if path.is_file()}
        for source in filter(Path.is_file, inputs) if taken else ():
            for flag, path in taken.items():
                if path.samefile(source):
                    raise ValueError(
                        f"--{flag} would overwrite {path}, which is an input. Choose another file."
                    )


def write_predictions(
    predictor: Predictor, structures: Structures, paths: Destinations, **limits: int | None
) -> None:
    """Write the results as they come. `limits` are those of `run_in_batches`."""
    is_classifier = predictor._config.model.classification
    with ExitStack() as files:
        table, frames, embeddings = (path and files.enter_context(_open(path)) for path in paths)
        done = 0
        for outputs in predictor._batches(structures, bool(frames), **limits):
            batch = structures[done : done + len(outputs["out"])]
            ids = {"id": batch.ids}
            write_rows(table or sys.stdout, ids | prediction_columns(outputs["out"], is_classifier), not done)
            if embeddings:
                write_rows(embeddings, ids | numbered("embedding", outputs["embeddings"]), not done)
            if paths.forces:
                _write_frames(frames, predictor._in_ases_units(outputs, batch), paths.forces.suffix)
            done += len(batch)


def _open(path: Path) -> AbstractContextManager[IO[str]]:
    if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
        return path.open("w", encoding="utf-8", newline="")
    return _keeping_rows(path.resolve() if path.is_symlink() else path)


@contextmanager
def _keeping_rows(path: Path) -> Iterator[IO[str]]:
    try:
        with replacing(path) as file:
            yield file
    finally:
        if (partial := partial_of(path)).exists() and partial.stat().st_size:
            print(printable(f"What was finished is in {partial}."), file=sys.stderr)
        else:
            partial.unlink(missing_ok=True)


def _write_frames(file: Any, structures: Structures, suffix: str) -> None:
    """Each batch is compressed by itself, as all three formats allow."""
    import ase.io

    texts = []
    for atoms in structures.to_ase():
        if atoms.cell.rank < 3:  # Its stress is that of the box in which the model saw it.
            atoms.calc.results.pop("stress", None)
        # ASE would leave an id with an unusual space or a backslash in a form that reads back as another.
        name = (
            printable(str(atoms.info.pop("id"))).replace("\n", " ").replace("\\", "\\\\").replace('"', '\\"')
        )
        ase.io.write(text := io.StringIO(), atoms, format="extxyz")
        size, comment, rows = text.getvalue().split("\n", 2)
        texts.append(f'{size}\n{comment} id="{name}"\n{rows}')
    file.buffer.write(_COMPRESSORS.get(suffix, bytes)("".join(texts).encode()))
    file.flush()
