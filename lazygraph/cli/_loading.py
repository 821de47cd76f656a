"""The options of `load`, for the commands that read a source."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from lazygraph.cli._wording import in_plain_words
from lazygraph.common.printable import printable
from lazygraph.io.loading import load
from lazygraph.structures import Structures


class OnDisorder(str, Enum):
    RAISE = "raise"
    MAJORITY = "majority"


class OnError(str, Enum):
    RAISE = "raise"
    SKIP = "skip"


Source = Annotated[str, typer.Argument(help="A file, folder, archive, quoted glob or store.")]
Targets = Annotated[Path | None, typer.Option(help="A table of ids and labels; by default id_prop.csv.")]
Primitive = Annotated[bool, typer.Option(help="Reduce crystals to their primitive cells.")]
Tolerance = Annotated[float, typer.Option(help="Of that reduction, in Å.")]
Extensive = Annotated[
    list[str] | None,
    typer.Option(help="A property that shrinks with the cell. Repeat it, or pass '' for none."),
]
Disorder = Annotated[OnDisorder, typer.Option(help="What to do with partly occupied sites.")]
Errors = Annotated[OnError, typer.Option(help="What to do with broken and missing files.")]
Format = Annotated[str | None, typer.Option(help="The files' format, where their names do not show it.")]
Workers = Annotated[int | None, typer.Option(min=0, help="Read in this many processes.")]


def load_source(
    source: str, extensive: list[str] | None, disorder: OnDisorder, errors: OnError, **options: Any
) -> Structures:
    """Call `load`, with its warnings and errors in the terms of the command line."""
    options |= {"disorder": disorder.value, "errors": errors.value}
    options["extensive"] = [name for name in extensive if name] if extensive else None
    try:
        with in_plain_words():
            return load(source, **options)
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from error
