"""`from_edges` and the tools on a graph's edges, against the builder and against brute force."""

from collections import Counter

import numpy as np
import pytest
import torch

from lazygraph import GraphBuilder, GraphTooLargeError, LineGraph, Nearest, Radius, StructureError
from lazygraph.engine.job import RepeatingNearest
from lazygraph.features import ElementTable, GaussianBasis, LegendreBasis, coordination_numbers
from tests.engine.checks import assert_identical, assert_matches_oracle, tensors_of
from tests.samples import copper, mixed_batch, mixed_sites, real_geometry, single

KINDS = ("atom_features", "edge_features", "triplet_features", "structure_features")
LINE_GRAPHS = [None, LineGraph(), LineGraph(2.6), LineGraph(exclude="same"), LineGraph(2.6, exclude=None)]
FEATURES = {
    "atom_features": {"element": ElementTable.cgcnn(), "degree": coordination_numbers},
    "edge_features": {
        "basis": GaussianBasis(0, 4, 5),
        "share": lambda graph: 1 / graph.atom_features["degree"][graph.edge_index[0]],
    },
    "triplet_features": {"angle": LegendreBasis(2)},
    "structure_features": {"edges": lambda graph: graph.num_edges},
}


def batch():
    return mixed_batch(3, sizes=(1, 5, 0, 3, 2, 4, 1, 6))


def builder(*rules, dtype=torch.float64, **options):
    return GraphBuilder(*rules, dtype=dtype, device="cpu", **options)


def rows_of(graph):
    return list(map(tuple, torch.cat([graph.edge_index.T.long(), graph.shifts.long()], 1).tolist()))


def reverse(row):
    return row[1], row[0], *(-part for part in row[2:])


def assert_same(graph, expected):
    torch.testing.assert_close(tensors_of(graph), tensors_of(expected))
    for kind in (*KINDS, "properties", "atom_properties"):
        torch.testing.assert_close(getattr(graph, kind), getattr(expected, kind), equal_nan=True)
    assert graph.ids == expected.ids


@pytest.mark.parametrize("line_graph", LINE_GRAPHS)
@pytest.mark.parametrize("rule", [Radius(3.2), Nearest(3, ties="cut", symmetric=False)])
def test_shuffled_edges_give_the_graph_of_the_search(rule, line_graph):
    build = builder(rule, line_graph)
    graph = build(batch())
    order = torch.randperm(len(graph.distances), generator=torch.Generator().manual_seed(0))
    given = build.from_edges(batch(), graph.edge_index[:, order], graph.shifts[order])
    assert_matches_oracle(given, batch(), rule, line_graph)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_given_edges_bring_features_labels_and_dtypes(backend, dtype):
    structures = mixed_sites(properties={"energy": [-173_795.5]}) + copper()
    build = backend.builder(Radius(3.0), LineGraph(), dtype=dtype, index_dtype=torch.int32, **FEATURES)
    graph = build(structures)
    assert_same(build.from_edges(structures, graph.edge_index, graph.shifts), graph)


def test_edges_may_be_any_array_and_are_all_kept():
    graph, build = builder(Radius(3.0))(copper()), builder(Radius(1.0))
    pairs, shifts = graph.edge_index.numpy(), graph.shifts.numpy()
    backwards = pairs[:, ::-1].copy()[:, ::-1]
    for given in [
        (tuple(pairs), shifts.astype(float)),
        (pairs.tolist(), shifts.tolist()),
        (backwards, shifts),
    ]:
        assert_identical(build.from_edges(copper(), *given), graph)


@pytest.mark.parametrize("structures", [copper(), copper()[:0], single([])])
def test_no_edges(structures):
    build = builder(Radius(0.1), LineGraph(), **FEATURES)
    graph = build.from_edges(structures, [[], []], [])
    assert_same(graph, build(structures))
    assert_same(graph.select_edges([]), graph)
    assert graph.reverse_index().shape == (0,)
    assert graph.neighbor_table()[0].shape == (len(structures.numbers), 0)
    ids, mask = graph.neighbor_table(2)
    assert ids.tolist() == mask.tolist() == [[0, 0]] * len(structures.numbers)


