"""The GPU's benchmarks time the work that they name, and only on equal edges. The CPU takes its place."""

import numpy as np
import pytest
import torch

from bench import gpu, nvalchemi
from lazygraph import Graph, GraphBuilder, Radius, Structures
from lazygraph.benchmark.workload import split_batches
from lazygraph.structures import concatenate
from tests.engine.checks import tensors_of
from tests.samples import copper

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cpu_for_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "current_gpu", lambda: CPU)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)


@pytest.fixture
def batches():
    rng = np.random.default_rng(0)
    return split_batches(concatenate([gpu.rattled_fcc(rng, (size, 1, 2)) for size in (1, 2, 3, 1)]), 2)


def test_each_column_times_the_work_that_it_names(batches, monkeypatch):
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
        return dict.fromkeys(work, 0.004)

    monkeypatch.setattr(gpu, "GraphBuilder", NotingBuilder)
    monkeypatch.setattr(gpu, "median_seconds", note_work)
    monkeypatch.setattr(Structures, "to", move)
    monkeypatch.setattr(
        Graph, "to", lambda graph, *_, **__: events.append(f"upload {len(graph.numbers)}") or graph
    )
    assert set(gpu.compare_engines(gpu.NEAREST, batches).values()) == {2}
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


def test_engines_that_disagree_are_not_timed(batches, monkeypatch):
    def builder(*rules, device):
        return GraphBuilder(Radius(5.0 if device == "cpu" else 4.0), device=device)

    monkeypatch.setattr(gpu, "GraphBuilder", builder)
    with pytest.raises(SystemExit, match="disagree"):
        gpu.compare_engines(gpu.RADIUS, batches)


def test_only_methods_that_find_the_same_edges_are_timed(batches, monkeypatch):
    def search(prepared, method, padded):
        if method == "naive_scalar":
            raise ValueError("not on this device")
        expected = prepared.expected
        kept = expected.distances < (4.0 if method == "naive_tile" else gpu.CUTOFF)
        return expected.edge_index[:, kept], None, expected.shifts[kept]

    monkeypatch.setattr(nvalchemi, "search", search)
    passes, failures = nvalchemi.check_methods([nvalchemi.prepare(batches[0], gpu.CUTOFF, CPU)], padded=False)
    assert tuple(passes) == nvalchemi.METHODS[2:]
    assert "not on this device" in str(failures["naive_scalar"])
    assert "it misses" in str(failures["naive_tile"])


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
def test_nvalchemi_finds_the_same_edges(batches):
    for name, each in {"pairs": batches, "one": [batches[0][1]]}.items():
        assert "no method agrees" not in gpu.compare_nvalchemi(name, each).values()
