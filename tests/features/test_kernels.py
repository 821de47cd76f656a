"""The fused kernels give torch's values."""

import pytest
import torch

from lazygraph import GraphBuilder, LineGraph, Radius
from lazygraph.features import (
    BesselBasis,
    FourierBasis,
    GaussianBasis,
    LegendreBasis,
    SphericalHarmonics,
    expansion,
)
from tests.samples import mixed_batch, single

pytest.importorskip("triton")

BASES = [
    *(GaussianBasis(0, 3, 80), GaussianBasis(-1, 1, 1, width=0.7, field="cosines"), BesselBasis(3.0, 9)),
    *(LegendreBasis(0), LegendreBasis(6), FourierBasis(8), SphericalHarmonics(0), SphericalHarmonics(4)),
]
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 2e-2}


@pytest.fixture
def launches(monkeypatch):
    from lazygraph.features import kernels

    seen, launch = [], kernels.launch
    monkeypatch.setattr(kernels, "launch", lambda *arguments: seen.append(arguments) or launch(*arguments))
    return seen


@pytest.fixture
def interpreter(request, monkeypatch):
    if request.config.getoption("--gpu"):
        pytest.skip("Triton does not interpret in a run on the GPU")
    monkeypatch.setattr(expansion, "runs_triton", lambda device: True)


def compare(basis, structures, device, dtype, launches):
    graph = GraphBuilder(Radius(3.0), LineGraph(), device=device, dtype=dtype)(structures)
    values = getattr(graph, basis.field).cpu()
    expected = basis(values.clone().requires_grad_()).detach()  # which takes torch's path
    torch.testing.assert_close(basis(graph).cpu(), expected, rtol=0, atol=TOLERANCES[dtype])
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("basis", BASES, ids=str)
def test_interpreted(basis, dtype, interpreter, launches):
    compare(basis, mixed_batch(2, sizes=(3, 2)), "cpu", dtype, launches)


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("basis", BASES, ids=str)
def test_on_the_gpu(basis, dtype, gpu, launches):
    compare(basis, mixed_batch(2), gpu, dtype, launches)


def test_no_edges(interpreter, launches):
    compare(BASES[0], single([[0, 0, 0]]), "cpu", torch.float32, launches)


def test_derivatives_bypass_the_kernels(interpreter, launches):
    batch, basis = mixed_batch(2, sizes=(2,)), BesselBasis(3.0, 4)
    build = GraphBuilder(Radius(3.0), edge_features={"rbf": basis})
    tracked = build(batch.replace(positions=batch.positions.clone().requires_grad_()))
    assert tracked.edge_features["rbf"].requires_grad
    graph = GraphBuilder(Radius(3.0))(batch)
    _, slope = torch.func.jvp(
        lambda strain: basis(graph.with_geometry(strain=strain)), (torch.zeros(3, 3),), (torch.eye(3),)
    )
    assert slope.any()
    assert not launches
