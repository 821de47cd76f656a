"""What `train` and `predict` share."""

from typing import Annotated

import typer

from lazygraph.structures import Structures

# How ALIGNN, JARVIS and lazygraph.alignn complain of a user's files and options.
COMPLAINTS = (ModuleNotFoundError, OSError, ValueError)

FileFormat = Annotated[
    str | None,
    typer.Option("--file_format", "--format", help="The files' format, where their names do not show it."),
]
Fuse = Annotated[bool, typer.Option(help="Use the fused convolution, which needs less memory.")]
Symmetry = Annotated[bool, typer.Option(help="Compute equivalent atoms, edges and triplets only once.")]


def describe(structures: Structures) -> str:
    report = structures.report
    counts = {
        "structures": len(structures),
        "reduced to primitive cells": len(report.reduced),
        "skipped": len(report.skipped),
        "left out because the label table does not list them": len(report.unlisted),
    }
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
