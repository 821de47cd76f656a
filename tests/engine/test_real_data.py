"""Samples of real crystals, MOFs, molecules, thermal snapshots and slabs."""

import numpy as np
import pytest

from lazygraph import LineGraph, Nearest, Radius
from lazygraph.engine.job import RepeatingNearest
from tests.engine.checks import assert_matches_oracle, edge_rows
from tests.samples import arrays_of, real_geometry

# The emulated kernels take about a millisecond an atom, so they get a tenth.
SAMPLE_SIZES = {"crystals": 150, "mofs": 10, "molecules": 100, "forces": 20, "slabs": 100}
RULES = {
    "nearest": (Nearest(12), LineGraph()),
    "radius": (Radius(5.0), LineGraph(3.0)),
    "cut": (Nearest(8, cutoff=4.0, ties="cut", symmetric=False), LineGraph(3.5)),
    "repeating": (
        RepeatingNearest(12, tie_tolerance=0, min_distance=0.15, repeats="own_images", shift_first=True),
        LineGraph(exclude="same"),
    ),
}


def sample(name, backend):
    return real_geometry(name, SAMPLE_SIZES[name] // (10 if backend.is_slow else 1))


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("name", SAMPLE_SIZES)
@pytest.mark.slow
def test_matches_oracle(backend, name, rules):
    structures = sample(name, backend)
    assert_matches_oracle(backend.build(structures, *RULES[rules]), structures, *RULES[rules])


def vesin_pairs(positions, cell, pbc, cutoff):
    search = pytest.importorskip("vesin").NeighborList(cutoff=cutoff, full_list=True)
    return np.column_stack(
        search.compute(points=positions, box=cell, periodic=pbc.tolist(), quantities="ijS")
    )


def pymatgen_pairs(positions, cell, pbc, cutoff):
    find = pytest.importorskip("pymatgen.optimization.neighbors").find_points_in_spheres
    lattice = cell if pbc.any() else np.eye(3)
    centres, neighbors, shifts, distances = find(positions, positions, cutoff, pbc.astype(np.int64), lattice)
    return np.column_stack([centres, neighbors, shifts])[distances > 1e-8]


@pytest.mark.parametrize("peer", [vesin_pairs, pymatgen_pairs])
@pytest.mark.parametrize("name", SAMPLE_SIZES)
@pytest.mark.slow
def test_radius_agrees_with_peer(backend, name, peer):
    structures = sample(name, backend)
    cutoff = 4.987654  # on no shell, where the peers differ on purpose
    pairs = []
    for structure, first_atom in zip(structures, structures.ptr.tolist(), strict=False):
        pairs += (
            peer(*arrays_of(structure), cutoff).astype(int) + np.array([first_atom] * 2 + [0] * 3)
        ).tolist()
    assert sorted(edge_rows(backend.build(structures, Radius(cutoff)))[:, :5].tolist()) == sorted(pairs)
