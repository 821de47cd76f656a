"""What a batch on the GPU asks of the host: its calls into CUDA and torch, and the time that Python takes.

Run as `python -m bench.gpu_host`. It needs no GPU: the calls are counted in the tests' emulation of CUDA, and
Python is timed with the native calls stubbed out.
"""

import ctypes
import importlib
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from bench import gpu
from bench.markdown_table import print_table
from lazygraph import GraphBuilder, Structures
from lazygraph.engine import choice
from lazygraph.engine.cuda import CudaEngine
from lazygraph.structures import concatenate

# What decides the launches, with a batch of each kind: so many crystals of so many cubic cells.
BATCHES = {
    "up to 2,048 atoms": (8, (1, 2, 3)),
    "more atoms": (86, (1, 2, 3)),
    "more atoms, and a structure of 512 or more": (4, (4, 4, 9)),
}


class Calls(NamedTuple):
    """The first five are `Calls` in tests/emulation/cuda_runtime.h. Triton's launch is among the launches."""

    launches: int
    memsets: int
    uploads: int
    downloads: int
    waits: int
    allocations: int
    copies_by_torch: int


class _TorchCalls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not any(result is argument for argument in arguments):
            self.counts[function.__name__] += 1
        return result


def _building_with(engine: CudaEngine) -> AbstractContextManager[object]:
    def choose_engine(job: object) -> CudaEngine:  # a mock's own bookkeeping would be timed
        return engine

    return mock.patch.object(choice, "choose_engine", choose_engine)


def counters_of(emulated: ModuleType) -> Any:
    """Return the emulation's counters for this thread, set to zero."""
    find = ctypes.CDLL(emulated.__file__).emulated_calls
    find.restype = ctypes.POINTER(ctypes.c_int64 * 5)
    counters = find().contents
    counters[:] = [0] * len(counters)
    return counters


def count_calls(emulated: ModuleType, build: GraphBuilder, structures: Structures) -> Calls:
    """Count the calls for a batch that is not the first. `build` has the CPU as its device."""
    from lazygraph.engine import triplets

    counters, engine = counters_of(emulated), CudaEngine(emulated)
    engine._idle_pinned.append(torch.empty(2**20, dtype=torch.uint8))
    with (
        _building_with(engine),
        mock.patch.object(triplets, "write_triplets") as kernel,
        mock.patch.dict(triplets._compiled, clear=True),
        _TorchCalls() as made,
    ):
        build(structures)
    launches = counters[0] + kernel.__getitem__.call_count
    allocations = made.counts.pop("empty")
    return Calls._make([launches, *counters[1:], allocations, made.counts.total()])


def python_microseconds(build: GraphBuilder, structures: Structures) -> float:
    """The fastest of many builds whose native calls return at once, and whose tensors are on the CPU."""
    from bench.idle_triton import IdleDriver

    edges, triplets = (int(counts.sum()) for counts in build.count(structures)[1:])
    results = {"workspace_bytes": 2**18, "link_words": 3 * edges, "finish_count": (0, 0, edges, triplets)}
    names = *results, "upload", "copy_on_device", "make_request", "start_count", "fill"
    stub: Any = SimpleNamespace(**{name: _returning(results.get(name)) for name in names})
    engine = CudaEngine(stub)
    IdleDriver(90)
    with _building_with(engine):
        return 1e6 * min(timeit.repeat(lambda: build(structures), number=1, repeat=10_000))


def _returning(result: object) -> Callable[..., object]:
    return lambda *arguments: result


def crystals(count: int, repeats: tuple[int, ...]) -> Structures:
    """With one label, as in training."""
    batch = concatenate([gpu.rattled_fcc(np.random.default_rng(0), repeats)] * count)
    return batch.replace(properties={"target": np.zeros(count)})


def main() -> None:
    emulated = importlib.import_module("tests.native").load("_cuda")
    builders = {rule: GraphBuilder(*rules, device="cpu") for rule, rules in gpu.RULES.items()}
    rows = [
        {"Rule": rule, "Batch": name}
        | {
            field.replace("_", " ").capitalize(): str(count)
            for field, count in count_calls(emulated, build, crystals(*size))._asdict().items()
        }
        for rule, build in builders.items()
        for name, size in BATCHES.items()
    ]
    print_table("Calls for a batch with one property:", rows)
    rows = [
        {"Rule": rule, "µs": f"{python_microseconds(build, crystals(64, (1, 2, 3))):.0f}"}
        for rule, build in builders.items()
    ]
    print_table("Python's least time for 64 crystals:", rows)


if __name__ == "__main__":
    main()