@pytest.mark.parametrize("exclude", ["reverse", "same", None])
def test_repeated_edges_each_have_their_triplets(exclude):
    build = builder(Radius(3.0), LineGraph(exclude=exclude))
    plain = build(batch())
    picks = torch.randint(len(plain.distances), (90,), generator=torch.Generator().manual_seed(0))
    graph = build.from_edges(batch(), plain.edge_index[:, picks], plain.shifts[picks])
    rows = rows_of(graph)
    assert Counter(rows) == Counter(rows_of(plain)[pick] for pick in picks)
    expected = [
        [a, b]
        for a, first in enumerate(rows)
        for b, second in enumerate(rows)
        if first[1] == second[0]
        and not {"reverse": second == reverse(first), "same": a == b, None: 0}[exclude]
    ]
    assert graph.triplet_index.T.tolist() == expected
    assert int(graph.num_triplets.sum()) == len(expected)


@pytest.mark.parametrize(
    ("pair", "shift", "message", "index"),
    [
        ((4, 6), (0, 0, 0), "'slab': edge 1, .* not among the 6", 1),
        ((-1, -2), (0, 0, 0), "Edge 1, .* not among the 6", None),
        ((0, 4), (0, 0, 0), "'bulk': edge 1, .* another structure", 0),
        ((4, 5), (0, 0, 1), "'slab': edge 1, .* not periodic", 1),
        ((5, 5), (0, 0, 0), "'slab': edge 1, .* no length", 1),
        ((0, 1), (2**31, 0, 0), "32 bits", 0),
        ((0, 1), (0.5, 0, 0), "shifts must hold whole numbers", None),
        ((0, np.nan), (0, 0, 0), "edge_index must hold whole numbers", None),
    ],
)
def test_bad_edges_are_refused(pair, shift, message, index):
    slab = single([[0, 0, 0], [1, 1, 1]], 3 * np.eye(3), [True, True, False], ids=["slab"])
    with pytest.raises(StructureError, match=message) as caught:
        builder(Radius(3.0)).from_edges(
            copper(ids=["bulk"]) + slab, np.transpose([(1, 0), pair]), [(0, 0, 0), shift]
        )
    assert caught.value.index == index


def test_given_edges_meet_the_refusals_of_a_build():
    graph = builder(Radius(3.0))(copper())
    edges, build = (graph.edge_index, graph.shifts), builder(Radius(3.0), LineGraph(), max_bytes=10_000)
    with pytest.raises(GraphTooLargeError, match="48 edges and 528 triplets"):
        build.from_edges(copper(), *edges)
    with pytest.raises(StructureError, match="not finite"):
        build.from_edges(copper(positions=np.full((4, 3), np.nan)), *edges)
    with pytest.raises(StructureError, match=r"edge_index has shape \(48, 2\)"):
        build.from_edges(copper(), graph.edge_index.T, graph.shifts)
    with pytest.raises(StructureError, match=r"shifts has shape \(47, 3\)"):
        build.from_edges(copper(), graph.edge_index, graph.shifts[1:])


