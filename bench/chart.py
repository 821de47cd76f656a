"""Draws the README's chart, for `python -m bench.engine --chart`."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lazygraph.benchmark.display import format_number

OURS, THEIRS = "#0b6fb8", "#b4bcc4"


def draw(panels: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Draw a panel for each title, of each contestant's microseconds for a crystal."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    heights = [len(times) for times in panels.values()]
    for axes, (title, times) in zip(
        figure.subplots(len(panels), height_ratios=heights), panels.items(), strict=True
    ):
        _draw_panel(axes, title, times)
    # Text stays text, and ids do not change from run to run.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "lazygraph"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, title: str, times: Mapping[str, float]) -> None:
    names = sorted(times, key=times.__getitem__, reverse=True)
    rates = [1e6 / times[name] for name in names]
    bars = axes.barh(names, rates, color=[OURS if name == "lazygraph" else THEIRS for name in names])
    axes.bar_label(bars, [format_number(rate) for rate in rates], padding=4)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.margins(x=0.1)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
