"""Scoring the results of `lazygraph predict` on the labels that its structures have."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lazygraph.alignn.config import Config
from lazygraph.alignn.force_labels import ForceLabels
from lazygraph.alignn.label_options import EXTRA_FEATURES
from lazygraph.alignn.metrics import Results, as_line, compare_with_baselines, measure
from lazygraph.alignn.model import Outputs
from lazygraph.alignn.predict import Predictor
from lazygraph.errors import StructureError
from lazygraph.io.options import InUse
from lazygraph.labels import TARGET, is_per_atom, is_total_energy
from lazygraph.structures import Structures


class Scorer:
    """Compares predictions with the labels that `keys` name, by default the run's own targets.

    Attributes:
        labels: those that `load` has found, with the names and the units of the network's outputs.
    """

    def __init__(self, predictor: Predictor, keys: Sequence[str]) -> None:
        self._predictor, self._config, self._are_named = predictor, predictor._config, bool(keys)
        self._choices = [tuple(keys)] if keys else _usual_keys(self._config)
        self._keys: tuple[str, ...] = ()
        self.labels: dict[str, Tensor] = {}

    def load(self, source: Any, **options: Any) -> Structures:
        """Return the structures to predict, and keep their labels. A bad label costs only the score."""
        is_asked = self._are_named or options.get("targets") is not None
        in_use = InUse([EXTRA_FEATURES, *(key for keys in self._choices for key in keys)])
        options |= {"missing": "keep"}
        if options.get("labels") is not None or is_asked:
            structures = self._predictor.load(source, **options | {"labels": options.get("labels") or in_use})
        else:
            structures = self._load_with_any_labels(source, in_use, options)
        self._find_targets(structures)
        if is_asked and not self.labels:
            raise StructureError(
                f"No structure has the label {' and '.join(map(repr, self._choices[0]))}, so there is "
                "nothing to score. Name the label that the model predicts with --target_key."
            )
        if self.labels and self._predictor._is_force_field:
            self._add_force_labels(structures, ForceLabels(structures, options.get("units"), self._keys[0]))
        if not structures.atom_properties:
            return structures
        # Labels on its atoms have kept a cell from being reduced, and do not fit the smaller one.
        reduced = self._predictor._in_its_cells(structures, options.get("reader"), options.get("primitive"))
        if self.labels and len(reduced.numbers) < len(structures.numbers):
            self.labels.pop("forces", None)
            shares = (reduced.num_atoms.double() / structures.num_atoms).unsqueeze(1)
            self.labels["out"] *= shares.where(torch.tensor(self._config.scaling.is_total or False), 1)
        return reduced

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

    def _find_targets(self, structures: Structures) -> None:
        model, classes = self._config.model, self._config.scaling.classes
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
        width = 1 if model.classification else model.output_features
        if targets.shape[1] == width and not targets.isnan().all():
            self.labels["out"] = targets

    def _add_force_labels(self, structures: Structures, found: ForceLabels) -> None:
        """Make the energies totals or per atom, as the predictions are, and add the forces and the stress."""
        config, key, sizes = self._config, self._keys[0], structures.num_atoms.unsqueeze(1)
        trained = self._predictor._label_keys
        if any(config.scaling.is_total):
            if key not in (trained.get("extensive") or ()) and (key in found.of_alignn or is_per_atom(key)):
                self.labels["out"] *= sizes
        elif config.fits_energy_per_atom and is_total_energy(key) and key not in found.of_alignn:
            self.labels["out"] /= sizes
        readers = {"forces": found.forces, "stress": found.stress}
        offered = {*structures.properties, *structures.atom_properties}
        for name in readers.keys() & config.model.further_labels:
            try:
                label = readers[name](trained.get(name) if trained.get(name) in offered else None)
            except StructureError as error:
                warnings.warn(f"The score leaves out the {name}. {error}", stacklevel=1)
                continue
            if label is not None:
                self.labels[name] = label

    def describe(self, structures: Structures, outputs: Outputs) -> list[str]:
        """Return the lines that say how well the `outputs` agree with the labels."""
        config, targets = self._config, self.labels["out"]
        has_label = ~targets.isnan().all(1)
        targets = targets[has_label]
        if config.scaling.classes:
            targets = targets[:, 0].long()
        elif config.model.classification:
            targets = config.target_options().scale(targets[:, 0]).clamp(min=0)
        pairs = {name: (labels, outputs[name]) for name, labels in self.labels.items()}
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
