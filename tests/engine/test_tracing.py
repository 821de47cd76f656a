"""`padded` under `torch.compile`, where its search is one operator."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from lazygraph import GraphBuilder, GraphTooLargeError, Radius
from tests.emulation import is_stand_in
from tests.engine.checks import assert_identical
from tests.engine.test_padded import FEATURES, RULES, energies, labelled, room

pytestmark = pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.compiler.reset()
    return request.getfixturevalue("gpu") if request.param == "cuda" else "cpu"


def test_a_step_compiles_whole_and_once(device):
    batch, build = labelled().to(device), GraphBuilder(*RULES["nearest"], **FEATURES, device=device)
    capacity, counter = room(build(batch), 30, 300), CompileCounterWithBackend("aot_eager")

    def step(structures, positions, cell):
        graph = build.padded(structures.replace(positions=positions, cell=cell), **capacity)
        return graph, energies(graph.with_geometry())

    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for scale in (1.0, 1.1, 0.9):
        inputs = (
            batch.replace(ids=[scale] * len(batch), tags={"split": [scale] * len(batch)}),
            batch.positions * scale,
            batch.cell,
        )
        (graph, values), (expected, expected_values) = compiled(*inputs), step(*inputs)
        graph.check()
        assert_identical(graph, expected)
        assert (graph.ids, graph.tags) == (expected.ids, expected.tags)
        torch.testing.assert_close(values, expected_values)
        for kind in ("properties", "atom_properties", *FEATURES):
            torch.testing.assert_close(getattr(graph, kind), getattr(expected, kind))
    assert counter.frame_count == 1
    assert "lazygraph.padded" in counter.graphs[0].code


def test_other_builders_sizes_and_capacities_compile_again(device):
    compiled = torch.compile(
        lambda build, batch, capacity: build.padded(batch, **capacity), fullgraph=True, backend="aot_eager"
    )
    for spare, rules in enumerate([*RULES.values(), (Radius(2.0),)], 1):
        batch, build = labelled((3, spare, 2)).to(device), GraphBuilder(*rules, device=device)
        capacity = room(build(batch), spare, spare)
        assert_identical(compiled(build, batch, capacity), build.padded(batch, **capacity))


def test_a_misfit_is_nan_and_checked_outside(device):
    build = GraphBuilder(Radius(3.0), device=device)
    graph = torch.compile(build.padded, fullgraph=True, backend="aot_eager")(labelled(), max_edges=4)
    assert graph.distances.isnan().all()
    with pytest.raises(GraphTooLargeError, match=f"max_edges={len(build(labelled()).distances) + 1},"):
        graph.check()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_forces_pass_through_the_compiled_build(device, compiler):
    if compiler == "inductor" and device != "cpu" and is_stand_in():
        pytest.skip("Inductor compiles for a real GPU")
    batch, build = labelled().to(device), GraphBuilder(*RULES["nearest"], dtype=torch.float64, device=device)
    capacity, positions = room(build(batch), 3, 3), batch.positions.clone().requires_grad_()

    def energy(make):
        return energies(make(batch.replace(positions=positions)))[: len(batch)].sum()

    compiled = torch.compile(energy, fullgraph=True, backend=compiler)
    found = compiled(lambda moved: build.padded(moved, **capacity))
    torch.testing.assert_close(*(torch.autograd.grad(each, positions) for each in (found, energy(build))))


@pytest.mark.parametrize("rules", RULES)
def test_the_operator_is_what_it_declares(device, rules):
    batch, build = labelled().to(device), GraphBuilder(*RULES[rules], device=device, index_dtype=torch.int32)
    job = build._job()
    geometry = [batch.numbers, batch.positions, batch.cell, batch.pbc, batch.ptr]
    arguments = geometry, job.rule.text, *job[1:6], 500, 5000 * job.rule.has_line_graph
    results = torch.library.opcheck(torch.ops.lazygraph.padded.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_an_ordinary_job_is_placed_as_usual_under_the_compiler(device):
    build = GraphBuilder(Radius(3.0), device=torch.device(device).type)
    assert torch.compile(build._job, backend="eager")() == build._job()
