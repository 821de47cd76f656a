"""The `lazygraph` command. Each subcommand is one plain function, in a file of its own.

It may import every part, and none imports it.
"""

import functools
from collections.abc import Callable
from typing import Any

import typer

from lazygraph.cli.bench import bench
from lazygraph.cli.info import info
from lazygraph.cli.inspect import inspect
from lazygraph.cli.pack import pack
from lazygraph.cli.predict import predict
from lazygraph.cli.train import CommandWithShortFlags, train
from lazygraph.common.printable import printable
from lazygraph.errors import LazygraphError

app = typer.Typer(
    help="Build each minibatch's atomistic graph and line graph on the fly, on the GPU or the CPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _register(command: Callable[..., None], **settings: Any) -> None:
    """Add a subcommand, which prints a `LazygraphError` without a traceback and exits with 1."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except LazygraphError as error:
            typer.echo(f"Error: {printable(str(error))}", err=True)
            raise typer.Exit(1) from error

    app.command(**settings)(run)


_register(bench)
_register(info)
_register(pack)
_register(inspect)
_register(train, cls=CommandWithShortFlags)
_register(predict)
