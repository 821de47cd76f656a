"""The layers in each back end, against their formulas written out in float64. It needs no ALIGNN or DGL."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import layer_norm, linear, silu

from lazygraph.alignn.conv import Dense, EdgeGatedConv, Edges, Embedding, backend_name, backends, operators
from tests.engine.kernel_usage import ARCHITECTURES, Usage
from tests.native import ROOT

pytestmark = pytest.mark.filterwarnings("error:The fused convolution runs in torch")

CPU = torch.device("cpu")
# Of the largest value in a tensor. bfloat16 has 8 bits, and second derivatives round several times.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 6e-2}
# ALIGNN's layer, and one with a weight for each edge and another constant.
both_formulas = pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])


def randomized(layer, device, dtype):
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            noise = torch.randn_like(parameter)
            is_gain = name.endswith("weight") and parameter.ndim == 1
            parameter.copy_(1 + noise / 4 if is_gain else noise / parameter[0].numel() ** 0.5)
    return layer.to(device, dtype)


class Sample:
    """A convolution and its inputs. The edges are in no order and miss the last node. One weight is zero."""

    def __init__(
        self, width, num_nodes=6, num_edges=14, device=CPU, dtype=torch.float64, weighted=False, **options
    ):
        torch.manual_seed(0)
        self.sources, self.targets = torch.randint(num_nodes - 1, (2, num_edges)).to(device)
        features = torch.randn(num_nodes, width), torch.randn(num_edges, width), 3 * torch.rand(num_edges)
        features[2][:1] = 0
        self.x, self.y, weights = (tensor.to(device, dtype).requires_grad_() for tensor in features)
        self.weights, self.constant = (weights, 4.0) if weighted else (None, 1e-6)
        self.layer = randomized(EdgeGatedConv(width, constant=self.constant, **options), device, dtype)

    @property
    def features(self):
        return [tensor for tensor in (self.x, self.y, self.weights) if tensor is not None]

    @property
    def inputs(self):
        return [*self.features, *self.layer.parameters()]

    def run(self, **options):
        return self.layer(
            Edges(self.sources, self.targets, len(self.x), self.weights), self.x, self.y, **options
        )

    def written_out(self, update_edges=True):
        layer, x, y, sources, targets = self.layer, self.x, self.y, self.sources, self.targets
        m = layer.src_gate(x)[sources] + layer.dst_gate(x)[targets] + layer.edge_gate(y)
        gates = m.sigmoid() if self.weights is None else self.weights[:, None] * m.sigmoid()
        total = torch.zeros_like(x).index_add(0, targets, gates * layer.dst_update(x)[sources])
        mean = total / (torch.zeros_like(x).index_add(0, targets, gates) + self.constant)
        new_x = x + silu(layer.bn_nodes(layer.src_update(x) + mean))
        return new_x, y + silu(layer.bn_edges(m)) if update_edges else None


class DenseSample:
    def __init__(self, width, num_rows=14, device=CPU, dtype=torch.float64):
        torch.manual_seed(0)
        self.features = [torch.randn(num_rows, 7).to(device, dtype).requires_grad_()]
        self.layer = randomized(Dense(7, width), device, dtype)
        self.inputs = [*self.features, *self.layer.parameters()]

    def run(self):
        return [self.layer(*self.features)]

    def written_out(self):
        rows, matrix, bias, gain, shift = self.inputs
        return [silu(layer_norm(linear(rows, matrix, bias), gain.shape, gain, shift))]


def weighted_sum(tensors):
    def pattern(tensor):
        return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape).mul(7).remainder(5) - 1

    return sum((tensor * pattern(tensor)).sum() for tensor in tensors if tensor is not None)


def derivatives(sample, method="run", autocast=False, **options):
    """Return the outputs, all gradients, and the gradients of a loss on those of the features."""
    with torch.autocast(sample.inputs[0].device.type, torch.bfloat16, enabled=autocast):
        outputs = getattr(sample, method)(**options)
    energy = weighted_sum(output.sin() for output in outputs if output is not None)
    first = torch.autograd.grad(energy, sample.inputs, create_graph=True, allow_unused=True)
    forces = weighted_sum(first[: len(sample.features)])
    return [*outputs, *first, *torch.autograd.grad(forces, sample.inputs, allow_unused=True)]


def assert_close(found, expected, tolerance):
    assert [tensor is None for tensor in found] == [tensor is None for tensor in expected]
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is not None:
            scale = max(1, float(theirs.detach().abs().max())) if theirs.numel() else 0
            torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * scale)


def compare(width, precision, kind=Sample, update_edges=True, **settings):
    dtype = torch.promote_types(precision, torch.float32)
    sample, exact = kind(width, dtype=dtype, **settings), kind(width, **settings)
    options = {} if update_edges else {"update_edges": False}
    found = derivatives(sample, autocast=precision != dtype, **options)
    assert_close(found, derivatives(exact, "written_out", **options), TOLERANCES[precision])
    assert_close(sample.inputs, exact.inputs, 0)


@both_formulas
@pytest.mark.parametrize("update_edges", [True, False])
@pytest.mark.parametrize("precision", TOLERANCES, ids=str)
@pytest.mark.parametrize("num_edges", [0, 100])
def test_in_torch(num_edges, precision, update_edges, weighted, small_chunks):
    compare(13, precision, update_edges=update_edges, num_nodes=50, num_edges=num_edges, weighted=weighted)


@pytest.mark.parametrize("precision", TOLERANCES, ids=str)
@pytest.mark.parametrize("num_rows", [0, 100])
def test_dense_in_torch(num_rows, precision, small_chunks):
    compare(13, precision, DenseSample, num_rows=num_rows)


@both_formulas
@pytest.mark.parametrize("update_edges", [True, False])
@pytest.mark.parametrize("options", [{"fused": False}, {"norm": nn.BatchNorm1d}], ids=["plain", "batch norm"])
def test_unfused(options, update_edges, weighted, monkeypatch):
    monkeypatch.setattr("lazygraph.alignn.conv.layers.ConvOperator", None)
    compare(13, torch.float64, update_edges=update_edges, weighted=weighted, **options)


@pytest.mark.parametrize("width", [13, 16])
def test_an_edge_of_weight_two_counts_as_two_edges(width):
    once, twice = (Sample(width, dtype=torch.float32, weighted=True) for _ in range(2))
    counts = torch.arange(14) % 3
    once.weights, twice.weights = counts, None
    twice.sources, twice.targets, twice.y = (
        tensor.repeat_interleave(counts, 0) for tensor in (twice.sources, twice.targets, twice.y)
    )
    torch.testing.assert_close(once.run()[0], twice.run()[0])


@pytest.mark.parametrize("onednn", [True, False])
def test_wide_enough_for_either_library(onednn, monkeypatch):
    if onednn and not (
        torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    ):
        pytest.skip("needs oneDNN")
    monkeypatch.setattr(operators, "has_onednn", lambda: onednn)
    monkeypatch.setattr(operators, "CPU_CHUNK", 128 * 128)
    compare(72, torch.float32, num_nodes=200, num_edges=330)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "precision", "settings"),
    [
        (13, torch.float32, {}),
        (13, torch.float32, {"weighted": True}),
        (13, torch.float32, {"weighted": True, "num_edges": 0}),
        (1, torch.float32, {}),
        (256, torch.float32, {"weighted": True, "update_edges": False}),
        (300, torch.bfloat16, {"weighted": True}),
        (13, torch.float32, {"kind": DenseSample}),
        (64, torch.bfloat16, {"kind": DenseSample}),
    ],
    ids=str,
)
def test_in_tritons_interpreter(width, precision, settings, interpreter, monkeypatch):
    from lazygraph.alignn.conv import triton_backend

    launches, launch = [], triton_backend._launch
    monkeypatch.setattr(triton_backend, "_launch", lambda *it: launches.append(it) or launch(*it))
    monkeypatch.setattr(triton_backend, "_BACKWARD_PROGRAMS", 4)  # so that a program has several nodes
    compare(width, precision, **settings)
    assert bool(launches) == ("num_edges" not in settings)


@both_formulas
@pytest.mark.parametrize("update_edges", [True, False])
@pytest.mark.parametrize(
    ("width", "precision"), [(256, torch.float32), (256, torch.bfloat16), (90, torch.float32)], ids=str
)
@pytest.mark.hardware
def test_on_the_gpu_and_again_bit_for_bit(width, precision, update_edges, weighted, gpu, monkeypatch):
    sample = Sample(width, 9000, 60_000, gpu, torch.float32, weighted)
    run = partial(derivatives, sample, autocast=precision != torch.float32, update_edges=update_edges)
    found = run()
    assert backend_name(gpu, width) == "Triton"
    assert_close(run(), found, 0)
    monkeypatch.setattr(backends, "runs_triton", lambda device: False)
    assert_close(found, run(), TOLERANCES[precision])


@pytest.mark.parametrize(
    ("width", "precision", "settings"),
    [
        (256, torch.float32, {}),
        (90, torch.float32, {"weighted": True}),
        (256, torch.float32, {"num_edges": 0}),
        (13, torch.float64, {}),
        (90, torch.float32, {"kind": DenseSample}),
    ],
    ids=str,
)
def test_small_graphs_on_cuda(width, precision, settings, gpu):
    """`make gpu-check` also runs these under compute-sanitizer."""
    compare(width, precision, device=gpu, **settings)


def check_overwriting(device, width):
    sample = Sample(width, device=device, dtype=torch.float32)
    before, expected = sample.y.detach().clone(), sample.written_out()
    gradients = torch.autograd.grad(weighted_sum(expected), sample.inputs)
    with torch.no_grad():
        sample.run()
    loss = weighted_sum(sample.run(overwrite=True))
    torch.autograd.grad(loss, sample.inputs, retain_graph=True)
    assert torch.equal(sample.y, before)
    assert_close(torch.autograd.grad(loss, sample.inputs), gradients, TOLERANCES[torch.float32])
    sample.x, sample.y = sample.x.detach().clone(), before
    with torch.no_grad():
        found = sample.run(overwrite=True)
    assert [it.data_ptr() for it in found] == [sample.x.data_ptr(), before.data_ptr()]
    assert_close(found, expected, TOLERANCES[torch.float32])


@pytest.mark.parametrize("width", [13, 16])
def test_features_are_overwritten_only_if_allowed_and_in_their_last_use(width):
    check_overwriting(CPU, width)


def test_overwriting_on_the_gpu(gpu):
    check_overwriting(gpu, 256)


@pytest.mark.parametrize("kind", [Sample, DenseSample])
def test_nothing_of_the_edges_is_kept_but_the_input(kind):
    sample, kept = kind(13), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it) or it, lambda it: it):
        sample.run()
    assert [id(tensor) for tensor in kept if len(tensor) == 14] == [id(sample.features[-1])]


@pytest.mark.parametrize("kind", [Sample, DenseSample])
def test_forces_compute_no_gradient_of_a_matrix(kind, monkeypatch):
    sample, calls = kind(13), []
    add_outer = operators.add_outer
    monkeypatch.setattr(operators, "add_outer", lambda *it: calls.append(1) or add_outer(*it))
    energy = weighted_sum(sample.run())
    torch.autograd.grad(energy, sample.features, create_graph=True)
    assert not calls
    energy.backward()
    assert calls


def test_no_two_gradients_share_memory():
    """Clipping scales each in place."""
    sample = Sample(16, dtype=torch.float32)
    weighted_sum(sample.run()).backward()
    for place, tensor in enumerate(sample.inputs):
        tensor.grad.fill_(place)
    assert all((tensor.grad == place).all() for place, tensor in enumerate(sample.inputs))


@pytest.mark.parametrize("create_graph", [True, False], ids=["three orders", "two orders"])
@pytest.mark.parametrize("outputs", [slice(2), slice(1), slice(1, 2)], ids=["both", "nodes", "edges"])
@pytest.mark.parametrize(
    "inputs", [slice(None), slice(3), slice(1), slice(1, 2), slice(2, 3)], ids=["all", "xyw", "x", "y", "w"]
)
def test_derivatives_of_any_output_by_any_input(outputs, inputs, create_graph, small_chunks):
    def orders(method):
        sample = Sample(9, 40, 50, weighted=True)
        found = latest = getattr(sample, method)()[outputs]
        for goes_on in (True, True, False) if create_graph else (True, False):
            loss = weighted_sum(tensor.sin() for tensor in latest if tensor is not None) / 100
            if not torch.is_tensor(loss):  # The edges' new features do not depend on the weights.
                break
            gradients = torch.autograd.grad(loss, sample.inputs, create_graph=goes_on, allow_unused=True)
            found, latest = [*found, *gradients], gradients[inputs]
        return found

    found, expected = orders("run"), orders("written_out")
    if inputs == slice(2, 3):  # The weights' gradient does not depend on the edges' norm, which gets zeros.
        expected = [0 * a if b is None and a is not None else b for a, b in zip(found, expected, strict=True)]
    assert_close(found, expected, TOLERANCES[torch.float64])


@pytest.mark.parametrize(("width", "dtype"), [(13, torch.float64), (16, torch.float32)])
def test_strided_features(width, dtype):
    sample = Sample(width, dtype=dtype, weighted=True)
    sample.x, sample.y = sample.x.T.contiguous().T, sample.y.T.contiguous().T
    sample.weights = sample.weights.repeat_interleave(2)[::2]
    assert_close(derivatives(sample), derivatives(sample, "written_out"), TOLERANCES[dtype])


def test_a_hook_on_a_part_runs():
    sample = Sample(16)
    sample.layer.edge_gate.register_forward_hook(lambda _, inputs, output: 2 * output)
    with pytest.warns(UserWarning, match="runs in plain torch, as its edge_gate has a hook"):
        assert_close(sample.run(), sample.written_out(), TOLERANCES[torch.float64])


def test_features_of_another_graph_are_refused():
    sample = Sample(13)
    sample.y = sample.y[1:]
    with pytest.raises(ValueError, match=r"\(13, 13\), but the graph has 6 nodes and 14 edges"):
        sample.run()


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_the_embedding_of_repeated_values(norm):
    values, results = torch.linspace(-1, 1, 5).repeat_interleave(torch.arange(1, 6) ** 2), []
    for fused in True, False:
        torch.manual_seed(0)
        embedding = Embedding(-1, 1, 10, 8, 16, norm=norm, fused=fused)
        rows = embedding(values)
        results.append([rows, *torch.autograd.grad(weighted_sum([rows]), list(embedding.parameters()))])
    assert_close(*results, TOLERANCES[torch.float32])


def test_the_back_ends_have_names():
    assert [backend_name(CPU, 16), backend_name(CPU, 12), backend_name(CPU, 16, torch.float64)] == [
        "C++",
        "torch",
        "torch",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", ["gate_forward", "gate_backward", "update_forward", "update_backward", None]
)
def test_failed_self_check_warns_once_and_falls_back(fault, interpreter, monkeypatch):
    if fault:
        from lazygraph.alignn.conv import triton_backend

        def off_by_a_little(first, *others, right=getattr(triton_backend.TRITON, fault)):  # noqa: B008
            right(first._replace(norm=first.norm._replace(eps=1.05 * first.norm.eps)), *others)

        monkeypatch.setattr(triton_backend.TRITON, fault, off_by_a_little)
    else:
        monkeypatch.setitem(sys.modules, "lazygraph.alignn.conv.triton_backend", None)
    state = torch.get_rng_state()
    with pytest.warns(UserWarning, match="differ from torch's" if fault else "install triton"):
        assert backend_name(CPU, 13) == "torch"
    assert torch.equal(torch.get_rng_state(), state)
    compare(13, torch.float32)


@pytest.mark.slow
def test_kernels_compile_once_and_without_spills():
    pytest.importorskip("triton", minversion="3.6")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.alignn.conv.jit_trial"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert result.returncode == 0, result.stderr
    findings = json.loads(result.stdout)
    usages = [Usage(*usage) for usage in findings["usages"]]
    names = "gate_forward_kernel", "gate_backward_kernel", "sum_by_target", "update_kernel"
    assert {usage[:2] for usage in usages} == {(name, number) for name in names for number in ARCHITECTURES}
    assert [usage for usage in usages if usage.spills or usage.stack] == []
    assert len(set(findings["compiled"])) == 1
