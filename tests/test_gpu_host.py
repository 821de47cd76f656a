"""What a batch asks of the driver and of torch, and what the driver's stand-in refuses."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench import gpu, gpu_host
from lazygraph import GraphBuilder, GraphTooLargeError, LineGraph, Nearest, Radius, _cuda
from lazygraph.data import prefetch
from lazygraph.engine import cuda, dispatch
from lazygraph.engine.job import Job
from tests.emulation import driver
from tests.engine.checks import assert_identical
from tests.engine.test_padded import FEATURES, labelled
from tests.samples import copper

pytest.importorskip("triton")

INVALID_CONTEXT, FORBIDDEN_IN_CAPTURE = 201, 900
# For a small batch, a large one, and one with a large structure, as in `gpu_host.BATCHES`.
LAUNCHES = {gpu.NEAREST: (9, 10, 17), gpu.RADIUS: (5, 6, 13)}
ALLOCATIONS = {gpu.NEAREST: 18, gpu.RADIUS: 15}


@pytest.fixture
def emulated(monkeypatch):
    engine = driver.engine()
    monkeypatch.setattr(dispatch, "choose_engine", lambda job: engine)
    driver.take_calls()


@pytest.mark.parametrize("batch", gpu_host.BATCHES)
@pytest.mark.parametrize("rule", gpu.RULES)
def test_a_batch_takes_few_calls(rule, batch):
    # The calls do not depend on k or the cutoff, and the emulation's time does.
    build = GraphBuilder(
        *{gpu.NEAREST: (Nearest(1), LineGraph()), gpu.RADIUS: (Radius(1.0),)}[rule], device="cpu"
    )
    calls = gpu_host.count_calls(partial(build, gpu_host.crystals(*gpu_host.BATCHES[batch])))
    assert (calls.uploads, calls.downloads, calls.waits, calls.copies_by_torch) == (1, 1, 1, 0)
    launches = dict(zip(gpu_host.BATCHES, LAUNCHES[rule], strict=True))
    assert (calls.launches, calls.memsets, calls.allocations) == (launches[batch], 1, ALLOCATIONS[rule])


def test_half_precision_takes_one_upload_too(monkeypatch):
    monkeypatch.setattr(Job, "copy", lambda job, tensor: pytest.fail("torch would upload this, and wait"))
    build = GraphBuilder(Radius(3.0), dtype=torch.bfloat16, device="cpu")
    assert gpu_host.count_calls(partial(build, labelled())).uploads == 1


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
