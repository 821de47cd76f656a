"""What a `ReducedGraph` has, and how builders, loaders and samplers make and count it."""

import pickle

import pytest
import torch
from torch.utils._pytree import tree_map

from lazygraph import BudgetSampler, GraphBuilder, LineGraph, Loader, Nearest, Radius, ReducedGraph, features
from lazygraph.engine import symmetry
from lazygraph.graph.featurizer import FeatureError
from lazygraph.structures import concatenate
from lazygraph.transforms import Rattle
from tests.engine.checks import assert_identical
from tests.samples import copper, mixed_sites
from tests.symmetry.helpers import KINDS, assert_sound, rattled, rutile, sizes_of, symmetric_batch

BUILT_IN = {
    "atom_features": {"element": features.ElementTable.cgcnn()},
    "edge_features": {"basis": features.GaussianBasis(0, 5, 64)},
    "triplet_features": {"basis": features.LegendreBasis(6)},
}


def builder(**options):
    return GraphBuilder(Nearest(8), LineGraph(), **{"device": "cpu"} | options)


def assert_features_are_kept(reduced, graph, **tolerances):
    for kind in KINDS:
        kept, of = getattr(reduced, f"{kind}_features"), getattr(reduced, f"{kind}_class")
        spread = {name: values[of] for name, values in kept.items()}
        torch.testing.assert_close(spread, getattr(graph, f"{kind}_features"), **tolerances)


def test_copper_is_one_atom_one_edge_and_four_angles():
    structures = copper((2, 1, 1), properties={"gap": [0.5]}, atom_properties={"forces": torch.randn(8, 3)})
    graph = builder()(structures)
    reduced = graph.reduce_symmetry()
    assert repr(reduced) == "ReducedGraph(1 structures, 1 atoms, 1 edges, 4 triplets, on cpu)"
    order = reduced.cosines.argsort()
    assert reduced.cosines[order].tolist() == pytest.approx([-1, -0.5, 0, 0.5], abs=1e-6)
    assert reduced.triplet_weights()[order].tolist() == [1, 4, 2, 4]
    assert (reduced.atom_multiplicity.item(), reduced.edge_weights().item()) == (8, 12)
    assert (reduced.num_atoms.item(), reduced.num_structures, reduced.ids) == (8, 1, graph.ids)
    assert reduced.properties["gap"] == 0.5
    assert torch.equal(reduced.atom_properties["forces"], graph.atom_properties["forces"])
    reduced.properties["new"] = reduced.structure_features["new"] = torch.ones(1)
    assert "new" not in graph.properties | graph.structure_features


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32])
def test_sums_are_those_over_the_whole_graph(dtype):
    graph = GraphBuilder(Nearest(5, symmetric=False), LineGraph(), device="cpu")(symmetric_batch(0))
    reduced = graph.reduce_symmetry()
    cases = [("atom", (), graph.batch, torch.arange(graph.num_structures))]
    cases += [
        ("edge", [end], graph.edge_index[row], reduced.atom_class)
        for row, end in enumerate(["centre", "neighbor"])
    ]
    cases += [
        ("triplet", [end], graph.triplet_index[row], reduced.edge_class)
        for row, end in enumerate(["first", "second"])
    ]
    for kind, into, owners, owner_class in cases:
        of = getattr(reduced, f"{kind}_class")
        values = torch.randint(9, (int(of.max()) + 1, 2, 3)).to(dtype)
        expected = torch.zeros(len(owner_class), 2, 3).index_add(0, owners, values[of].float()).to(dtype)
        assert torch.equal(getattr(graph, f"sum_{kind}s")(values[of], *into).to(dtype), expected)
        assert torch.equal(getattr(reduced, f"sum_{kind}s")(values, *into)[owner_class].to(dtype), expected)


