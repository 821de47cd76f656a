"""What a run says of its best model: predictions.csv, metrics.json, and the result files of ALIGNN."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lazygraph.alignn.checkpoint import Network, load_weights, make_network, weights_of
from lazygraph.alignn.inference import join, run_in_batches
from lazygraph.alignn.metrics import Pairs, Results, as_line, measure, summarize_run, terms_of
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.alignn.prediction_files import Columns, class_names, numbered, prediction_columns, write_rows
from lazygraph.alignn.run_folder import (
    BEST_WEIGHTS,
    LAST_WEIGHTS,
    METRICS,
    PREDICTIONS,
    SETS,
    write_json,
    write_tensors,
    writing,
)
from lazygraph.alignn.train import figures
from lazygraph.alignn.train.planning import History, Run
from lazygraph.alignn.weights import read_weights
from lazygraph.common.printable import one_line

# ALIGNN's name for each of the network's outputs.
_ALIGNNS_NAMES = {
    "out": "out",
    "atomwise": "atomwise_pred",
    "forces": "grad",
    "stress": "stress",
    "additional": "additional",
}


def write_report(run: Run, last: Network, device: torch.device, history: History) -> None:
    """Save the `last` weights, evaluate the best ones on every set, and write and print the results."""
    write_tensors(run.folder / LAST_WEIGHTS, weights_of(last))
    network = make_network(run.config, run.fuse).to(device)
    load_weights(network, read_weights(run.folder / BEST_WEIGHTS), run.folder / BEST_WEIGHTS)
    found = {name: _evaluate(run, network, device, name) for name in SETS if len(run.sets[name])}
    _write_test_results(run, found.get("test", {}))
    if run.config.write_predictions:
        _write_alignns_predictions(run, found)
    _write_predictions(run, found)

    results = {name: Results(found[name], run.structures.num_atoms[run.sets[name]]) for name in found}
    measured = {
        name: measure(run.config, run.target_names, results[name], results["train"]) for name in results
    }
    metrics = {name: dict.fromkeys(measured["train"]) | measured.get(name, {"count": 0}) for name in SETS}
    write_json(run.folder / METRICS, metrics, indent=4)
    files = f"{PREDICTIONS}, {METRICS}, learning_curve.png and parity.png"
    try:
        figures.draw_learning_curve(run, history)
        figures.draw_parity(run, found, metrics)
    except ModuleNotFoundError:
        files = f"{PREDICTIONS} and {METRICS}"
        print("The figures are left out, as matplotlib is not installed.", file=sys.stderr)

    print(f"The best model is that of epoch {run.best_epoch(history)}.")
    for name in found:
        print(f"  {name:<5}  {as_line(metrics[name])}")
    print(one_line(f"See {files} in {run.folder}."))
    print(one_line(summarize_run(metrics, run.target_names)), flush=True)


def _evaluate(run: Run, network: Network, device: torch.device, name: str) -> Pairs:
    structures, terms = run.structures[run.sets[name]], terms_of(run.config)
    graphs, with_forces = NetworkGraphs(run.config, device, run.symmetry), run.config.model.fits_forces
    batches = run_in_batches(
        network.eval(), graphs, structures, with_forces, max_triplets=run.budget.get("max_triplets")
    )
    outputs = join(batches, *(term.output for term in terms))
    targets = run.config.target_options().targets(structures)
    labels = structures.properties | structures.atom_properties | {"out": targets}
    return {term.output: (labels[term.output], outputs[term.output]) for term in terms}


def _write_predictions(run: Run, found: Mapping[str, Pairs]) -> None:
    names = np.repeat(list(found), [len(run.sets[name]) for name in found])
    rows, order = np.unique(np.concatenate([run.sets[name] for name in found]), return_index=True)
    targets = torch.cat([pairs["out"][0] for pairs in found.values()])[order]
    out = torch.cat([pairs["out"][1] for pairs in found.values()])[order]
    columns: Columns = {"id": run.structures.ids.take(rows), "split": names[order].tolist()}
    if run.config.model.classification:
        columns["target"] = class_names(targets, run.config)
    else:
        columns |= numbered("target", targets.reshape(len(rows), -1))
    with writing(run.folder / PREDICTIONS) as file:
        write_rows(file, columns | prediction_columns(out, run.config))


def write_batch_results(run: Run, name: str, batches: list[list[int]], results: list[Pairs]) -> None:
    """Write what each batch of the set `name` gave. `id` is that of its first structure."""
    records = []
    for rows, pairs in zip(batches, results, strict=True):
        ids = [run.structures.ids[row] for row in rows]
        record: dict[str, Any] = {"id": ids[0], "ids": ids}
        for output, key in _ALIGNNS_NAMES.items():
            record |= {f"target_{key}": [], f"pred_{key}": []}
            if output in pairs:
                label, prediction = pairs[output]
                prediction = _as_the_model_gives(run, prediction) if output == "out" else prediction
                record |= {f"target_{key}": label.tolist(), f"pred_{key}": prediction.tolist()}
        records.append(record)
    write_json(run.folder / f"{name.title()}_results.json", records)


def _write_test_results(run: Run, pairs: Pairs) -> None:
    """Write Test_results.json, in which each structure is a batch."""
    rows = run.sets["test"].tolist()
    results: list[Pairs] = [{} for _ in rows]
    for term in terms_of(run.config) if rows else ():
        sizes = run.structures.num_atoms[rows].tolist() if term.is_of_atoms else 1
        labels, predictions = (values.split(sizes) for values in pairs[term.output])
        for result, label, prediction in zip(results, labels, predictions, strict=True):
            result[term.output] = label, prediction
    write_batch_results(run, "test", [[row] for row in rows], results)


def _write_alignns_predictions(run: Run, found: Mapping[str, Pairs]) -> None:
    """Write the tables of predictions that ALIGNN's trainer writes for this kind of model."""
    model = run.config.model
    lists_training = model.output_features == 1 and not model.classification and not model.fits_forces
    for name in found.keys() & ({"train", "test"} if lists_training else {"test"}):
        targets, out = found[name]["out"]
        ids = run.structures.ids.take(run.sets[name])
        if model.classification or lists_training:
            prediction = out.argmax(1) if model.classification else out[:, 0]
            columns: Columns = {"target": targets.reshape(-1), "prediction": prediction}
            with writing(run.folder / f"prediction_results_{name}_set.csv") as file:
                write_rows(file, {"id": ids, **columns} if name == "test" else columns)
        elif out.shape[1] > 1:
            records = [
                {
                    "id": id,
                    "target": target.flatten().tolist(),
                    "predictions": _as_the_model_gives(run, row).tolist(),
                }
                for id, target, row in zip(ids, targets, out.split(1), strict=True)
            ]
            write_json(run.folder / "multi_out_predictions.json", records)


def _as_the_model_gives(run: Run, out: Tensor) -> Tensor:
    """Return the outputs in the shape that ALIGNN's class gives them."""
    is_squeezed = not run.config.model.is_pure and not run.config.model.classification
    return out.squeeze() if is_squeezed else out.squeeze(1)
