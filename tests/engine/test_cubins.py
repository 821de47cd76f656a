"""Compiling the kernels at run time, and the cache of the result."""

import hashlib
import locale
import multiprocessing
import os
import sys
import time
from pathlib import Path

import pytest
import torch

from lazygraph import LazygraphError, _cuda
from lazygraph.engine import nvrtc
from lazygraph.engine.nvrtc import Cubin, Nvrtc


class QuickCompiler:
    """Notes each compilation in a file, which other processes see too."""

    def __init__(self, record, version="13.0", seconds=0):
        self.record, self.version, self.seconds = record, version, seconds

    def target_for(self, architecture):
        return architecture

    def compile(self, main, sources, options):
        with self.record.open("a") as record:
            record.write("x")
        time.sleep(self.seconds)
        return CODE, ""

    @property
    def runs(self):
        return len(self.record.read_text())


CODE = hashlib.shake_128().digest(100_000)


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return QuickCompiler(tmp_path / "record")


@pytest.fixture
def real():
    try:
        return Nvrtc.find()
    except LazygraphError:
        pytest.skip("needs NVRTC")


def test_only_the_first_load_compiles_and_says_so(compiler, tmp_path, caplog):
    assert [Cubin(90, compiler).load() for _ in range(2)] == [CODE] * 2
    assert compiler.runs == 1
    [message] = caplog.messages
    assert "compiling its CUDA kernels for sm_90" in message
    assert Cubin(90, compiler).path.parent == tmp_path / "cache/lazygraph"


def test_others_may_read_the_cache_as_far_as_the_umask_allows(compiler):
    before = os.umask(0o022)
    try:
        (cubin := Cubin(90, compiler)).load()
    finally:
        os.umask(before)
    assert cubin.path.stat().st_mode & 0o777 == 0o644


def test_cache_is_in_the_home_by_default(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert nvrtc.cache_folder() == tmp_path / ".cache/lazygraph"


def test_all_that_decides_the_code_is_in_the_key(compiler, monkeypatch):
    paths = [Cubin(90, compiler).path, Cubin(80, compiler).path, Cubin(90, QuickCompiler(None, "12.1")).path]
    monkeypatch.setattr(nvrtc, "OPTIONS", nvrtc.OPTIONS[:1])
    paths.append(Cubin(90, compiler).path)
    sources = _cuda.kernel_sources()
    monkeypatch.setattr(_cuda, "kernel_sources", lambda: sources | {"geometry/rule.hpp": ""})
    assert len({*paths, Cubin(90, compiler).path}) == 5


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[:5000], lambda whole: whole[:-1], lambda whole: b"?" + whole[1:]],
)
def test_a_damaged_file_is_replaced(compiler, damage):
    (cubin := Cubin(90, compiler)).load()
    cubin.path.write_bytes(damage(cubin.path.read_bytes()))
    assert [cubin.load(), cubin.load(), compiler.runs] == [CODE, CODE, 2]


def test_a_cache_that_cannot_be_made_is_done_without(compiler, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert Cubin(90, compiler).load() == CODE
    assert "XDG_CACHE_HOME" in caplog.messages[-1]


def test_a_filled_cache_is_only_read(compiler):
    (cubin := Cubin(90, compiler)).load()
    cubin.path.with_suffix(".lock").unlink(missing_ok=True)
    changed = cubin.path.parent.stat().st_mtime_ns
    assert cubin.load() == CODE
    assert (list(cubin.path.parent.iterdir()), cubin.path.parent.stat().st_mtime_ns) == (
        [cubin.path],
        changed,
    )


def test_a_full_disk_leaves_no_draft(compiler, monkeypatch):
    def run_out_of_space(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", run_out_of_space)
    assert (cubin := Cubin(90, compiler)).load() == CODE
    assert {path.suffix for path in cubin.path.parent.iterdir()} <= {".lock"}


def load_as_a_rank(compiler):
    return Cubin(90, compiler).load()


def test_eight_ranks_on_an_empty_cache_compile_once(compiler):
    compiler.seconds = 0.5
    with multiprocessing.get_context("fork").Pool(8) as ranks:
        assert ranks.map(load_as_a_rank, [compiler] * 8, chunksize=1) == [CODE] * 8
    assert compiler.runs == 1


def test_a_rank_that_hangs_does_not_hold_up_the_others(compiler, monkeypatch):
    from filelock import FileLock

    monkeypatch.setattr(nvrtc, "_LOCK_SECONDS", 0.1)
    (cubin := Cubin(90, compiler)).path.parent.mkdir(parents=True)
    with FileLock(cubin.path.with_suffix(".lock")):
        assert cubin.load() == CODE


@pytest.mark.parametrize(("cuda", "expected"), [(None, ["cu13", "cuda_nvrtc"]), ("12.4", ["cuda_nvrtc"])])
def test_wheels_are_found_for_the_cuda_of_torch_or_beside_none(monkeypatch, tmp_path, cuda, expected):
    for name in ("cu13/lib/libnvrtc.so.13", "cu13/lib/libnvrtc.alt.so.13", "cuda_nvrtc/lib/libnvrtc.so.12"):
        (tmp_path / "nvidia" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "nvidia" / name).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert [path.parts[-3] for path in nvrtc.candidates() if isinstance(path, Path)] == expected


@pytest.mark.parametrize(
    ("cuda", "package"), [(None, "nvidia-cuda-nvrtc"), ("12.1", "nvidia-cuda-nvrtc-cu12")]
)
def test_a_missing_nvrtc_names_its_package(monkeypatch, cuda, package):
    monkeypatch.setattr(nvrtc, "candidates", lambda: ["libnothing.so"])
    monkeypatch.setattr(torch.version, "cuda", cuda)
    with pytest.raises(LazygraphError, match=f"`pip install {package}`"):
        Nvrtc.find()


def test_a_gpu_newer_than_nvrtc_gets_its_familys_code_or_an_error(real):
    assert [real.target_for(number) for number in (86, 99)] == [86, 90]
    with pytest.raises(LazygraphError, match=r"sm_990, only for .*sm_90"):
        real.target_for(990)


def test_an_error_of_the_compiler_is_shown(real):
    with pytest.raises(LazygraphError, match=r"broken.cu.*missing"):
        real.compile("broken.cu", {"broken.cu": "__global__ void kernel() { missing(); }"}, [])


@pytest.mark.parametrize(
    "library", [path for path in nvrtc.candidates() if isinstance(path, Path)], ids=lambda path: path.name
)
def test_compiling_leaves_the_locale_alone(library):
    before = locale.setlocale(locale.LC_CTYPE)
    locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    try:
        Nvrtc(library).compile("empty.cu", {"empty.cu": "__global__ void kernel() {}"}, ["-arch=sm_90"])
        assert locale.nl_langinfo(locale.CODESET) == "UTF-8"
    finally:
        locale.setlocale(locale.LC_CTYPE, before)
