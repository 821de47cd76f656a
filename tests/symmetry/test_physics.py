"""A network gives the same energies, forces, stresses and gradients on a reduced graph as on the whole."""

import gzip
import itertools
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, load
from lazygraph.structures import concatenate
from tests.samples import single
from tests.shared import shared_path
from tests.symmetry.helpers import Network, assert_same_physics, assert_sound, rattled, symmetric_batch

NEIGHBORS = [Nearest(8), Nearest(5, symmetric=False), Nearest(5, ties="cut"), Radius(3.0)]
LINE_GRAPHS = [None, LineGraph(), LineGraph(exclude="same"), LineGraph(2.8, exclude=None)]
# The frames to read of each set.
SETS = {"crystals": 24, "mofs": 2, "molecules": 24, "forces": 8, "slabs": 24}


def build(structures, *rules):
    return GraphBuilder(*rules, device="cpu", dtype=torch.float64)(structures)


def first_frames(name, count, folder):
    with gzip.open(shared_path(f"data/{name}.extxyz.gz"), "rt") as lines:
        frames = [
            "".join([size, *itertools.islice(lines, int(size) + 1)])
            for size in itertools.islice(lines, count)
        ]
    (folder / "frames.extxyz").write_text("".join(frames))
    return load(folder / "frames.extxyz", labels=[], primitive=False, workers=0)


@settings(max_examples=30)
@given(
    st.integers(0, 10**6),
    st.sampled_from(NEIGHBORS),
    st.sampled_from(LINE_GRAPHS),
    st.sampled_from([0, 1e-7, 1e-5, 1e-4, 1e-2]),
)
def test_symmetric_and_nearly_symmetric_structures(seed, neighbors, line_graph, noise):
    graph = build(rattled(symmetric_batch(seed), noise, seed), neighbors, line_graph)
    assert_sound(graph.reduce_symmetry(), graph)
    assert_same_physics(graph, seed)


@pytest.mark.parametrize("name", [*SETS, *(f"second/{name}" for name in SETS)])
def test_real_sets(name, tmp_path):
    structures = first_frames(name, SETS[name.rpartition("/")[2]], tmp_path)
    assert_same_physics(build(structures, Nearest(12), LineGraph()))


@pytest.mark.parametrize("name", ["alignn_sample", "alignn_sample_ff", "files", "public"])
def test_real_files(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        structures = load(shared_path(f"data/{name}"), labels=[], errors="skip", disorder="mix", workers=0)
    small = (structures.num_atoms <= 40).nonzero()[:, 0]
    assert len(small) > 10
    assert_same_physics(build(structures[small[:: len(small) // 30 + 1]], Nearest(12), LineGraph()))


def test_gradients_reach_the_positions_that_a_builder_was_given():
    structures, network = symmetric_batch(0), Network()
    structures = structures.replace(positions=structures.positions.requires_grad_())
    reducing = GraphBuilder(Nearest(8), LineGraph(), symmetry=True, device="cpu", dtype=torch.float64)
    found, expected = (
        torch.autograd.grad(network(graph).sum(), structures.positions)[0]
        for graph in (reducing(structures), build(structures, Nearest(8), LineGraph()))
    )
    torch.testing.assert_close(found, expected)
    assert expected.abs().max() > 0.01


@pytest.mark.filterwarnings("ignore::DeprecationWarning:spglib")
def test_atom_classes_are_never_finer_than_the_orbits(tmp_path):
    spglib = pytest.importorskip("spglib")
    exact, orbits = [], []
    crystals = first_frames("crystals", 150, tmp_path)
    for row in range(len(crystals)):
        crystal = crystals[[row]]
        given = (
            crystal.cell[0].numpy(),
            (crystal.positions @ crystal.cell[0].inverse()).numpy(),
            crystal.numbers,
        )
        cell, fractions, numbers = spglib.standardize_cell(given, to_primitive=True, symprec=1e-3)
        exact.append(single(fractions @ cell, cell).replace(numbers=numbers))
        orbits.append(spglib.get_symmetry_dataset((cell, fractions, numbers), 1e-7).equivalent_atoms.tolist())
    assert sum(len(set(each)) for each in orbits) < sum(map(len, orbits)) / 2
    for dtype in (torch.float32, torch.float64):
        graph = GraphBuilder(Nearest(12), LineGraph(), device="cpu", dtype=dtype)(concatenate(exact))
        of_each = graph.reduce_symmetry().atom_class.split(graph.num_atoms.tolist())
        for classes, firsts in zip(of_each, orbits, strict=True):
            assert torch.equal(classes, classes[firsts])
