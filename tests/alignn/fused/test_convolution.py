"""The operator on tensors, in each back end, against its formula written out. It needs no ALIGNN or DGL."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.nn.functional import layer_norm, linear, silu

from bench.gpu_kernels import ARCHITECTURES, Usage
from lazygraph.alignn.fused import choice, chunked, products, rowwise
from lazygraph.alignn.fused.convolution import Weights, convolve
from lazygraph.alignn.fused.edges import Edges
from tests.native import ROOT

pytestmark = pytest.mark.filterwarnings("error:The fused convolution runs in torch")

CPU, EPS, NAMES = torch.device("cpu"), 1e-5, Weights._fields[:7]
# Of the largest value in a tensor. bfloat16 has 8 bits, and second derivatives round several times.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 6e-2}


def sample(width, num_nodes=6, num_edges=14, device=CPU, dtype=torch.float64):
    """Return edges in no order, which miss the last node, and x, y and the parameters."""
    torch.manual_seed(0)
    ends = torch.randint(num_nodes - 1, (2, num_edges)).to(device)
    tensors = [torch.randn(num_nodes, width), torch.randn(num_edges, width)]
    for name in NAMES:
        weight = 1 + torch.randn(width) / 4 if "bn" in name else torch.randn(width, width) / width**0.5
        tensors += [weight, torch.randn(width)]
    return Edges(*ends, num_nodes), [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def weights_of(parameters):
    return Weights(*zip(parameters[::2], parameters[1::2], strict=True), EPS, EPS)


def fused(edges, x, y, *parameters, **options):
    return convolve(edges, x, y, weights_of(parameters), **options)


def written_out(edges, x, y, *parameters, is_read=True):
    w, sources, targets = weights_of(parameters), edges.sources, edges.targets
    gated = linear(x, *w.src_gate)[sources] + linear(x, *w.dst_gate)[targets] + linear(y, *w.edge_gate)
    total = torch.zeros_like(x).index_add(0, targets, gated.sigmoid() * linear(x, *w.dst_update)[sources])
    mean = total / (torch.zeros_like(x).index_add(0, targets, gated.sigmoid()) + 1e-6)
    new_x = x + silu(layer_norm(linear(x, *w.src_update) + mean, x.shape[1:], *w.bn_nodes))
    return new_x, y + silu(layer_norm(gated, y.shape[1:], *w.bn_edges)) if is_read else None


def weighted_sum(tensors):
    def pattern(tensor):
        return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape).mul(7).remainder(5) - 1

    return sum((tensor * pattern(tensor)).sum() for tensor in tensors if tensor is not None)


def derivatives(function, edges, tensors, autocast=False, **options):
    """Return the outputs, all gradients, and the gradients of a loss on those of x and y."""
    with torch.autocast(tensors[0].device.type, torch.bfloat16, enabled=autocast):
        outputs = function(edges, *tensors, **options)
    energy = weighted_sum(output.sin() for output in outputs if output is not None)
    first = torch.autograd.grad(energy, tensors, create_graph=True, allow_unused=True)
    return [*outputs, *first, *torch.autograd.grad(weighted_sum(first[:2]), tensors, allow_unused=True)]


def assert_close(found, expected, tolerance):
    assert [tensor is None for tensor in found] == [tensor is None for tensor in expected]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            scale = max(1, float(theirs.detach().abs().max())) if theirs.numel() else 0
            torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * scale)


def compare(width, precision, device=CPU, is_read=True, **sizes):
    dtype = torch.promote_types(precision, torch.float32)
    edges, exact = sample(width, device=device, **sizes)
    tensors = sample(width, device=device, dtype=dtype, **sizes)[1]
    found = derivatives(fused, edges, tensors, precision != dtype, is_read=is_read)
    assert_close(found, derivatives(written_out, edges, exact, is_read=is_read), TOLERANCES[precision])
    assert all(torch.equal(tensor.double(), same) for tensor, same in zip(tensors, exact, strict=True))


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize("precision", TOLERANCES, ids=str)
@pytest.mark.parametrize("num_edges", [0, 100])
def test_chunked(num_edges, precision, is_read, small_chunks):
    compare(13, precision, is_read=is_read, num_nodes=50, num_edges=num_edges)


@pytest.mark.parametrize("onednn", [True, False])
def test_wide_enough_for_either_library(onednn, monkeypatch):
    if onednn and not products.has_onednn():
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(products, "has_onednn", lambda: onednn)
    monkeypatch.setattr(rowwise, "CPU_CHUNK", 128 * 128)
    compare(72, torch.float32, num_nodes=200, num_edges=330)


@pytest.mark.parametrize(
    ("width", "precision", "is_read", "num_edges"),
    [
        (13, torch.float32, True, 14),
        (13, torch.float32, True, 0),
        (1, torch.float32, True, 14),
        (256, torch.float32, False, 14),
        (300, torch.bfloat16, True, 14),
    ],
)
@pytest.mark.slow
def test_interpreted(width, precision, is_read, num_edges, interpreter, monkeypatch):
    from lazygraph.alignn.fused import kernels

    monkeypatch.setattr(kernels, "_BACKWARD_PROGRAMS", 4)  # so that a program has several nodes
    compare(width, precision, is_read=is_read, num_edges=num_edges)
    assert choice.choose_backend(CPU, width, torch.float32, precision) is kernels


@pytest.mark.parametrize("is_read", [True, False])
@pytest.mark.parametrize(
    ("width", "precision"), [(256, torch.float32), (256, torch.bfloat16), (90, torch.float32)], ids=str
)
def test_on_the_gpu_and_again_bit_for_bit(width, precision, is_read, gpu, monkeypatch):
    edges, tensors = sample(width, 9000, 60_000, gpu, torch.float32)
    run = partial(derivatives, fused, edges, tensors, precision != torch.float32, is_read=is_read)
    found = run()
    assert choice.choose_backend(gpu, width, torch.float32, precision) is not chunked
    assert_close(run(), found, 0)
    monkeypatch.setattr(choice, "runs_triton", lambda device: False)
    assert_close(found, run(), TOLERANCES[precision])


@pytest.mark.parametrize(
    ("width", "precision", "num_edges"),
    [(256, torch.float32, 14), (90, torch.float32, 14), (256, torch.float32, 0), (13, torch.float64, 14)],
    ids=str,
)
def test_small_graphs_on_cuda(width, precision, num_edges, gpu):
    """`make gpu-check` also runs these under compute-sanitizer."""
    compare(width, precision, gpu, num_edges=num_edges)


def check_in_place(device, width):
    edges, (x, y, *parameters) = sample(width, device=device, dtype=torch.float32)
    before, expected = y.detach().clone(), written_out(edges, x, y, *parameters)
    fused(edges, x, y, *parameters, is_spare=True)
    with torch.no_grad():
        fused(edges, x, y, *parameters)
        assert torch.equal(y, before)
        found = fused(edges, x, before, *parameters, is_spare=True)
    assert found[1].data_ptr() == before.data_ptr()
    assert_close(found, expected, TOLERANCES[torch.float32])


@pytest.mark.parametrize("width", [13, 16])
def test_only_spare_features_without_gradients_are_overwritten(width):
    check_in_place(CPU, width)


def test_in_place_on_the_gpu(gpu):
    check_in_place(gpu, 256)


def test_nothing_of_the_edges_is_kept_but_the_input():
    (edges, tensors), kept = sample(13), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.append(tensor) or tensor, lambda it: it
    ):
        fused(edges, *tensors)
    assert [id(tensor) for tensor in kept if len(tensor) == len(edges)] == [id(tensors[1])]


def test_forces_compute_no_gradient_of_a_weight(monkeypatch):
    (edges, tensors), calls = sample(13), []
    monkeypatch.setattr(
        "lazygraph.alignn.fused.convolution.add_outer", lambda total, *_: calls.append(1) or total
    )
    energy = weighted_sum(fused(edges, *tensors))
    torch.autograd.grad(energy, tensors[1], create_graph=True)
    assert not calls
    energy.backward()
    assert calls


@pytest.mark.parametrize("outputs", [slice(2), slice(1), slice(1, 2)], ids=["both", "nodes", "edges"])
@pytest.mark.parametrize(
    "inputs", [slice(None), slice(2), slice(1), slice(1, 2)], ids=["all", "xy", "x", "y"]
)
def test_three_orders_of_any_output_by_any_input(outputs, inputs, small_chunks):
    def three_orders(function):
        edges, tensors = sample(9, 40, 50)
        found = latest = function(edges, *tensors)[outputs]
        for _ in range(3):
            loss = weighted_sum(tensor.sin() for tensor in latest if tensor is not None)
            gradients = torch.autograd.grad(loss / 100, tensors, create_graph=True, allow_unused=True)
            found, latest = [*found, *gradients], gradients[inputs]
        return found

    assert_close(three_orders(fused), three_orders(written_out), TOLERANCES[torch.float64])


def test_strided_features():
    edges, (x, y, *parameters) = sample(13)
    tensors = [x.T.contiguous().T, y.T.contiguous().T, *parameters]
    assert_close(derivatives(fused, edges, tensors), derivatives(written_out, edges, tensors), 1e-10)


def test_features_of_another_graph_are_refused():
    edges, (x, y, *parameters) = sample(13)
    with pytest.raises(ValueError, match=r"\(13, 13\), but the graph has 6 nodes and 14 edges"):
        fused(edges, x, y[1:], *parameters)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "cause"), [("wrong", "differ from torch's"), ("absent", "Install triton")])
def test_failed_self_check_warns_once_and_falls_back(fault, cause, interpreter, monkeypatch):
    if fault == "wrong":
        monkeypatch.setattr("lazygraph.alignn.fused.kernels.forward", lambda gating, y, sums: None)
    else:
        monkeypatch.setitem(sys.modules, "lazygraph.alignn.fused.kernels", None)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match=cause):
        assert choice.choose_backend(CPU, 13, torch.float32, torch.float32) is chunked
    assert torch.equal(torch.get_rng_state(), state)
    compare(13, torch.float32)


@pytest.mark.slow
def test_kernels_compile_once_and_without_spills():
    pytest.importorskip("triton", minversion="3.6")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.alignn.fused.jit_trial"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert result.returncode == 0, result.stderr
    findings = json.loads(result.stdout)
    usages = [Usage(*usage) for usage in findings["usages"]]
    assert {usage[:2] for usage in usages} == {
        (name, number)
        for name in ("gate_forward", "gate_backward", "sum_by_target")
        for number in ARCHITECTURES
    }
    assert [usage for usage in usages if usage.spills or usage.stack] == []
    assert len(set(findings["compiled"])) == 1
