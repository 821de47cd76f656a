"""The library's errors and warnings, in the terms of the command line."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from lazygraph.common.printable import one_line
from lazygraph.errors import LazygraphError

# The remedies in messages are written for Python.
_AS_OPTIONS = {
    r'\b(errors|disorder|format|missing|reader)="(\w+)"': r"--\1 \2",
    r"extensive=\[\.\.\.\]": "--extensive NAME",
    r"primitive=True": "--primitive",
    r"primitive=False": "--no-primitive",
    r"""units=\{['"](.+?)['"]: "?(\w+)"?\}""": r"--units \1=\2",
    r"extensive=\[\]": "--extensive ''",
    r"\b(in|of|from) (labels|units)\.": r"\1 --\2.",
    r"^(labels|units) (?=names|gives|and)": r"--\1 ",
    r"See \.report\.\w+ for": "`lazygraph inspect` lists",
}


@contextmanager
def in_plain_words(*also: type[Exception], is_quiet: bool = False) -> Iterator[None]:
    """Print each warning at once, but only once. Make plain messages of lazygraph's errors and of `also`."""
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