def test_wrong_sums_are_explained():
    reduced = GraphBuilder(Radius(3), symmetry=True, device="cpu")(copper())
    assert reduced.triplet_index is reduced.cosines is reduced.triplet_multiplicity is None
    with pytest.raises(ValueError, match=r"shape \(48,\), but needs 1 rows"):
        reduced.sum_edges(torch.ones(48))
    with pytest.raises(ValueError, match="'centre', 'neighbor'"):
        reduced.sum_edges(torch.ones(1), "first")
    with pytest.raises(ValueError, match="LineGraph"):
        reduced.sum_triplets(torch.ones(1))


@pytest.mark.parametrize(
    "name", ["positions", "vectors", "shifts", "with_geometry", "select_edges", "reduce_symmetry", "to_pyg"]
)
def test_what_depends_on_place_or_direction_is_refused(name):
    with pytest.raises(AttributeError, match=f"has no {name}, as each .* stands for several"):
        getattr(builder(symmetry=True)(rutile()), name)


def test_it_is_moved_converted_and_pickled_as_itself():
    reduced = builder(symmetry=True, **BUILT_IN)(symmetric_batch(0))
    for copy in (reduced.to("cpu"), pickle.loads(pickle.dumps(reduced)), tree_map(torch.clone, reduced)):
        assert type(copy) is ReducedGraph
        assert_identical(copy, reduced)
    wide = reduced.to(torch.float64)
    assert type(wide) is ReducedGraph
    assert wide.cosines.dtype is wide.edge_features["basis"].dtype is torch.float64
    assert wide.edge_multiplicity.dtype is torch.int64


def test_built_in_features_split_nothing_and_fit_their_classes():
    structures = rattled(concatenate([symmetric_batch(0), mixed_sites()]), 5e-6)
    bare, graph = builder(symmetry=True)(structures), builder(**BUILT_IN)(structures)
    for reduced in (graph.reduce_symmetry(), builder(symmetry=True, **BUILT_IN)(structures)):
        assert torch.equal(reduced.triplet_class, bare.triplet_class)
        assert_features_are_kept(reduced, graph, rtol=0, atol=2e-3)
    assert torch.equal(features.ElementTable.cgcnn()(bare), reduced.atom_features["element"])


def test_a_changed_row_of_a_built_in_feature_stays_apart():
    graph = builder(**BUILT_IN)(copper())
    graph.edge_features["basis"][5] = 0
    reduced = graph.reduce_symmetry()
    assert reduced.edge_multiplicity[reduced.edge_class[5]] == 1
    assert_features_are_kept(reduced, graph)


@pytest.mark.parametrize("feature", [features.unit_vectors, features.SphericalHarmonics(2)])
def test_a_feature_of_direction_keeps_its_members_apart(feature):
    options = {"edge_features": {"direction": feature}}
    graph, reduced = (
        builder(**options)(copper((2, 2, 1))),
        builder(symmetry=True, **options)(copper((2, 2, 1))),
    )
    assert sizes_of(reduced) == (1, 12, 132)
    assert_sound(reduced, graph)
    assert_features_are_kept(reduced, graph)


def test_own_features_of_distances_merge_and_carry_gradients():
    graph = builder(edge_features={"decay": lambda graph: (-graph.distances).exp()})(rutile())
    positions = graph.positions.clone().requires_grad_()
    moved = graph.with_geometry(positions)
    reduced = moved.reduce_symmetry()
    assert sizes_of(reduced) == sizes_of(builder(symmetry=True)(rutile()))
    found, expected = (
        torch.autograd.grad(
            each.sum_atoms(each.sum_edges(each.edge_features["decay"]) ** 2), positions, retain_graph=True
        )
        for each in (reduced, moved)
    )
    torch.testing.assert_close(found, expected)


def test_half_precision_is_rounded_after_the_reduction():
    structures = rattled(rutile(), 1e-3)
    reduced = builder(symmetry=True, dtype=torch.bfloat16, **BUILT_IN)(structures)
    assert sizes_of(reduced) == sizes_of(builder()(structures))
    assert reduced.distances.dtype is reduced.triplet_features["basis"].dtype is torch.bfloat16
    assert builder(dtype=torch.float16)(rutile()).reduce_symmetry().cosines.dtype is torch.float16


