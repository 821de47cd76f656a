"""`lazygraph info`: which code builds the graphs, and why."""

import json
import re
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lazygraph.benchmark.machine import compile_kernels, describe_engine
from lazygraph.common.printable import printable
from lazygraph.errors import LazygraphError


def info(
    device: Annotated[
        str | None, typer.Option(help="Ask about this device, such as cpu or cuda:1, not the default one.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only JSON.")] = False,
    compile: Annotated[
        list[str] | None,
        typer.Option(help="Fill the cache with the CUDA kernels for an architecture such as sm_90."),
    ] = None,
) -> None:
    """Say which code builds the graphs on this machine, on which device, and why."""
    compiled = [str(compile_kernels(_parse_architecture(name))) for name in compile or []]
    facts = describe_engine(device) | {"compiled": compiled}
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in _rows(facts).items():
        table.add_row(label, Text(printable(value)))
    Console().print(table)


def _parse_architecture(name: str) -> int:
    match = re.fullmatch(r"(?:sm_)?([0-9]{2,3})", name)
    if not match:
        raise LazygraphError(f"--compile is {name!r}, but must be an architecture such as sm_90.")
    return int(match[1])


def _rows(facts: dict[str, Any]) -> dict[str, str]:
    search, line_graph, search_alone = (
        "{code} on {device}".format(**facts[step])
        for step in ("search", "line_graph", "search_without_line_graph")
    )
    rows = {
        "Device": f"{facts['device']} ({facts['gpu']})" if facts["gpu"] else facts["device"],
        "Search": search if search == search_alone else f"{search}; without a line graph, {search_alone}",
        "Line graph": line_graph,
        "Why": facts["reason"],
        "Processor": f"{facts['processor']}; threads: {facts['threads']} of {facts['cores']}",
        "CUDA kernels": facts["cuda_kernels"],
    }
    if facts["compiled"]:
        rows["Compiled"] = "\n".join(facts["compiled"])
    rows["Self-check"] = facts["self_check"]
    versions = [f"{name} {version}" for name, version in facts["versions"].items() if version]
    rows["Versions"] = ", ".join(versions)
    return rows
