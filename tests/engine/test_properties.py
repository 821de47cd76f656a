"""What holds for any structure and rule."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazygraph import LineGraph, Nearest, Radius
from lazygraph.engine.job import RadiusBetweenAtoms, RepeatingNearest
from lazygraph.structures import concatenate
from tests.engine.checks import assert_identical, assert_matches_oracle, edge_rows
from tests.samples import FCC, arrays_of, mixed_batch, random_structure, single, supercell

seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)
axes = st.sampled_from(
    [(True,) * 3] * 3 + [(True, True, False), (True, False, True), (False, True, False), (False,) * 3]
)
min_distances = st.sampled_from([1e-8, 0.0, 1.5])
radii = st.builds(Radius, st.sampled_from([2.0, 3.6, 4.5]), min_distance=min_distances)


def nearest(ties):
    return st.builds(
        Nearest,
        st.integers(1, 20),
        cutoff=st.sampled_from([None, None, 3.6]),
        ties=ties,
        tie_tolerance=st.sampled_from([1e-4, 0.23]),
        symmetric=st.booleans(),
        min_distance=min_distances,
    )


invariant_rules = radii | nearest(st.just("keep"))
any_rules = radii | nearest(st.sampled_from(["keep", "cut"])) | st.just(RadiusBetweenAtoms(4.0))
line_graphs = st.builds(
    LineGraph, st.sampled_from([None, 3.0]), exclude=st.sampled_from(["reverse", "same", None])
)


@st.composite
def structures(draw):
    """Half are disordered, and half are parts of an fcc cell, full of ties."""
    rng, pbc = draw(seeds), draw(axes)
    if draw(st.booleans()):
        return random_structure(rng, draw(st.integers(1, 9)), pbc)
    return single(3.6 * FCC[: draw(st.integers(1, 4))], 3.6 * np.eye(3), pbc)


def for_all(backend, *strategies):
    """Run the decorated check at once, on fewer examples where the kernels are emulated."""
    return lambda check: settings(max_examples=12 if backend.is_slow else 100)(given(*strategies)(check))()


def environments(graph):
    """For each atom, its sorted distances and the sorted cosines of the triplets that start at it."""
    centres = graph.edge_index[0]
    starts = centres[graph.triplet_index[0]]
    return [
        torch.cat(
            [graph.distances[centres == atom].sort().values, 10 + graph.cosines[starts == atom].sort().values]
        )
        for atom in range(len(graph.numbers))
    ]


def assert_same_environments(graph, original, original_atoms):
    expected = environments(original)
    for found, atom in zip(environments(graph), original_atoms, strict=True):
        torch.testing.assert_close(found, expected[atom], rtol=0, atol=1e-8)


def test_any_rule_matches_oracle(backend):
    @for_all(
        backend,
        st.lists(structures(), min_size=1, max_size=3),
        any_rules,
        st.none() | line_graphs,
        st.booleans(),
        st.booleans(),
    )
    def check(parts, rule, line_graph, float64, int64):
        batch = concatenate(parts)
        options = {
            "dtype": torch.float64 if float64 else torch.float32,
            "index_dtype": torch.int64 if int64 else torch.int32,
        }
        graph = backend.build(batch, rule, line_graph, **options)
        assert_matches_oracle(graph, batch, rule, line_graph)
        counts = backend.builder(rule, line_graph).count(batch)
        assert torch.equal(
            torch.stack(counts), torch.stack([graph.num_atoms, graph.num_edges, graph.num_triplets])
        )


def test_repeated_edges_match_oracle(backend):
    rules = st.builds(
        RepeatingNearest,
        st.integers(1, 14),
        tie_tolerance=st.sampled_from([0, 1e-4]),
        repeats=st.sampled_from(["never", "own_images", "always"]),
        shift_first=st.booleans(),
    )

    @for_all(
        backend, structures(), rules, st.sampled_from([LineGraph(exclude="same"), LineGraph(exclude=None)])
    )
    def check(structure, rule, line_graph):
        assert_matches_oracle(backend.build(structure, rule, line_graph), structure, rule, line_graph)


def rotate(structure, rng):
    positions, cell, pbc = arrays_of(structure)
    rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    return single(positions @ rotation, cell @ rotation, pbc), range(len(positions))


def translate(structure, rng):
    positions, cell, pbc = arrays_of(structure)
    whole_cells = (rng.integers(-50, 50, positions.shape) * pbc) @ cell
    return single(positions + whole_cells + rng.uniform(-1e3, 1e3, 3), cell, pbc), range(len(positions))


def reorder(structure, rng):
    positions, cell, pbc = arrays_of(structure)
    order = rng.permutation(len(positions))
    return single(positions[order], cell, pbc), order


def skew(structure, rng):
    positions, cell, pbc = arrays_of(structure)
    cell = cell.copy()
    for target, source in rng.integers(0, 3, (6, 2)):
        if target != source and pbc[target] and pbc[source]:
            cell[target] += rng.integers(-4, 5) * cell[source]
    return single(positions, cell, pbc), range(len(positions))


def repeat(structure, rng):
    positions, _, pbc = arrays_of(structure)
    repeats = np.where(pbc, rng.permutation([1, 2, 2]), 1)
    return supercell(structure, repeats), np.tile(np.arange(len(positions)), repeats.prod())


@pytest.mark.parametrize("change", [rotate, translate, reorder, skew, repeat])
def test_graph_is_invariant(backend, change):
    # "same" is left out: only an edge to an own image can follow itself, and a supercell has fewer.
    @for_all(
        backend,
        structures(),
        invariant_rules,
        st.sampled_from([LineGraph(), LineGraph(3.0, exclude=None)]),
        seeds,
    )
    def check(structure, rule, line_graph, rng):
        changed, original_atoms = change(structure, rng)
        graph, original = (backend.build(each, rule, line_graph) for each in (changed, structure))
        assert_same_environments(graph, original, original_atoms)


def test_graph_does_not_depend_on_its_batch(backend):
    @for_all(backend, structures(), structures(), any_rules, line_graphs)
    def check(other, structure, rule, line_graph):
        alone, batch = (backend.build(each, rule, line_graph) for each in (structure, other + structure))
        atoms, edges, triplets = (
            int(counts[0]) for counts in (batch.num_atoms, batch.num_edges, batch.num_triplets)
        )
        np.testing.assert_array_equal(edge_rows(batch)[edges:] - [atoms, atoms, 0, 0, 0, 0], edge_rows(alone))
        assert torch.equal(batch.vectors[edges:], alone.vectors)
        assert torch.equal(batch.triplet_index[:, triplets:] - edges, alone.triplet_index)
        assert torch.equal(batch.cosines[triplets:], alone.cosines)


@pytest.mark.parametrize("rule", [Radius(3.0), Nearest(4), Nearest(3, ties="cut", symmetric=False)])
def test_output_is_the_same_on_every_run_and_thread_count(backend, rule):
    batch = mixed_batch(0, sizes=[600] + [3, 30] * (2 if backend.is_slow else 40))
    first = backend.build(batch, rule, LineGraph(2.0), threads=1)
    for threads in (3,) if backend.is_slow else (1, 2, 3, 8):
        assert_identical(backend.build(batch, rule, LineGraph(2.0), threads=threads), first)
