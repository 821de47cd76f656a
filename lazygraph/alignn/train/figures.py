"""A run's learning curve and parity plot."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lazygraph.alignn.metrics import UNITS, Pairs, roc_curve, terms_of
from lazygraph.alignn.run_folder import SETS, writing
from lazygraph.alignn.train.planning import History, Run
from lazygraph.common.printable import printable

# From Okabe and Ito's palette, which the color-blind can tell apart.
_COLORS = dict(zip(SETS, ("#0072B2", "#E69F00", "#CC79A7"), strict=True))
_PANEL_INCHES, _DOTS_AN_INCH, _COLUMNS = 4.2, 200, 3
# More targets, as of a spectrum, share one panel.
_MOST_PANELS = 12
_MOST_CLASSES_NAMED = 20
_MARGIN = 0.04
_MOST_POINTS = 100_000


def draw_learning_curve(run: Run, history: History) -> None:
    with _panels(run, "learning_curve.png", 1) as (axes,):
        curves = {
            name: [losses[0] for losses in rows] for name, rows in history.items() if len(run.sets[name])
        }
        for name, losses in curves.items():
            axes.plot(range(1, len(losses) + 1), losses, ".-", color=_COLORS[name], label=name, markersize=3)
        axes.axvline(run.best_epoch(history), color="gray", linestyle=":", label="best model")
        is_wide = 0 < 10 * min(map(min, curves.values())) < max(map(max, curves.values()))
        axes.set(xlabel="Epoch", ylabel="Loss", yscale="log" if is_wide else "linear")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.legend(frameon=False)


def draw_parity(run: Run, found: Mapping[str, Pairs], metrics: Mapping[str, Mapping[str, Any]]) -> None:
    """Plot predictions against labels. A classifier gets ROC curves or a confusion matrix."""
    if run.config.model.classification:
        with _panels(run, "parity.png", 1) as (axes,):
            if run.config.model.num_outputs > 2:
                _draw_confusion(axes, run, found)
            else:
                _draw_roc(axes, found, metrics)
        return
    names = run.target_names if len(run.target_names) <= _MOST_PANELS else ["target"]
    # A panel's title, its output, and the columns of that.
    views: list[tuple[str, str, int | slice]] = []
    for place, name in enumerate(names):
        views.append((printable(name), "out", place if len(names) > 1 else slice(None)))
    for term in terms_of(run.config)[1:]:
        unit = f" ({UNITS[term.title]})" if term.title in UNITS else ""
        views.append((term.title + unit, term.output, slice(None)))
    with _panels(run, "parity.png", len(views)) as panels:
        for axes, (title, output, column) in zip(panels, views, strict=True):
            for name, pairs in found.items():
                labels, predictions = (each.reshape(len(each), -1)[:, column] for each in pairs[output])
                _scatter(axes, name, labels.flatten(), predictions.flatten())
            low, high = min(axes.dataLim.min), max(axes.dataLim.max)
            margin = _MARGIN * (high - low or 1)
            limits = low - margin, high + margin
            axes.plot(limits, limits, color="gray", linewidth=0.8, zorder=0)
            axes.set(xlim=limits, ylim=limits, aspect="equal")
            axes.set_xlabel(f"Given {title}", parse_math=False)
            axes.set_ylabel(f"Predicted {title}", parse_math=False)
            axes.legend(loc="upper left")


def _scatter(axes: Any, name: str, labels: Tensor, predictions: Tensor) -> None:
    error = (predictions.double() - labels).abs().nanmean()
    points = (values[:: math.ceil(len(values) / _MOST_POINTS)].double() for values in (labels, predictions))
    axes.scatter(
        *points, s=12, alpha=0.7, linewidths=0, color=_COLORS[name], label=f"{name}, MAE {error:#.3g}"
    )


def _draw_roc(axes: Any, found: Mapping[str, Pairs], metrics: Mapping[str, Mapping[str, Any]]) -> None:
    axes.plot([0, 1], [0, 1], color="gray", linewidth=0.8, label="chance")
    for name, pairs in found.items():
        if (area := metrics[name]["roc_auc"]) is not None:
            axes.plot(*roc_curve(*pairs["out"]), color=_COLORS[name], label=f"{name}, AUC {area:.3f}")
    axes.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
    axes.legend(frameon=False, loc="lower right")


def _draw_confusion(axes: Any, run: Run, found: Mapping[str, Pairs]) -> None:
    name, count = list(found)[-1], run.config.model.num_outputs
    classes, out = found[name]["out"]
    counts = (classes * count + out.argmax(1)).bincount(minlength=count**2).reshape(count, count)
    axes.figure.colorbar(axes.imshow(counts, cmap="Blues", vmin=0), label=f"Structures in the {name} set")
    axes.set(xlabel="Predicted class", ylabel="Given class")
    if count <= _MOST_CLASSES_NAMED:
        names = [printable(str(each)) for each in run.config.scaling.classes or range(count)]
        axes.set_xticks(range(count), names, rotation=90, parse_math=False)
        axes.set_yticks(range(count), names, parse_math=False)


@contextmanager
def _panels(run: Run, name: str, count: int) -> Iterator[list[Any]]:
    """Yield a new figure's axes, and then save it. Without pyplot, it needs no display."""
    from matplotlib.figure import Figure

    columns, rows = min(count, _COLUMNS), math.ceil(count / _COLUMNS)
    size = _PANEL_INCHES * columns, _PANEL_INCHES * rows
    figure = Figure(size, _DOTS_AN_INCH, layout="constrained")
    yield [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
    with writing(run.folder / name, "wb") as file:
        figure.savefig(file, format="png")
