import sys

import pytest
import torch

from lazygraph import GraphBuilder, LazygraphError, LineGraph, Nearest, Radius
from lazygraph.graph import dgl as adapter
from tests.samples import copper, mixed_batch


@pytest.fixture
def dgl():
    return pytest.importorskip("dgl")


def pairs_of(graph):
    return sorted(zip(*(ends.tolist() for ends in graph.edges()), strict=True))


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_a_batch_comes_apart_into_the_graphs_of_its_structures(dgl, index_dtype):
    structures = mixed_batch(0)
    build = GraphBuilder(Radius(3.0), LineGraph(), device="cpu", index_dtype=index_dtype)
    graph = build(structures)
    batches = graph.to_dgl(), graph.to_dgl_line_graph()
    assert [batch.idtype for batch in batches] == [index_dtype] * 2
    for structure, g, lg in zip(structures, *map(dgl.unbatch, batches), strict=True):
        alone = build(structure)
        assert (g.num_nodes(), lg.num_nodes()) == (len(alone.numbers), len(alone.distances))
        assert torch.equal(torch.stack(g.edges()), alone.edge_index)
        assert torch.equal(torch.stack(lg.edges()), alone.triplet_index)
        for data, names in [
            (g.ndata, ("numbers", "positions")),
            (g.edata, ("shifts", "vectors", "distances")),
            (lg.ndata, ("shifts", "vectors", "distances")),
            (lg.edata, ("cosines",)),
        ]:
            assert set(data) == set(names)
            assert all(torch.equal(data[name], getattr(alone, name)) for name in names)


def test_the_line_graph_is_dgls_own(dgl):
    graph = GraphBuilder(Nearest(4), LineGraph(exclude="same"), device="cpu")(mixed_batch(1))
    assert pairs_of(graph.to_dgl_line_graph()) == pairs_of(graph.to_dgl().line_graph())


def test_messages_flow_from_centre_to_neighbor_and_pool_by_structure(dgl):
    structures = mixed_batch(2, sizes=(7, 3, 22))
    structures = structures.replace(atom_properties={"charge": torch.arange(32.0)})
    graph = GraphBuilder(Nearest(3, symmetric=False), device="cpu")(structures)
    g, charge = graph.to_dgl(), graph.atom_properties["charge"]
    centres, neighbors = graph.edge_index
    g.update_all(dgl.function.copy_u("charge", "message"), dgl.function.sum("message", "received"))
    received = torch.zeros(32).index_add(0, neighbors, charge[centres])
    assert torch.equal(g.ndata["received"], received)
    assert torch.equal(dgl.sum_nodes(g, "received"), torch.zeros(3).index_add(0, graph.batch, received))
    assert all(
        torch.equal(g.successors(atom).sort()[0], neighbors[centres == atom].sort()[0]) for atom in (0, 9)
    )


def test_a_graph_without_edges_keeps_its_atoms(dgl):
    graph = GraphBuilder(Radius(0.5), LineGraph(), device="cpu")(copper())
    assert (graph.to_dgl().num_nodes(), graph.to_dgl_line_graph().num_nodes()) == (4, 0)


def test_a_missing_line_graph_is_explained():
    with pytest.raises(ValueError, match=r"LineGraph\(\)"):
        GraphBuilder(Radius(3.0), device="cpu")(copper()).to_dgl_line_graph()


def test_a_missing_dgl_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(ImportError, match=r"not installed.*pip install dgl==1\.1\.3"):
        GraphBuilder(Radius(3.0), device="cpu")(copper()).to_dgl()


def test_a_broken_dgl_is_explained(monkeypatch, tmp_path):
    (tmp_path / "dgl.py").write_text("raise FileNotFoundError('Cannot find DGL C++ graphbolt library')")
    monkeypatch.delitem(sys.modules, "dgl", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(LazygraphError, match=r"graphbolt.*pip install dgl==1\.1\.3"):
        GraphBuilder(Radius(3.0), device="cpu")(copper()).to_dgl()


def test_the_probe_finds_no_gpu_where_there_is_none(dgl):
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU")
    assert not adapter.runs_on(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("kind", "name", "field", "convert"),
    [
        ("atom", "charge", "numbers", "to_dgl"),
        ("atom", "positions", "numbers", "to_dgl"),
        ("edge", "vectors", "distances", "to_dgl"),
        ("triplet", "cosines", "cosines", "to_dgl_line_graph"),
    ],
)
def test_a_feature_does_not_replace_other_data_of_its_name(dgl, kind, name, field, convert):
    features = {f"{kind}_features": {name: lambda graph: getattr(graph, field)}}
    build = GraphBuilder(Radius(3.0), LineGraph(), device="cpu", **features)
    with pytest.raises(LazygraphError, match=f"'{name}' is used twice"):
        getattr(build(copper(atom_properties={"charge": torch.ones(4)})), convert)()
