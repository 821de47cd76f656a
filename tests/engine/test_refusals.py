"""Bad input gets an error with a name, a cause and a remedy, and leaves the builder usable."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from lazygraph import (
    GraphBuilder,
    GraphTooLargeError,
    LazygraphError,
    LineGraph,
    Nearest,
    Radius,
    StructureError,
)
from lazygraph.engine.job import RepeatingNearest
from lazygraph.engine.limits import cgroup_limits
from lazygraph.structures import concatenate
from tests.engine.checks import assert_identical
from tests.native import ROOT, SANITIZE
from tests.samples import copper, mixed_batch, single

BOX = 3 * np.eye(3)
BROKEN = {
    "nan": (
        single([[0, 0, 0], [1, np.nan, 0]]),
        StructureError,
        r"atom 1 is at \[1.0, nan, 0.0\].*not finite",
    ),
    "first nan": (single([[np.nan, 0, 0], [1, 0, 0]], BOX), StructureError, "atom 0 .*not finite"),
    "infinite cell": (single([[0, 0, 0]], np.diag([3, np.inf, 3])), StructureError, "vector b .*not finite"),
    "huge": (single([[0, 0, 0], [1e200, 0, 0]]), StructureError, "atom 1 .*limit"),
    "flat": (single([[0, 0, 0]], [[1, 2, 3], [2, 4, 6], [0, 0, 1]]), StructureError, "dependent.*pbc"),
    "vanishing": (single([[0, 0, 0]], 1e-120 * BOX), StructureError, "dependent"),
    "far": (single([[0, 0, 0], [1e11, 0, 0]], BOX), StructureError, "32 bits.*Wrap"),
    "metres": (single([[0, 0, 0], [1, 1, 1]], 1e-10 * BOX), GraphTooLargeError, "100,000 neighbors.*Å"),
}


@pytest.mark.parametrize("rule", [Radius(3.0), Nearest(4)], ids=["radius", "nearest"])
@pytest.mark.parametrize("kind", BROKEN)
def test_broken_structure_is_named(backend, kind, rule):
    broken, error, message = BROKEN[kind]
    batch = concatenate([copper(), broken.replace(ids=["culprit"]), copper()])
    build = backend.builder(rule, LineGraph())
    before = build(copper())
    for call in (build, build.count):
        with pytest.raises(error, match=f"'culprit'.*{message}"):
            call(batch)
    assert_identical(build(copper()), before)


@pytest.mark.parametrize("rule", [Radius(3.0), Nearest(4)], ids=["radius", "nearest"])
@pytest.mark.parametrize("cell", [None, 10 * BOX], ids=["open", "periodic"])
@pytest.mark.parametrize(
    ("spread", "message"),
    [
        (0, "10,000 atoms lie within 1e-08 Å"),
        pytest.param(1e-9, "10,000 atoms lie within 1e-08 Å", marks=pytest.mark.slow),
        pytest.param(1e-6, "over the limit", marks=pytest.mark.slow),
    ],
)
def test_a_pile_of_atoms_is_refused(rule, cell, spread, message):
    pile = single(spread * np.random.default_rng(0).random((100_000, 3)), cell).replace(ids=["pile"])
    build = GraphBuilder(rule, device="cpu")
    for call in (build, build.count):
        with pytest.raises(GraphTooLargeError, match=f"'pile'.*{message}"):
            call(copper() + pile)


@pytest.mark.parametrize(("min_distance", "is_refused"), [(1.0, True), (1.1, False)])
def test_only_a_small_min_distance_means_coincidence(backend, min_distance, is_refused):
    chain = single([[0, 0, 0]], 1e-4 * np.eye(3), [True, False, False])
    count = backend.builder(Radius(min_distance + 1.5e-4, min_distance=min_distance - 5e-5)).count
    if is_refused:
        with pytest.raises(GraphTooLargeError, match="10,000 atoms lie within"):
            count(chain)
    else:
        assert int(count(chain).num_edges) == 4


def test_limit_on_neighbors_is_exact(backend):
    chain = single([[0, 0, 0]], np.eye(3), [True, False, False])
    assert int(backend.builder(Radius(50_000)).count(chain).num_edges) == 100_000
    with pytest.raises(GraphTooLargeError, match="100,000 neighbors"):
        backend.build(chain, Radius(50_001))


def test_max_bytes_is_exact_and_names_the_largest(backend):
    batch = concatenate([copper(ids=["small"]), copper((2, 1, 1), ids=["large"]), copper(ids=["small"])])
    needed = 16 * 12 * 44 + 16 * 12 * 11 * 20
    graph = backend.build(batch, Nearest(12), LineGraph(), dtype=torch.float32, max_bytes=needed)
    names = ("edge_index", "shifts", "vectors", "distances", "triplet_index", "cosines")
    assert sum(getattr(graph, name).nbytes for name in names) == needed
    with pytest.raises(GraphTooLargeError, match=r"'large'.*50.7 kB.*max_bytes"):
        backend.build(batch, Nearest(12), LineGraph(), dtype=torch.float32, max_bytes=needed - 1)


@pytest.mark.parametrize("device", ["cpu", None])
def test_a_terabyte_of_edges_is_refused_without_storing_them(device):
    with pytest.raises(GraphTooLargeError, match="max_bytes"):
        GraphBuilder(Radius(60.0), device=device, max_bytes=2e11)(copper((40, 40, 40)))


@pytest.mark.skipif(sys.platform != "linux" or bool(SANITIZE), reason="needs a limit on the address space")
@pytest.mark.slow
def test_running_out_of_memory_names_the_largest_and_a_budget_that_fits():
    script = """
