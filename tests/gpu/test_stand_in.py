"""The stand-in catches what a GPU would: a tensor of the host, the wrong GPU, and one wait too many."""

import pytest
import torch

from lazygraph import GraphBuilder, LineGraph, Nearest
from lazygraph.engine import cuda, line_graph
from lazygraph.features import GaussianBasis
from tests.samples import mixed_batch

BATCH = mixed_batch(0, sizes=(3, 1, 2)).replace(properties={"target": [0.0, 1.0, 2.0]})


def assert_a_build_waits_once(stand_in, device):
    features = {"edge_features": {"basis": GaussianBasis(0.0, 8.0, 8)}}
    build = GraphBuilder(Nearest(4), LineGraph(), **features, device=device)
    build(BATCH)  # The first runs the self-check.
    with stand_in.record() as operations:
        graph = build(BATCH)
    assert graph.device == device
    names = [operation.name for operation in operations]
    assert {"driver::count_edges", "triton::write_triplets", "triton::gaussians"} <= set(names)
    assert names.count("driver::upload") == 1
    waits = [operation.waits_at for operation in operations if operation.waits_at]
    assert len(waits) == 1, f"the build waited at {waits}"


def test_a_build_waits_once(stand_in, each_gpu):
    assert_a_build_waits_once(stand_in, each_gpu)


def test_a_second_wait_in_a_build_is_found(stand_in, gpu, monkeypatch):
    def expand_and_look(fields, device):
        line_graph.expand_links(fields, device)
        fields["cosines"].max().item()

    monkeypatch.setattr(cuda, "expand_links", expand_and_look)
    with pytest.raises(AssertionError, match=rf"waited at .*lazygraph\.engine\.cuda:.*{__name__}:"):
        assert_a_build_waits_once(stand_in, gpu)


@pytest.mark.parametrize("stray", ["cpu", "cuda:1"])
@pytest.mark.parametrize(("module", "launcher"), [(cuda, "CUDA"), (line_graph, "Triton")])
def test_an_output_on_another_device_is_found(stand_in, gpu, monkeypatch, module, launcher, stray):
    build = GraphBuilder(Nearest(4), LineGraph(), device=gpu)
    build(BATCH)
    monkeypatch.setattr(
        module, "allocate", lambda *shape, dtype, device: torch.empty(*shape, dtype=dtype, device=stray)
    )
    with pytest.raises(RuntimeError, match=f"on cuda:0 was given a tensor on {stray}"):
        build(BATCH)


# The rest holds on a real GPU too, which keeps the stand-in true to it.


@pytest.mark.parametrize(
    "mix",
    [
        lambda values: values + torch.ones(3),
        lambda values: values.index_select(0, torch.tensor([1])),
        lambda values: torch.cat([values, torch.ones(1)]),
        lambda values: torch.ones(2, 3) @ values,
    ],
)
def test_operators_refuse_a_tensor_of_the_host(gpu, mix):
    values = torch.ones(3, device=gpu)
    assert (values * torch.tensor(2.0))[torch.tensor([1])].tolist() == [2]
    with pytest.raises(RuntimeError, match="same device"):
        mix(values)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    ("use", "waits"),
    [
        (lambda counts: counts[0].item(), True),
        (lambda counts: counts.cpu(), True),
        (lambda counts: counts[counts > 1], True),
        (lambda counts: counts.repeat_interleave(counts), True),
        (lambda counts: torch.tensor([1], device=counts.device), True),
        (lambda counts: counts.repeat_interleave(counts, output_size=3), False),
        (lambda counts: counts.to("cpu", non_blocking=True), False),
        (lambda counts: counts[counts - 1].cumsum(0), False),
    ],
)
def test_what_makes_the_host_wait(gpu, use, waits):
    counts = torch.tensor([1, 2], device=gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        use(counts)
        has_waited = False
    except RuntimeError as error:
        has_waited = "synchronizing" in str(error)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert has_waited == waits


def test_autocast_follows_the_rules_of_cuda(gpu):
    values = torch.ones(2, 2, device=gpu)
    with torch.autocast("cuda", torch.bfloat16):
        product = values @ values
        assert (product.dtype, product.sum().dtype) == (torch.bfloat16, torch.float32)
