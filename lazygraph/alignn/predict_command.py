"""The files of `lazygraph predict`: checking that they are free, and writing them batch by batch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from lazygraph.alignn.config import CONFIG_NAME, RECORD_NAME
from lazygraph.alignn.inference import join
from lazygraph.alignn.model import Outputs
from lazygraph.alignn.predict import Predictor
from lazygraph.alignn.prediction_files import Columns, appending, as_csv, as_frames, numbered, result_columns
from lazygraph.alignn.reading import files_of
from lazygraph.structures import Structures


class Destinations(NamedTuple):
    """The files to write, each under the name of its flag. Without `output` the predictions are printed."""

    output: Path | None
    forces: Path | None
    embeddings: Path | None

    def check(self, inputs: Iterable[Path]) -> None:
        """Refuse files that cannot be written, or that would replace each other or one of the `inputs`."""
        given = {flag: path for flag, path in self._asdict().items() if path}
        for path in given.values():
            if not path.resolve().parent.is_dir():
                raise ValueError(f"The folder of {path} does not exist. Create it.")
        for (first, path), (second, other) in combinations(given.items(), 2):
            if path.resolve() == other.resolve():
                raise ValueError(f"--{first} and --{second} are both {path}. Give each its own file.")
        taken = {flag: path for flag, path in given.items() if path.is_file()}
        if not taken:
            return
        for source in filter(Path.is_file, inputs):
            for flag, path in taken.items():
                if path.samefile(source):
                    raise ValueError(
                        f"--{flag} would overwrite {path}, which is an input. Choose another file."
                    )


def input_files(predictor: Predictor, source: Any, format: str | None, table: Path | None) -> Iterator[Path]:
    """Yield every file that the command reads."""
    for path in predictor._paths:
        yield from (path, path.with_name(CONFIG_NAME), path.with_name(RECORD_NAME))
    if table:
        yield table
    yield from map(Path, files_of(source, format))


def write_predictions(
    predictor: Predictor, structures: Structures, paths: Destinations, kept: list[str], **limits: int | None
) -> Outputs:
    """Write the results as they come, and return the `kept` outputs. `limits` go to `run_in_batches`."""
    predictor._warn_of_unseen_elements(structures)
    unseen = [" ".join(symbols) for symbols in predictor.unseen_elements(structures)]
    has_unseen, with_forces = any(unseen), bool(paths.forces) or "forces" in kept or "stress" in kept
    parts, done = [], 0
    with ExitStack() as files:
        add_rows = files.enter_context(appending(paths.output)) if paths.output else _print
        add_frames = files.enter_context(appending(paths.forces)) if paths.forces else None
        add_embeddings = files.enter_context(appending(paths.embeddings)) if paths.embeddings else None
        for outputs in predictor._batches(structures, with_forces, **limits):
            rows = slice(done, done + len(outputs["out"]))
            batch = structures[rows]
            ids: Columns = {"id": batch.ids}
            columns = ids | result_columns(outputs, predictor._config)
            if has_unseen:
                columns["unseen_elements"] = unseen[rows]
            add_rows(as_csv(columns, with_header=not done))
            if add_embeddings:
                add_embeddings(
                    as_csv(ids | numbered("embedding", outputs["embeddings"]), with_header=not done)
                )
            if add_frames:
                add_frames(as_frames(predictor._in_ases_units(outputs, batch)))
            parts.append({name: outputs[name] for name in kept})
            done = rows.stop
    return join(parts, *kept)


def _print(text: str) -> None:
    print(text, end="", flush=True)
