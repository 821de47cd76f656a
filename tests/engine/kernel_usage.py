"""What each GPU kernel takes of a multiprocessor, as ptxas reports it. It needs no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from lazygraph import _cuda
from lazygraph.alignn.conv.backends import Variant, trial
from lazygraph.engine.job import CPU
from lazygraph.engine.line_graph import add_triplets, expand_links
from lazygraph.engine.nvrtc import MAIN_SOURCE, OPTIONS, Nvrtc
from lazygraph.features import BesselBasis, FourierBasis, GaussianBasis, SphericalHarmonics

ARCHITECTURES = (80, 90)
# One for each Triton kernel of the features.
BASES = GaussianBasis(0, 8, 80), BesselBasis(8.0, 8), FourierBasis(15), SphericalHarmonics(3)
CONVOLUTIONS = (
    Variant(CPU, 256, torch.float32, torch.float32),
    Variant(CPU, 256, torch.float32, torch.bfloat16, has_weights=True),
    Variant(CPU, 90, torch.float32, torch.float32, has_weights=True),
    Variant(CPU, 256, torch.float32, torch.float32, has_edges=False),
)

_REPORT = re.compile(
    r"entry function '(?P<name>.*?)' for 'sm_(?P<architecture>\d+)a?'.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores.*?"
    r"Used (?P<registers>\d+) registers(?:[^\n]*?(?P<shared>\d+) bytes smem)?",
    re.DOTALL,
)


class Usage(NamedTuple):
    """Of one variant of a kernel. Shared memory is in bytes a block, stack and spills in bytes a thread."""

    name: str
    architecture: int
    registers: int
    shared: int
    stack: int
    spills: int


def read_report(report: str) -> Iterator[Usage]:
    for match in _REPORT.finditer(report):
        yield Usage(match["name"], *(int(match[field] or 0) for field in Usage._fields[1:]))


def compile_cuda(nvrtc: Nvrtc, architecture: int) -> tuple[bytes, list[Usage]]:
    options = *OPTIONS, f"--gpu-architecture=sm_{architecture}", "--ptxas-options=-v"
    cubin, log = nvrtc.compile(MAIN_SOURCE, _cuda.kernel_sources(), options)
    return cubin, list(read_report(log))


def launch_triplets(
    num_edges: int, num_triplets: int, real: torch.dtype, index: torch.dtype, offset: int = 0
) -> None:
    """For a driver that runs nothing. The inputs start `offset` numbers past an aligned address."""
    types = {"links": torch.int64, "edge_index": index, "vectors": real, "distances": real}
    fields = {name: torch.empty(offset + num_edges, dtype=dtype)[offset:] for name, dtype in types.items()}
    add_triplets(fields, num_triplets, real, index, CPU)
    expand_links(fields, CPU)


def launch_features(num_rows: int, real: torch.dtype, offset: int = 0) -> None:
    from lazygraph.features.kernels import launch

    for basis in BASES:
        assert basis._kernel is not None
        launch(basis._kernel, torch.empty(offset + num_rows, dtype=real)[offset:])


def launch_graphs() -> None:
    for real in (torch.float32, torch.float64):
        for index in (torch.int32, torch.int64):
            launch_triplets(1, 1, real, index)
        launch_features(1, real)


def launch_convolutions() -> None:
    from lazygraph.alignn.conv import triton_backend

    for variant in CONVOLUTIONS:
        trial(triton_backend.TRITON, variant)


def triton_usage(architecture: int, launch: Callable[[], None] = launch_graphs) -> Iterator[Usage]:
    from triton.backends.nvidia.compiler import get_ptxas
    from triton.runtime.cache import get_cache_manager

    from tests.emulation.idle_triton import IdleDriver

    driver = IdleDriver(architecture)
    launch()
    with tempfile.TemporaryDirectory() as folder:
        for kernel in driver.loaded:
            ptx = get_cache_manager(kernel.hash).get_file(f"{kernel.name}.ptx")
            target = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # as Triton's PTX asks
            command = get_ptxas(architecture).path, "-v", f"-arch={target}", ptx, "-o", Path(folder, "out")
            for usage in read_report(_run(*command)):
                yield usage._replace(shared=usage.shared + kernel.shared)


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{result.stdout}")
    return result.stdout
