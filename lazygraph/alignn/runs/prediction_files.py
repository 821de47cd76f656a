"""The files of `lazygraph predict`, which grow batch by batch and replace older ones only when whole."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import combinations
from pathlib import Path
from typing import IO, Any, NamedTuple

from lazygraph.alignn.config import Config
from lazygraph.alignn.model import Outputs
from lazygraph.alignn.runs.folder import naming_failures, writing
from lazygraph.alignn.runs.inference import join
from lazygraph.alignn.runs.predictor import Predictor
from lazygraph.alignn.runs.tables import Columns, numbered, prediction_columns, write_rows
from lazygraph.common.files import partial_of
from lazygraph.common.printable import one_line, printable
from lazygraph.structures import Structures

_COMPRESSORS: dict[str, Any] = {".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
# Besides the results of ASE's calculators, readers expect a certain form or meaning of these.
_KEYS_OF_XYZ = ("id", "lattice", "properties", "pbc", "virial", "virials", "origin")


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
    predictor: Predictor, structures: Structures, paths: Destinations, kept: list[str], **limits: int | None
) -> Outputs:
    """Write the results as they come, and return the `kept` outputs. `limits` go to `run_in_batches`."""
    predictor._warn_of_unseen_elements(structures)
    unseen = [" ".join(symbols) for symbols in predictor.unseen_elements(structures)]
    has_unseen, with_forces = any(unseen), bool(paths.forces) or "forces" in kept
    parts, done = [], 0
    with ExitStack() as files:
        table, frames, embeddings = (path and files.enter_context(_writer(path)) for path in paths)
        for outputs in predictor._batches(structures, with_forces, **limits):
            rows = slice(done, done + len(outputs["out"]))
            batch = structures[rows]
            columns: Columns = {"id": batch.ids} | _result_columns(outputs, predictor._config)
            if has_unseen:
                columns["unseen_elements"] = unseen[rows]
            (table or _print)(_as_csv(columns, not done))
            if embeddings:
                embeddings(
                    _as_csv({"id": batch.ids} | numbered("embedding", outputs["embeddings"]), not done)
                )
            if frames:
                frames(_as_frames(predictor._in_ases_units(outputs, batch)))
            parts.append({name: outputs[name] for name in kept})
            done = rows.stop
    return join(parts, *kept)


def _result_columns(outputs: Outputs, config: Config) -> Columns:
    columns = prediction_columns(outputs["out"], config)
    if "spread" not in outputs:
        return columns
    spread = outputs["spread"]
    if config.model.classification:  # That of the predicted class's probability.
        spread = spread.gather(1, outputs["out"].argmax(1, keepdim=True))
    return columns | numbered("spread", spread)


def _print(text: str) -> None:
    print(text, end="", flush=True)


@contextmanager
def _writer(path: Path) -> Iterator[Callable[[str], None]]:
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
    try:
        with writing(path, "wb") as file:
            yield file
    finally:
        if (partial := partial_of(path)).exists() and partial.stat().st_size:
            print(one_line(f"What was finished is in {partial}."), file=sys.stderr)
        else:
            partial.unlink(missing_ok=True)


def _as_csv(columns: Columns, with_header: bool) -> str:
    write_rows(text := io.StringIO(), columns, with_header)
    return text.getvalue()


def _as_frames(structures: Structures) -> str:
    """Return extended XYZ. Some ids and tags would not read back as ASE writes them, so this does."""
    import ase.io

    keys = {name: _as_key(name) for name in structures.tags}
    texts = []
    for row, atoms in enumerate(structures.replace(tags={}).to_ase()):
        if atoms.cell.rank < 3:  # Its stress is that of the box in which the model saw it.
            atoms.calc.results.pop("stress", None)
        fields = {key: structures.tags[name][row] for name, key in keys.items()} | {
            "id": atoms.info.pop("id")
        }
        pairs = "".join(f" {key}={_quoted(str(value))}" for key, value in fields.items() if value)
        ase.io.write(text := io.StringIO(), atoms, format="extxyz")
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
