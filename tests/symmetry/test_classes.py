"""The engines find the coarsest classes, and nothing merges that differs."""

import numpy as np
import pytest
import torch

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, StructureError
from lazygraph.engine import dispatch
from lazygraph.engine.cpu import CpuEngine
from lazygraph.engine.symmetry import find_classes
from lazygraph.structures import concatenate
from tests.engine.checks import assert_identical
from tests.samples import copper, mixed_sites, single
from tests.symmetry.helpers import (
    assert_sound,
    expected_classes,
    line_of_atoms,
    rattled,
    repeated,
    rutile,
    separate_pairs,
    sizes_of,
    symmetric_batch,
)

RULES = {
    "nearest": (Nearest(6), LineGraph()),
    "radius": (Radius(3.1), LineGraph(2.6, exclude=None)),
    "one-way": (Nearest(4, ties="cut", symmetric=False), LineGraph(exclude="same")),
    "no triplets": (Nearest(6), None),
}
ON_CPU = CpuEngine(dispatch.simd_level())


def whole(structures, *rules, dtype=torch.float64, **options):
    """The C++ engine's graph, whichever back end is to reduce it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "engine_for", lambda *_: ON_CPU)
        return GraphBuilder(*rules, device="cpu", dtype=dtype, **options)(structures)


@pytest.fixture
def reduce(backend):
    return lambda graph, *tolerance: graph.to(backend.device).reduce_symmetry(*tolerance).to("cpu")


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("seed", range(3))
def test_classes_are_those_of_the_textbook(reduce, rules, seed):
    graph = whole(symmetric_batch(seed), *RULES[rules])
    reduced = reduce(graph, 1e-9)
    assert_sound(reduced, graph, 1e-9)
    atoms, edges, triplets = expected_classes(graph)
    assert (reduced.atom_class.tolist(), reduced.edge_class.tolist()) == (atoms, edges)
    assert triplets == ([] if graph.cosines is None else reduced.triplet_class.tolist())
    assert len(reduced.distances) < len(graph.distances)


@pytest.mark.parametrize("noise", [0, 1e-6, 2e-5])
@pytest.mark.parametrize(("dtype", "index"), [(torch.float32, torch.int32), (torch.float64, torch.int64)])
def test_every_engine_and_thread_count_gives_the_same_bits(reduce, noise, dtype, index):
    graph = whole(rattled(symmetric_batch(3), noise), *RULES["nearest"], dtype=dtype, index_dtype=index)
    reduced = reduce(graph)
    assert_sound(reduced, graph)
    assert (reduced.cosines.dtype, reduced.edge_index.dtype, reduced.atom_class.dtype) == (
        dtype,
        index,
        index,
    )
    for threads in (1, 2, 5):
        classes = find_classes(ON_CPU, vars(graph), {}, 1e-4, threads)
        assert torch.equal(classes["atom"].of, reduced.atom_class)
        assert torch.equal(classes["edge"].means, reduced.distances)
        assert torch.equal(classes["triplet"].ends, reduced.triplet_index)
        assert torch.equal(classes["triplet"].means, reduced.cosines)


def test_rounding_splits_nothing(reduce):
    """Right angles and whole lengths lie on the borders of the bins."""
    exact = repeated(single([[0, 0, 0]], 3 * np.eye(3)), (3, 3, 3))
    for noise in (1e-12, 1e-7, 5e-6):
        assert sizes_of(reduce(whole(rattled(exact, noise), Radius(3.5), LineGraph()))) == (1, 1, 2)


@pytest.mark.parametrize(
    ("offsets", "classes"),
    [
        ([0, 0.99], [0, 0]),
        ([0, 1.01], [0, 1]),
        ([0, 0.3, 0.6, 0.9, 5], [0, 0, 0, 0, 1]),
        ([0, 0.1, 0.95, 1.05], [0, 0, 1, 1]),
        ([0, 0.7, 1.3], [0, 1, 1]),
    ],
)
def test_values_merge_within_the_tolerance_and_part_at_the_widest_gap(reduce, offsets, classes):
    for start in (1, 1.000013, 1.000037):
        graph = whole(separate_pairs(start + 1e-4 * np.array(offsets)), Radius(2))
        assert reduce(graph).atom_class[::2].tolist() == classes


def test_values_do_not_chain(reduce):
    graph = whole(separate_pairs(1 + np.random.default_rng(0).uniform(0, 3e-3, 300)), Radius(2))
    reduced = reduce(graph)
    assert_sound(reduced, graph)
    assert 30 <= len(reduced.numbers) < 150


def test_a_tolerance_of_zero_merges_only_equal_values(reduce):
    graph = whole(separate_pairs([1.5, 1.5, np.nextafter(1.5, 2)]), Radius(2))
    assert reduce(graph, 0).atom_class.tolist() == [0, 0, 0, 0, 1, 1]


def test_nothing_merges_in_a_large_rattled_cell(reduce):
    graph = whole(rattled(copper((10, 10, 10)), 0.01), Nearest(12), LineGraph())
    reduced = reduce(graph)
    assert sizes_of(reduced) == sizes_of(graph) == (4000, 48000, 528000)
    assert torch.equal(reduced.cosines, graph.cosines)
    assert torch.equal(reduced.triplet_index, graph.triplet_index)


def test_structures_of_a_batch_stay_apart_and_do_not_affect_each_other(reduce):
    structures = rattled(symmetric_batch(4), 2e-5)
    together = reduce(whole(concatenate([structures, structures]), *RULES["nearest"]))
    alone = [reduce(whole(structures[[row]], *RULES["nearest"])) for row in range(len(structures))] * 2
    assert together.batch.bincount().tolist() == [len(each.numbers) for each in alone]
    assert torch.equal(together.cosines, torch.cat([each.cosines for each in alone]))


def test_a_supercell_reduces_to_what_its_primitive_cell_does(reduce):
    small, large = (
        reduce(whole(repeated(rutile(), size), Nearest(12), LineGraph())) for size in ([1] * 3, [3, 1, 2])
    )
    assert sizes_of(small) == sizes_of(large)
    assert small.atom_multiplicity.tolist() == [2, 4]
    torch.testing.assert_close(large.cosines.sort().values, small.cosines.sort().values)
    assert torch.equal(large.triplet_multiplicity.sort().values, 6 * small.triplet_multiplicity.sort().values)


def test_an_atom_that_only_incoming_edges_mark_stays_apart(reduce):
    graph = whole(line_of_atoms([1, 2]), Nearest(1, symmetric=False))
    assert graph.edge_index.tolist() == [[0, 1, 2], [1, 0, 1]]
    assert reduce(graph).atom_class.tolist() == [0, 1, 2]


def test_molecules_that_differ_only_in_an_angle_stay_apart(reduce):
    bent = [
        [[0, 0, z], [1, 0, z], [np.cos(angle), np.sin(angle), z]] for z, angle in ((0, 2), (9, 2.1), (18, 2))
    ]
    assert len(reduce(whole(single(bent), Radius(1.1))).numbers) == 2
    assert reduce(whole(single(bent), Radius(1.1), LineGraph())).atom_class.tolist() == [
        0,
        1,
        1,
        2,
        3,
        3,
        0,
        1,
        1,
    ]


def test_mixed_sites_stay_apart(reduce):
    nobody = [np.nan, np.nan]
    occupants = {"occupant_0": [nobody, nobody, [6, 0.9], [6, 0.9], [6, 0.8], [6, 0.8], [6, 0.9], [6, 0.9]]}
    reduced = reduce(whole(separate_pairs([1] * 4).replace(atom_properties=occupants), Radius(2)))
    assert reduced.atom_class.tolist() == [0, 0, 1, 1, 2, 2, 1, 1]
    np.testing.assert_array_equal(reduced.atom_properties["occupant_0"], [nobody, [6, 0.9], [6, 0.8]])
    assert len(reduce(whole(mixed_sites(), Radius(3))).numbers) == 3


@pytest.mark.parametrize("kind", ["atom", "edge", "triplet"])
@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (1.0, 1.001),
        (1e-19, 2e-19),
        (0.0, np.nan),
        (np.inf, 1e300),
        (2**60, 2**60 + 1),
        (False, True),
        (1j, -1j),
    ],
)
def test_members_with_different_features_stay_apart(reduce, kind, usual, odd):
    graph = whole(copper(), Nearest(12), LineGraph())
    size = getattr(graph, f"num_{kind}s").item()
    values = torch.from_numpy(np.full((size, 2, 3), usual))
    getattr(graph, f"{kind}_features")["mark"] = values
    assert len(reduce(graph).numbers) == 1
    values[2, 1, 2] = odd
    reduced = reduce(graph)
    assert_sound(reduced, graph)
    of = getattr(reduced, f"{kind}_class")
    assert getattr(reduced, f"{kind}_multiplicity")[of[2]] == 1
    np.testing.assert_array_equal(getattr(reduced, f"{kind}_features")["mark"][of], values)


def test_a_chain_too_long_for_the_rounds_is_left_whole(reduce):
    assert len(reduce(whole(line_of_atoms([1] * 199), Radius(1.5), LineGraph())).numbers) == 100
    graph = whole(line_of_atoms([1] * 999), Radius(1.5), LineGraph())
    assert sizes_of(reduce(graph)) == sizes_of(graph)


@pytest.mark.parametrize("rows", [[], [4], [4, 4], [0]])
def test_graphs_without_structures_atoms_or_edges(reduce, rows):
    graph = whole(symmetric_batch(0)[rows], Radius(0.01), LineGraph())
    reduced = reduce(graph)
    assert_sound(reduced, graph)
    assert reduced.edge_index.shape == reduced.triplet_index.shape == (2, 0)
    assert reduced.num_structures == len(rows)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("edge_index", lambda old: old + 1),
        ("edge_index", lambda old: old[:, 1:]),
        ("triplet_index", lambda old: old.flip(1)),
        ("triplet_index", lambda old: -old),
        ("num_edges", lambda old: old + 10**12),
        ("num_triplets", lambda old: old // 2),
        ("cosines", lambda old: old[:, None]),
    ],
)
def test_fields_that_do_not_fit_are_refused(reduce, name, change):
    graph = whole(symmetric_batch(0), *RULES["nearest"])
    setattr(graph, name, change(getattr(graph, name)))
    with pytest.raises(StructureError, match=f"{name}.*select_edges"):
        reduce(graph)


def test_strided_fields_and_selected_edges(reduce):
    graph = whole(symmetric_batch(1), *RULES["nearest"])
    graph = graph.select_edges(graph.distances < 2.7)
    expected = reduce(graph)
    assert_sound(expected, graph)
    graph.edge_index = graph.edge_index.T.contiguous().T
    graph.cosines = graph.cosines.repeat_interleave(2)[::2]
    assert_identical(reduce(graph), expected)


def test_the_builder_reduces_on_each_back_end(backend):
    build = backend.builder(Nearest(12), LineGraph(), symmetry=True)
    graph = backend.builder(Nearest(12), LineGraph())(rutile())
    assert_identical(build(rutile()), graph.reduce_symmetry())
    assert sizes_of(build(rutile())) == sizes_of(whole(rutile(), Nearest(12), LineGraph()).reduce_symmetry())
