"""`lazygraph info`: which path runs, and why."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lazygraph.benchmark.machine import describe_machine, find_device, why_no_gpu
from lazygraph.common.printable import printable
from lazygraph.engine import dispatch
from lazygraph.engine.nvrtc import Cubin, Nvrtc, cache_folder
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
    compiled = [str(_compile(architecture)) for architecture in compile or []]
    facts = _gather_facts(device) | {"compiled": compiled}
    if as_json:
        typer.echo(json.dumps(facts, indent=2))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, value in _describe(facts).items():
        table.add_row(label, Text(printable(value)))
    Console().print(table)


def _compile(architecture: str) -> Path:
    if not (number := re.fullmatch(r"(?:sm_)?([0-9]{2,3})", architecture)):
        raise LazygraphError(f"--compile is {architecture!r}, but must be an architecture such as sm_90.")
    cubin = Cubin(int(number[1]))
    cubin.load()
    if cubin.read() is None:
        raise LazygraphError(f"{cubin.path} could not be written. Set XDG_CACHE_HOME to a writable folder.")
    return cubin.path


def _gather_facts(asked_for: str | None) -> dict[str, Any]:
    device = find_device(asked_for)
    route = dispatch.find_route(device, has_line_graph=True)
    try:
        nvrtc: str | None = Nvrtc.find().version
        kernels = f"compiled by NVRTC {nvrtc} when first needed, and kept in {cache_folder()}"
    except LazygraphError as error:
        nvrtc, kernels = None, str(error)

    def place(code: str) -> dict[str, str]:
        return {"code": code, "device": str(device) if code in ("CUDA", "Triton") else "cpu"}

    return {
        **asdict(describe_machine(device, torch.get_num_threads())),
        "search": place(route.search),
        "line_graph": place(route.line_graph),
        "search_without_line_graph": place(dispatch.find_route(device, has_line_graph=False).search),
        "reason": route.reason or _explain_device(device, asked_for),
        "simd": dispatch.simd_level(),
        "nvrtc": nvrtc,
        "cuda_kernels": kernels,
        "self_check": _self_check(device),
    }


def _self_check(device: torch.device) -> str:
    if device.type != "cuda":
        return "not run without a GPU"
    if dispatch.cuda_problem(device) or dispatch.triton_problem(device):
        return "failed"
    return "passed: the CUDA and Triton kernels gave the CPU's graph"


def _explain_device(device: torch.device, asked_for: str | None) -> str:
    if device.type == "cuda":
        return "torch sees this GPU, and the kernels passed their self-check on it"
    return f"--device is {asked_for}" if asked_for else why_no_gpu()


def _describe(facts: dict[str, Any]) -> dict[str, str]:
    search, line_graph, search_alone = (
        "{code} on {device}".format(**facts[step])
        for step in ("search", "line_graph", "search_without_line_graph")
    )
    return {
        "Device": f"{facts['device']} ({facts['gpu']})" if facts["gpu"] else facts["device"],
        "Search": search if search == search_alone else f"{search}; without a line graph, {search_alone}",
        "Line graph": line_graph,
        "Why": facts["reason"],
        "Processor": f"{facts['processor']}; threads: {facts['threads']} of {facts['cores']}",
        "CUDA kernels": facts["cuda_kernels"],
        **({"Compiled": "\n".join(facts["compiled"])} if facts["compiled"] else {}),
        "Self-check": facts["self_check"],
        "Versions": ", ".join(f"{name} {version}" for name, version in facts["versions"].items() if version),
    }
