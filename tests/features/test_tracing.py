"""Whatever follows torch's operations sees those of the features, for any number of rows."""

import io

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from lazygraph import Graph, GraphBuilder, LineGraph, Radius
from lazygraph.features import (
    BesselBasis,
    CosineEnvelope,
    ElementTable,
    FourierBasis,
    GaussianBasis,
    LegendreBasis,
    PolynomialEnvelope,
    SphericalHarmonics,
    angles,
    coordination_numbers,
    unit_vectors,
)
from tests.features.test_native import KINDS, TOLERANCES, inputs_for
from tests.samples import mixed_batch

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.*is deprecated")

LEARNABLE = [
    *(GaussianBasis(0, 8, 5, learnable=True), BesselBasis(8, 4, learnable=True)),
    FourierBasis(3, sines=True, learnable=True),
]
OTHERS = [
    *(CosineEnvelope(np.float32(5)), PolynomialEnvelope(5, np.int64(6)), FourierBasis(3, sines=True)),
    *(FourierBasis(0), LegendreBasis(0), SphericalHarmonics(0)),
]
each_kind = pytest.mark.parametrize("basis", KINDS, ids=str)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)


def slope_of(function, values):
    values = values.clone().requires_grad_()
    return torch.autograd.grad((function(values).sin().sum() + values.sum()), values)[0]


@pytest.mark.parametrize("basis", [*KINDS, *LEARNABLE, *OTHERS], ids=str)
def test_script(basis):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(nn.Sequential(basis)), file)
    scripted, values = torch.jit.load(io.BytesIO(file.getvalue())), inputs_for(basis, 9, torch.float64)
    assert_close(scripted(values), basis(values))
    assert_close(slope_of(scripted, values), slope_of(basis, values))
    assert list(scripted.state_dict()) == [f"0.{name}" for name in basis.state_dict()]


TRACERS = {
    "jit": torch.jit.trace,
    "fx": lambda basis, values: make_fx(basis)(values),
    "pre_dispatch": lambda basis, values: make_fx(basis, pre_dispatch=True)(values),
    "compile": lambda basis, values: torch.compile(basis, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize(
    "tracer", ["jit", *(pytest.param(name, marks=pytest.mark.slow) for name in [*TRACERS][1:])]
)
@each_kind
def test_a_trace_follows_its_input(basis, tracer):
    first, second = inputs_for(basis, 18, torch.float64).chunk(2)
    traced = TRACERS[tracer](basis, first)
    assert_close(traced(second), basis(second))
    assert_close(slope_of(traced, second), slope_of(basis, second))


@each_kind
def test_tangents_and_torch_func(basis):
    values = inputs_for(basis, 6, torch.float64)
    tangent = values.cos()
    differences = (basis(values + 1e-6 * tangent) - basis(values - 1e-6 * tangent)) / 2e-6
    with torch.no_grad(), forward_ad.dual_level():
        dual = forward_ad.unpack_dual(basis(forward_ad.make_dual(values, tangent)))
    for slope in (dual.tangent, torch.func.jvp(basis, (values,), (tangent,))[1]):
        torch.testing.assert_close(slope, differences, rtol=0, atol=1e-7)
    assert_close(torch.func.vmap(basis)(values), basis(values))
    assert_close(torch.func.functionalize(basis)(values), basis(values))


@pytest.mark.slow
@each_kind
def test_tensors_without_values(basis):
    values = inputs_for(basis, 6)
    assert basis(values.to("meta")).shape == (6, basis.size)
    with FakeTensorMode() as mode:
        assert basis(mode.from_tensor(values)).shape == (6, basis.size)


def test_subclasses_keep_their_ways():
    class Doubled(BesselBasis):
        def _expand(self, values):
            return 2 * super()._expand(values)

    class Tagged(torch.Tensor):
        pass

    basis, values = BesselBasis(8, 4), torch.linspace(1, 5, 9, dtype=torch.float64)
    assert_close(Doubled(8, 4)(values), 2 * basis(values))
    assert type(basis(values.as_subclass(Tagged))) is Tagged


class EveryFeature(nn.Module):
    def __init__(self):
        super().__init__()
        self.bases, self.table = (
            nn.ModuleList([*KINDS, *LEARNABLE, *OTHERS]),
            ElementTable.one_hot(["C", "O"]),
        )

    def forward(self, numbers, edge_index, vectors, distances, cosines):
        graph = Graph(
            numbers=numbers,
            edge_index=edge_index,
            vectors=vectors,
            distances=distances,
            cosines=cosines,
            atom_properties={},
        )
        features = [*self.bases, self.table, angles, unit_vectors, coordination_numbers]
        return [feature(graph) for feature in features]


def fields_of(sizes):
    graph = GraphBuilder(Radius(3.0), LineGraph(), dtype=torch.float32, device="cpu")(mixed_batch(0, sizes))
    return graph.numbers, graph.edge_index, graph.vectors, graph.distances, graph.cosines


def export(model, fields, strict):
    atoms, edges, triplets = torch.export.dims("atoms", "edges", "triplets")
    shapes = {0: atoms}, {1: edges}, {0: edges}, {0: edges}, {0: triplets}
    return torch.export.export(model, fields, dynamic_shapes=shapes, strict=strict).module()


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="older releases cannot follow a Graph")
@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("is_used", [False, True], ids=["new", "used"])
@pytest.mark.parametrize("way", ["export", "strict", "make_fx"])
def test_no_feature_pins_a_size(way, is_used):
    model, small, large = EveryFeature(), fields_of((7,)), fields_of((9, 13))
    if is_used:
        model(*small)
    if way == "make_fx":
        program = make_fx(model, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*small)
    else:
        program = export(model, small, strict=way == "strict")
    large[0][::2] = 8
    torch.testing.assert_close(program(*large), model(*large), rtol=0, atol=TOLERANCES[torch.float32])
    unknown = large[0].index_fill(0, torch.tensor(1), 26), *large[1:]
    assert program(*unknown)[-4].isnan().any(1).nonzero().tolist() == [[1]]
