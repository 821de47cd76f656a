"""The libraries that only some formats need."""

from importlib import import_module
from types import ModuleType

from lazygraph.errors import LazygraphError


class MissingExtraError(LazygraphError, ModuleNotFoundError):
    """The library that reads a file is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"Reading this format needs {module.partition('.')[0]}. Run `pip install 'lazygraph[{extra}]'`.",
            name=error.name,
        ) from error
