"""Triton without a GPU: its own JIT picks and compiles each variant of a kernel, and nothing runs.

Needs Triton 3.6 or later, in a process where it does not interpret.
"""

import itertools
from collections.abc import Callable
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from lazygraph.engine import line_graph

# Triton keeps the variants of each device apart, so a new driver starts with none.
_devices = itertools.count()


class IdleDriver:
    """Stands in for Triton's driver of a GPU such as sm_90, from its creation on.

    Attributes:
        loaded: Triton's metadata of each variant that was compiled, with its name and hash.
        last_launch: the grid, the stream and the kernel's arguments.
    """

    def __init__(self, architecture: int) -> None:
        self.device = next(_devices)
        self.architecture, self.utils = architecture, self
        self.loaded: list[Any] = []
        self.last_launch: tuple[Any, ...] = ()
        triton.runtime.driver.set_active(self)
        line_graph.compiled.clear()

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return self.device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": 48 << 10}

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, device: int) -> tuple[int, ...]:
        return 1, 1, 0, 0, 1024  # the module, the function, registers, spills, and the most threads

    def unload_module(self, module: int) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        self.loaded.append(metadata)

        def launch(*arguments: Any) -> None:
            self.last_launch = *arguments[:4], *arguments[-len(source.signature) :]

        return launch
