"""The first build on a GPU holds its kernels to the CPU's results, and falls back if they differ."""

from unittest import mock

import pytest
import torch

from lazygraph import GraphBuilder, LazygraphError, LineGraph, Nearest, _cuda
from lazygraph.engine import cpu, dispatch, selfcheck
from lazygraph.engine.cpu import CpuEngine
from tests.emulation import driver
from tests.engine.checks import assert_identical
from tests.samples import mixed_batch

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
CACHES = dispatch.cuda_engine, dispatch.cuda_problem, dispatch.triton_problem, dispatch.engine_for


@pytest.fixture(autouse=True)
def first_build():
    pytest.importorskip("triton")
    for remembered in CACHES:
        remembered.cache_clear()
    yield
    for remembered in CACHES:
        remembered.cache_clear()


@pytest.fixture
def emulate(monkeypatch, request):
    """Gives GPU the emulated engine, and runs the checks on tensors of the CPU."""
    if request.config.getoption("--gpu"):
        pytest.skip("tests the emulation")
    for name in ("check_search", "check_triplets"):
        check = getattr(selfcheck, name)
        monkeypatch.setattr(selfcheck, name, lambda *engines, check=check: check(*engines[:2], CPU))
    return lambda wrong="": monkeypatch.setattr(dispatch, "cuda_engine", lambda gpu: driver.engine(wrong))


def test_right_kernels_pass_and_all_of_them_run(emulate):
    emulate()
    driver.take_calls()
    route = dispatch.find_route(GPU, has_line_graph=True)
    assert (route.search, route.line_graph, route.reason) == ("CUDA", "Triton", "")
    assert set(driver.take_calls()) - set(driver.NOT_LAUNCHES) == set(_cuda.parameter_bytes())


@pytest.mark.parametrize(
    ("kernel", "field"),
    [
        ("select_nearest", "num_edges"),
        ("count_edges", "_status"),
        ("write_edges", "vectors"),
        ("find_faces", "num_edges"),
        ("link_edges", "links"),
        ("pad_graph", "cell"),
        ("find_classes", "atom classes' of"),
    ],
)
def test_a_wrong_kernel_falls_back_with_the_cause(emulate, kernel, field):
    emulate(kernel)
    with pytest.warns(
        UserWarning, match=f"edges on the CPU.*CUDA kernels failed their self-check.*`{field}`"
    ):
        assert isinstance(dispatch.engine_for(GPU, False), CpuEngine)


@pytest.mark.parametrize("wrong_launch", [0, 1])
def test_a_wrong_first_or_later_launch_of_triton_falls_back(emulate, monkeypatch, wrong_launch):
    expand, launches = cpu.expand_links, iter(range(2))

    def expand_wrongly(fields, device):
        expand(fields, device)
        fields["cosines"][-1] += 1e-3 * (next(launches) == wrong_launch)

    monkeypatch.setattr(cpu, "expand_links", expand_wrongly)
    assert "`cosines` differs" in dispatch.triton_problem(GPU)


@pytest.mark.parametrize(
    ("check", "problem"), [("check_search", "cuda_problem"), ("check_triplets", "triton_problem")]
)
@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError("full"), RuntimeError("CUDA: out of memory")])
def test_a_passing_lack_of_memory_is_no_lasting_fallback(emulate, monkeypatch, check, problem, error):
    emulate()
    with monkeypatch.context() as patch:
        patch.setattr(selfcheck, check, mock.Mock(side_effect=error))
        with pytest.raises(type(error)):
            getattr(dispatch, problem)(GPU)
    assert getattr(dispatch, problem)(GPU) is None


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (ModuleNotFoundError("No module named 'triton'"), "install triton"),
        (RuntimeError("Failed to find C compiler."), "install a C compiler and Python's headers"),
        (RuntimeError("Triton Error [CUDA]: device kernel image is invalid"), "Update the driver"),
    ],
)
def test_a_failure_of_triton_comes_with_its_own_remedy(monkeypatch, error, remedy):
    monkeypatch.setattr(selfcheck, "check_triplets", mock.Mock(side_effect=error))
    problem = dispatch.triton_problem(GPU)
    assert remedy in problem
    assert ("C compiler" in problem) == ("C compiler" in remedy)


def test_an_error_falls_back_with_the_cause(monkeypatch):
    def find_none():
        raise LazygraphError("NVRTC is missing.")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr("lazygraph.engine.nvrtc.Nvrtc.find", find_none)
    with pytest.warns(UserWarning, match="NVRTC is missing"):
        assert isinstance(dispatch.engine_for(GPU, False), CpuEngine)


@pytest.mark.hardware
def test_a_wrong_source_falls_back_on_the_gpu(gpu, monkeypatch, tmp_path):
    sources, name = _cuda.kernel_sources(), "cuda/kernels/nearest.cu"
    wrong = sources[name].replace("missing = rule.k", "missing = rule.k + 1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_cuda, "kernel_sources", lambda: sources | {name: wrong})
    with pytest.warns(UserWarning, match="self-check.*differs"):
        graph = GraphBuilder(Nearest(3))(mixed_batch(0))
    assert graph.device == gpu
    assert_identical(graph, GraphBuilder(Nearest(3), device="cpu")(mixed_batch(0)))


@pytest.mark.hardware
def test_the_direct_launch_of_triton_is_checked_on_the_gpu(gpu, monkeypatch):
    from lazygraph.engine import line_graph, triplets

    launches, run = [], triplets.write_triplets.run
    monkeypatch.setattr(line_graph, "compiled", {})
    monkeypatch.setattr(
        triplets.write_triplets, "run", lambda *a, **k: launches.append("jit") or run(*a, **k)
    )
    expand = cpu.expand_links
    monkeypatch.setattr(cpu, "expand_links", lambda *a: launches.append("expand") or expand(*a))
    assert dispatch.triton_problem(gpu) is None
    assert launches == ["expand", "jit", "expand"]


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.hardware
def test_a_first_build_during_a_capture_is_an_error_and_no_fallback(gpu):
    build, batch = GraphBuilder(Nearest(3), LineGraph()), mixed_batch(0).to(gpu)
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="once before the capture"),
    ):
        build.padded(batch, max_edges=999, max_triplets=9999)
    assert not dispatch.find_route(gpu, has_line_graph=True).reason
