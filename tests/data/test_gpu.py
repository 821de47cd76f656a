"""The side stream, on a GPU. `torch.cuda._sleep` holds a stream back, so that a missing wait shows."""

import gc
import multiprocessing
import os
import threading

import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import BudgetSampler, Loader, StructureError
from lazygraph.adapters import base
from tests.data.helpers import assert_same, builder, labelled, tensors_of
from tests.emulation import is_stand_in

STALL = 20_000_000  # cycles, about 10 ms
BATCH = 8
STRUCTURES = labelled(12 * BATCH, most_atoms=2) if is_stand_in() else labelled(12 * BATCH)


def direct_builds(build, structures=STRUCTURES):
    return [build(structures[start : start + BATCH]) for start in range(0, len(structures), BATCH)]


def test_builds_on_one_side_stream_of_the_callers_gpu(gpu):
    seen = []

    def build(structures):
        seen.append((torch.cuda.current_stream(), threading.current_thread()))
        return builder(None)(structures)

    for _ in range(2):
        assert {graph.device for graph in Loader(STRUCTURES, build, batch_size=BATCH)} == {gpu}
    (stream,) = {stream for stream, _ in seen}
    assert stream != torch.cuda.current_stream()
    assert stream.device == gpu
    assert threading.current_thread() not in {thread for _, thread in seen}


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.hardware
def test_graphs_are_right_while_the_main_stream_is_busy(gpu, own_stream):
    build = builder(gpu)
    expected = direct_builds(build)
    torch.cuda.synchronize()
    copies = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else torch.cuda.current_stream()):
        for graph in Loader(STRUCTURES, build, batch_size=BATCH):
            torch.cuda._sleep(STALL)
            copies.append(graph._map_tensors(torch.clone))
    torch.cuda.synchronize()
    for copy, graph in zip(copies, expected, strict=True):
        assert_same(copy, graph)


@pytest.mark.hardware
def test_the_loop_waits_for_a_slow_side_stream(gpu):
    def build(structures):
        late = torch.full((1000,), -1.0, device=gpu)
        torch.cuda._sleep(STALL)
        return late.fill_(float(structures.properties["target"][0]))

    copies = [late.clone() for late in Loader(STRUCTURES, build, batch_size=BATCH)]
    assert [copy.unique().tolist() for copy in copies] == [[start] for start in range(0, 12 * BATCH, BATCH)]


@pytest.mark.hardware
def test_memory_dropped_during_a_build_is_not_reused_while_the_loop_reads_it(gpu):
    dropped = threading.Semaphore(1)

    def build(structures):
        assert dropped.acquire(timeout=60)
        return {"values": torch.full((2**22,), float(structures.properties["target"][0]), device=gpu)}

    sums = torch.zeros(12, device=gpu)
    for step, batch in enumerate(Loader(STRUCTURES, build, batch_size=BATCH)):
        torch.cuda._sleep(5 * STALL)
        sums[step] = batch.pop("values").max()
        dropped.release()
    assert sums.tolist() == list(range(0, 12 * BATCH, BATCH))


def test_structures_on_the_gpu(gpu):
    build = builder(gpu)
    expected = direct_builds(build)
    graphs = []
    for graph in Loader(STRUCTURES.to(gpu), build, batch_size=BATCH):
        torch.cuda._sleep(STALL)
        graphs.append(graph)
    for graph, direct in zip(graphs, expected, strict=True):
        assert_same(graph, direct)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_workers_leave_the_building_on_the_gpu(gpu, pin_memory):
    build = builder(None)
    expected = direct_builds(build)
    loader = Loader(STRUCTURES, build, batch_size=BATCH, num_workers=2, pin_memory=pin_memory)
    for graph, direct in zip(loader, expected, strict=True):
        assert graph.device == gpu
        assert_same(graph, direct)


