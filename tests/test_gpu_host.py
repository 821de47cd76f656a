"""What a batch asks of the driver and of torch, and what the driver's stand-in refuses."""

import ctypes
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bench.gpu import rattled_fcc
from lazygraph import GraphBuilder, GraphTooLargeError, LineGraph, Nearest, Radius, _cuda
from lazygraph.data import prefetch
from lazygraph.engine import cuda, dispatch, line_graph
from lazygraph.engine.job import Job
from lazygraph.structures import concatenate
from tests.emulation import driver
from tests.engine.checks import assert_identical
from tests.engine.test_padded import FEATURES, labelled
from tests.samples import copper

pytest.importorskip("triton")

INVALID_CONTEXT, FORBIDDEN_IN_CAPTURE = 201, 900


@pytest.fixture
def emulated(monkeypatch):
    engine = driver.engine()
    monkeypatch.setattr(dispatch, "choose_engine", lambda job: engine)
    driver.take_calls()


class TensorsMade(TorchFunctionMode):
    """Counts the new tensors that each of torch's functions returns."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and not any(result is argument for argument in arguments):
            self.counts[function.__name__] += 1
        return result


def count_calls(build, batch):
    """Return what a batch asks of the emulated driver, of Triton and of torch."""
    from lazygraph.engine import triplets

    with (
        mock.patch.object(triplets, "write_triplets") as kernel,
        mock.patch.dict(line_graph.compiled, clear=True),
        TensorsMade() as tensors,
    ):
        build(batch)
    calls = driver.take_calls()
    launches = [call for call in calls if call not in driver.NOT_LAUNCHES]
    counts = {name: calls.count(name) for name in ("memset", "upload", "download", "wait")}
    return {**counts, "launch": len(launches) + kernel.__getitem__.call_count, **tensors.counts}


# The launches differ beyond 2,048 atoms in the batch, and again from 512 atoms in one structure.
@pytest.mark.parametrize(
    ("count", "repeats", "nearest_launches", "radius_launches"),
    [(8, (1, 2, 3), 9, 5), (86, (1, 2, 3), 10, 6), (4, (4, 4, 9), 17, 13)],
)
def test_a_batch_takes_few_calls(emulated, count, repeats, nearest_launches, radius_launches):
    batch = concatenate([rattled_fcc(np.random.default_rng(0), repeats)] * count)
    batch = batch.replace(properties={"target": np.zeros(count)})
    once = {"memset": 1, "upload": 1, "download": 1, "wait": 1}
    # The calls do not depend on k or the cutoff, and the emulation's time does.
    nearest = GraphBuilder(Nearest(1), LineGraph(), device="cpu")
    assert count_calls(nearest, batch) == once | {"launch": nearest_launches, "empty": 18}
    radius = GraphBuilder(Radius(1.0), device="cpu")
    assert count_calls(radius, batch) == once | {"launch": radius_launches, "empty": 15}


def test_half_precision_takes_one_upload_too(emulated, monkeypatch):
    monkeypatch.setattr(Job, "copy", lambda job, tensor: pytest.fail("torch would upload this, and wait"))
    build = GraphBuilder(Radius(3.0), dtype=torch.bfloat16, device="cpu")
    assert count_calls(build, labelled())["upload"] == 1


def test_a_batch_that_fails_waits_before_its_pinned_memory_is_free(emulated, monkeypatch):
    def run_out_of_memory(*arguments, **options):
        raise RuntimeError("no room for a property")

    monkeypatch.setattr(cuda, "allocate", run_out_of_memory)
    with pytest.raises(RuntimeError, match="no room"):
        GraphBuilder(Radius(3.0), device="cpu")(labelled())
    assert [call for call in driver.take_calls() if call in ("upload", "download", "wait")] == [
        "upload",
        "wait",
    ]


def test_pinned_memory_is_pinned_once(emulated):
    for _ in range(3):
        GraphBuilder(Radius(3.0), device="cpu")(copper())
    assert driver.take_calls().count("pin") == 1


class NoReads(TorchDispatchMode):
    """Fails at an operator of torch's that needs a tensor's values on the host."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), (
            operator
        )
        return operator(*arguments, **(options or {}))


