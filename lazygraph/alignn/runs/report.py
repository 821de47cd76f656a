"""What a finished run says of its best model: predictions.csv, metrics.json and the figures."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazygraph.alignn.graphs import NetworkGraphs
from lazygraph.alignn.runs import alignn_files, figures
from lazygraph.alignn.runs.checkpoints import Network, load_weights, make_network, weights_of
from lazygraph.alignn.runs.folder import BEST_WEIGHTS, LAST_WEIGHTS, SETS, write_json, write_tensors
from lazygraph.alignn.runs.inference import join, run_in_batches
from lazygraph.alignn.runs.losses import Pairs, terms_of
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.runs.tables import numbered, prediction_columns, write_rows
from lazygraph.alignn.runs.weights import read_weights
from lazygraph.common.files import replacing
from lazygraph.common.printable import printable
from lazygraph.labels import TARGET


def write_report(
    run: Run, last: Network, device: torch.device, history: Mapping[str, list[list[float]]], best_epoch: int
) -> None:
    weights, best = weights_of(last), read_weights(run.folder / BEST_WEIGHTS)
    write_tensors(run.folder / LAST_WEIGHTS, weights)
    filled = [name for name in SETS if len(run.sets[name])]
    found = {
        name: _evaluate(run, last, device, name)
        for name in alignn_files.sets_to_predict(run)
        if name in filled
    }
    alignn_files.write_last_results(run, found)

    network = last
    if not all(torch.equal(values, best[name]) for name, values in weights.items()):
        network, found = make_network(run.config, run.fuse).to(device), {}
        load_weights(network, best, run.folder / BEST_WEIGHTS)
    found = {name: found.get(name) or _evaluate(run, network, device, name) for name in filled}
    metrics = {name: _measure(run, found[name]) if name in found else {"count": 0} for name in SETS}
    metrics = {name: dict.fromkeys(metrics["train"]) | each for name, each in metrics.items()}
    _write_predictions(run, found)
    write_json(run.folder / "metrics.json", metrics, indent=4)
    files = "predictions.csv, metrics.json, learning_curve.png and parity.png"
    try:
        figures.draw_learning_curve(run, history, best_epoch)
        figures.draw_parity(run, found, metrics)
    except ModuleNotFoundError:
        files = "predictions.csv and metrics.json"
        print("The figures are left out, as matplotlib is not installed.", file=sys.stderr)

    print(f"The best model is that of epoch {best_epoch}.")
    for name in filled:
        numbers = [
            f"{kind} {value:#.4g}" for kind, value in metrics[name].items() if isinstance(value, float)
        ]
        print(f"  {name:<5}  {'  '.join(numbers)}")
    print(printable(f"See {files} in {run.folder}."))


def _evaluate(run: Run, network: Network, device: torch.device, name: str) -> Pairs:
    structures, terms = run.structures[run.sets[name]], terms_of(run.config)
    graphs, with_forces = NetworkGraphs(run.config, device, run.symmetry), run.config.model.fits_forces
    batches = run_in_batches(
        network.eval(), graphs, structures, with_forces, max_triplets=run.budget.get("max_triplets")
    )
    outputs = join(batches, *(term.output for term in terms))
    labels = structures.properties | structures.atom_properties | {TARGET: run.labels.targets(structures)}
    return {term.output: (labels[term.label], outputs[term.output]) for term in terms}


def _write_predictions(run: Run, found: Mapping[str, Pairs]) -> None:
    names = np.repeat(list(found), [len(run.sets[name]) for name in found])
    rows, order = np.unique(np.concatenate([run.sets[name] for name in found]), return_index=True)
    targets, out = (
        torch.cat(parts)[order] for parts in zip(*(pairs["out"] for pairs in found.values()), strict=True)
    )
    with replacing(run.folder / "predictions.csv") as file:
        write_rows(
            file,
            {
                "id": run.structures.ids.take(rows),
                "split": names[order].tolist(),
                **numbered("target", targets.reshape(len(rows), -1)),
                **prediction_columns(out, run.config.model.classification),
            },
        )


def _measure(run: Run, pairs: Pairs) -> dict[str, Any]:
    """A figure that the set cannot give, such as the R² of one structure, is None."""
    targets, out = pairs["out"]
    metrics: dict[str, Any] = {"count": len(out)}
    if run.config.model.classification:
        is_defined = len(targets.unique()) == out.shape[1] == 2 and out.isfinite().all()
        metrics["accuracy"] = (out.argmax(1) == targets).double().mean().item()
        metrics["roc_auc"] = None
        if is_defined:
            false_positives, true_positives = figures.roc_curve(targets, out)
            metrics["roc_auc"] = torch.trapezoid(true_positives, false_positives).item()
    else:
        columns = [_errors(*pair) for pair in zip(targets.reshape(out.shape).T, out.T, strict=True)]
        scores = [column["r2"] for column in columns if column["r2"] is not None]
        metrics |= _errors(targets, out) | {"r2": sum(scores) / len(scores) if scores else None}
        if len(columns) > 1:
            metrics["targets"] = dict(zip(run.target_names, columns, strict=True))
    for term in terms_of(run.config)[1:]:
        errors = _errors(*pairs[term.output])
        metrics |= {f"{term.title}_{kind}": errors[kind] for kind in ("mae", "rmse")}
    return metrics


def _errors(labels: Tensor, predictions: Tensor) -> dict[str, float | None]:
    is_known = ~labels.isnan()
    known = labels[is_known].double()
    errors = predictions.reshape(labels.shape)[is_known].double() - known
    squared, variance = errors.square().mean(), (known - known.mean()).square().mean()
    found = {"mae": errors.abs().mean(), "rmse": squared.sqrt(), "r2": 1 - squared / variance}
    return {name: value.item() if math.isfinite(value) else None for name, value in found.items()}
