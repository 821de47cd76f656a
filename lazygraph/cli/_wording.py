"""The library's errors and warnings, in the terms of the command line."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from lazygraph.common.printable import printable
from lazygraph.errors import LazygraphError

# The remedies in messages are written for Python.
_AS_OPTIONS = {
    r'\b(errors|disorder|format|missing)="(\w+)"': r"--\1 \2",
    r"extensive=\[\.\.\.\]": "--extensive NAME",
    r"extensive=\[\]": "--extensive ''",
    r"\b(in|of|from) (labels|units)\.": r"\1 --\2.",
    r"^(labels|units) (?=names|gives|and)": r"--\1 ",
    r"See \.report\.\w+ for": "`lazygraph inspect` lists",
}


@contextmanager
def in_plain_words(*also: type[Exception], is_quiet: bool = False) -> Iterator[None]:
    """Print each warning once, and make messages without tracebacks of lazygraph's errors and `also`."""
    expected: tuple[type[Exception], ...] = (LazygraphError, *also)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        except expected as error:
            raise LazygraphError(_as_options(str(error))) from error
    for_users = (str(item.message) for item in caught if item.category in (UserWarning, RuntimeWarning))
    for message in () if is_quiet else dict.fromkeys(for_users):
        typer.echo(printable(f"Warning: {_as_options(message)}"), err=True)


def _as_options(message: str) -> str:
    for pattern, option in _AS_OPTIONS.items():
        message = re.sub(pattern, option, message)
    return message
