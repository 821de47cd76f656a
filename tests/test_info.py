import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from lazygraph import _cpu
from lazygraph.benchmark import machine
from lazygraph.benchmark.machine import why_no_gpu
from lazygraph.cli import app
from lazygraph.engine import dispatch


def info(*options):
    return CliRunner(env={"COLUMNS": "300"}).invoke(app, ["info", *options])


def test_says_why_the_gpu_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    facts = json.loads(info("--json").stdout)
    assert (
        facts["search"] == facts["line_graph"] == {"code": f"C++ ({dispatch.simd_level()})", "device": "cpu"}
    )
    assert facts["reason"] == why_no_gpu()
    assert facts["versions"]["torch"] == torch.__version__
    assert why_no_gpu() in info().stdout


@pytest.mark.parametrize(
    ("is_built", "visible", "cause"),
    [(False, "", "built without CUDA"), (True, "", "CUDA_VISIBLE_DEVICES=''"), (True, None, "driver")],
)
def test_tells_the_causes_of_no_gpu_apart(monkeypatch, is_built, visible, cause):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert cause in why_no_gpu()


@pytest.mark.parametrize("level", _cpu.simd_levels())
def test_names_the_simd_level_in_use(monkeypatch, level):
    monkeypatch.setenv("LAZYGRAPH_SIMD", level)
    assert f"C++ ({level}) on cpu" in info("--device", "cpu").stdout


def test_an_unknown_simd_level_is_an_error(monkeypatch):
    monkeypatch.setenv("LAZYGRAPH_SIMD", "mmx")
    result = info()
    assert (result.exit_code, result.stdout) == (1, "")
    assert "LAZYGRAPH_SIMD is 'mmx'" in result.stderr


@pytest.mark.parametrize(
    ("no_cuda", "no_triton", "devices"),
    [
        ("old [b]driver", None, ["cpu", "cuda:0", "cpu"]),
        (None, "no [b]compiler", ["cpu", "cpu", "cuda:0"]),
    ],
)
def test_says_what_falls_back_from_a_gpu_and_why(monkeypatch, no_cuda, no_triton, devices):
    monkeypatch.setattr(dispatch, "cuda_engine", lambda device: None)
    monkeypatch.setattr(machine, "find_device", lambda name: torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Mock card")
    monkeypatch.setattr(dispatch, "cuda_problem", lambda device: no_cuda)
    monkeypatch.setattr(dispatch, "triton_problem", lambda device: no_triton)
    facts = json.loads(info("--json").stdout)
    assert [
        facts[step]["device"] for step in ("search", "line_graph", "search_without_line_graph")
    ] == devices
    assert facts["self_check"] == "failed"
    output = info().stdout
    assert "cuda:0 (Mock card)" in output
    assert (no_cuda or no_triton) in output


def test_names_the_card_and_its_kernels(gpu):
    facts = json.loads(info("--json").stdout)
    assert facts["gpu"] == torch.cuda.get_device_name(gpu)
    assert facts["search"] == {"code": "CUDA", "device": str(gpu)}
    assert facts["line_graph"] == {"code": "Triton", "device": str(gpu)}
    assert facts["self_check"].startswith("passed")
    assert "NVRTC" in facts["cuda_kernels"]


@pytest.fixture
def cache(monkeypatch, tmp_path):
    if json.loads(info("--json").stdout)["nvrtc"] is None:
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.slow
def test_compile_fills_the_cache_without_a_gpu(cache, caplog):
    [path] = json.loads(info("--device", "cpu", "--compile", "sm_90", "--json").stdout)["compiled"]
    assert Path(path).parent == cache / "lazygraph"
    assert Path(path).read_bytes().startswith(b"\x7fELF")
    assert path in info("--device", "cpu", "--compile", "sm_90").stdout
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    ("architecture", "message"),
    [("h100", "such as sm_90"), ("sm_20", "only for"), ("sm_90", "XDG_CACHE_HOME")],
)
def test_compile_fails_where_it_leaves_nothing_in_the_cache(cache, monkeypatch, architecture, message):
    monkeypatch.setattr("lazygraph.engine.nvrtc.Nvrtc.compile", lambda *arguments: (b"code", ""))
    cache.touch()
    result = info("--compile", architecture)
    assert result.exit_code == 1
    assert message in result.stderr
