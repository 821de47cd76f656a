"""The options of `load`, for the commands that read a source."""

import csv
from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

from lazygraph.cli._wording import in_plain_words
from lazygraph.common.printable import printable
from lazygraph.io.load import load
from lazygraph.io.options import LabelChoice
from lazygraph.structures import Structures


class OnDisorder(str, Enum):
    RAISE = "raise"
    MAJORITY = "majority"
    MIX = "mix"


class OnMissing(str, Enum):
    RAISE = "raise"
    NAN = "nan"
    KEEP = "keep"


class OnError(str, Enum):
    RAISE = "raise"
    SKIP = "skip"


class Reader(str, Enum):
    LAZYGRAPH = "lazygraph"
    ALIGNN = "alignn"


Source = Annotated[str, typer.Argument(help="A file, folder, archive, quoted glob or store.")]
Targets = Annotated[Path | None, typer.Option(help="A table of ids and labels; by default id_prop.csv.")]
Labels = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[=SOURCE]",
        help="A label to keep, as in energy=REF_energy. Repeat it, or pass '' for none. By default all.",
    ),
]
Units = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=UNIT", help="The source's unit, as in positions=bohr. Repeat it."),
]
Missing = Annotated[
    OnMissing, typer.Option(help="nan keeps a row with an empty label, and keep also files without one.")
]
Primitive = Annotated[
    bool | None,
    typer.Option(
        help="Reduce crystals to primitive cells, or keep all. By default, wherever no label suffers."
    ),
]
Tolerance = Annotated[float, typer.Option(help="Of that reduction, in Å.")]
Extensive = Annotated[
    list[str] | None,
    typer.Option(help="A property that shrinks with the cell. Repeat it, or pass '' for none."),
]
Disorder = Annotated[OnDisorder, typer.Option(help="What to do with partly occupied sites.")]
Errors = Annotated[OnError, typer.Option(help="What to do with broken and missing files.")]
Format = Annotated[str | None, typer.Option(help="The files' format, where their names do not show it.")]
Elements = Annotated[
    str | None,
    typer.Option(metavar="Si,O", help="The element of each atom type in LAMMPS's files, in order."),
]
ReaderOption = Annotated[
    Reader, typer.Option("--reader", help="alignn parses the files with JARVIS, as ALIGNN does.")
]
Workers = Annotated[int | None, typer.Option(min=0, help="Read in this many processes.")]


def label_options(labels: list[str] | None, units: list[str] | None, missing: OnMissing) -> dict[str, Any]:
    """Return the arguments of `load` that --labels, --units and --missing stand for."""
    options: dict[str, Any] = {
        "labels": _pairs("--labels", labels, needs_value=False) if labels else None,
        "units": _pairs("--units", units or [], needs_value=True),
        "missing": missing.value,
    }
    try:
        LabelChoice.of(**options)
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from error
    return options


def _pairs(flag: str, texts: list[str], needs_value: bool) -> dict[str, str]:
    """Read NAME=VALUE, several to a text if commas part them. Double quotes keep a comma in a name."""
    pairs: dict[str, str] = {}
    for item in (item for text in texts for row in csv.reader(text.splitlines()) for item in row):
        name, equals, value = map(str.strip, item.partition("="))
        if not name or (not value and (equals or needs_value)):
            raise typer.BadParameter(f"{item!r} must have the form NAME=VALUE.", param_hint=flag)
        if pairs.setdefault(name, value or name) != (value or name):
            raise typer.BadParameter(f"{name!r} is given twice. Keep one.", param_hint=flag)
    return pairs


def load_source(
    source: str, extensive: list[str] | None, disorder: OnDisorder, errors: OnError, **options: Any
) -> Structures:
    """Call `load`, with its warnings and errors in the terms of the command line."""
    options |= {"disorder": disorder.value, "errors": errors.value}
    options["extensive"] = [name for name in extensive if name] if extensive else None
    try:
        with in_plain_words(OSError, ModuleNotFoundError):
            return load(source, **options)
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from error
