"""What a batch on the GPU asks of the host: its calls into CUDA and torch, and the time that Python takes.

Run as `python -m bench.gpu_host`. It needs no GPU: the calls are counted in the tests' emulation of CUDA, and
Python is timed with the native calls stubbed out.
"""

import importlib
import timeit
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from bench import gpu
from bench.markdown_table import print_table
from lazygraph import GraphBuilder, Structures
from lazygraph.engine import dispatch, line_graph
from lazygraph.engine.cuda import CudaEngine
from lazygraph.structures import concatenate

# What decides the launches, with a batch of each kind: so many crystals of so many cubic cells.
BATCHES = {
    "up to 2,048 atoms": (8, (1, 2, 3)),
    "more atoms": (86, (1, 2, 3)),
    "more atoms, and a structure of 512 or more": (4, (4, 4, 9)),
}


class Calls(NamedTuple):
    """Triton's launch is among the launches."""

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

    return mock.patch.object(dispatch, "choose_engine", choose_engine)


def count_calls(build: Callable[[], object]) -> Calls:
    """Count the calls for a batch. `build` uses a builder that has the CPU as its device."""
    from lazygraph.engine import triplets

    emulation = importlib.import_module("tests.emulation.driver")
    with (
        _building_with(emulation.engine()),
        mock.patch.object(triplets, "write_triplets") as kernel,
        mock.patch.dict(line_graph.compiled, clear=True),
        _TorchCalls() as made,
    ):
        emulation.take_calls()
        build()
    calls = Counter(emulation.take_calls())
    memsets, uploads, downloads, waits, *_ = (calls.pop(name, 0) for name in emulation.NOT_LAUNCHES)
    launches, allocations = calls.total() + kernel.__getitem__.call_count, made.counts.pop("empty")
    return Calls(launches, memsets, uploads, downloads, waits, allocations, made.counts.total())


def python_microseconds(build: GraphBuilder, structures: Structures) -> float:
    """The fastest of many builds whose native calls return at once, and whose tensors are on the CPU."""
    from bench.idle_triton import IdleDriver

    edges, triplets = (int(counts.sum()) for counts in build.count(structures)[1:])
    results = {"count": None, "copy": None, "wait": (0, 0, edges, triplets), "fill": None}
    steps = SimpleNamespace(bytes=2**18, **{name: _returning(result) for name, result in results.items()})
    stub: Any = SimpleNamespace(start=_returning(steps))
    IdleDriver(90)
    with _building_with(CudaEngine(stub)):
        return 1e6 * min(timeit.repeat(lambda: build(structures), number=1, repeat=10_000))


def _returning(result: object) -> Callable[..., object]:
    return lambda *arguments: result


def crystals(count: int, repeats: tuple[int, ...]) -> Structures:
    """With one label, as in training."""
    batch = concatenate([gpu.rattled_fcc(np.random.default_rng(0), repeats)] * count)
    return batch.replace(properties={"target": np.zeros(count)})


def main() -> None:
    builders = {rule: GraphBuilder(*rules, device="cpu") for rule, rules in gpu.RULES.items()}
    rows = [
        {"Rule": rule, "Batch": name}
        | {
            field.replace("_", " ").capitalize(): str(count)
            for field, count in count_calls(partial(build, crystals(*size)))._asdict().items()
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
