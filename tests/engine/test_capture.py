"""CUDA graphs on a real GPU: `padded` is captured and replayed, and nothing else gets in the way."""

import threading
from contextlib import contextmanager

import pytest
import torch

from lazygraph import GraphBuilder, GraphTooLargeError, Loader, Radius, StructureError, Structures
from lazygraph.features import CosineEnvelope, coordination_numbers
from tests.engine.checks import assert_identical
from tests.engine.test_padded import FEATURES, RULES, assert_all_nan, labelled, response, room
from tests.samples import copper


@contextmanager
def no_waits():
    """Makes torch raise at any of its calls that waits for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


pytestmark = pytest.mark.filterwarnings("ignore:Synchronization debug mode", "ignore:The CUDA Graph is empty")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("rules", ["nearest", "short triplets"])
@pytest.mark.hardware
def test_a_replay_follows_positions_and_cells(gpu, rules, dtype):
    smooth = {"smooth": lambda graph: coordination_numbers(graph, CosineEnvelope(3.0))}
    features = FEATURES | {"atom_features": FEATURES["atom_features"] | smooth}
    batch, build = labelled((5, 600, 0, 30)).to(gpu), GraphBuilder(*RULES[rules], **features, dtype=dtype)
    positions, cell = batch.positions.clone(), batch.cell.clone()
    capacity = room(build(batch), 2000, 30_000)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        graph = build.padded(batch.replace(positions=positions, cell=cell), **capacity)

    for scale in (1.0, 1.1, torch.nan, 0.97):
        positions.copy_(scale * batch.positions + 0.1 * torch.randn_like(positions))
        cell.copy_(scale * batch.cell)
        captured.replay()
        if scale is torch.nan:
            assert_all_nan(graph)
            with pytest.raises(StructureError, match="not finite"):
                graph.check()
            continue
        graph.check()
        expected = build.padded(batch.replace(positions=positions, cell=cell), **capacity)
        assert_identical(graph, expected)
        for kind in features:
            torch.testing.assert_close(getattr(graph, kind), getattr(expected, kind))


@pytest.mark.hardware
def test_a_replay_with_forces_outgrows_its_capacity_and_recovers(gpu):
    batch, build = labelled((20, 30)).to(gpu), GraphBuilder(*RULES["short triplets"], dtype=torch.float64)
    capacity, expected = room(build(batch), 9, 9), response(build(batch))
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        found = response(graph := build.padded(batch, **capacity))
    batch.cell.mul_(0.5)
    captured.replay()
    assert all(values.isnan().all() for values in found)
    with pytest.raises(GraphTooLargeError, match=f"max_edges={len(build(batch).distances) + 1},"):
        graph.check()
    batch.cell.mul_(2)
    captured.replay()
    torch.testing.assert_close([values[:-1] for values in found], list(expected))


@pytest.mark.parametrize("call", ["build", "padded from the host"])
@pytest.mark.hardware
def test_what_must_wait_refuses_to_be_captured(gpu, call):
    build, batch = GraphBuilder(Radius(3.0)), copper().to(gpu if call == "build" else "cpu")
    build(batch)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=r"build\.padded"):
        build(batch) if call == "build" else build.padded(batch, max_edges=99)
    assert len(build(batch).distances) == 48


def test_torch_does_not_wait_where_the_host_has_the_data(gpu):
    batch, build = labelled(), GraphBuilder(*RULES["nearest"], **FEATURES)
    build(batch)
    resident = batch.to(gpu)
    numbers = resident.numbers.int()
    with no_waits():
        build(batch).with_geometry()
        build.padded(resident.replace(positions=resident.positions.float()), max_edges=99, max_triplets=999)
        Structures(numbers, resident.positions, resident.cell, resident.pbc, batch.ptr)
        with pytest.raises(RuntimeError, match="synchronizing"):
            build(resident)  # only the GPU knows its elements


@pytest.mark.hardware
def test_a_loader_builds_while_the_loop_captures(gpu):
    is_capturing, has_built = threading.Event(), threading.Event()
    builder, batch = GraphBuilder(*RULES["nearest"]), labelled((3, 4000))

    def build(structures):
        if structures.ids == ["mixed-0"]:
            return builder(structures)
        assert is_capturing.wait(60)
        try:
            return builder(structures), torch.empty(2**28, device=gpu)  # a wait, and an allocation
        finally:
            has_built.set()

    batches = iter(Loader(batch, build))
    first = next(batches)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        doubled = 2 * first.distances
        is_capturing.set()
        assert has_built.wait(60)
    captured.replay()
    assert torch.equal(doubled, 2 * first.distances)
    assert_identical(next(batches)[0], builder(batch[1]))
