"""What `lazygraph predict` does: read, write the results batch by batch, and score them on any labels."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.alignn.config import CONFIG_NAME, RECORD_NAME, Config
from lazygraph.alignn.inference import join
from lazygraph.alignn.label_options import EXTRA_FEATURES
from lazygraph.alignn.metrics import Results, as_line, compare_with_baselines, measure
from lazygraph.alignn.model import Outputs
from lazygraph.alignn.predict import Predictor
from lazygraph.alignn.prediction_files import Columns, appending, as_csv, as_frames, numbered, result_columns
from lazygraph.alignn.reading import files_of
from lazygraph.errors import StructureError
from lazygraph.io.options import InUse
from lazygraph.labels import OTHER_NAMES, REFERENCE_PREFIX, TARGET, is_total_energy
from lazygraph.structures import Structures

_FORCES = ("forces", f"{REFERENCE_PREFIX}forces", *OTHER_NAMES["forces"])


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
    has_unseen, with_forces = any(unseen), bool(paths.forces) or "forces" in kept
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


class Scorer:
    """Compares predictions with the labels that `keys` name, by default the run's own targets."""

    def __init__(self, predictor: Predictor, keys: Sequence[str]) -> None:
        self._predictor, self._config, self._are_named = predictor, predictor._config, bool(keys)
        self._choices = [tuple(keys)] if keys else _usual_keys(self._config)
        self._keys: tuple[str, ...] = ()
        self._labels: dict[str, Tensor] = {}

    @property
    def outputs(self) -> list[str]:
        """The outputs for which there are labels."""
        return list(self._labels)

    def load(self, source: Any, **options: Any) -> Structures:
        """Return the structures to predict, and keep their labels. A bad label costs only the score."""
        is_asked = self._are_named or options.get("targets") is not None
        in_use = InUse([EXTRA_FEATURES, *(key for keys in self._choices for key in keys)])
        options |= {"missing": "keep"}
        if options.get("labels") is not None or is_asked:
            structures = self._predictor.load(source, **options | {"labels": options.get("labels") or in_use})
        else:
            structures = self._load_with_any_labels(source, in_use, options)
        self._find_labels(structures)
        if is_asked and not self._labels:
            raise StructureError(
                f"No structure has the label {' and '.join(map(repr, self._choices[0]))}, so there is "
                "nothing to score. Name the label that the model predicts with --target_key."
            )
        if not structures.atom_properties:
            return structures
        # Labels on its atoms have kept a cell from being reduced.
        return self._predictor._in_its_cells(structures, options.get("reader"), options.get("primitive"))

    def _load_with_any_labels(self, source: Any, in_use: InUse, options: dict[str, Any]) -> Structures:
        """Read the source once with its labels, and only if that goes wrong once more without."""
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                labelled = self._predictor.load(source, **options | {"labels": in_use})
        except StructureError as error:
            structures = self._predictor.load(source, **options)
            self._give_up_scoring(str(error))
            return structures
        if labelled.report.skipped:
            structures = self._predictor.load(source, **options)
            if len(structures) != len(labelled):  # Some were skipped only for their labels.
                skipped_anyway = set(structures.report.skipped)
                remark = next(each for each in labelled.report.skipped if each not in skipped_anyway)
                self._give_up_scoring(remark.reason)
                return structures
        for warning in caught:
            warnings.warn(warning.message, stacklevel=1)
        return labelled

    def _give_up_scoring(self, cause: str) -> None:
        # The last of several lines offers to skip the structure, which is predicted all the same.
        cause = cause.rpartition("\n")[0] or cause
        warnings.warn(f"The predictions are not scored, as a label is faulty. {cause}", stacklevel=1)
        self._choices = []

    def _find_labels(self, structures: Structures) -> None:
        config, classes = self._config, self._config.scaling.classes
        offered = structures.tags if classes else structures.properties
        self._keys = next((keys for keys in self._choices if all(key in offered for key in keys)), ())
        if not self._keys:
            return
        if classes:
            # A class that the run does not know has a number that it never predicts.
            numbers = {text: place for place, text in enumerate(classes)} | {"": math.nan}
            texts = structures.tags[self._keys[0]]
            targets = torch.tensor([[numbers.get(text.strip(), len(classes))] for text in texts])
        else:
            columns = [structures.properties[key].reshape(len(structures), -1) for key in self._keys]
            targets = torch.cat(columns, 1).double()
        width = 1 if config.model.classification else config.model.output_features
        if targets.shape[1] != width or targets.isnan().all():
            return
        if (
            config.fits_energy_per_atom
            and is_total_energy(self._keys[0])
            and not any(config.scaling.is_total)
        ):
            targets = targets / structures.num_atoms.unsqueeze(1)
        self._labels["out"] = targets
        forces = [structures.atom_properties[key] for key in _FORCES if key in structures.atom_properties]
        if forces and self._predictor._is_force_field:
            self._labels["forces"] = forces[0]

    def describe(self, structures: Structures, outputs: Outputs) -> list[str]:
        """Return the lines that say how well the `outputs` agree with the labels."""
        config, targets = self._config, self._labels["out"]
        has_label = ~targets.isnan().all(1)
        targets = targets[has_label]
        if config.scaling.classes:
            targets = targets[:, 0].long()
        elif config.model.classification:
            targets = config.training_labels().scale(targets[:, 0]).clamp(min=0)
        pairs = {name: (labels, outputs[name]) for name, labels in self._labels.items()}
        pairs["out"] = targets, outputs["out"][has_label]
        results = Results(pairs, structures.num_atoms[has_label])
        names = self._keys
        if len(names) < targets[0].numel():
            names = tuple(f"{names[0]}_{column}" for column in range(targets[0].numel()))
        metrics = measure(config, names, results, results)
        where = f"the {len(targets):,} structures with a label"
        return [as_line(metrics), compare_with_baselines(metrics, names, where)]


def _usual_keys(config: Config) -> list[tuple[str, ...]]:
    """Return the names that the targets may have, the likeliest first. A label may hold several."""
    names = config.scaling.names
    if len(names) > 1:
        return [names, (names[0].removesuffix("_0"),)]
    if names:
        return [names]
    # ALIGNN and earlier releases did not record them.
    return [(TARGET,), ("total_energy",), ("energy",)] if config.model.fits_forces else [(TARGET,)]
