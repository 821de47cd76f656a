"""A graph on a GPU is reduced there."""

import pytest
import torch

from lazygraph import GraphBuilder, LineGraph, Loader, Nearest, features
from tests.engine.checks import assert_identical
from tests.symmetry.helpers import assert_same_physics, rutile, symmetric_batch

RULES = Nearest(6), LineGraph()


def test_a_reduction_takes_two_kernels_and_one_wait(gpu, stand_in):
    graph = GraphBuilder(*RULES, device=gpu)(symmetric_batch(0))
    with stand_in.record() as operations:
        graph.reduce_symmetry()
    names = [operation.name for operation in operations]
    assert [name for name in names if "driver" in name] == ["driver::find_classes", "driver::write_classes"]
    assert sum(bool(operation.waits_at) for operation in operations) == 1
    assert len(names) <= 10, names


def test_features_add_no_wait(gpu, stand_in):
    build = GraphBuilder(
        *RULES,
        atom_features={"element": features.ElementTable.cgcnn()},
        edge_features={"basis": features.GaussianBasis(0, 5, 8)},
        symmetry=True,
        device=gpu,
    )
    build(rutile())
    with stand_in.record() as operations:
        build(rutile())
    assert sum(bool(operation.waits_at) for operation in operations) == 2  # for the edges, and the classes


def test_it_stays_on_its_gpu_and_equals_the_cpus(each_gpu):
    graph = GraphBuilder(*RULES, device=each_gpu, dtype=torch.float64)(symmetric_batch(1))
    reduced = graph.reduce_symmetry()
    assert {value.device for value in vars(reduced).values() if torch.is_tensor(value)} == {each_gpu}
    assert_identical(reduced, graph.to("cpu").reduce_symmetry())
    assert_same_physics(graph)


@pytest.mark.parametrize("pin", [False, True])
def test_a_loader_reduces_ahead(gpu, pin):
    structures = symmetric_batch(2)
    build = GraphBuilder(*RULES, symmetry=True, device="cpu" if pin else gpu)
    (reduced,) = Loader(structures, build, batch_size=len(structures))
    if pin:
        assert reduced.pin_memory().edge_multiplicity.is_pinned()
    assert_identical(reduced, build(structures))
