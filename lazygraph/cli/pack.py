"""`lazygraph pack`: write a source into a store."""

from pathlib import Path
from typing import Annotated

import typer

from lazygraph.cli import _loading as loading
from lazygraph.common.printable import format_bytes, printable
from lazygraph.io.options import TOLERANCE
from lazygraph.io.store import retire_if_damaged
from lazygraph.io.store.summary import store_bytes


def pack(
    source: loading.Source,
    store: Annotated[Path, typer.Argument(help="The folder to write, or a store to replace.")],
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
    """Read structures and labels into a store, unless it already holds the same, undamaged."""
    note = retire_if_damaged(store, source)
    if note:
        typer.echo(printable(f"Warning: {note}"), err=True)
    structures = loading.load_source(
        source,
        store=store,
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
    size = format_bytes(store_bytes(structures))
    typer.echo(
        printable(f"{store}: {len(structures):,} structures, {len(structures.numbers):,} atoms, {size}")
    )
    for kind, entries in vars(structures.report).items():
        if entries:
            typer.echo(f"  {kind}: {len(entries):,}")