def test_the_builders_tolerance_is_used():
    structures = rattled(copper((2, 2, 2)), 2e-4)
    assert len(GraphBuilder(Radius(3), symmetry=True, device="cpu")(structures).numbers) == 32
    assert (
        len(GraphBuilder(Radius(3), symmetry=True, symmetry_tolerance=1e-2, device="cpu")(structures).numbers)
        == 1
    )


def test_what_cannot_be_reduced_is_refused():
    for tolerance in (-1e-4, 0.5, float("nan"), "1e-4", None):
        with pytest.raises(ValueError, match=r"tolerance is .* from 0 to 0\.1"):
            builder()(rutile()).reduce_symmetry(tolerance)
        with pytest.raises(ValueError, match="symmetry_tolerance is"):
            builder(symmetry_tolerance=tolerance)
    with pytest.raises(ValueError, match="padded graph cannot be reduced"):
        builder().padded(rutile(), max_edges=200, max_triplets=2000).reduce_symmetry()
    with pytest.raises(ValueError, match="no fixed shapes"):
        builder(symmetry=True).padded(rutile(), max_edges=200, max_triplets=2000)
    with pytest.raises(ValueError, match="exclude each other"):
        builder(symmetry=True, defer_features=True)
    with pytest.raises(FeatureError, match="Call with_geometry first"):
        builder(defer_features=True, **BUILT_IN)(rutile()).reduce_symmetry()
    graph = builder()(rutile())
    graph.atom_features["short"] = torch.ones(2)
    with pytest.raises(FeatureError, match="'short' must be a tensor with 6 rows"):
        graph.reduce_symmetry()


@pytest.mark.parametrize("workers", [0, 1])
def test_loaders_yield_reduced_graphs(workers):
    structures, build = symmetric_batch(0), builder(symmetry=True, **BUILT_IN)
    loader = Loader(structures, build, batch_size=4)
    if workers:
        loader = torch.utils.data.DataLoader(structures, batch_size=4, collate_fn=build, num_workers=workers)
    for start, reduced in zip((0, 4), loader, strict=True):
        assert type(reduced) is ReducedGraph
        assert_identical(reduced, build(structures[start : start + 4]))


@pytest.mark.parametrize("at_once", [100, 2**21])
def test_a_reducing_builder_counts_classes(monkeypatch, at_once):
    monkeypatch.setattr(symmetry, "_MEMBERS_COUNTED_AT_ONCE", at_once)
    structures, build = symmetric_batch(0), builder(symmetry=True)
    counts = torch.stack(build.count(structures)).T.tolist()
    assert counts == [list(sizes_of(build(structures[[row]]))) for row in range(len(structures))]


def test_whole_sizes_stand_where_classes_cannot_be_known():
    expected = torch.stack(builder().count(rutile()))
    for options in ({"transforms": [Rattle(0.1)]}, {"max_bytes": 5000}):
        assert torch.equal(torch.stack(builder(symmetry=True, **options).count(rutile())), expected)


@pytest.mark.parametrize(("kind", "row", "budget"), [("atoms", 0, 30), ("triplets", 2, 1500)])
def test_a_budget_is_filled_by_reduced_size(kind, row, budget):
    structures, build = concatenate([symmetric_batch(seed) for seed in range(4)]), builder(symmetry=True)
    sampler = BudgetSampler(structures, build, **{f"max_{kind}": budget})
    assert max(sizes_of(build(structures[rows]))[row] for rows in sampler) <= budget
    assert max(sizes_of(builder()(structures[rows]))[row] for rows in sampler) > 1.5 * budget


def test_coordination_numbers_count_every_member_of_a_class():
    from ase.build import bulk

    graph = GraphBuilder(Radius(3.0))([bulk("Cu", cubic=True), bulk("Si")]).reduce_symmetry()
    assert features.coordination_numbers(graph)[graph.atom_class].tolist() == [12] * 4 + [4] * 2
    halves = features.coordination_numbers(graph, lambda graph: torch.full_like(graph.distances, 0.5))
    assert halves.tolist() == [6, 2]
