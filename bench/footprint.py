"""What work takes of memory and of the disk."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Literal, TypeVar

from lazygraph.benchmark.machine import resident_bytes

MB = 1e6

Result = TypeVar("Result")


def resident_megabytes(field: Literal["VmRSS", "VmHWM"]) -> float:
    return resident_bytes(field) / MB


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    """So that no earlier work has imported modules for it, or left it memory to reuse."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()