import re, resource, psutil, lazygraph
from lazygraph.structures import concatenate
from tests.samples import copper

batch = concatenate([copper()] * 200 + [copper((2, 1, 1), ids=["big"])])
build = lazygraph.GraphBuilder(lazygraph.Radius(9.0), lazygraph.LineGraph(), device="cpu", threads=1)
build(copper())
limit = psutil.Process().memory_info().vms + 300 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    build(batch)
except lazygraph.GraphTooLargeError as error:
    print(error)
    budget = {name: int(value) for name, value in re.findall(r"(max_\\w+)=(\\w+)", str(error))}
print(sum(build(batch[part]).num_structures for part in lazygraph.BudgetSampler(batch, build, **budget)))
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert re.fullmatch(r"A batch of 201 did not fit.*largest are 'big'.*\n201\n", result.stdout), (
        result.stderr
    )


@pytest.mark.parametrize("seed", range(4))
def test_forecast_spares_a_batch_that_just_fits(seed):
    """A few crowded atoms among many lonely ones must not be taken for the whole batch."""
    rng = np.random.default_rng(seed)
    parts = [single(rng.random((300, 3)))] * 25 + [single(10 * np.arange(900))] * 400
    batch, num_edges = concatenate([parts[index] for index in rng.permutation(len(parts))]), 25 * 300 * 299
    assert (
        len(GraphBuilder(Radius(2.0), device="cpu", max_bytes=num_edges * 44)(batch).distances) == num_edges
    )


def test_forecast_finds_a_few_crowded_atoms():
    """Only a forecast can know of more edges than the limit holds."""
    batch = single(10 * np.arange(3 * 300_000)) + single(
        np.random.default_rng(0).random((15_000, 3)), ids=["dense"]
    )
    with pytest.raises(GraphTooLargeError, match=r"'dense'.*some 2\d\d,\d{3},\d{3} edges"):
        GraphBuilder(Radius(2.0), device="cpu", max_bytes=2e9)(batch)


def test_crowded_atoms_end_the_count_early(backend):
    with pytest.raises(GraphTooLargeError, match=r"'dense'.*max_bytes"):
        backend.build(copper((2, 2, 2), ids=["dense"]), Radius(12.0), max_bytes=1e5)


