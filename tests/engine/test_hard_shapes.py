"""Structures that reach the rarer paths: cell lists, repeated searches, and long lists of candidates."""

import numpy as np
import pytest

from lazygraph import LineGraph, Nearest, Radius
from lazygraph.structures import concatenate
from tests.engine.checks import assert_matches_oracle
from tests.samples import arrays_of, copper, mixed_batch, random_structure, single

# Just past the sizes at which both engines bin atoms and probe their density.
LARGE = 1100


def blob(rng, count, centre=(0, 0, 0)):
    return rng.random((count, 3)) * np.cbrt(14 * count) + centre


def triclinic(rng):
    return random_structure(rng, LARGE)


def far_clusters(rng):
    return single(np.concatenate([blob(rng, 600), blob(rng, 500, (1e6, -2e6, 3e5)), [[5e5, 0, 0]]]))


def cluster_across_the_corner_of_a_huge_box(rng):
    return single((blob(rng, LARGE) - 12) % 5000, 5000 * np.eye(3))


def slab_across_the_boundary(rng):
    cell = np.array([[50, 0, 0], [-20, 45, 0], [3, 4, 300]])
    return single((rng.random((LARGE, 3)) * [1, 1, 0.02] - [0, 0, 0.01]) % 1 @ cell, cell)


def thin_wire(rng):
    return single(rng.random((LARGE, 3)) * [2, 2500, 3], np.diag([2, 2500, 0]), [True, True, False])


def droplet_in_gas(rng):
    return single(np.concatenate([blob(rng, 900), rng.random((200, 3)) * 400]), 400 * np.eye(3))


def large_among_small(rng):
    small = mixed_batch(1, sizes=(3, 0, 9))
    return concatenate(
        [small, random_structure(rng, 550, (True, False, True)), small, random_structure(rng, 520)]
    )


@pytest.mark.parametrize("rule", [Radius(3.5), Nearest(5)], ids=["radius", "nearest"])
@pytest.mark.parametrize(
    "shape",
    [
        triclinic,
        far_clusters,
        cluster_across_the_corner_of_a_huge_box,
        slab_across_the_boundary,
        thin_wire,
        droplet_in_gas,
        large_among_small,
    ],
)
@pytest.mark.slow
def test_large_structure(backend, shape, rule):
    structure = shape(np.random.default_rng(0))
    line_graph = None if backend.is_slow else LineGraph(3.0)
    assert_matches_oracle(backend.build(structure, rule, line_graph), structure, rule, line_graph)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("k", [1, 127, 128, 129, 400, 1024])
def test_cut_through_many_exact_ties(backend, k, symmetric):
    structure, rule = (
        single([[0, 0, 0], [1, 1, 1]], 2 * np.eye(3)),
        Nearest(k, ties="cut", symmetric=symmetric),
    )
    assert_matches_oracle(backend.build(structure, rule), structure, rule)


@pytest.mark.parametrize("ties", ["keep", "cut"])
def test_hundreds_of_atoms_at_exactly_the_same_distance(backend, ties):
    structure, rule = single([[0, 0, 0]] + [[3, 4, 0]] * 300), Nearest(3, ties=ties)
    graph = backend.build(structure, rule)
    assert_matches_oracle(graph, structure, rule)
    assert len(graph.distances) == 600


def test_min_distance_beyond_the_first_radius(backend):
    structure, rule = copper(), Nearest(2, min_distance=9.0)
    assert_matches_oracle(backend.build(structure, rule), structure, rule)


def test_cutoff_far_beyond_a_molecule(backend):
    structure = single(arrays_of(copper())[0])
    assert len(backend.build(structure, Radius(1e300)).distances) == 12


def test_many_structures_span_several_tiles_of_the_scan(backend):
    batch = concatenate([single([[0, 0, 0], [0, 0, 1], [0, 1, 0]])] * 1400)
    counts = backend.builder(Radius(1.2), LineGraph()).count(batch)
    assert counts.num_edges.tolist() == [4] * 1400
    assert counts.num_triplets.tolist() == [2] * 1400
