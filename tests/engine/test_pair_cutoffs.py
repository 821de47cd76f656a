"""`Radius(cutoff, pairs=...)`: each pair of elements has its own cutoff, in the search itself."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from lazygraph import BudgetSampler, GraphBuilder, LineGraph, Loader, Radius, StructureError, load
from lazygraph.features import CosineEnvelope
from lazygraph.structures import concatenate
from tests.engine.checks import assert_identical, assert_matches_oracle, edge_rows
from tests.engine.test_properties import for_all, line_graphs, rotate, seeds, structures
from tests.samples import copper, mixed_sites, single
from tests.shared import shared_path

CHLORINE_SEES_FAR = Radius(3.0, pairs={("Cl", "Cl"): 4.5})
ELEMENTS = 1, 8, 118
rules = st.builds(
    Radius,
    st.sampled_from([2.0, 3.6]),
    pairs=st.dictionaries(
        st.sampled_from(list(itertools.combinations_with_replacement(ELEMENTS, 2))),
        st.sampled_from([1.8, 3.0, 3.6, 4.5]),
        min_size=1,
    ),
    min_distance=st.sampled_from([1e-8, 1.5]),
)


def salt():
    return single([[0, 0, 0], [2.82, 0, 0]], 2.82 * (1 - np.eye(3))).replace(numbers=[11, 17])


def test_any_pairs_match_the_oracle(backend):
    @for_all(backend, st.lists(structures(), min_size=1, max_size=3), rules, line_graphs, seeds)
    def check(parts, rule, line_graph, rng):
        batch = concatenate(parts)
        batch = batch.replace(numbers=rng.choice(ELEMENTS, len(batch.numbers)))
        graph = backend.build(batch, rule, line_graph)
        assert_matches_oracle(graph, batch, rule, line_graph)
        counts = backend.builder(rule, line_graph).count(batch)
        assert torch.equal(counts.num_edges, graph.num_edges)
        assert torch.equal(counts.num_triplets, graph.num_triplets)


@pytest.fixture(scope="module", params=["crystals", "mofs"])
def real_structures(request):
    ase_io = pytest.importorskip("ase.io")
    count = {"crystals": 100, "mofs": 10}[request.param]
    return load(ase_io.read(shared_path(f"data/{request.param}.extxyz.gz"), f":{count}"), primitive=False)


def test_real_structures_agree_with_the_peer_matscipy(backend, real_structures):
    neighbour_list = pytest.importorskip("matscipy.neighbours").neighbour_list
    batch = real_structures[: len(real_structures) // (10 if backend.is_slow else 1)]
    rng = np.random.default_rng(0)
    present = itertools.combinations_with_replacement(batch.numbers.unique().tolist(), 2)
    cutoffs = {pair: rng.choice([3.210987, rng.uniform(1.5, 6)]) for pair in present}
    rule = Radius(3.210987, pairs={pair[::-1]: each for pair, each in cutoffs.items() if each != 3.210987})
    expected = []
    for atoms, first in zip(batch.to_ase(), batch.ptr.tolist(), strict=False):
        centres, neighbors, shifts = neighbour_list("ijS", atoms, cutoffs)
        expected += np.column_stack([first + centres, first + neighbors, shifts]).tolist()
    assert sorted(edge_rows(backend.build(batch, rule))[:, :5].tolist()) == sorted(expected)


def test_a_shell_on_a_pairs_cutoff_stays_under_rotation(backend):
    rng, rule = np.random.default_rng(0), Radius(6.0, pairs={("Cl", "Na"): 2.82, ("Na", "Na"): 5.64})
    batch = concatenate([rotate(salt(), rng)[0].replace(numbers=[11, 17]) for _ in range(8)])
    assert backend.build(batch, rule).num_edges.tolist() == [2 * 6 + 18 + 18] * 8


def test_pairs_on_either_side_of_their_cutoff_far_from_the_origin(backend):
    rng, gaps = np.random.default_rng(0), np.logspace(-7, -1, 25)
    lengths = 2 + np.concatenate([-gaps, gaps])
    firsts, directions = rng.uniform(-3000, 3000, (50, 3)), rng.normal(size=(50, 3))
    seconds = firsts + directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
    dimers = single([*firsts, *seconds]).replace(numbers=[1] * 50 + [8] * 50)
    graph = backend.build(dimers, Radius(3.0, pairs={("H", "O"): 2.0}))
    assert graph.edge_index[0].tolist() == [*range(25), *range(50, 75)]


@pytest.mark.parametrize("number", [-1, 0, 119, 120, 2**32 + 17, -(2**63)])
def test_a_number_that_is_not_listed_has_the_common_cutoff(backend, number):
    graph = backend.build(salt().replace(numbers=[17, number]), CHLORINE_SEES_FAR)
    assert graph.edge_index[0].bincount().tolist() == [18, 6]


def test_only_the_edges_that_stay_need_room(backend):
    build = backend.builder(CHLORINE_SEES_FAR, LineGraph(), max_bytes=9000)
    padded = build.padded(salt().to(backend.device), max_edges=25, max_triplets=6 * 5 + 18 * 17)
    padded.check()
    assert (padded.num_edges.tolist(), padded.num_triplets.tolist()) == ([24, 1], [336, 0])


def test_a_loader_and_a_sampler_go_by_the_pairs():
    build, data = GraphBuilder(CHLORINE_SEES_FAR, device="cpu"), concatenate([salt()] * 6)
    loader = Loader(data, build, batch_sampler=BudgetSampler(data, build, max_edges=48), num_workers=1)
    assert [graph.num_edges.tolist() for graph in loader] == [[24, 24]] * 3


def test_a_transform_may_change_the_elements():
    build = GraphBuilder(CHLORINE_SEES_FAR, transforms=[lambda batch: batch.replace(numbers=[17, 17])])
    assert build(salt()).num_edges.item() == 36


def test_the_table_is_sent_to_a_gpu_once(stand_in, each_gpu):
    build, batch = GraphBuilder(CHLORINE_SEES_FAR, device=each_gpu), salt().to(each_gpu)
    build(batch)
    with stand_in.record() as operations:
        padded = build.padded(batch, max_edges=30)
    assert not any(operation.waits_at for operation in operations)
    assert padded.num_edges.tolist() == [24, 6]


def test_a_mixed_site_is_refused_by_name():
    build, batch = GraphBuilder(Radius(3.0, pairs={("Mg", "O"): 2.5})), copper() + mixed_sites()
    for call in (build, build.count, lambda batch: build.padded(batch, max_edges=99)):
        with pytest.raises(StructureError, match=r"alloy: site 1 is 70% Mg.*Radius with pairs") as caught:
            call(batch)
        assert caught.value.index == 1
    assert build(batch[0]).num_edges.item() == 48


def test_an_envelope_past_a_pairs_cutoff_is_warned_of():
    with pytest.warns(UserWarning, match="reaches 4.5 Å, but edges end at 3 Å"):
        GraphBuilder(CHLORINE_SEES_FAR, edge_features={"weight": CosineEnvelope(4.5)})


def test_the_rule_is_a_value_however_it_is_written():
    given = {(17, "Na"): 4, ("Na", np.int64(17)): np.float32(4)}
    rule = Radius(3.0, pairs=given)
    given.clear()
    assert rule.pairs == {("Na", "Cl"): 4.0}
    same = eval(repr(rule)), dataclasses.replace(rule), pickle.loads(pickle.dumps(rule))
    assert len({rule, *same}) == 1
    assert rule != Radius(3.0) == Radius(3.0, pairs={})
    build = GraphBuilder(rule)
    assert_identical(pickle.loads(pickle.dumps(build))(salt()), build(salt()))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ([("Na", "Cl", 3.0)], "must map pairs of elements"),
        ({"CO": 3.0}, "each key must be two elements"),
        ({("C", "O", "H"): 3.0}, "each key must be two elements"),
        ({("CL", "Na"): 3.0}, "'CL', which is no element"),
        ({(119, 1): 3.0}, "119, which is no element"),
        ({(True, 1): 3.0}, "True, which is no element"),
        ({("Na", "Cl"): 0}, r"pairs\[\('Na', 'Cl'\)\] is 0"),
        ({("Na", "Cl"): float("nan")}, "finite length"),
        ({("Na", "Cl"): 3.0, ("Cl", 11): 3.5}, "two cutoffs, 3.0 and 3.5"),
        ({("Na", "Cl"): 0.4}, "min_distance is 0.5"),
    ],
)
def test_bad_pairs(pairs, message):
    with pytest.raises(ValueError, match=message):
        Radius(3.0, pairs=pairs, min_distance=0.5)
