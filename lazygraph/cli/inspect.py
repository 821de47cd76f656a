"""`lazygraph inspect`: what a dataset holds, and how large its graphs are."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from lazygraph.benchmark.workload import Sizes, count_graphs, summarize_graphs
from lazygraph.builder import GraphBuilder
from lazygraph.cli import _loading as loading
from lazygraph.common.printable import format_bytes, printable
from lazygraph.errors import LazygraphError, needs_extra
from lazygraph.io import store
from lazygraph.io.options import TOLERANCE
from lazygraph.io.sources import expand_path, names_a_store
from lazygraph.io.store.summary import summarize
from lazygraph.rules import LineGraph, Nearest, Radius

_ENTRIES_SHOWN = 10
_HISTOGRAM_BINS = 40


def inspect(
    source: loading.Source,
    nearest: Annotated[
        int | None, typer.Option(metavar="K", help="Count Nearest(K). It is 12 unless there is a radius.")
    ] = None,
    radius: Annotated[
        float | None, typer.Option(metavar="CUTOFF", help="Count Radius(CUTOFF), or cap --nearest, in Å.")
    ] = None,
    line_graph: Annotated[bool, typer.Option(help="Count triplets too.")] = True,
    plot: Annotated[Path | None, typer.Option(help="Draw histograms into this .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")] = False,
    targets: loading.Targets = None,
    primitive: loading.Primitive = None,
    tolerance: loading.Tolerance = TOLERANCE,
    extensive: loading.Extensive = None,
    disorder: loading.Disorder = "raise",
    errors: loading.Errors = "raise",
    format: loading.Format = None,
    elements: loading.Elements = None,
    reader: loading.ReaderOption = "lazygraph",
    workers: loading.Workers = None,
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: loading.Missing = "raise",
) -> None:
    """Describe a dataset and its graphs. A store's checksums are verified."""
    rule = _make_rule(nearest, radius)
    if plot is not None:
        with needs_extra("plot"):
            import matplotlib  # noqa: F401
    is_store = names_a_store(source)
    if is_store:
        store.verify(Path(expand_path(source)))
    structures = loading.load_source(
        source,
        targets=targets,
        primitive=primitive,
        tolerance=tolerance,
        extensive=extensive,
        disorder=disorder,
        errors=errors,
        format=format,
        elements=elements,
        reader=reader,
        workers=workers,
        labels=labels,
        units=units,
        missing=missing,
    )

    build = GraphBuilder(rule, LineGraph() if line_graph else None, device="cpu")
    sizes, refused = count_graphs(build, structures)
    graphs = {
        "rule": _name_rule(rule),
        **summarize_graphs(build, structures, sizes),
        "refused": [remark._asdict() for remark in refused],
    }
    facts = {"source": source, "checksums_verified": is_store, **summarize(structures), "graphs": graphs}
    if plot is not None:
        _plot_sizes(sizes, _name_rule(rule), plot)
    if as_json:
        typer.echo(json.dumps(facts, indent=1, allow_nan=False))
        return
    for line in (*_summary_lines(facts), *_table_lines(facts), *_report_lines(facts)):
        typer.echo(printable(line.replace("\n", " ")))


def _make_rule(k: int | None, cutoff: float | None) -> Radius | Nearest:
    try:
        if k is None and cutoff is not None:
            return Radius(cutoff)
        return Nearest(12 if k is None else k, cutoff=cutoff)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def _name_rule(rule: Radius | Nearest) -> str:
    name = f"{rule.k} nearest" if isinstance(rule, Nearest) else "Pairs"
    return f"{name} within {rule.cutoff:g} Å" if rule.cutoff else name


