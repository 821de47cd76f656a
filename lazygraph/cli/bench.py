"""`lazygraph bench`: how fast graphs are built on this machine."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.live import Live

from lazygraph.benchmark.display import show_survey
from lazygraph.benchmark.machine import find_device
from lazygraph.benchmark.prototypes import load_prototypes
from lazygraph.benchmark.survey import run_survey
from lazygraph.cli import _loading as loading
from lazygraph.cli._wording import in_plain_words
from lazygraph.errors import LazygraphError, StructureError
from lazygraph.io.load import load
from lazygraph.io.store import is_store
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
    labels: loading.Labels = None,
    units: loading.Units = None,
    missing: loading.Missing = loading.OnMissing.RAISE,
) -> None:
    """Measure how fast graphs are built, in how much memory, and what a cache of them would weigh.

    Without a rule, it times --nearest 12 and --radius 5.
    """
    rules = _make_rules(nearest or [], radius or [], line_graph)
    target = find_device(device)
    if threads is not None:
        torch.set_num_threads(threads)
    structures = _read(source, loading.label_options(labels, units, missing))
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
        show_survey(survey)


def _make_rules(
    ks: list[int], cutoffs: list[float], line_graph: bool | None
) -> list[tuple[Radius | Nearest, LineGraph | None]]:
    if not ks and not cutoffs:
        ks, cutoffs = [12], [5.0]
    try:
        radii = [Radius(cutoff) for cutoff in cutoffs]
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="'--radius'") from error
    return [
        *((Nearest(k), None if line_graph is False else LineGraph()) for k in ks),
        *((radius, LineGraph() if line_graph else None) for radius in radii),
    ]


def _read(source: str | None, label_options: dict[str, Any]) -> Structures:
    if source is None:
        if label_options["labels"] or label_options["units"]:
            raise typer.BadParameter("--labels and --units describe a SOURCE. Name one.")
        try:
            return load_prototypes()
        except (ModuleNotFoundError, FileNotFoundError) as error:
            raise LazygraphError(
                f"The built-in structures come from pymatgen ({error}). Install it, or name a SOURCE."
            ) from error
    # Labels are not timed, so none need keep a cell from being reduced. A store stays as it is.
    with in_plain_words(OSError, ModuleNotFoundError):
        structures = load(
            source, primitive=None if is_store(Path(source).expanduser()) else True, **label_options
        )
    if len(structures.numbers) == 0:
        raise StructureError(f"{source} holds no atoms. Name a source with structures in it.")
    return structures
