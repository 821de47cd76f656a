import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import Graph, GraphBuilder, LazygraphError, LineGraph, Radius
from lazygraph.features import (
    BesselBasis,
    CosineEnvelope,
    ElementTable,
    GaussianBasis,
    PolynomialEnvelope,
    coordination_numbers,
)
from tests.samples import mixed_batch, single

RULES = Radius(3.0), LineGraph()
KINDS = ("atom", "edge", "triplet", "structure")


def charged():
    batch = mixed_batch(0, sizes=(3, 0, 1, 4))
    return batch.replace(
        atom_properties={"charge": torch.arange(8.0) - 3}, properties={"field": torch.arange(4.0)}
    )


def coulomb(graph):
    return graph.atom_properties["charge"][graph.edge_index].prod(0) / graph.distances


def test_features_read_the_batch_and_earlier_features(backend):
    graph = backend.build(
        charged(),
        *RULES,
        atom_features={"field": lambda g: g.properties["field"][g.batch], "heavy": lambda g: g.numbers > 1},
        edge_features={"coulomb": coulomb},
        triplet_features={"pair": lambda g: g.edge_features["coulomb"][g.triplet_index].T},
        structure_features={"on_host": lambda g: torch.ones(g.num_structures, 2, 2)},
    )
    assert graph.atom_features["field"].tolist() == [0, 0, 0, 2, 3, 3, 3, 3]
    assert graph.atom_features["heavy"].dtype == torch.bool
    i, j = graph.edge_index
    expected = (i - 3) * (j - 3) / graph.distances
    torch.testing.assert_close(graph.edge_features["coulomb"], expected)
    torch.testing.assert_close(graph.triplet_features["pair"][:, 1], expected[graph.triplet_index[1]])
    assert graph.structure_features["on_host"].dtype == torch.float64


