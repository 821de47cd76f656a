"""The sizes of a dataset's graphs, for `lazygraph inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from lazygraph.benchmark.workload import draw_indices, measure_gain
from lazygraph.builder import GraphBuilder
from lazygraph.errors import LazygraphError
from lazygraph.io.jobs import progress_bar
from lazygraph.report import Remark
from lazygraph.structures import Structures
from lazygraph.structures.ragged import Integers

Sizes = dict[str, Integers]

# What a `Graph` adds to its structures, in float32 and int64: edge_index, shifts, vectors and distances;
# triplet_index and cosines. Features would come on top.
_CACHED_BYTES = {"atoms": 0, "edges": 16 + 12 + 12 + 4, "triplets": 16 + 4}
_COUNTED_AT_ONCE = 4096
_REDUCED_SAMPLE = 4096
_LARGEST = 5
_BINS = 40


def count_graphs(structures: Structures, build: GraphBuilder) -> tuple[Sizes, list[Remark]]:
    """Return each structure's sizes, and the structures that `build` refuses, which count no edges."""
    counts = np.zeros((3, len(structures)), dtype=np.int64)
    counts[0] = structures.num_atoms.numpy()
    refused = []

    def count(start: int, end: int) -> None:
        try:
            counts[:, start:end] = np.stack(build.count(structures[start:end]))
        except LazygraphError as error:
            if end - start == 1:
                refused.append(Remark(structures.ids[start], str(error)))
            else:
                count(start, (start + end) // 2)
                count((start + end) // 2, end)

    with progress_bar("Counting", len(structures)) as bar:
        for start in range(0, len(structures), _COUNTED_AT_ONCE):
            count(start, end := min(start + _COUNTED_AT_ONCE, len(structures)))
            bar.update(end - start)
    return dict(zip(_CACHED_BYTES, counts if build.line_graph else counts[:2], strict=False)), refused


def describe_graphs(
    structures: Structures, build: GraphBuilder, sizes: Sizes, refused: list[Remark]
) -> dict[str, Any]:
    cached = np.sum([_CACHED_BYTES[name] * values for name, values in sizes.items()], axis=0)
    connected = np.flatnonzero(sizes["edges"])  # which leaves out the refused
    gain = measure_gain(build, structures, connected[draw_indices(len(connected), _REDUCED_SAMPLE)])
    return {
        "rule": _name_rule(build),
        "sizes": {name: _spread(values) for name, values in sizes.items() if len(values)},
        "largest": [
            {"id": structures.ids[index]} | {name: int(values[index]) for name, values in sizes.items()}
            for index in (-cached).argsort(kind="stable")[:_LARGEST].tolist()
        ],
        "cache_bytes": int(cached.sum()),
        "symmetry": asdict(gain),
        "refused": [remark._asdict() for remark in refused],
    }


def _name_rule(build: GraphBuilder) -> str:
    k, cutoff = getattr(build.neighbors, "k", None), getattr(build.neighbors, "cutoff", None)
    return (f"{k} nearest" if k else "Pairs") + (f" within {cutoff:g} Å" if cutoff else "")


def _spread(values: Integers) -> dict[str, float]:
    return {
        "min": int(values.min()),
        "median": float(np.median(values)),
        "mean": round(float(values.mean()), 1),
        "max": int(values.max()),
        "total": int(values.sum()),
    }


def plot_sizes(sizes: Sizes, rule: str, path: Path) -> None:
    """Draw a histogram of each size, with counts on a logarithmic axis so that the few giants show."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(4 * len(sizes), 3.4), layout="constrained")
    figure.suptitle(rule)
    for axes, (name, values) in zip(figure.subplots(1, len(sizes), sharey=True), sizes.items(), strict=True):
        # Bins of a whole width, or some would span one more integer than their neighbours.
        width = values.max(initial=0) // _BINS + 1
        axes.hist(values, bins=np.arange(_BINS + 1) * width - 0.5, log=len(values) > 0)
        axes.set(xlabel=f"{name} in a structure", ylabel="structures")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.label_outer()
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise LazygraphError(f"{path} cannot be drawn: {error}. Choose another path.") from error
