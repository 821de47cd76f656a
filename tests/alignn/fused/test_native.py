"""The gating in C++, at each SIMD level, against the formula written out in float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lazygraph import _cpu
from lazygraph.alignn.fused import native
from lazygraph.alignn.fused.edges import Edges
from lazygraph.alignn.fused.gating import Gating, Sums
from tests.alignn.fused.test_convolution import (
    TOLERANCES,
    assert_close,
    compare,
    derivatives,
    fused,
    sample,
    written_out,
)

TOLERANCE = TOLERANCES[torch.float32]


@pytest.fixture(params=_cpu.simd_levels())
def calls(request, monkeypatch):
    """The names of the functions in C++ that have run."""
    monkeypatch.setenv("LAZYGRAPH_SIMD", request.param)
    names = set()

    def noting(name, function):
        return lambda *arguments: names.add(name) or function(*arguments)

    for name in ("gate_forward", "gate_backward"):
        monkeypatch.setattr(_cpu, name, noting(name, getattr(_cpu, name)))
    return names


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize("width", [8, 72, 256])
def test_values_and_two_derivatives(width, is_read, calls, small_chunks):
    compare(width, torch.float32, is_read=is_read, num_nodes=30, num_edges=100)
    assert calls == {"gate_forward", "gate_backward"}


def test_no_edges(calls):
    compare(16, torch.float32, num_edges=0)


@pytest.mark.parametrize(
    ("width", "precision"), [(12, torch.float32), (16, torch.float64), (16, torch.bfloat16)]
)
def test_other_widths_and_types_are_left_to_torch(width, precision, calls):
    compare(width, precision)
    assert not calls


def gates_of(values):
    """Each edge has a node of its own, so the sums are the sigmoids themselves."""
    product = values.reshape(-1, 8).clone()
    ends, zeros = torch.arange(len(product)), torch.zeros(3, *product.shape)
    sums = Sums(*torch.zeros(2, *product.shape, dtype=native.SUMS), None)
    gating = Gating(Edges(ends, ends, len(ends)), product, zeros, torch.ones(8), torch.zeros(8), 1e-5)
    native.forward(gating, product, sums)
    return sums.gates.ravel().float()


def test_the_sigmoid_is_off_by_no_more_than_rounding_its_argument(calls):
    values = torch.linspace(-60, 60, 400_000)
    errors = (gates_of(values) / values.double().sigmoid() - 1).abs()
    assert (errors <= torch.finfo().eps * (3 + values.abs() / 2)).all()
    assert calls


def test_the_sigmoid_saturates_and_keeps_nan(calls):
    values = torch.tensor([-torch.inf, -1e30, -200, 0, 200, 1e30, torch.inf, torch.nan])
    torch.testing.assert_close(gates_of(values), values.sigmoid(), rtol=0, atol=1e-25, equal_nan=True)
    assert calls


def test_the_order_of_the_edges_changes_no_bit(calls):
    edges, (x, y, *parameters) = sample(16, num_edges=96, dtype=torch.float32)
    # Round numbers, so that the products are exact wherever a row lies.
    y, parameters[6] = y.round(), (4 * parameters[6]).round() / 4
    backwards = Edges(edges.sources.flip(0), edges.targets.flip(0), edges.num_nodes)
    assert torch.equal(fused(edges, x, y, *parameters)[0], fused(backwards, x, y.flip(0), *parameters)[0])


def test_features_far_from_zero_keep_their_variance(calls):
    edges, (x, y, *parameters) = sample(64, dtype=torch.float32)
    parameters[7] = parameters[7] + 100  # the bias of edge_gate
    exact = (tensor.double() for tensor in (x, y, *parameters))
    assert_close(fused(edges, x, y, *parameters), written_out(edges, *exact), TOLERANCE)


def test_nan_reaches_what_it_would_in_torch(calls):
    edges, (x, y, *parameters) = sample(16, dtype=torch.float32)
    y = y.index_fill(0, torch.tensor(3), torch.nan)
    found, expected = (function(edges, x, y, *parameters) for function in (fused, written_out))
    assert 0 < found[0].isnan().sum() < x.numel()
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("end", ["sources", "targets"])
@pytest.mark.parametrize("node", [-1, 6])
def test_an_edge_to_no_node_is_refused(end, node, calls):
    edges, tensors = sample(16, dtype=torch.float32)
    getattr(edges, end)[-1] = node
    with pytest.raises(IndexError, match=f"node {node}, but the graph has 6 nodes"):
        fused(edges, *tensors)


@pytest.mark.parametrize("end", [0, 1])
@pytest.mark.parametrize(
    "change", [lambda it: it[1:], lambda it: it.repeat(2), lambda it: it[:, None], lambda it: it.to("meta")]
)
def test_ends_that_do_not_pair_up_are_refused(end, change):
    edges, tensors = sample(16, dtype=torch.float32)
    ends = [edges.sources, edges.targets]
    ends[end] = change(ends[end])
    with pytest.raises(ValueError, match="graph"):
        fused(Edges(*ends, edges.num_nodes), *tensors)


@pytest.mark.parametrize("place", [10, 11], ids=["gain", "shift"])
@pytest.mark.parametrize("other", [torch.ones(8), torch.ones(32), torch.ones(16, device="meta")])
def test_a_norm_that_does_not_fit_is_refused(place, other):
    edges, tensors = sample(16, dtype=torch.float32)
    tensors[place] = other
    with pytest.raises(ValueError, match="bn_edges"):
        fused(edges, *tensors)


def test_strided_features_and_slopes(calls):
    edges, (x, y, *parameters) = sample(16, dtype=torch.float32)
    tensors = [x.T.contiguous().T, y.T.contiguous().T, *parameters]
    found, expected = (
        torch.autograd.grad(sum(map(torch.sum, function(edges, *tensors))), tensors)
        for function in (fused, written_out)
    )
    assert_close(found, expected, TOLERANCE)


@pytest.mark.parametrize("flat", [0, 1], ids=["nodes", "edges"])
def test_slopes_that_are_zeros_without_memory(flat, calls, small_chunks):
    def gradients(function):
        edges, tensors = sample(16, 200, 400, dtype=torch.float32)
        outputs = function(edges, *tensors)
        return torch.autograd.grad(outputs[flat].sgn().sum() + outputs[1 - flat].sum(), tensors[:2])

    assert_close(gradients(fused), gradients(written_out), TOLERANCE)


def test_what_watches_torch_sees_all_operations(calls):
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*arguments, **(options or {}))

    edges, tensors = sample(16, dtype=torch.float32)
    with Watching():
        found = derivatives(fused, edges, tensors)
    assert_close(found, derivatives(written_out, edges, tensors), TOLERANCE)
    assert not calls
    assert {"sigmoid_", "sigmoid_backward"} <= seen