def test_gradients_pass_through_given_and_selected_edges():
    structures, build = mixed_batch(5, sizes=(2, 2)), builder(Radius(3.2), LineGraph(), **FEATURES)
    graph = build(structures)
    mask = torch.arange(len(graph.distances)) % 3 > 0

    def outputs(positions, cell):
        moved = structures.replace(positions=positions, cell=cell)
        given = build.from_edges(moved, graph.edge_index, graph.shifts)
        found = [each.select_edges(mask) for each in (given, graph.with_geometry(positions, cell))]
        found.append(graph.select_edges(mask).with_geometry(positions, cell))
        parts = [
            (each.vectors, each.edge_features["basis"], each.triplet_features["angle"]) for each in found
        ]
        return torch.cat([part.flatten() for some in parts for part in some])

    inputs = structures.positions.clone().requires_grad_(), structures.cell.clone().requires_grad_()
    assert torch.autograd.gradcheck(outputs, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(outputs, inputs, fast_mode=True)


@pytest.mark.parametrize("line_graph", LINE_GRAPHS)
def test_a_second_cutoff_gives_the_graph_of_that_cutoff(line_graph):
    graph = builder(Radius(3.6), line_graph)(batch())
    assert_matches_oracle(graph.select_edges(graph.distances <= 2.9), batch(), Radius(2.9), line_graph)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_selected_edges_have_the_features_of_a_graph_of_only_those(backend, dtype, share):
    build = backend.builder(Radius(3.2), LineGraph(2.8), dtype=dtype, index_dtype=torch.int32, **FEATURES)
    graph = build(batch())
    mask = np.random.default_rng(0).random(len(graph.distances)) < share
    expected = build.from_edges(batch(), graph.edge_index[:, mask], graph.shifts[mask])
    assert_same(graph.select_edges(mask), expected)
    assert_same(graph, build(batch()))


def test_selection_keeps_the_rows_of_assigned_features_and_the_status():
    build = builder(Radius(3.0), LineGraph())
    graph = build.padded(copper(), max_edges=60, max_triplets=600)
    graph.edge_features["twice"], graph.triplet_features["square"] = 2 * graph.distances, graph.cosines**2
    kept = graph.select_edges(torch.arange(60) % 2 == 0)
    assert kept.num_edges.tolist() == [24, 6]
    assert kept.edge_features["twice"].equal(2 * kept.distances)
    assert kept.triplet_features["square"].equal(kept.cosines**2)
    with pytest.raises(GraphTooLargeError):
        build.padded(copper(), max_edges=2, max_triplets=2).select_edges([True, False]).check()


@pytest.mark.parametrize("mask", [torch.arange(48), torch.ones(47, dtype=torch.bool), np.ones(48), True])
def test_a_bad_mask_is_refused(mask):
    with pytest.raises(ValueError, match="one boolean for each of the 48 edges"):
        builder(Radius(3.0))(copper()).select_edges(mask)


@pytest.mark.parametrize(
    "rule", [Radius(3.2), Nearest(3, ties="cut", symmetric=False), RepeatingNearest(3, repeats="always")]
)
def test_reverses(backend, rule):
    graph = backend.builder(rule, index_dtype=torch.int32)(batch())
    rows, found = rows_of(graph), graph.reverse_index()
    assert found.dtype == torch.int32
    for edge, other in enumerate(found.tolist()):
        if reverse(rows[edge]) in rows:
            assert (rows[other], found[other]) == (reverse(rows[edge]), edge)
        else:
            assert other == -1


def test_reverses_with_shifts_too_large_for_one_key():
    far = 2**31 - 1
    shifts = [[far, far, far], [-far, -far, far], [-far, -far, -far], [far, far, far]]
    graph = builder(Radius(3.0)).from_edges(copper(), [[0, 3, 3, 3], [3, 0, 0, 0]], shifts)
    assert graph.reverse_index().tolist() == [2, -1, 0, -1]


@pytest.mark.parametrize("width", [None, 0, 2, 50])
def test_neighbor_table(backend, width):
    graph = backend.builder(Radius(3.2), LineGraph(2.6))(batch())
    ids, mask = graph.neighbor_table(width)
    centres, distances = graph.edge_index[0].tolist(), graph.distances.tolist()
    width = max(Counter(centres).values()) if width is None else width
    for atom in range(len(graph.numbers)):
        own = [edge for edge, centre in enumerate(centres) if centre == atom]
        nearest = sorted(own, key=distances.__getitem__)[:width]
        assert ids[atom].tolist() == nearest + [0] * (width - len(nearest))
        assert mask[atom].tolist() == [slot < len(nearest) for slot in range(width)]
    with pytest.raises(ValueError, match="width is -1"):
        graph.neighbor_table(-1)


@pytest.mark.slow
def test_real_crystals():
    structures, build = real_geometry("forces", 40), builder(Radius(5.0), LineGraph(3.0))
    graph = build(structures)
    assert_same(build.from_edges(structures, graph.edge_index, graph.shifts), graph)
    assert graph.vectors[graph.reverse_index()].equal(-graph.vectors)
    short, expected = graph.select_edges(graph.distances <= 4 + 1e-8), builder(Radius(4.0), LineGraph(3.0))
    assert short.num_triplets.equal(expected(structures).num_triplets)
    assert sorted(rows_of(short)) == sorted(rows_of(expected(structures)))
