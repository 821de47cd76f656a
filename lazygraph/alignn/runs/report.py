"""What a finished run says of its best model: predictions.csv, metrics.json and the figures."""

from __future__ import annotations

import sys
from collections.abc import Mapping

import numpy as np
import torch

from lazygraph.alignn.graphs import NetworkGraphs
from lazygraph.alignn.runs import alignn_files, figures
from lazygraph.alignn.runs.checkpoints import Network, load_weights, make_network, weights_of
from lazygraph.alignn.runs.folder import (
    BEST_WEIGHTS,
    LAST_WEIGHTS,
    METRICS,
    PREDICTIONS,
    SETS,
    write_json,
    write_tensors,
    writing,
)
from lazygraph.alignn.runs.inference import join, run_in_batches
from lazygraph.alignn.runs.losses import Pairs, terms_of
from lazygraph.alignn.runs.metrics import Results, as_line, judge_run, measure
from lazygraph.alignn.runs.run import Run
from lazygraph.alignn.runs.tables import Columns, class_names, numbered, prediction_columns, write_rows
from lazygraph.alignn.runs.weights import read_weights
from lazygraph.common.printable import one_line
from lazygraph.labels import TARGET


def write_report(
    run: Run, last: Network, device: torch.device, history: Mapping[str, list[list[float]]], best_epoch: int
) -> None:
    write_tensors(run.folder / LAST_WEIGHTS, weights_of(last))
    network = make_network(run.config, run.fuse).to(device)
    load_weights(network, read_weights(run.folder / BEST_WEIGHTS), run.folder / BEST_WEIGHTS)
    found = {name: _evaluate(run, network, device, name) for name in SETS if len(run.sets[name])}
    alignn_files.write_results(run, found)
    _write_predictions(run, found)

    results = {name: Results(found[name], run.structures.num_atoms[run.sets[name]]) for name in found}
    measured = {
        name: measure(run.config, run.target_names, results[name], results["train"]) for name in results
    }
    metrics = {name: dict.fromkeys(measured["train"]) | measured.get(name, {"count": 0}) for name in SETS}
    write_json(run.folder / METRICS, metrics, indent=4)
    files = f"{PREDICTIONS}, {METRICS}, learning_curve.png and parity.png"
    try:
        figures.draw_learning_curve(run, history, best_epoch)
        figures.draw_parity(run, found, metrics)
    except ModuleNotFoundError:
        files = f"{PREDICTIONS} and {METRICS}"
        print("The figures are left out, as matplotlib is not installed.", file=sys.stderr)

    print(f"The best model is that of epoch {best_epoch}.")
    for name in found:
        print(f"  {name:<5}  {as_line(metrics[name])}")
    print(one_line(f"See {files} in {run.folder}."))
    print(one_line(judge_run(metrics, run.target_names)), flush=True)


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
    columns: Columns = {"id": run.structures.ids.take(rows), "split": names[order].tolist()}
    if run.config.model.classification:
        columns["target"] = class_names(targets, run.config)
    else:
        columns |= numbered("target", targets.reshape(len(rows), -1))
    with writing(run.folder / PREDICTIONS) as file:
        write_rows(file, columns | prediction_columns(out, run.config))
