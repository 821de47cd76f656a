"""`lazygraph inspect`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from lazygraph.builder import GraphBuilder
from lazygraph.cli import _loading as loading
from lazygraph.cli._graph_sizes import count_graphs, describe_graphs, plot_sizes
from lazygraph.common.printable import format_bytes, printable
from lazygraph.errors import needs_extra
from lazygraph.io import store
from lazygraph.io.store.summary import summarize
from lazygraph.rules import LineGraph, Nearest, Radius

_SHOWN = 10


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
    tolerance: loading.Tolerance = 1e-3,
    extensive: loading.Extensive = None,
    disorder: loading.Disorder = loading.OnDisorder.RAISE,
    errors: loading.Errors = loading.OnError.RAISE,
    format: loading.Format = None,
    elements: loading.Elements = None,
    reader: loading.ReaderOption = loading.Reader.LAZYGRAPH,
    workers: loading.Workers = None,
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: loading.Missing = loading.OnMissing.RAISE,
) -> None:
    """Describe a dataset and its graphs. A store's checksums are verified."""
    build = _builder(nearest, radius, line_graph)
    if plot is not None:
        with needs_extra("plot"):
            import matplotlib  # noqa: F401
    if is_verified := store.is_store(Path(source)):
        store.verify(Path(source))
    options = {"targets": targets, "primitive": primitive, "tolerance": tolerance, "format": format}
    options |= loading.label_options(labels, units, missing) | {"elements": elements, "reader": reader.value}
    structures = loading.load_source(source, extensive, disorder, errors, workers=workers, **options)

    sizes, refused = count_graphs(structures, build)
    facts: dict[str, Any] = {"source": source, "checksums_verified": is_verified} | summarize(structures)
    facts["graphs"] = describe_graphs(structures, build, sizes, refused)
    if plot is not None:
        plot_sizes(sizes, facts["graphs"]["rule"], plot)
    if as_json:
        typer.echo(json.dumps(facts, indent=1, allow_nan=False))
    else:
        typer.echo("\n".join(printable(line.replace("\n", " ")) for line in _lines(facts)))


def _builder(k: int | None, cutoff: float | None, line_graph: bool) -> GraphBuilder:
    rule: Radius | Nearest
    try:
        if k is None and cutoff is not None:
            rule = Radius(cutoff)
        else:
            rule = Nearest(12 if k is None else k, cutoff=cutoff)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    return GraphBuilder(rule, LineGraph() if line_graph else None, device="cpu")


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    graphs = facts["graphs"]
    store_size, cache_size = facts["store_bytes"], graphs["cache_bytes"]
    yield f"{facts['source']}: {facts['structures']:,} structures, {facts['atoms']:,} atoms"
    if facts["checksums_verified"]:
        yield "Checksums: verified"
    yield "Periodic axes: " + ", ".join(
        f"{axes} in {count:,}" for axes, count in facts["periodic_axes"].items()
    )
    yield f"Elements ({len(facts['elements'])}), commonest first: {' '.join(facts['elements'])}"
    if facts["mixed_sites"]:
        yield f"Mixed sites: {facts['mixed_sites']:,}"
    if facts["tags"]:
        yield f"Tags: {', '.join(facts['tags'])}"
    yield f"Store: {format_bytes(store_size)}"
    yield f"Cache of its graphs: {format_bytes(cache_size)}, {cache_size / store_size:,.1f}× as much"
    gain = graphs["symmetry"]
    if gain["structures"]:
        fewer = [
            f"{gain[f'fewer_{name}']:,.1f}× fewer {name}" for name in graphs["sizes"] if gain[f"fewer_{name}"]
        ]
        sample = f" in a sample of {gain['structures']:,}" if gain["structures"] < facts["structures"] else ""
        yield f"Reduced by symmetry: {', '.join(fewer)}{sample}"

    labels = [
        [
            name,
            unit,
            label["dtype"],
            str(tuple(label["shape"]) or ""),
            *_numbers(label, "min", "mean", "max", "missing"),
        ]
        for unit, kind in (("structure", "properties"), ("atom", "atom_properties"))
        for name, label in facts[kind].items()
    ]
    yield from _table(["Label", "of each", "type", "shape", "min", "mean", "max", "missing"], labels)
    spreads = [
        [name, *_numbers(spread, "min", "median", "mean", "max", "total")]
        for name, spread in graphs["sizes"].items()
    ]
    yield from _table([graphs["rule"], "min", "median", "mean", "max", "total"], spreads)
    largest = [[graph["id"], *_numbers(graph, *graphs["sizes"])] for graph in graphs["largest"]]
    yield from _table(["Largest graphs", *graphs["sizes"]], largest)
    yield from _report_lines(facts["report"], graphs["refused"])


def _report_lines(report: dict[str, Any], refused: list[dict[str, str]]) -> Iterator[str]:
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
            yield from ("", f"{title} ({len(lines):,})", *(f"  {line}" for line in lines[:_SHOWN]))
        if len(lines) > _SHOWN:
            yield f"  and {len(lines) - _SHOWN:,} more, which --json lists"


def _numbers(values: dict[str, Any], *names: str) -> list[str]:
    def spell(value: float | None) -> str:
        return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"

    return [spell(values[name]) for name in names]


def _table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        yield ""
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        for first, *others in (header, *rows):
            yield "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
