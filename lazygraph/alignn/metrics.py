"""A model's errors, each beside that of a baseline which knows nothing of the structures."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lazygraph.alignn.config import Config

Metrics = dict[str, Any]

_SET_NAMES = {"test": "the test set", "val": "the validation set", "train": "the training set"}
_TARGETS_NAMED = 3


class Term(NamedTuple):
    """An output of the network that has a label, and so a term in the loss."""

    output: str  # The network's name for it. The label has the same, but that of "out" is "target".
    weight: str  # The setting of the model.
    title: str
    is_of_atoms: bool = False


TARGET_TERM = Term("out", "graphwise_weight", "target")
# In the order of the columns of history_train.json, after the total.
TERMS = (
    TARGET_TERM,
    Term("atomwise", "atomwise_weight", "atomwise", is_of_atoms=True),
    Term("forces", "gradwise_weight", "force", is_of_atoms=True),
    Term("stress", "stresswise_weight", "stress"),
    Term("additional", "additional_output_weight", "additional"),
)
UNITS = {"force": "eV/Å", "stress": "GPa"}

Pairs = dict[str, tuple[Tensor, Tensor]]  # For each output in the loss, its label and its prediction.


def terms_of(config: Config) -> list[Term]:
    """Return the terms of the config's loss. The first is the target's."""
    outputs = {"out", *config.model.further_labels}
    if not config.model.atomwise_output_features:
        outputs.discard("atomwise")
    return [term for term in TERMS if term.output in outputs]


class Results(NamedTuple):
    """The labels and the predictions of some structures."""

    pairs: Pairs
    num_atoms: Tensor


def measure(config: Config, names: Sequence[str], results: Results, known: Results) -> Metrics:
    """Return the figures of `results`, whose targets have these `names`. The baselines learn from `known`.

    A figure that the structures cannot give, such as the R² of one, is None.
    """
    targets, out = results.pairs["out"]
    metrics: Metrics = {"count": len(out)}
    if config.model.classification:
        metrics |= _measure_classes(targets, out, known.pairs["out"][0])
    else:
        labels, constants = targets.reshape(out.shape), _constants(config, results, known)
        columns = [_errors(*each) for each in zip(labels.T, out.T, constants.T, strict=True)]
        scores = [column["r2"] for column in columns if column["r2"] is not None]
        metrics |= _errors(labels, out, constants) | {"r2": sum(scores) / len(scores) if scores else None}
        if len(columns) > 1:
            metrics["targets"] = dict(zip(names, columns, strict=True))
    for term in TERMS[1:]:
        if term.output in results.pairs:
            labels, predictions = results.pairs[term.output]
            # A force or a stress turns with its structure, so zero is the only constant that means anything.
            constant = torch.zeros(()) if term.title in UNITS else _median(known.pairs[term.output][0])
            errors = _errors(labels, predictions, constant.expand(labels.shape))
            metrics |= {f"{term.title}_{kind}": errors[kind] for kind in ("mae", "rmse")}
            metrics[f"baseline_{term.title}_mae"] = errors["baseline_mae"]
    return metrics


def _measure_classes(classes: Tensor, out: Tensor, known: Tensor) -> Metrics:
    metrics = {
        "accuracy": (out.argmax(1) == classes).double().mean().item(),
        "baseline_accuracy": (known.bincount().argmax() == classes).double().mean().item(),
        "roc_auc": None,
    }
    if len(classes.unique()) == out.shape[1] == 2 and out.isfinite().all():
        false_positives, true_positives = roc_curve(classes, out)
        metrics["roc_auc"] = torch.trapezoid(true_positives, false_positives).item()
    return metrics


def roc_curve(classes: Tensor, out: Tensor) -> Tensor:
    """Return the rates of false and of true positives, (2, thresholds), from (B, 2) log-probabilities."""
    scores, ranks = (out[:, 0] - out[:, 1]).unique(return_inverse=True)
    counts = torch.stack(
        [(ranks[classes == kind] + 1).bincount(minlength=len(scores) + 1) for kind in (0, 1)]
    )
    return counts.cumsum(1).double() / counts.sum(1, keepdim=True)


def _constants(config: Config, results: Results, known: Results) -> Tensor:
    """Return (B, K): each target's median, which no other constant beats on `known`.

    A total gets its median per atom times the atoms, where that is harder to beat.
    """
    labels = known.pairs["out"][0].double().reshape(len(known.num_atoms), -1)
    sizes = known.num_atoms.unsqueeze(1)
    plain, per_atom = _median(labels), _median(labels / sizes)
    is_better = (labels - per_atom * sizes).abs().nanmean(0) < (labels - plain).abs().nanmean(0)
    grows = is_better & torch.tensor(config.scaling.is_total or False)
    return torch.where(grows, per_atom * results.num_atoms.unsqueeze(1), plain)


def _median(values: Tensor) -> Tensor:
    """Return each column's median without NaN. Torch's own gives the lower of the two in the middle."""
    return (values.nanmedian(0).values - (-values).nanmedian(0).values) / 2


def _errors(labels: Tensor, predictions: Tensor, baseline: Tensor) -> dict[str, float | None]:
    is_known = ~labels.isnan()
    known = labels[is_known].double()
    errors = predictions.reshape(labels.shape)[is_known].double() - known
    squared, variance = errors.square().mean(), (known - known.mean()).square().mean()
    found = {
        "mae": errors.abs().mean(),
        "baseline_mae": (baseline[is_known] - known).abs().nanmean(),
        "rmse": squared.sqrt(),
        "r2": 1 - squared / variance,
    }
    return {name: value.item() if math.isfinite(value) else None for name, value in found.items()}


def as_line(metrics: Metrics) -> str:
    return "  ".join(f"{kind} {value:#.4g}" for kind, value in metrics.items() if isinstance(value, float))


def summarize_run(metrics: Mapping[str, Metrics], names: Sequence[str]) -> str:
    """Say whether a model beats its baselines, on the test set or else the best that there is."""
    name = next(name for name in _SET_NAMES if metrics[name]["count"])
    caveat = "No structure was held out, so nothing is known of new ones. " if name == "train" else ""
    return caveat + compare_with_baselines(metrics[name], names, _SET_NAMES[name])


def compare_with_baselines(metrics: Metrics, names: Sequence[str], where: str) -> str:
    """Say in one line whether the model beats each baseline. If it loses to any, name only those."""
    comparisons = list(_comparisons(metrics, names))
    unbeaten = [text for is_beaten, text in comparisons if not is_beaten]
    if unbeaten:
        return f"On {where}, the model does not beat {_first_few(unbeaten, ', nor ')}."
    beaten = [text for _, text in comparisons]
    return f"On {where}, the model beats {_first_few(beaten, ' and ')}."


def _comparisons(metrics: Metrics, names: Sequence[str]) -> Iterator[tuple[bool, str]]:
    """Yield for each baseline whether the model beats it, and its description with both figures."""
    if "accuracy" in metrics:
        ours, theirs = metrics["accuracy"], metrics["baseline_accuracy"]
        text = f"the baseline of the most common class (accuracy {ours:.1%} against {theirs:.1%})"
        yield ours > theirs, text
        return
    of_targets = metrics.get("targets") or {names[0]: metrics}
    errors = {f"a constant {name}": (each["mae"], each["baseline_mae"]) for name, each in of_targets.items()}
    errors["zero forces"] = metrics.get("force_mae"), metrics.get("baseline_force_mae")
    errors["zero stress"] = metrics.get("stress_mae"), metrics.get("baseline_stress_mae")
    for name, (error, baseline) in errors.items():
        if baseline is None:  # There are no such labels.
            continue
        if error is None:  # A prediction is not finite.
            error = math.inf
        yield error < baseline, f"the baseline of {name} (MAE {error:#.4g} against {baseline:#.4g})"


def _first_few(texts: list[str], conjunction: str) -> str:
    listed = conjunction.join(texts[:_TARGETS_NAMED])
    if len(texts) > _TARGETS_NAMED:
        listed += f" and {len(texts) - _TARGETS_NAMED:,} more"
    return listed
