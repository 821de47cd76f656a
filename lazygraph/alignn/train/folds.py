"""The summary of a cross-validation, from the finished runs of its folds."""

from __future__ import annotations

import csv
import json
import statistics
from pathlib import Path
from typing import Any

from lazygraph.alignn.metrics import Metrics, as_line, summarize_run
from lazygraph.alignn.run_folder import (
    METRICS,
    PREDICTIONS,
    SETS,
    STATE,
    members_of,
    write_json,
    writing,
)
from lazygraph.alignn.train.set_record import read_set_record
from lazygraph.common.printable import one_line
from lazygraph.errors import LazygraphError


def summarize(folder: Path, names: tuple[str, ...]) -> None:
    """Report the mean of the folds' figures, and each structure's prediction from the fold that tests it."""
    members = members_of(folder)
    of_folds = [json.loads((member / METRICS).read_bytes()) for member in members]
    metrics = {name: _summary([each[name] for each in of_folds]) for name in SETS}
    write_json(folder / METRICS, metrics | {"folds": of_folds}, indent=4)
    _write_predictions(folder, members)

    print(f"The test sets of the {len(members)} folds:")
    for fold, each in enumerate(of_folds):
        print(f"  fold {fold}  {as_line(each['test'])}")
    means = {kind: value for kind, value in metrics["test"].items() if kind != "std"}
    print(f"  mean    {as_line(means)}\n  std     {as_line(metrics['test']['std'])}")
    print(one_line(f"See {PREDICTIONS} and {METRICS} in {folder}."))
    print(one_line(summarize_run(metrics, names)), flush=True)


def _summary(of_folds: list[Metrics]) -> Metrics:
    means, deviations = (_combine(of_folds, function) for function in (statistics.fmean, statistics.pstdev))
    return {"count": sum(each["count"] for each in of_folds), **means, "std": deviations}


def _combine(of_folds: list[Metrics], function: Any) -> Metrics:
    """Apply `function` to each figure, over the folds that have it."""
    combined: Metrics = {}
    for kind in [kind for kind in of_folds[0] if kind != "count"]:
        values = [each[kind] for each in of_folds if each.get(kind) is not None]
        if values and isinstance(values[0], dict):
            combined[kind] = _combine(values, function)
        else:
            combined[kind] = function(values) if values else None
    return combined


def _write_predictions(folder: Path, members: list[Path]) -> None:
    tested: dict[int, list[Any]] = {}
    for fold, member in enumerate(members):
        record = read_set_record(member / STATE)
        if record is None:
            raise LazygraphError(f"{member} has lost the list of its sets. Restore it from a copy.")
        with (member / PREDICTIONS).open(encoding="utf-8", newline="") as file:
            header, *lines = csv.reader(file)
        of_test = [[name, fold, *values] for name, split, *values in lines if split == "test"]
        tested.update(zip(sorted(record.sets["test"].tolist()), of_test, strict=True))
    with writing(folder / PREDICTIONS) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([header[0], "fold", *header[2:]])
        writer.writerows(tested[row] for row in sorted(tested))
