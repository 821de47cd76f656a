import itertools
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset

from lazygraph import BudgetSampler, GraphBuilder, GraphTooLargeError, LineGraph, Loader, Nearest, Radius
from lazygraph.data.sampler import pack
from tests.data.helpers import builder, labelled, with_counts
from tests.samples import real_geometry

HEAVY_TAILED = np.random.default_rng(0).lognormal(5, 1, 3001).astype(int) + 1


def batches_of_ranks(counted, world_size, epoch=0, **options):
    samplers = [
        BudgetSampler(*counted, rank=rank, world_size=world_size, **options) for rank in range(world_size)
    ]
    for sampler in samplers:
        sampler.sampler.set_epoch(epoch)
    ranks = [list(sampler) for sampler in samplers]
    assert {len(batches) for batches in ranks} == {len(sampler) for sampler in samplers} == {len(ranks[0])}
    return ranks


def in_turn(ranks):
    return [batch for step in zip(*ranks, strict=True) for batch in step]


def flat(batches):
    return [index for batch in batches for index in batch]


@settings(max_examples=150)
@given(
    sizes=st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=60),
    budgets=st.tuples(st.integers(1, 300), st.integers(1, 300), st.integers(1, 30)),
    world_size=st.integers(1, 5),
    shuffle=st.booleans(),
    oversize=st.sampled_from(["skip", "alone"]),
    epoch=st.integers(0, 9),
)
def test_every_structure_comes_once_within_every_budget(sizes, budgets, world_size, shuffle, oversize, epoch):
    sizes = np.array([(*pair, 1) for pair in sizes], dtype=int).reshape(-1, 3)
    options = dict(zip(("max_edges", "max_triplets", "max_structures"), budgets, strict=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counted = with_counts(sizes[:, 0], sizes[:, 1])
        batches = in_turn(
            batches_of_ranks(counted, world_size, epoch, shuffle=shuffle, oversize=oversize, **options)
        )
    expected = [index for index, size in enumerate(sizes) if oversize == "alone" or (size <= budgets).all()]
    seen = flat(batches)
    assert (sorted(set(seen)) if shuffle else seen[: len(expected)]) == expected
    assert all(
        len(batch) == 1 or (batch and (sizes[batch].sum(axis=0) <= budgets).all()) for batch in batches
    )
    assert any("repeats" in str(warning.message) for warning in caught) == (len(seen) > len(expected))
    if len(seen) > len(expected):
        assert len(batches) == len(seen) < len(expected) + world_size


@pytest.mark.parametrize("kind", ["atoms", "edges", "triplets"])
def test_built_batches_keep_the_budget(kind):
    structures, build = labelled(101), builder()
    budget = 3 * int(getattr(build.count(structures), f"num_{kind}").max())
    loader = Loader(
        structures, build, batch_sampler=BudgetSampler(structures, build, **{f"max_{kind}": budget})
    )
    loads = [int(getattr(graph, f"num_{kind}").sum()) for graph in loader]
    assert len(loads) == len(loader)
    assert max(loads) <= budget
    assert np.mean(loads[1:]) > 0.8 * budget


def test_real_crystals_and_mofs_fill_their_batches():
    structures = real_geometry("crystals", 600) + real_geometry("mofs", 200)
    build = GraphBuilder(Nearest(12), LineGraph(), device="cpu")
    triplets = build.count(structures).num_triplets.numpy()
    budget = 2 * triplets.max()
    loads = [triplets[batch].sum() for batch in BudgetSampler(structures, build, max_triplets=budget)]
    assert max(loads) <= budget
    assert np.mean(loads) >= 0.9 * budget


def test_length_is_the_same_in_every_epoch_and_the_companions_are_not():
    sampler = BudgetSampler(*with_counts(HEAVY_TAILED), max_edges=2 * HEAVY_TAILED.max())
    pairs = []
    for epoch in range(12):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == len(sampler) <= HEAVY_TAILED.sum() / (2 * HEAVY_TAILED.max()) / 0.95
        assert sorted(flat(batches)) == list(range(len(HEAVY_TAILED)))
        pairs.append({pair for batch in batches for pair in itertools.combinations(batch, 2)})
    # Two structures meet again about as often as in batches drawn at random.
    assert all(len(a & b) / len(a) < 2 / len(sampler) for a, b in itertools.pairwise(pairs))


def test_batches_are_mixed_even_if_the_data_is_sorted():
    sizes = np.sort(HEAVY_TAILED)
    batches = list(BudgetSampler(*with_counts(sizes), max_edges=2 * sizes.max()))
    assert all(min(batch) < len(sizes) / 4 and max(batch) > 3 * len(sizes) / 4 for batch in batches)
    steps = [step for step, batch in enumerate(batches) for _ in batch]
    assert abs(np.corrcoef(steps, flat(batches))[0, 1]) < 0.05


def test_structures_without_edges_are_spread_out():
    sizes = np.concatenate([HEAVY_TAILED, np.zeros(3000, int)])
    batches = list(BudgetSampler(*with_counts(sizes), max_edges=2 * sizes.max()))
    assert max((sizes[batch] == 0).sum() for batch in batches) < 2 * 3000 / len(batches)


def test_seed_and_epoch_decide_the_batches():
    def plan(seed, epoch):
        return batches_of_ranks(with_counts(HEAVY_TAILED[:200]), 1, epoch, max_edges=10_000, seed=seed)[0]

    assert plan(1, 2) == plan(1, 2)
    assert len({str(plan(*key)) for key in [(1, 2), (2, 1), (1, 3), (2, 2), (-1, 2)]}) == 5


def test_a_packing_is_that_of_earlier_releases():
    """A run that resumes after an update must meet the batches that it planned."""
    sizes = np.stack([np.arange(1, 25) ** 2 % 37, np.arange(24) % 5])
    owners = pack(sizes, np.array([121, 17]), 4, np.random.default_rng(0))
    assert owners.tolist() == [2, 1, 2, 0, 2, 1, 0, 0, 3, 1, 3, 2, 3, 2, 1, 1, 0, 3, 3, 0, 2, 0, 1, 3]
    assert pack(sizes, np.array([120, 16]), 4, np.random.default_rng(0)) is None


def test_an_epoch_whose_packings_all_fail_keeps_its_length(monkeypatch):
    monkeypatch.setattr("lazygraph.data.sampler._TRIES_IN_AN_EPOCH", 0)
    plans = [batches_of_ranks(with_counts(HEAVY_TAILED), 1, epoch, max_edges=20_000)[0] for epoch in (0, 1)]
    assert plans[0] != plans[1]
    assert sorted(flat(plans[1])) == list(range(len(HEAVY_TAILED)))
    assert max(HEAVY_TAILED[batch].sum() for batch in plans[1]) <= 20_000


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_budget_of_structures_needs_no_count_and_no_spare_batch(shuffle):
    structures, _ = with_counts(HEAVY_TAILED)
    assert len(BudgetSampler(structures, None, max_structures=7, shuffle=shuffle)) == 429
    assert len(BudgetSampler(structures, None, max_atoms=float("inf"), shuffle=shuffle)) == 1


def test_in_order_a_batch_ends_only_when_the_next_structure_does_not_fit():
    sampler = BudgetSampler(
        *with_counts([4, 5, 2, 8, 11, 0, 10, 0, 1]), max_edges=10, shuffle=False, oversize="alone"
    )
    assert list(sampler) == [[0, 1], [2, 3], [4], [5, 6, 7], [8]]


@pytest.mark.parametrize("shuffle", [True, False])
def test_eight_ranks_carry_similar_loads(shuffle):
    ranks = batches_of_ranks(with_counts(HEAVY_TAILED), 8, max_edges=2 * HEAVY_TAILED.max(), shuffle=shuffle)
    assert sorted(flat(in_turn(ranks))) == list(range(len(HEAVY_TAILED)))
    loads = np.array([[HEAVY_TAILED[batch].sum() for batch in batches] for batches in ranks])
    assert (loads.max(axis=0) / loads.mean(axis=0)).mean() < 1.1


def test_the_rank_comes_from_torchrun_even_after_the_sampler_is_made(monkeypatch):
    counted = with_counts(HEAVY_TAILED[:100])
    early, single = (BudgetSampler(*counted, max_edges=5000, world_size=size) for size in (None, 1))
    expected = batches_of_ranks(counted, 3, max_edges=5000)[2]
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert list(early) == list(pickle.loads(pickle.dumps(early))) == expected
    assert len(flat(single)) == 100


def test_oversize_structures_are_named_at_once():
    structures = labelled(20)
    largest = int(structures.num_atoms.argmax())
    atoms = int(structures.num_atoms[largest])
    with pytest.raises(
        GraphTooLargeError, match=rf"max_atoms is 9, .* 's0-{largest}' .* has {atoms},.*oversize="
    ):
        BudgetSampler(structures, builder(), max_atoms=9)
    with pytest.warns(UserWarning, match=rf"'s0-{largest}'.*left out"):
        sampler = BudgetSampler(structures, builder(), max_atoms=atoms - 1, oversize="skip")
    assert sorted(flat(sampler)) == (structures.num_atoms < atoms).nonzero().flatten().tolist()


@pytest.mark.parametrize("budget", [{"max_atoms": 90}, {"max_edges": 1500, "max_structures": 6}])
def test_wrappers_plan_as_the_structures_in_them(budget, monkeypatch):
    monkeypatch.setattr("lazygraph.structures.datasets._GATHERED_AT_ONCE", 7)
    first, second, chosen = labelled(30), labelled(20, seed=1), list(range(49, 0, -2))
    wrapped = Subset(ConcatDataset([first, second]), chosen)
    expected = list(BudgetSampler((first + second)[chosen], builder(), **budget))
    assert list(BudgetSampler(wrapped, builder(), **budget)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no budget"),
        ({"max_atoms": 0}, "max_atoms is 0"),
        ({"max_edges": float("nan")}, "max_edges is nan"),
        ({"max_edges": "many"}, "max_edges is 'many'"),
        ({"max_triplets": 100}, "no LineGraph"),
        ({"max_atoms": 99, "oversize": "drop"}, "oversize is 'drop'"),
        ({"max_atoms": 99, "rank": 2, "world_size": 2}, "rank is 2"),
        ({"max_atoms": 99, "rank": 1}, "world_size, which is 1"),
        ({"max_atoms": 99, "world_size": 2}, "Pass rank"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        BudgetSampler(labelled(3), GraphBuilder(Radius(3.0)), **options)


def test_a_build_that_cannot_count_is_refused():
    with pytest.raises(TypeError, match="cannot count"):
        BudgetSampler(labelled(3), print, max_edges=100)


def test_it_is_refused_as_a_sampler_of_single_structures():
    with pytest.raises(TypeError, match="as batch_sampler"):
        Loader(labelled(3), print, sampler=BudgetSampler(labelled(3), print, max_atoms=100))
