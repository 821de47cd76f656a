"""What emulated kernels alone cannot show: torch's devices, streams and memory."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from lazygraph import GraphBuilder, GraphTooLargeError, LineGraph, Nearest, Radius
from tests.engine.checks import assert_identical, edge_rows
from tests.samples import copper, mixed_batch, random_structure

RULES = Nearest(12), LineGraph()


def test_default_device_is_the_current_gpu(gpu):
    assert GraphBuilder(*RULES)(copper()).device == gpu


def test_structures_on_either_device_give_the_same_graph(gpu):
    batch = mixed_batch(0, sizes=(5, 700, 30))
    for device in (gpu, "cpu"):
        build = GraphBuilder(*RULES, device=device)
        assert_identical(build(batch.to(gpu)), build(batch))


@pytest.mark.hardware
def test_work_is_queued_on_the_current_stream(gpu):
    build, batch = GraphBuilder(*RULES), mixed_batch(0).to(gpu)
    expected, positions = build(batch), batch.positions.clone()
    batch.positions.fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        batch.positions.copy_(positions)
        assert_identical(build(batch), expected)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.hardware
def test_one_upload_and_one_wait(gpu, on_device):
    build, batch = GraphBuilder(*RULES), mixed_batch(0).replace(properties={"target": np.arange(8.0)})
    batch = batch.to(gpu) if on_device else batch
    build(batch)
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as trace:
        build(batch)
    names = [event.name for event in trace.events()]
    assert sum("HtoD" in name for name in names) == (0 if on_device else 1)
    assert sum("DtoH" in name for name in names) == 1
    # The profiler sees the runtime's waits but not the driver's, which tests/test_gpu_host.py counts.
    assert names.count("cudaStreamSynchronize") == 0


@pytest.mark.hardware
def test_triton_does_not_compile_for_each_batch_size(gpu, monkeypatch):
    import triton

    from lazygraph.engine import line_graph

    build, compiled = GraphBuilder(Nearest(1, ties="cut", symmetric=False), LineGraph(exclude=None)), []
    build(copper())
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details))
    for size in range(1, 40):
        line_graph.compiled.clear()  # or Triton would not be asked
        assert len(build(random_structure(np.random.default_rng(0), size)).cosines) == size
    assert compiled == []


@pytest.mark.parametrize("rule", [Radius(4.0), Nearest(12)])
@pytest.mark.hardware
def test_a_quarter_of_a_million_atoms_agree_with_the_cpu_on_every_run(gpu, rule):
    batch = mixed_batch(0, sizes=[200_000] + [25] * 2000)
    expected = GraphBuilder(rule, LineGraph(3.0), device="cpu")(batch)
    build = GraphBuilder(rule, LineGraph(3.0))
    graph = build(batch)
    for _ in range(5):
        assert_identical(build(batch), graph)
    graph = graph.to("cpu")
    rows, expected_rows = edge_rows(graph), edge_rows(expected)
    np.testing.assert_array_equal(rows[np.lexsort(rows.T)], expected_rows[np.lexsort(expected_rows.T)])
    assert torch.equal(graph.num_triplets, expected.num_triplets)
    torch.testing.assert_close(graph.cosines.sort().values, expected.cosines.sort().values, rtol=0, atol=1e-6)


@pytest.mark.hardware
def test_memory_stays_flat_over_batches_of_uneven_size(gpu):
    build, rng = GraphBuilder(*RULES), np.random.default_rng(0)
    dataset = mixed_batch(0, sizes=rng.integers(1, 300, 256))

    def epoch():
        for _ in range(200):
            build(dataset[rng.integers(256, size=rng.integers(32, 128))])
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    (allocated, reserved), *_, (allocated_later, reserved_later) = (epoch() for _ in range(5))
    assert allocated_later <= allocated
    assert reserved_later <= 1.5 * reserved


def test_forked_process_builds_on_the_cpu(gpu):
    build = GraphBuilder(*RULES)
    assert build(copper()).device == gpu
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(int(build(copper()).vectors.is_cuda))
    )
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.hardware
def test_triplets_past_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("needs 45 GB free")
    graph = GraphBuilder(Radius(19.0), LineGraph(), index_dtype=torch.int32, max_bytes=45e9)(
        copper((4, 5, 5))
    )
    num_edges = len(graph.distances)
    degree = num_edges // 400
    assert len(graph.cosines) == num_edges * (degree - 1) > 2**31
    first, second = graph.triplet_index[:, -(degree - 1) :].long()
    assert (first == num_edges - 1).all()
    assert (graph.edge_index[0, second] == graph.edge_index[1, -1]).all()
    expected = -torch.cosine_similarity(graph.vectors[first], graph.vectors[second])
    torch.testing.assert_close(graph.cosines[-(degree - 1) :], expected)


def test_running_out_of_memory_leaves_the_builder_usable(gpu):
    build = GraphBuilder(Radius(12.0), LineGraph())
    build(copper())
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(5e8 / torch.cuda.get_device_properties(gpu).total_memory)
    try:
        with pytest.raises(GraphTooLargeError, match=r"free memory.*'big'.*max_triplets"):
            build(copper() + copper((3, 3, 3), ids=["big"]))
        assert len(build(copper()).cosines) > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("device", ["cpu", None])
def test_pin_memory_suits_any_builder(gpu, device):
    [graph] = DataLoader(copper(), collate_fn=GraphBuilder(*RULES, device=device), pin_memory=True)
    assert graph.vectors.is_pinned() if device else graph.vectors.is_cuda
