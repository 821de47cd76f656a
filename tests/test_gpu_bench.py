"""The GPU's benchmarks time the work that they name, and only on equal edges. The CPU takes its place."""

import numpy as np
import pytest
import torch

from bench import gpu, nvalchemi
from lazygraph import Graph, GraphBuilder, Radius, Structures
from lazygraph.benchmark.timing import Timing
from lazygraph.structures import concatenate
from tests.engine.checks import tensors_of
from tests.samples import copper

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cpu_for_gpu(monkeypatch):
    """Each piece of work runs once, and the n-th is said to take n ms."""

    def run_once(work, *, seconds, synchronize):
        for call in work.values():
            call()
            synchronize()
        return {name: Timing(1e-3 * place, 0, 0, 1) for place, name in enumerate(work, 1)}

    monkeypatch.setattr(gpu, "time_interleaved", run_once)
    monkeypatch.setattr(gpu, "current_gpu", lambda: CPU)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "No GPU")
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)


@pytest.fixture
def workloads():
    rng = np.random.default_rng(0)
    crystals = concatenate([gpu.rattled_fcc(rng, (size, 1, 2)) for size in (1, 2, 3, 1)])
    return [
        gpu.Workload("pairs", gpu.in_batches(crystals, 2, 2), target=0.25),
        gpu.Workload("one", [crystals[1]], target=4.096),
    ]


def search_like_the_peer(prepared, method, padded):
    if padded or method == "naive_scalar":
        raise ValueError("not on this device")
    expected = prepared.expected
    kept = expected.distances < (4.0 if method == "naive_tile" else gpu.CUTOFF)
    return expected.edge_index[:, kept], None, expected.shifts[kept]


def test_each_column_times_the_work_that_it_names(workloads, monkeypatch):
    """The builder that is given the text "cpu" is the CPU's, and the other stands for the GPU's."""
    events, done = [], {}

    class NotingBuilder(GraphBuilder):
        def __init__(self, *rules, device):
            super().__init__(*rules, device=device)
            self.name = "cpu" if isinstance(device, str) else "gpu"

        def __call__(self, batch):
            events.append(f"{self.name} builds {'moved ' * hasattr(batch, 'is_moved')}{len(batch.numbers)}")
            return super().__call__(batch)

    def move(structures, device):
        moved = structures[:]
        moved.is_moved = True
        return moved

    def note_work(work, **options):
        for name, call in work.items():
            events.clear()
            call()
            done[name] = list(events)
        return dict.fromkeys(work, Timing(0.004, 0, 0, 1))

    monkeypatch.setattr(gpu, "GraphBuilder", NotingBuilder)
    monkeypatch.setattr(gpu, "time_interleaved", note_work)
    monkeypatch.setattr(Structures, "to", move)
    monkeypatch.setattr(
        Graph, "to", lambda graph, *_, **__: events.append(f"upload {len(graph.numbers)}") or graph
    )
    assert set(gpu.compare_engines(gpu.NEAREST, workloads[0].batches).values()) == {2}
    assert done == {
        "GPU": ["gpu builds 24", "gpu builds 32"],
        "Already on the GPU": ["gpu builds moved 24", "gpu builds moved 32"],
        "CPU + upload": ["cpu builds 24", "upload 24", "cpu builds 32", "upload 32"],
        "Cache + upload": ["upload 24", "upload 32"],
        "Floor": [],
    }


def test_the_floor_writes_and_allocates_as_much_as_the_graph_has(monkeypatch):
    graph, allocated, written = GraphBuilder(Radius(3.0), device=CPU)(copper()), [], []
    floor, empty = gpu.floor_of([graph], CPU), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, **options: allocated.append(empty(*size, **options)))
    monkeypatch.setattr(torch.Tensor, "fill_", lambda block, value: written.append(block.nbytes))
    floor()
    sizes = [tensor.nbytes for tensor in tensors_of(graph).values()]
    assert sorted(tensor.nbytes for tensor in allocated) == sorted(sizes)
    assert written == [sum(sizes) // 8 * 8]


def test_engines_that_disagree_are_not_timed(workloads, monkeypatch):
    def builder(*rules, device):
        return GraphBuilder(Radius(5.0 if device == "cpu" else 4.0), device=device)

    monkeypatch.setattr(gpu, "GraphBuilder", builder)
    with pytest.raises(SystemExit, match="disagree"):
        gpu.compare_engines(gpu.RADIUS, workloads[0].batches)


def test_only_methods_that_find_the_same_edges_are_timed(workloads, monkeypatch, capsys):
    monkeypatch.setattr(nvalchemi, "is_installed", lambda: True)
    monkeypatch.setattr(nvalchemi, "search", search_like_the_peer)
    gpu.report_nvalchemi(workloads)
    output = capsys.readouterr().out
    assert "`naive_scalar` is left out: ValueError: not on this device" in output
    assert "`naive_tile` is left out: OtherEdgesError: it misses" in output
    assert "| one | 1.000 | 2.000 (`cell_list_atom_centric`), 2.00× | no method agrees |" in output


@pytest.mark.parametrize("fault", ["repeated", "shifted"])
def test_other_edges_are_noticed(fault):
    prepared, graph = nvalchemi.prepare(copper(), 3.0, CPU), GraphBuilder(Radius(3.0), device=CPU)(copper())
    nvalchemi.check_edges(prepared, graph.edge_index, graph.shifts)
    rows = [0, *range(48)] if fault == "repeated" else list(range(48))
    shifts = graph.shifts[rows]
    shifts[0, 2] += 5 * (fault == "shifted")
    with pytest.raises(nvalchemi.OtherEdgesError, match="has 1 too many"):
        nvalchemi.check_edges(prepared, graph.edge_index[:, rows], shifts)


@pytest.mark.skipif(not nvalchemi.is_installed(), reason="needs nvalchemi-toolkit-ops")
def test_nvalchemi_finds_the_same_edges(workloads):
    for name, batches, _ in workloads:
        assert "no method agrees" not in gpu.compare_nvalchemi(name, batches).values()
