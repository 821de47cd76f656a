"""Where the engines trust float32 or a hash, they must not be misled."""

import numpy as np
import pytest

from lazygraph import LineGraph, Nearest, Radius
from tests.engine.checks import assert_matches_oracle
from tests.samples import single

MIN_DISTANCE, LINE_CUTOFF, CUTOFF = 1.0, 2.0, 3.0


@pytest.mark.parametrize("bound", [MIN_DISTANCE, LINE_CUTOFF, CUTOFF])
@pytest.mark.parametrize(
    "rule",
    [Radius(CUTOFF, min_distance=MIN_DISTANCE), Nearest(2, cutoff=CUTOFF, min_distance=MIN_DISTANCE)],
    ids=["radius", "nearest"],
)
def test_pairs_on_either_side_of_a_bound_far_from_the_origin(backend, rule, bound):
    rng = np.random.default_rng(0)
    gaps = np.logspace(-7, -1, 25)
    lengths = bound + np.concatenate([-gaps, gaps])
    # So far out, float32 is off by some 1e-4 Å.
    firsts, directions = rng.uniform(-3000, 3000, (len(lengths), 3)), rng.normal(size=(len(lengths), 3))
    seconds = firsts + directions * (lengths / np.linalg.norm(directions, axis=1))[:, None]
    pairs, line_graph = single([*firsts, *seconds]), LineGraph(LINE_CUTOFF, exclude=None)
    assert_matches_oracle(backend.build(pairs, rule, line_graph), pairs, rule, line_graph)


@pytest.mark.parametrize("symmetric", [True, False])
def test_two_edges_of_an_atom_with_the_same_hash(backend, symmetric):
    # The CPU tags an edge with neighbor + shift[0] * 0x9e3779b1, in 32 bits: see csrc/cpu/simd/edges.hpp.
    shifts = {step: (-step * pow(0x9E3779B1, -1, 2**32) + 2**31) % 2**32 - 2**31 for step in range(1, 40)}
    step = min(shifts, key=lambda step: abs(shifts[step]))
    positions = np.array([[0, 0, 8.0 * atom] for atom in range(step + 2)])
    positions[1], positions[1 + step] = [1, 0, 0], [-10.0 * shifts[step], 1, 0]
    structure = single(positions, np.diag([10.0, 0, 0]), [True, False, False])
    rule = Nearest(2, cutoff=1.2, symmetric=symmetric)
    graph = backend.build(structure, rule, LineGraph())
    assert sorted(graph.shifts[:2, 0].tolist()) == sorted([0, shifts[step]])
    assert_matches_oracle(graph, structure, rule, LineGraph())