def _summary_lines(facts: dict[str, Any]) -> Iterator[str]:
    graphs = facts["graphs"]
    store_size, cache_size = facts["store_bytes"], graphs["cache_bytes"]
    yield f"{facts['source']}: {facts['structures']:,} structures, {facts['atoms']:,} atoms"
    if facts["checksums_verified"]:
        yield "Checksums: verified"
    periodic = [f"{axes} in {count:,}" for axes, count in facts["periodic_axes"].items()]
    yield f"Periodic axes: {', '.join(periodic)}"
    yield f"Elements ({len(facts['elements'])}), commonest first: {' '.join(facts['elements'])}"
    if facts["mixed_sites"]:
        yield f"Mixed sites: {facts['mixed_sites']:,}"
    if facts["tags"]:
        yield f"Tags: {', '.join(facts['tags'])}"
    yield f"Store: {format_bytes(store_size)}"
    yield f"Cache of its graphs: {format_bytes(cache_size)}, {cache_size / store_size:,.1f}× as much"
    gain = graphs["symmetry"]
    if gain["structures"]:
        ratios = {name: gain[f"fewer_{name}"] for name in graphs["sizes"]}
        fewer = [f"{ratio:,.1f}× fewer {name}" for name, ratio in ratios.items() if ratio]
        sample = f" in a sample of {gain['structures']:,}" if gain["structures"] < facts["structures"] else ""
        yield f"Reduced by symmetry: {', '.join(fewer)}{sample}"


def _table_lines(facts: dict[str, Any]) -> Iterator[str]:
    """Yield the tables of the labels, of the graphs' sizes, and of the largest graphs."""
    columns = ["min", "mean", "max", "missing"]
    rows = []
    for owner, kind in (("structure", "properties"), ("atom", "atom_properties")):
        for name, label in facts[kind].items():
            shape = str(tuple(label["shape"])) if label["shape"] else ""
            rows.append([name, owner, label["dtype"], shape, *_numbers(label, columns)])
    yield from _table(["Label", "of each", "type", "shape", *columns], rows)

    graphs = facts["graphs"]
    columns = ["min", "median", "mean", "max", "total"]
    rows = [[name, *_numbers(statistics, columns)] for name, statistics in graphs["sizes"].items()]
    yield from _table([graphs["rule"], *columns], rows)

    columns = list(graphs["sizes"])
    rows = [[graph["id"], *_numbers(graph, columns)] for graph in graphs["largest"]]
    yield from _table(["Largest graphs", *columns], rows)


def _numbers(values: dict[str, Any], columns: list[str]) -> list[str]:
    return [_format_value(values[name]) for name in columns]


def _format_value(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"


def _table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if not rows:
        return
    yield ""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = [cell.rjust(width) for cell, width in zip(row, widths, strict=True)]
        cells[0] = row[0].ljust(widths[0])
        yield "  ".join(cells)


def _report_lines(facts: dict[str, Any]) -> Iterator[str]:
    report, refused = facts["report"], facts["graphs"]["refused"]
    sections = {
        "Reduced": [
            "{id}: {atoms_read} to {atoms_kept} atoms".format(**entry) for entry in report["reduced"]
        ],
        "Labels that kept cells from being reduced": report["unknown_labels"],
        "Converted": ["{id}: {reason}".format(**entry) for entry in report["converted"]],
        "Ordered by majority": report["ordered"],
        "Skipped": [entry["reason"] for entry in report["skipped"]],
        "Not in the table": report["unlisted"],
        "Ignored files": report["ignored"],
        "Warnings": ["{id}: {reason}".format(**entry) for entry in report["warnings"]],
        "No graph can be built": [entry["reason"] for entry in refused],
    }
    for title, lines in sections.items():
        if lines:
            yield ""
            yield f"{title} ({len(lines):,})"
        for line in lines[:_ENTRIES_SHOWN]:
            yield f"  {line}"
        if len(lines) > _ENTRIES_SHOWN:
            yield f"  and {len(lines) - _ENTRIES_SHOWN:,} more, which --json lists"


def _plot_sizes(sizes: Sizes, rule: str, path: Path) -> None:
    """Draw a histogram of each size, with counts on a logarithmic axis so that the few giants show."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure(figsize=(4 * len(sizes), 3.4), layout="constrained")
    figure.suptitle(rule)
    for axes, (name, values) in zip(figure.subplots(1, len(sizes), sharey=True), sizes.items(), strict=True):
        # Bins of a whole width, or some would span one more integer than their neighbors.
        width = values.max(initial=0) // _HISTOGRAM_BINS + 1
        axes.hist(values, bins=np.arange(_HISTOGRAM_BINS + 1) * width - 0.5, log=len(values) > 0)
        axes.set(xlabel=f"{name} in a structure", ylabel="structures")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.label_outer()
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise LazygraphError(f"{path} cannot be drawn: {error}. Choose another path.") from error
