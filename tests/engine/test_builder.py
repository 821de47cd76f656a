"""The builder's interface, and its promises about tensors."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, Structures
from lazygraph.engine.cpu import CpuEngine
from lazygraph.engine.cuda import CudaEngine
from lazygraph.engine.tensors import allocate
from tests.engine.checks import assert_identical, assert_matches_oracle, tensors_of
from tests.samples import copper, mixed_batch, single

RULES = Nearest(4), LineGraph()


def labelled():
    batch = mixed_batch(2, sizes=(3, 1, 6))
    properties = {"energy": [0.1, 0.2, np.nan], "label": [2, 0, 1], "flag": [True, False, True]}
    return batch.replace(
        properties=properties, atom_properties={"forces": np.arange(30.0).reshape(10, 3).T.copy().T}
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_fields_arrive_in_the_builders_dtypes(backend, dtype):
    batch = labelled()
    graph = backend.builder(*RULES, dtype=dtype, index_dtype=torch.int32)(batch)
    assert {tensor.device.type for tensor in tensors_of(graph).values()} == {backend.device}
    graph = graph.to("cpu")
    assert {tensor.dtype for tensor in tensors_of(graph).values() if tensor.is_floating_point()} == {dtype}
    assert {graph.edge_index.dtype, graph.triplet_index.dtype, graph.batch.dtype} == {torch.int32}
    assert (graph.ids, graph.num_structures) == (["mixed-0", "mixed-1", "mixed-2"], 3)
    given = {**tensors_of(batch), **batch.properties, **batch.atom_properties}
    found = {**tensors_of(graph), **graph.properties, **graph.atom_properties}
    for name, values in given.items():
        wanted = dtype if name in tensors_of(batch) else torch.promote_types(dtype, torch.float32)
        expected = values.to(wanted) if values.is_floating_point() else values
        torch.testing.assert_close(found[name], expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(graph.edge_index.long(), backend.build(batch, *RULES).edge_index)


@pytest.mark.parametrize(
    ("dtype", "label_dtype", "expected"),
    [
        (torch.bfloat16, None, torch.float32),
        (torch.float16, torch.float64, torch.float64),
        (torch.float32, torch.float64, torch.float64),
        (torch.float64, torch.float32, torch.float32),
    ],
)
def test_labels_keep_their_own_precision(backend, dtype, label_dtype, expected):
    batch = copper(properties={"energy": [-173_795.123456], "narrow": torch.ones(1, dtype=torch.float16)})
    build = backend.builder(Radius(3.0), dtype=dtype, label_dtype=label_dtype)
    moved = build(batch).with_geometry(batch.positions, batch.cell)
    for graph in (build(batch), build.padded(batch, max_edges=99), moved):
        assert graph.vectors.dtype == graph.positions.dtype == dtype
        assert {values.dtype for values in graph.properties.values()} == {expected}
        assert graph.properties["energy"][0].item() == batch.properties["energy"].to(expected).item()


def test_a_graph_changes_its_dtype_as_a_tensor_does():
    features = {"square": lambda graph: graph.distances**2, "long": lambda graph: graph.distances > 2}
    options = {"edge_features": features, "device": "cpu"}
    graph = GraphBuilder(*RULES, **options)(labelled())
    for wide in (graph.to(torch.float64), graph.to("cpu", torch.float64), graph.to(dtype=torch.float64)):
        floats = wide.cosines, wide.edge_features["square"], wide.properties["energy"]
        assert {each.dtype for each in floats} == {torch.float64}
        assert (wide.shifts.dtype, wide.edge_features["long"].dtype) == (torch.int32, torch.bool)
    assert_identical(graph.to("cpu", True), graph)
    narrow = graph.to(torch.float64).to(torch.bfloat16)
    assert (narrow.vectors.dtype, narrow.properties["energy"].dtype) == (torch.bfloat16, torch.float32)
    whole = GraphBuilder(*RULES, label_dtype=torch.float64, **options)(labelled())
    assert whole.to(torch.float64).to(torch.float16).properties["energy"][0].item() == 0.1
    with pytest.raises(ValueError, match="floating-point"):
        graph.to(torch.int32)
    with pytest.raises(ValueError, match=r"label_dtype is torch\.float16"):
        GraphBuilder(*RULES, label_dtype=torch.float16)


def test_more_properties_than_one_launch_copies(backend):
    batch = copper(properties={str(index): [index] for index in range(70)})
    assert [int(value) for value in backend.build(batch, Radius(1.0)).properties.values()] == list(range(70))


def test_default_dtype_is_read_at_each_call():
    build = GraphBuilder(*RULES)
    torch.set_default_dtype(torch.float64)
    try:
        assert build(copper()).vectors.dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert build(copper()).vectors.dtype == torch.float32


@pytest.mark.parametrize(
    "batch", [copper()[:0], single([]), single([], np.eye(3)), single([[0, 0, 0]])], ids=repr
)
def test_empty_tensors_keep_their_shape(backend, batch):
    graph = backend.build(batch, *RULES)
    shapes = [
        getattr(graph, name).shape
        for name in ("edge_index", "shifts", "vectors", "distances", "triplet_index", "cosines")
    ]
    assert shapes == [(2, 0), (0, 3), (0, 3), (0,), (2, 0), (0,)]
    assert (
        graph.num_edges.tolist()
        == backend.builder(*RULES).count(batch).num_edges.tolist()
        == [0] * len(batch)
    )


def test_strided_inputs_are_read_and_left_unchanged(backend):
    batch = labelled()
    wide = torch.zeros(10, 6, dtype=torch.float64)
    wide[:, ::2] = batch.positions
    before = wide.clone()
    strided = batch.replace(
        positions=wide[:, ::2], cell=batch.cell.mT.contiguous().mT, pbc=batch.pbc.T.contiguous().T
    )
    assert_identical(backend.build(strided, *RULES), backend.build(batch, *RULES))
    assert torch.equal(wide, before)


def test_outputs_share_no_memory_with_the_input_or_a_living_batch(backend):
    batch = mixed_batch(3, sizes=[5] if backend.is_slow else [40] * 16).to(backend.device)
    build = backend.builder(Nearest(12), LineGraph(), dtype=torch.float64)
    positions, kept = batch.positions.clone(), build(batch)
    snapshot = kept._map_tensors(torch.clone)
    only_cosines = build(batch).cosines
    for _ in range(3):
        for tensor in tensors_of(build(batch)).values():
            tensor.zero_()
    assert_identical(kept, snapshot)
    assert torch.equal(only_cosines, snapshot.cosines)
    assert torch.equal(batch.positions, positions)


def test_graph_and_builder_survive_saving(backend):
    build = backend.builder(*RULES, index_dtype=torch.int32, threads=2)
    graph, file = build(labelled()), io.BytesIO()
    torch.save(graph, file)
    file.seek(0)
    assert_identical(torch.load(file, weights_only=False), graph)
    assert_identical(pickle.loads(pickle.dumps(build))(labelled()), graph)


def test_autocast_does_not_touch_the_geometry(backend):
    with torch.autocast(backend.device, dtype=torch.bfloat16):
        graph = backend.build(labelled(), *RULES, dtype=None)
    assert_matches_oracle(graph, labelled(), *RULES)


def test_builder_is_a_collate_function(backend):
    batch, build = labelled(), backend.builder(*RULES)
    for dataset in (batch, list(batch)):
        first, second = DataLoader(dataset, batch_size=2, collate_fn=build)
        assert_identical(first, build(batch[:2]))
        assert second.ids == ["mixed-2"]


def test_count_works_in_chunks(backend, monkeypatch):
    for engine in (CpuEngine, CudaEngine):
        monkeypatch.setattr(engine, "atoms_counted_at_once", 10)
    batch = mixed_batch(4)
    graph, counts = backend.build(batch, *RULES), backend.builder(*RULES, max_bytes=1).count(batch)
    for name, values in counts._asdict().items():
        assert torch.equal(values, getattr(graph, name))


def test_count_goes_past_32_bits():
    counts = GraphBuilder(Radius(48.5), LineGraph()).count(copper((2, 2, 2)))
    degree = int(counts.num_edges) // 32
    assert int(counts.num_triplets) == 32 * degree * (degree - 1) > 2**32


def test_large_allocations_come_in_few_sizes():
    counts = range(2**20, 2**21, 9973)
    tensors = [allocate(count, 1, dtype=torch.uint8, device=torch.device("cpu")) for count in counts]
    assert [tensor.shape for tensor in tensors] == [(count, 1) for count in counts]
    assert len({tensor.untyped_storage().nbytes() for tensor in tensors}) == 5


def test_building_from_arrays_imports_only_torch_and_numpy():
    script = """
import sys, lazygraph
structures = lazygraph.Structures([1, 1], [[0, 0, 0], [0, 0, 1]], [[[0] * 3] * 3], [[False] * 3], [0, 2])
lazygraph.GraphBuilder(lazygraph.Radius(2), lazygraph.LineGraph(), device="cpu")(structures)
heavy = "alignn ase dgl gemmi jarvis pandas pymatgen rich scipy triton typer".split()
print(*(name for name in heavy if name in sys.modules))
"""
    assert (
        subprocess.run(
            [sys.executable, "-c", script], capture_output=True, text=True, check=True
        ).stdout.strip()
        == ""
    )


def test_repr_gives_the_sizes():
    graph = GraphBuilder(Nearest(12), LineGraph(), device="cpu")(Structures.from_objects([copper()]))
    assert repr(graph) == "Graph(1 structures, 4 atoms, 48 edges, 528 triplets, on cpu)"
