"""The options of `load`, and the library's errors and warnings in terms of those options."""

import csv
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from lazygraph.common.printable import one_line, printable
from lazygraph.errors import LazygraphError
from lazygraph.io.load import load
from lazygraph.io.options import LabelChoice
from lazygraph.structures import Structures

# The remedies in messages are written for Python.
_AS_OPTIONS = {
    r'\b(errors|disorder|format|missing|reader)="(\w+)"': r"--\1 \2",
    r"extensive=\[\.\.\.\]": "--extensive NAME",
    r'elements=\["(\w+)", "(\w+)"\]': r"--elements \1,\2",
    r"primitive=True": "--primitive",
    r"primitive=False": "--no-primitive",
    r"""units=\{['"](.+?)['"]: "?(\w+)"?\}""": r"--units \1=\2",
    r"extensive=\[\]": "--extensive ''",
    r"\b(in|of|from) (labels|units)\.": r"\1 --\2.",
    r"^(labels|units) (?=names|gives|and)": r"--\1 ",
    r"See \.report\.\w+ for": "`lazygraph inspect` lists",
}

OnMissing = Literal["raise", "nan", "keep"]
Reader = Literal["lazygraph", "alignn"]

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
    OnMissing, typer.Option(help="With nan, an empty label is NaN. With keep, files without labels stay too.")
]
Primitive = Annotated[
    bool | None,
    typer.Option(
        help="Reduce crystals to primitive cells, or keep all. By default, where the labels stay right."
    ),
]
Tolerance = Annotated[float, typer.Option(help="The tolerance of the reduction to primitive cells, in Å.")]
Extensive = Annotated[
    list[str] | None,
    typer.Option(help="A property that shrinks with the cell. Repeat it, or pass '' for none."),
]
Disorder = Annotated[
    Literal["raise", "majority", "mix"], typer.Option(help="What to do with partly occupied sites.")
]
Errors = Annotated[Literal["raise", "skip"], typer.Option(help="What to do with broken and missing files.")]
Format = Annotated[str | None, typer.Option(help="The files' format, where their names do not show it.")]
Elements = Annotated[
    str | None,
    typer.Option(metavar="Si,O", help="The element of each atom type in LAMMPS's files, in order."),
]
ReaderOption = Annotated[
    Reader, typer.Option("--reader", help="alignn parses the files with JARVIS, as ALIGNN does.")
]
Workers = Annotated[int | None, typer.Option(min=0, help="Read in this many processes.")]


def load_source(
    source: str,
    *,
    labels: list[str] | None,
    units: list[str] | None,
    missing: OnMissing,
    extensive: list[str] | None = None,
    **options: Any,
) -> Structures:
    """Call `load` with a command's options, and give its warnings and errors in the same terms."""
    arguments = options | label_options(labels, units, missing)
    if extensive:
        arguments["extensive"] = [name for name in extensive if name]  # '' stands for no name
    try:
        with in_plain_words(OSError, ModuleNotFoundError):
            return load(source, **arguments)
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from error


def label_options(labels: list[str] | None, units: list[str] | None, missing: OnMissing) -> dict[str, Any]:
    """Return the arguments of `load` that --labels, --units and --missing stand for."""
    options: dict[str, Any] = {
        "labels": _parse_pairs("--labels", labels, needs_value=False) if labels else None,
        "units": _parse_pairs("--units", units or [], needs_value=True),
        "missing": missing,
    }
    try:
        LabelChoice.of(**options)
    except ValueError as error:
        raise typer.BadParameter(printable(str(error))) from error
    return options


def _parse_pairs(flag: str, texts: list[str], needs_value: bool) -> dict[str, str]:
    """Parse NAME=VALUE pairs, separated by commas outside double quotes. A lone NAME means NAME=NAME."""
    items = []
    for text in texts:
        for row in csv.reader(text.splitlines()):
            items += row
    pairs: dict[str, str] = {}
    for item in items:
        name, equals, value = map(str.strip, item.partition("="))
        if not equals and not needs_value:
            value = name
        if not name or not value:
            raise typer.BadParameter(f"{item!r} must have the form NAME=VALUE.", param_hint=flag)
        if name in pairs and pairs[name] != value:
            raise typer.BadParameter(f"{name!r} is given twice. Keep one.", param_hint=flag)
        pairs[name] = value
    return pairs


@contextmanager
def in_plain_words(*also: type[Exception], is_quiet: bool = False) -> Iterator[None]:
    """Reword the block's warnings and errors so that their remedies name options of the command line.

    Each warning is printed when it first occurs, unless `is_quiet`. lazygraph's errors and those of the types
    `also` are raised as a `LazygraphError`, which the command prints without a traceback.
    """
    expected: tuple[type[Exception], ...] = (LazygraphError, *also)
    printed = set()

    def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        text = _as_options(str(message))
        if not is_quiet and category in (UserWarning, RuntimeWarning) and text not in printed:
            printed.add(text)
            typer.echo(f"Warning: {text}", err=True)

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        try:
            yield
        except expected as error:
            raise LazygraphError(_as_options(str(error))) from error


def _as_options(message: str) -> str:
    for pattern, option in _AS_OPTIONS.items():
        message = re.sub(pattern, option, message)
    # A remedy may follow on a line of its own. Any other newline may be part of a name.
    return one_line(message.replace("\nPass --", " Pass --"))