def test_graphs_without_features_have_empty_dicts_of_their_own():
    first, second = (GraphBuilder(*RULES, device="cpu")(charged()) for _ in range(2))
    first.edge_features["mine"] = first.distances > 2
    assert [getattr(second, f"{kind}_features") for kind in KINDS] == [{}] * 4
    assert list(first.with_geometry().edge_features) == ["mine"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("result", [torch.zeros(1001, 2), torch.tensor(1.0), [1.0], None], ids=type)
def test_a_wrong_result_names_the_feature(kind, result):
    build = GraphBuilder(*RULES, **{f"{kind}_features": {"odd": lambda graph: result}})
    with pytest.raises(LazygraphError, match=f"{kind} feature 'odd'"):
        build(charged())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"edge_features": [coulomb]}, TypeError, "dict of callables"),
        ({"edge_features": coulomb}, TypeError, "dict of callables"),
        ({"edge_features": {"a": 3}}, TypeError, "edge feature 'a'"),
        ({"edge_features": {"a": BesselBasis}}, TypeError, "edge feature 'a'"),
        ({"triplet_features": {"a": coulomb}}, ValueError, "LineGraph"),
        ({"transforms": coulomb}, TypeError, "list of transforms"),
        ({"transforms": [torch.nn.Linear(1, 1)]}, LazygraphError, "Transform 0 has trainable"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        GraphBuilder(Radius(3.0), **options)


def test_trainable_parameters_are_refused_until_frozen():
    basis = BesselBasis(3.0, 4, learnable=True)
    for feature in (basis, basis.forward, partial(basis)):
        with pytest.raises(LazygraphError, match="'rbf' has trainable"):
            GraphBuilder(*RULES, edge_features={"rbf": feature})
    hidden = GraphBuilder(*RULES, device="cpu", edge_features={"rbf": lambda graph: basis(graph)})
    with pytest.raises(LazygraphError, match="'rbf' has trainable"):
        hidden(charged())
    basis.requires_grad_(False)
    assert GraphBuilder(*RULES, device="cpu", edge_features={"rbf": basis})(charged()).edge_features


def test_gradients_reach_a_property_through_a_feature():
    pair = single([[0, 0, 0], [2, 0, 0]], atom_properties={"charge": torch.ones(2, requires_grad=True)})
    GraphBuilder(*RULES, edge_features={"c": coulomb})(pair).edge_features["c"].sum().backward()
    assert pair.atom_properties["charge"].grad.tolist() == [1, 1]


def test_autocast_does_not_reach_features():
    build = GraphBuilder(*RULES, device="cpu", edge_features={"same": lambda g: g.vectors @ torch.eye(3)})
    with torch.autocast("cpu"):
        graph = build(charged())
    assert graph.edge_features["same"].equal(graph.vectors)


def test_copies_and_threads_give_the_same_features():
    build = GraphBuilder(
        *RULES,
        atom_features={"z": ElementTable.cgcnn()},
        edge_features={"c": coulomb, "rbf": GaussianBasis(0, 3, 5)},
    )
    expected = build(charged())
    builders = [build, build, pickle.loads(pickle.dumps(build)), copy.deepcopy(build)] * 4
    with ThreadPoolExecutor(4) as threads:
        for graph in threads.map(lambda each: each(charged()), builders):
            torch.testing.assert_close(graph.atom_features, expected.atom_features, rtol=0, atol=0)
            torch.testing.assert_close(graph.edge_features, expected.edge_features, rtol=0, atol=0)


def test_a_lambda_is_recomputed_after_a_worker_built_the_graph():
    build = GraphBuilder(*RULES, device="cpu", edge_features={"twice": lambda graph: 2 * graph.distances})
    loader = DataLoader(charged(), 4, collate_fn=build, num_workers=1, multiprocessing_context="fork")
    (graph,) = loader
    grown = graph.with_geometry(strain=0.5 * torch.eye(3))
    torch.testing.assert_close(grown.edge_features["twice"], 3 * graph.distances)


def test_a_graph_that_outlives_its_builder():
    def saved(feature):
        return pickle.dumps(GraphBuilder(*RULES, device="cpu", edge_features={"c": feature})(charged()))

    named, anonymous = saved(coulomb), saved(lambda graph: coulomb(graph))
    gc.collect()
    graph = pickle.loads(named)
    torch.testing.assert_close(
        graph.with_geometry(strain=torch.eye(3)).edge_features["c"], coulomb(graph) / 2
    )
    graph = pickle.loads(anonymous)
    assert graph.edge_features["c"].equal(coulomb(graph))
    with pytest.raises(LazygraphError, match="module-level functions"):
        graph.with_geometry()


@pytest.mark.parametrize("origin", ["assigned", "constructed"])
def test_features_that_cannot_be_recomputed_are_dropped(origin):
    graph = GraphBuilder(*RULES, device="cpu", edge_features={"c": coulomb})(charged())
    if origin == "constructed":
        graph = Graph(**{name: value for name, value in vars(graph).items() if not name.startswith("_")})
    graph.edge_features |= {"inverse": 1 / graph.distances, "kind": graph.edge_index[0] % 2}
    graph.triplet_features["square"], graph.atom_features["mass"] = graph.cosines**2, graph.numbers / 2
    with pytest.warns(UserWarning, match="with_geometry drops") as caught:
        moved = graph.with_geometry(strain=torch.eye(3))
    assert ["'inverse'" in str(caught[0].message), "'square'" in str(caught[1].message)] == [True, True]
    assert set(moved.edge_features) == ({"c", "kind"} if origin == "assigned" else {"kind"})
    assert (moved.triplet_features, list(moved.atom_features)) == ({}, ["mass"])
    assert "inverse" in graph.edge_features


@pytest.mark.filterwarnings("error")
def test_the_constructor_warns_once_of_a_misspelt_field():
    fields = vars(GraphBuilder(*RULES, device="cpu")(charged()))
    assert Graph(**fields, edge_weight=1, temperature=300).temperature == 300
    for wrong, right in [("postions", "positions"), ("edge_feature", "edge_features"), ("Cell", "cell")]:
        with pytest.warns(UserWarning, match=f"'{wrong}'.*Did you mean '{right}'"):
            graph = Graph(**fields, **{wrong: 7})
        assert getattr(graph.to(torch.float64).with_geometry(), wrong) == 7


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("envelope", [CosineEnvelope, PolynomialEnvelope])
def test_an_envelope_wider_than_the_radius_warns(envelope):
    GraphBuilder(Radius(3.0), edge_features={"same": envelope(3.0), "basis": BesselBasis(4.0, 2)})
    with pytest.warns(UserWarning, match="edge feature 'wide' reaches 3.5 Å, but edges end at 3 Å"):
        GraphBuilder(Radius(3.0), edge_features={"wide": envelope(3.5)})
    with pytest.warns(UserWarning, match="atom feature 'sum' reaches 4 Å"):
        GraphBuilder(Radius(3.0), atom_features={"sum": partial(coordination_numbers, envelope=envelope(4))})


def test_deferred_features_run_once_in_with_geometry():
    calls = []
    options = {"device": "cpu", "edge_features": {"c": lambda graph: calls.append(1) or coulomb(graph)}}
    build = GraphBuilder(*RULES, defer_features=True, **options)
    graph = build(charged())
    short = pickle.loads(pickle.dumps(graph)).select_edges(graph.distances < 2.5)
    padded = build.padded(charged(), max_edges=999, max_triplets=9999)
    given = build.from_edges(charged(), graph.edge_index, graph.shifts)
    assert not calls
    for each in (graph, short, padded, given):
        moved = each.with_geometry()
        assert each.edge_features == {}
        assert moved.edge_features["c"].equal(coulomb(moved))
    assert len(calls) == 4
    assert moved.select_edges(moved.distances < 2.5).edge_features["c"].shape == short.distances.shape


def test_dgl_carries_the_features():
    pytest.importorskip("dgl")
    graph = GraphBuilder(
        *RULES,
        device="cpu",
        atom_features={"z": ElementTable.one_hot()},
        edge_features={"c": coulomb},
        triplet_features={"rbf": GaussianBasis(-1, 1, 3, field="cosines")},
    )(charged())
    atoms, edges = graph.to_dgl(), graph.to_dgl_line_graph()
    assert atoms.ndata["z"].equal(graph.atom_features["z"])
    assert atoms.edata["c"].equal(coulomb(graph))
    assert edges.ndata["c"].equal(coulomb(graph))
    assert edges.edata["rbf"].equal(graph.triplet_features["rbf"])