def test_pin_memory_pins_what_is_on_the_cpu(gpu):
    def build(structures):
        return builder()(structures), structures.properties["target"], torch.ones(1, device=gpu)

    graph, target, on_gpu = next(iter(Loader(STRUCTURES, build, batch_size=BATCH, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in [target, *tensors_of(graph).values()] if tensor.numel())
    assert on_gpu.device == gpu


@pytest.mark.parametrize(("device", "num_workers"), [("cuda", 0), ("cpu", 0), ("cpu", 2)])
def test_a_plain_loader_pins(gpu, device, num_workers):
    build = builder(device)
    loader = DataLoader(STRUCTURES, BATCH, collate_fn=build, num_workers=num_workers, pin_memory=True)
    for graph, direct in zip(loader, direct_builds(build), strict=True):
        assert graph.distances.is_cuda if device == "cuda" else graph.distances.is_pinned()
        assert_same(graph, direct)


def test_an_error_leaves_the_stream_usable(gpu):
    positions = STRUCTURES.positions.clone()
    positions[STRUCTURES.ptr[20]] = torch.nan
    build = builder(gpu)
    with pytest.raises(StructureError, match="s0-20"):
        list(Loader(STRUCTURES.replace(positions=positions), build, batch_size=BATCH))
    assert_same(next(iter(Loader(STRUCTURES, build, batch_size=BATCH))), build(STRUCTURES[:BATCH]))


@pytest.mark.hardware
def test_a_loop_that_runs_ahead_of_the_gpu_piles_up_no_batches(gpu):
    size = 2**26
    loader = Loader(labelled(40, most_atoms=2), lambda _: torch.empty(size, dtype=torch.uint8, device=gpu))
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        for batch in loader:
            torch.cuda._sleep(STALL // 4)
            batch.zero_()
    # Three are alive at most, and one more may be waiting for the main stream to pass it.
    assert torch.cuda.memory_reserved() - before <= 4 * size


def test_both_devices_plan_the_same_batches(gpu):
    structures = labelled(12 * BATCH)
    plans = [list(BudgetSampler(structures, builder(device), max_triplets=20_000)) for device in ("cpu", gpu)]
    assert plans[0] == plans[1]
    assert len(plans[0]) > 1


def collect_garbage(worker):
    gc.collect()


def test_a_forked_worker_does_not_free_the_batches_that_it_inherits(gpu):
    build = builder(gpu)
    gc.disable()
    try:
        cycle = [next(iter(Loader(STRUCTURES, build)))]
        cycle.append(cycle)
        del cycle
        loader = Loader(STRUCTURES, build, batch_size=BATCH, num_workers=1, worker_init_fn=collect_garbage)
        assert len(list(loader)) == 12
    finally:
        gc.enable()
        gc.collect()


@pytest.mark.filterwarnings("ignore:Sparse .* is in beta")
@pytest.mark.parametrize("form", ["to_sparse", "to_sparse_csr"])
@pytest.mark.hardware
def test_a_batch_may_hold_sparse_tensors(gpu, form):
    [sparse] = Loader(STRUCTURES[:1], lambda _: getattr(torch.eye(3, device=gpu), form)())
    assert sparse.to_dense().trace() == 3


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_pyg_batch_is_pinned_only_on_the_cpu(gpu, device, is_plain):
    pytest.importorskip("torch_geometric")

    def build(structures):
        return builder(device)(structures).to_pyg()

    options = {"batch_size": BATCH, "pin_memory": True}
    loader = (
        DataLoader(STRUCTURES, collate_fn=build, **options)
        if is_plain
        else Loader(STRUCTURES, build, **options)
    )
    batch = next(iter(loader))
    assert batch.pos.is_cuda if device == "cuda" else batch.pos.is_pinned()


@pytest.mark.parametrize("asks_the_tuple", [None, False])
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_collate_functions_tuple_is_not_pinned_on_the_gpu(gpu, monkeypatch, asks_the_tuple, is_plain):
    pyg = pytest.importorskip("torch_geometric.data")
    if asks_the_tuple is not None:
        monkeypatch.setattr(base, "lets_containers_pin_themselves", lambda: asks_the_tuple)

    def build(structures):
        graph = builder(gpu)(structures)
        return base.pinnable((pyg.Data(pos=graph.positions), graph.cell, {"f": [graph.vectors]}), gpu)

    options = {"batch_size": BATCH, "pin_memory": True}
    loader = (
        DataLoader(STRUCTURES, collate_fn=build, **options)
        if is_plain
        else Loader(STRUCTURES, build, **options)
    )
    data, cell, targets = next(iter(loader))
    assert data.pos.device == cell.device == targets["f"][0].device == gpu


def test_a_loader_in_a_forked_process_builds_on_the_cpu(gpu):
    def load():
        os._exit(int(next(iter(Loader(STRUCTURES, builder(None), pin_memory=True))).vectors.is_cuda))

    builder(gpu)(STRUCTURES[0])
    child = multiprocessing.get_context("fork").Process(target=load)
    child.start()
    child.join()
    assert child.exitcode == 0
