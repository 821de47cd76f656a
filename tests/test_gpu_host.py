"""What a batch asks of CUDA and torch, counted in emulation."""

import pytest
import torch

from bench import gpu, gpu_host
from lazygraph import GraphBuilder, LineGraph, Nearest, Radius
from lazygraph.engine import choice, parcel
from lazygraph.engine.cuda import CudaEngine
from lazygraph.engine.job import Job
from tests import native
from tests.samples import copper

pytest.importorskip("triton")


@pytest.fixture
def emulated():
    return native.load("_cuda")


@pytest.mark.parametrize("batch", gpu_host.BATCHES)
@pytest.mark.parametrize("rule", gpu.RULES)
def test_calls_are_those_in_the_docs(emulated, rule, batch):
    # The calls do not depend on k or the cutoff, and the emulation's time does.
    build = GraphBuilder(
        *{gpu.NEAREST: (Nearest(1), LineGraph()), gpu.RADIUS: (Radius(1.0),)}[rule], device="cpu"
    )
    calls = gpu_host.count_calls(emulated, build, gpu_host.crystals(*gpu_host.BATCHES[batch]))
    assert (calls.uploads, calls.downloads, calls.waits, calls.copies_by_torch) == (1, 1, 1, 0)
    assert (
        f"| {rule} | {batch} | {' | '.join(map(str, calls))} |"
        in (native.ROOT / "docs/benchmarks.md").read_text()
    )


def test_half_precision_takes_one_upload_too(emulated, monkeypatch):
    monkeypatch.setattr(Job, "copy", lambda job, tensor: pytest.fail("torch would upload this, and wait"))
    build = GraphBuilder(Radius(3.0), dtype=torch.bfloat16, device="cpu")
    assert gpu_host.count_calls(emulated, build, copper()).uploads == 1


def test_a_batch_that_fails_waits_before_its_pinned_memory_is_free(emulated, monkeypatch):
    def run_out_of_memory(*arguments):
        raise RuntimeError("no room for a property")

    engine, counters = CudaEngine(emulated), gpu_host.counters_of(emulated)
    monkeypatch.setattr(choice, "choose_engine", lambda job: engine)
    monkeypatch.setattr(parcel, "allocate", run_out_of_memory)
    with pytest.raises(RuntimeError, match="no room"):
        GraphBuilder(Radius(3.0), device="cpu")(copper())
    *_, uploads, downloads, waits = counters
    assert (uploads, downloads, waits) == (1, 0, 1)
