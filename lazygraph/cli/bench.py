"""`lazygraph bench`: how fast graphs are built on this machine."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

import torch
import typer
from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table

from lazygraph.benchmark.machine import find_device
from lazygraph.benchmark.measure import format_number
from lazygraph.benchmark.prototypes import load_prototypes
from lazygraph.benchmark.survey import Result, Survey, run_survey
from lazygraph.cli import _loading as loading
from lazygraph.common.printable import format_bytes, printable
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.io.sources import names_a_store
from lazygraph.rules import MAX_K, LineGraph, Nearest, Radius
from lazygraph.structures import Structures

_BATCH_SIZE = 64


def bench(
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="SOURCE",
            help="A file, folder, archive, glob or store. Without it, the crystal prototypes in pymatgen.",
        ),
    ] = None,
    nearest: Annotated[
        list[int] | None,
        typer.Option(min=1, max=MAX_K, metavar="K", help="Time Nearest(K). Can be repeated."),
    ] = None,
    radius: Annotated[
        list[float] | None, typer.Option(metavar="CUTOFF", help="Time Radius(CUTOFF), in Å. Can be repeated.")
    ] = None,
    line_graph: Annotated[
        bool | None,
        typer.Option(help="Build triplets and cosines too.", show_default="only for --nearest"),
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=2**20,
            metavar="N",
            help="Structures in a batch; they repeat if there are too few.",
            show_default=f"{_BATCH_SIZE}, or all if fewer",
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="Such as cpu or cuda:1.", show_default="the GPU, if there is one")
    ] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, metavar="N", help="CPU threads.", show_default="torch's")
    ] = None,
    sample: Annotated[
        int, typer.Option(min=1, metavar="N", help="Draw at most this many structures, or one batch.")
    ] = 4096,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, metavar="S", help="Time each figure for at least this long.")
    ] = 1.0,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also time ALIGNN, its caches, vesin, pymatgen and matscipy.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
    disorder: loading.Disorder = "raise",
    errors: loading.Errors = "raise",
    format: loading.Format = None,
    elements: loading.Elements = None,
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: loading.Missing = "raise",
) -> None:
    """Measure how fast graphs are built, in how much memory, and what a cache of them would weigh.

    Without a rule, it times --nearest 12 and --radius 5.
    """
    rules = _make_rules(nearest or [], radius or [], line_graph)
    target = find_device(device)
    if threads is not None:
        torch.set_num_threads(threads)
    if source is None:
        if labels or units:
            raise typer.BadParameter("--labels and --units describe a SOURCE. Name one.")
        structures = _built_in_structures()
    else:
        structures = loading.load_source(
            source,
            # Labels are not timed, so they need not keep a cell from being reduced. A store stays as it is.
            primitive=None if names_a_store(source) else True,
            disorder=disorder,
            errors=errors,
            format=format,
            elements=elements,
            labels=labels,
            units=units,
            missing=missing,
        )
        if len(structures.numbers) == 0:
            raise StructureError(f"{source} holds no atoms. Name a source with structures in it.")
    # Some peers print as they work. The status line has no thread of its own, which would disturb the timing.
    with (
        redirect_stdout(sys.stderr),
        Live(console=Console(stderr=True, highlight=False), auto_refresh=False, transient=True) as status,
    ):
        survey = run_survey(
            source or "AFLOW prototypes",
            structures,
            rules,
            sample_size=sample,
            batch_size=batch_size or min(_BATCH_SIZE, len(structures)),
            device=target,
            seconds=seconds,
            compare=compare,
            announce=lambda step: status.update(f"{step}...", refresh=True),
        )
    if as_json:
        typer.echo(json.dumps(asdict(survey), indent=2))
    else:
        _print_survey(survey)


def _make_rules(
    ks: list[int], cutoffs: list[float], line_graph: bool | None
) -> list[tuple[Radius | Nearest, LineGraph | None]]:
    if not ks and not cutoffs:
        ks, cutoffs = [12], [5.0]
    try:
        radii = [Radius(cutoff) for cutoff in cutoffs]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--radius'") from error
    rules: list[tuple[Radius | Nearest, LineGraph | None]] = []
    for k in ks:
        rules.append((Nearest(k), None if line_graph is False else LineGraph()))
    for radius in radii:
        rules.append((radius, LineGraph() if line_graph else None))
    return rules


def _built_in_structures() -> Structures:
    try:
        return load_prototypes()
    except (ModuleNotFoundError, FileNotFoundError) as error:
        raise LazygraphError(
            f"The built-in structures come from pymatgen ({error}). Install it, or name a SOURCE."
        ) from error


def _print_survey(survey: Survey) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(
        f"{printable(survey.source)}: {survey.structures:,} structures, {survey.atoms:,} atoms, "
        f"{format_bytes(survey.structure_bytes)}"
    )
    sample = f", from a sample of {survey.sampled:,}" if survey.sampled < survey.structures else ""
    console.print(f"Batches of {survey.batch_size:,}{sample}, on {survey.machine}")
    columns = [_own_figures(survey, result) for result in survey.results]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    console.print(_table(["", *(result.rule for result in survey.results)], rows))

    rows = _peer_rows(survey)
    if rows:
        console.print("Microseconds a structure. Both sides were checked to find the same edges.")
        if survey.machine.device != "cpu":
            console.print("The peers run on the CPU, and their times include no upload.")
        console.print(_table(["", "Rule", "Sample", "Peer", "lazygraph", "Speedup"], rows))
    for line in _peers_not_timed(survey):
        console.print(line)


def _own_figures(survey: Survey, result: Result) -> dict[str, str]:
    figures = result.throughput
    triplets, peak = figures.triplets_per_second, figures.peak_memory_bytes
    peak_label = "Peak GPU memory" if survey.machine.gpu else "Peak memory"
    about = "about " if survey.sampled < survey.structures else ""
    return {
        "Search": result.search,
        "Line graph and cosines": result.line_graph or "-",
        "Structures a second": format_number(figures.structures_per_second),
        "Edges a second": format_number(figures.edges_per_second),
        "Triplets a second": "-" if triplets is None else format_number(triplets),
        "Milliseconds a batch": format_number(figures.milliseconds_per_batch),
        peak_label: "not measured" if peak is None else format_bytes(peak),
        "A cache would weigh": about + format_bytes(result.cache_bytes),
        "  against the structures": _format_ratio(result.cache_bytes / survey.structure_bytes),
        "Symmetry leaves fewer edges": _format_ratio(result.symmetry.fewer_edges),
        "  and fewer triplets": _format_ratio(result.symmetry.fewer_triplets),
        "  in milliseconds a batch": format_number(figures.milliseconds_per_reduced_batch),
    }


def _format_ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{format_number(ratio)}×"


def _peer_rows(survey: Survey) -> list[list[str]]:
    def cells(theirs: float, ours: float) -> list[str]:
        return [format_number(1e6 * theirs), format_number(1e6 * ours), _format_ratio(theirs / ours)]

    rows = []
    for result in survey.results:
        for peer in result.peers:
            theirs = peer.peer_seconds_per_structure
            to_graph, to_batch = peer.lazygraph_seconds_per_structure, peer.finished_seconds_per_structure
            if theirs and to_graph:
                rows.append([peer.peer, result.rule, f"{peer.structures:,}", *cells(theirs, to_graph)])
            if theirs and to_batch:
                rows.append(["  to the finished batch", "", "", *cells(theirs, to_batch)])
    return rows


def _peers_not_timed(survey: Survey) -> Iterator[str]:
    """Yield why peers were not timed. A peer that suits one of the rules need not explain the others."""
    suited = {peer.peer for result in survey.results for peer in result.peers if peer.status != "unsuitable"}
    for result in survey.results:
        names_by_reason = defaultdict(list)
        for peer in result.peers:
            if peer.reason and not (peer.status == "unsuitable" and peer.peer in suited):
                names_by_reason[peer.reason].append(peer.peer)
        for reason, names in names_by_reason.items():
            yield f"Not timed for {result.rule}: {', '.join(names)}: {printable(reason)}"


def _table(headers: list[str], rows: list[list[str]]) -> Table:
    figures = (Column(header, justify="right", overflow="fold") for header in headers[1:])
    table = Table(headers[0], *figures, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    return table