def test_one_thin_axis_is_refused():
    sheet = single(np.random.default_rng(0).random((3000, 3)) * [90, 90, 0.001], np.diag([90, 90, 0.001]))
    with pytest.raises(GraphTooLargeError, match="100,000 neighbors"):
        GraphBuilder(Radius(5.0))(sheet)


def test_open_vector_may_be_huge(backend):
    sheet = single([[0, 0, 0]], np.diag([3, 3, 1e300]), [True, True, False])
    assert backend.build(sheet, Radius(3.0)).distances.tolist() == [3] * 4


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("ptr", torch.tensor([0, 9, 8])),
        ("ptr", torch.tensor([0, -5, 8])),
        ("ptr", torch.tensor([1, 4, 8])),
        ("ptr", torch.tensor([0, 4, 7])),
        ("ptr", torch.tensor([0, 2**40, 8])),
        ("ptr", torch.tensor([0])),
        ("positions", torch.zeros(3, 3)),
        ("positions", np.zeros((8, 3))),
        ("cell", torch.zeros(1, 3, 3)),
        ("numbers", torch.full((8,), 1.5)),
    ],
)
def test_fields_assigned_past_the_checks_cannot_crash(backend, field, value):
    batch = copper() + copper()
    setattr(batch, field, value)
    with pytest.raises(StructureError, match=field):
        backend.build(batch, Radius(3.0))


def test_extreme_numbers_give_a_graph_or_a_refusal(backend):
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(20 if backend.is_slow else 300):
        batch = mixed_batch(rng.integers(2**32), sizes=(2, 3))
        values = (batch.positions, batch.cell)[rng.integers(2)].view(-1)
        values[rng.integers(len(values), size=rng.integers(1, 9))] *= rng.choice(
            [0, 1e-300, 1e-20, 1e-7, 1e4, 1e8, 1e30]
        )
        try:
            graph = backend.build(batch, (Radius(3.0), Nearest(3))[rng.integers(2)], max_bytes=1e7)
            assert graph.distances.isfinite().all()
            outcomes.add("graph")
        except LazygraphError:
            outcomes.add("refusal")
    assert outcomes == {"graph", "refusal"}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Radius(0),
        lambda: Radius(np.nan),
        lambda: Radius(np.inf),
        lambda: Radius("5"),
        lambda: Radius(1.0, min_distance=-1),
        lambda: Radius(1.0, min_distance=2),
        lambda: Nearest(0),
        lambda: Nearest(2.5),
        lambda: Nearest(True),
        lambda: Nearest(1025),
        lambda: Nearest(3, cutoff=-1),
        lambda: Nearest(3, ties="drop"),
        lambda: Nearest(3, tie_tolerance=-1e-4),
        lambda: Nearest(3, symmetric="no"),
        lambda: LineGraph(0.0),
        lambda: LineGraph(exclude="none"),
        lambda: GraphBuilder(5.0),
        lambda: GraphBuilder(Radius(5), True),
        lambda: GraphBuilder(Radius(5), dtype=torch.int32),
        lambda: GraphBuilder(Radius(5), index_dtype=torch.int16),
        lambda: GraphBuilder(Radius(5), threads=0),
        lambda: GraphBuilder(Radius(5), max_bytes=-1),
        lambda: GraphBuilder(Radius(5), device="gpu"),
        lambda: GraphBuilder(RepeatingNearest(5), LineGraph()),
    ],
)
def test_bad_argument(make):
    with pytest.raises(ValueError, match=r"must|leaves no pair"):
        make()


def test_cgroup_limits_of_both_versions(tmp_path):
    files = {
        "job/step/memory.max": "max\n",
        "job/memory.max": "4000\n",
        "other/memory.max": "1\n",
        "memory/slurm/memory.limit_in_bytes": "3000\n",
        "membership": "5:cpu:/other\n4:memory:/slurm/task\n0::/job/step\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cgroup_limits(tmp_path / "membership", tmp_path) == [3000, 4000]
    assert cgroup_limits(tmp_path / "absent", tmp_path) == []
