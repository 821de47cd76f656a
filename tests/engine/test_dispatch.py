"""Which engine runs where the GPU path is incomplete, and what the user is told."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import GraphBuilder, LazygraphError, LineGraph, Nearest, _cuda
from lazygraph.engine import dispatch
from lazygraph.engine.cuda import DRIVER
from tests.engine.checks import assert_identical
from tests.samples import mixed_batch


@pytest.mark.parametrize(
    ("no_cuda", "no_triton", "has_line_graph", "search", "line_graph", "reason"),
    [
        ("old driver", None, True, "C++", "Triton", "old driver"),
        (None, "no compiler", True, "C++", "C++", "no compiler"),
        ("old driver", "no compiler", True, "C++", "C++", "old driver; no compiler"),
    ],
)
def test_fallbacks(monkeypatch, no_cuda, no_triton, has_line_graph, search, line_graph, reason):
    monkeypatch.setattr(dispatch, "cuda_problem", lambda device: no_cuda)
    monkeypatch.setattr(dispatch, "triton_problem", lambda device: no_triton)
    route = dispatch.find_route(torch.device("cuda", 0), has_line_graph)
    assert (route.search.split()[0], route.line_graph.split()[0], route.reason) == (
        search,
        line_graph,
        reason,
    )
    assert route.engine.triton == (line_graph == "Triton")


def test_other_device_gets_the_cpus_graph_and_one_warning():
    dispatch.engine_for.cache_clear()
    build = GraphBuilder(Nearest(3), LineGraph(), device="meta")
    with pytest.warns(UserWarning, match="on the CPU and moves them to meta, because") as caught:
        graphs = [build(mixed_batch(0)) for _ in range(2)]
    assert len(caught) == 1
    assert graphs[0].cosines.is_meta
    assert graphs[0].cosines.shape == GraphBuilder(Nearest(3), LineGraph())(mixed_batch(0)).cosines.shape


def test_cuda_without_a_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    with pytest.raises(LazygraphError, match=r"sees no GPU.*device='cpu'"):
        GraphBuilder(Nearest(3), device="cuda")(mixed_batch(0))


@pytest.mark.parametrize("driver", [DRIVER, "libnothing.so", "libm.so.6"])
def test_cuda_module_fails_cleanly_without_that_driver_or_gpu(driver):
    with pytest.raises(RuntimeError, match="CUDA: "):
        _cuda.Gpu(driver, 999, b"")


def test_simd_level_can_be_lowered(monkeypatch):
    monkeypatch.setenv("LAZYGRAPH_SIMD", "portable")
    assert dispatch.find_route(torch.device("cpu"), True).engine.simd == "portable"
    monkeypatch.setenv("LAZYGRAPH_SIMD", "mmx")
    with pytest.raises(LazygraphError, match=r"LAZYGRAPH_SIMD is 'mmx'.*portable"):
        dispatch.simd_level()


def test_workers_build_on_the_cpu_and_say_so_once():
    build, batch = GraphBuilder(Nearest(3), LineGraph(), device="cuda"), mixed_batch(0)

    def collate(items):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return build(items), [str(warning.message) for warning in caught]

    dispatch._worker_has_warned[0] = 0
    loader = DataLoader(
        batch, batch_size=2, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    results = [*loader, *loader]
    [message] = [message for _, messages in results for message in messages]
    assert "builds on the CPU" in message
    assert results[1][0].device.type == "cpu"
    assert_identical(results[1][0], GraphBuilder(Nearest(3), LineGraph(), device="cpu")(batch[2:4]))
