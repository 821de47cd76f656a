"""The back end in C++, at each SIMD level, against the formulas written out in float64."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lazygraph import _cpu
from lazygraph.alignn.conv import Edges, backends
from lazygraph.alignn.conv.gating import Gating, Norm
from tests.alignn.conv.test_convolution import (
    TOLERANCES,
    DenseSample,
    Sample,
    assert_close,
    both_formulas,
    compare,
    derivatives,
)

TOLERANCE = TOLERANCES[torch.float32]
FUNCTIONS = {"gate_forward", "gate_backward", "update_forward", "update_backward"}


@pytest.fixture(params=_cpu.simd_levels())
def calls(request, monkeypatch):
    """The names of the functions in C++ that have run."""
    monkeypatch.setenv("LAZYGRAPH_SIMD", request.param)
    names = set()

    def noting(name, function):
        return lambda *arguments: names.add(name) or function(*arguments)

    for name in FUNCTIONS:
        monkeypatch.setattr(backends.CPP, name, noting(name, getattr(backends.CPP, name)))
    return names


def small(width=16, *sizes, **options):
    return Sample(width, *sizes, dtype=torch.float32, **options)


@both_formulas
@pytest.mark.parametrize("update_edges", [True, False])
@pytest.mark.parametrize("width", [8, 72, 256])
def test_values_and_two_derivatives(width, update_edges, weighted, calls, small_chunks):
    compare(width, torch.float32, update_edges=update_edges, num_nodes=30, num_edges=100, weighted=weighted)
    assert calls == FUNCTIONS


@pytest.mark.parametrize("width", [8, 256])
def test_dense(width, calls, small_chunks):
    compare(width, torch.float32, DenseSample, num_rows=100)
    assert calls == {"update_forward", "update_backward"}


def test_any_thread_count_gives_the_same_bits(calls, monkeypatch):
    """Torch itself stays on its threads, because its products may round differently on others."""
    settings, results = {"num_nodes": 500, "num_edges": 5000, "weighted": True}, []
    for threads in 1, 2, 7:
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(derivatives(small(64, **settings)))
        assert_close(results[-1], results[0], 0)
    assert_close(results[-1], derivatives(Sample(64, **settings), "written_out"), TOLERANCE)


def test_the_pool_is_given_torchs_number_of_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    assert backends._on_threads(lambda simd, threads: threads)() == 7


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
    product = values.reshape(-1, 8)
    ends, norm = torch.arange(len(product)), Norm(torch.ones(8), torch.zeros(8), 1e-5)
    sums = torch.zeros(len(ends), 16)
    gating = Gating(Edges(ends, ends, len(ends)), norm, product, torch.zeros(len(ends), 32))
    backends.CPP.gate_forward(gating, product, None, sums)
    return sums[:, 8:].ravel().float()


def test_the_sigmoid_is_off_by_no_more_than_rounding_its_argument(calls):
    values = torch.linspace(-60, 60, 400_000)
    errors = (gates_of(values) / values.double().sigmoid() - 1).abs()
    assert (errors <= torch.finfo().eps * (3 + values.abs() / 2)).all()
    assert calls


def test_the_sigmoid_saturates_and_keeps_nan(calls):
    values = torch.tensor([-torch.inf, -1e30, -200, 0, 200, 1e30, torch.inf, torch.nan])
    torch.testing.assert_close(gates_of(values), values.sigmoid(), rtol=0, atol=1e-25, equal_nan=True)
    assert calls


def test_features_far_from_zero_keep_their_variance(calls):
    sample, exact = small(64), Sample(64)
    for each in sample, exact:
        each.layer.edge_gate.bias.data += 100
    assert_close(sample.run(), exact.written_out(), TOLERANCE)


def test_nan_reaches_what_it_would_in_torch(calls):
    sample = small()
    sample.y = sample.y.index_fill(0, torch.tensor(3), torch.nan)
    found = sample.run()
    assert 0 < found[0].isnan().sum() < sample.x.numel()
    torch.testing.assert_close(found, sample.written_out(), equal_nan=True)


@pytest.mark.parametrize("end", ["sources", "targets"])
@pytest.mark.parametrize("node", [-1, 6])
def test_an_edge_to_no_node_is_refused(end, node, calls):
    sample = small()
    getattr(sample, end)[-1] = node
    with pytest.raises(IndexError, match=f"node {node}, but the graph has 6 nodes"):
        sample.run()


@pytest.mark.parametrize("name", ["sources", "targets", "weights"])
@pytest.mark.parametrize(
    "change", [lambda it: it[1:], lambda it: it.repeat(2), lambda it: it[:, None], lambda it: it.to("meta")]
)
def test_ends_and_weights_that_do_not_pair_up_are_refused(name, change):
    sample = small(weighted=True)
    setattr(sample, name, change(getattr(sample, name)))
    with pytest.raises(ValueError, match="graph"):
        sample.run()


@pytest.mark.parametrize("part", ["bn_edges", "bn_nodes", "src_gate"])
@pytest.mark.parametrize("other", [torch.ones(8), torch.ones(32), torch.ones(16, dtype=torch.float64)])
def test_a_parameter_that_does_not_fit_never_reaches_a_kernel(part, other, calls):
    sample = small()
    getattr(sample.layer, part).weight = nn.Parameter(other)
    with pytest.raises(RuntimeError):
        sample.run()
    assert not calls


def test_gradients_that_are_strided(calls):
    sample = small()
    found, expected = (
        torch.autograd.grad(sum(map(torch.sum, outputs)), sample.inputs)
        for outputs in (sample.run(), sample.written_out())
    )
    assert_close(found, expected, TOLERANCE)


@pytest.mark.parametrize("flat", [0, 1], ids=["nodes", "edges"])
def test_gradients_that_are_zeros_without_memory(flat, calls, small_chunks):
    sample = small(16, 200, 400)
    found, expected = (
        torch.autograd.grad(outputs[flat].sgn().sum() + outputs[1 - flat].sum(), sample.features)
        for outputs in (sample.run(), sample.written_out())
    )
    assert_close(found, expected, TOLERANCE)


def test_what_watches_torch_sees_all_operations(calls):
    seen = set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*arguments, **(options or {}))

    with Watching():
        found = derivatives(small())
    assert_close(found, derivatives(small(), "written_out"), TOLERANCE)
    assert not calls
    assert {"sigmoid_", "sigmoid_backward"} <= seen
