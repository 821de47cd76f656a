"""The other projects' packages, which are optional."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing(extra: str) -> Iterator[None]:
    """Make an import that finds no package name the extra that brings it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This adapter needs {error.name}. Install lazygraph with its `{extra}` extra: in its checkout, "
            f'run `pip install ".[{extra}]"`.',
            name=error.name,
        ) from error