def test_padded_makes_no_wait_download_or_read(emulated, monkeypatch):
    build, batch = GraphBuilder(Nearest(4), LineGraph(), **FEATURES), driver.resident(labelled())
    for name in ("numpy", "tolist", "cpu", "__array__"):
        monkeypatch.setattr(
            driver.Resident, name, lambda *_, name=name, **__: pytest.fail(name), raising=False
        )
    with NoReads():
        moved = batch.replace(positions=batch.positions.float(), cell=batch.cell + 0)
        graph = build.padded(moved, max_edges=99, max_triplets=999).with_geometry()
        assert set(driver.take_calls()) & set(driver.NOT_LAUNCHES) == {"memset"}
        with pytest.raises(AssertionError, match="aten"):
            graph.check()


def test_a_replay_follows_the_positions(emulated, monkeypatch):
    # A CUDA graph keeps all memory that its capture allocated.
    kept, empty = [], torch.empty
    monkeypatch.setattr(
        torch, "empty", lambda *shape, **options: kept.append(empty(*shape, **options)) or kept[-1]
    )
    build, batch = GraphBuilder(Radius(3.0)), driver.resident(copper())
    with driver.capture():
        graph = build.padded(batch, max_edges=60)
    for scale in (1.0, 0.75, 1.5):
        batch.positions.mul_(scale), batch.cell.mul_(scale)
        driver.library().replay()
        if scale == 0.75:
            with pytest.raises(GraphTooLargeError, match="max_edges=73,"):
                graph.check()
        else:
            assert_identical(graph, build.padded(batch, max_edges=60))


def test_what_must_wait_refuses_to_be_captured_and_spares_the_capture(emulated):
    build = GraphBuilder(Radius(3.0))
    with driver.capture():
        for call in (
            partial(build, driver.resident(copper())),
            partial(build.padded, copper(), max_edges=99),
        ):
            with pytest.raises(RuntimeError, match=r"Capture build\.padded"):
                call()


@pytest.mark.parametrize("ignores", [False, True])
def test_another_thread_builds_during_a_capture_only_if_it_ignores_it(emulated, monkeypatch, ignores):
    monkeypatch.setattr(cuda, "DRIVER", driver.library_path())
    with (
        driver.capture(),
        ThreadPoolExecutor(1, "", prefetch.ignore_captures if ignores else None) as thread,
    ):
        error = thread.submit(GraphBuilder(Radius(3.0)), copper()).exception()
    assert error is None if ignores else f"error {FORBIDDEN_IN_CAPTURE}" in str(error)


def test_a_build_brings_its_context_to_a_new_thread_and_takes_it_away(emulated):
    def build_and_wait():
        return len(GraphBuilder(Radius(3.0))(copper()).distances), driver.library().cuStreamSynchronize(None)

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(build_and_wait).result() == (48, INVALID_CONTEXT)


def test_the_stand_in_refuses_what_the_driver_refuses(emulated):
    library, context, memory = driver.library(), ctypes.c_void_p(), ctypes.c_void_p()
    allocate = partial(library.cuMemHostAlloc, ctypes.byref(memory), ctypes.c_size_t(8), 0)
    library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert allocate() == library.cuCtxPushCurrent(context) == INVALID_CONTEXT
    assert library.cuCtxPushCurrent_v2(context) == allocate() == 0
    assert library.cuMemcpyDtoHAsync(memory, memory, ctypes.c_size_t(0), None) == INVALID_CONTEXT
    for call in (allocate, partial(library.cuStreamSynchronize, None)):
        with pytest.raises(AssertionError, match="ended the capture"), driver.capture():
            result = call()
        assert result == FORBIDDEN_IN_CAPTURE
    assert library.cuCtxPopCurrent_v2(ctypes.byref(context)) == 0
    with pytest.raises(RuntimeError, match="CUDA: "):
        _cuda.Gpu(driver.library_path(), 0, b"no cubin")
