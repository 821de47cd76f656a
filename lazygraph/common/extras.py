"""The optional packages, which lazygraph's extras install."""

from collections.abc import Iterator
from contextlib import contextmanager

from lazygraph.errors import LazygraphError


class MissingExtraError(LazygraphError, ModuleNotFoundError):
    """An optional package is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Make an import in the block that finds no package say which extra installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise MissingExtraError(
            f"This needs {package}, which is not installed. Run `pip install 'lazygraph[{extra}]'`.",
            name=error.name,
        ) from error
