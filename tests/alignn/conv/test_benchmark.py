"""The benchmark of `fuse` on a tiny model, with the CPU in the GPU's place so that its part runs too."""

import time

import pytest
import torch

from bench import fused as bench
from tests.alignn import reference
from tests.alignn.conv.models import compounds

pytestmark = [reference.QUIET, pytest.mark.slow, pytest.mark.usefixtures("needs_alignn")]


def test_peak_counts_what_is_alive_at_once():
    def work():
        kept = torch.empty(1000)
        for _ in range(3):
            torch.empty(500)
        return kept

    assert bench.peak_cpu_bytes(work) == 4 * 1500


def test_a_miss_is_marked():
    assert [bench.row("", 6, fused, "kB", 3)["Target"] for fused in (2, 2.1)] == ["3", "3, missed"]


def test_every_row_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(bench, "PUBLISHED", reference.TINY_MODEL)
    monkeypatch.setattr(bench, "read_crystals", lambda: compounds(2))
    monkeypatch.setattr(bench, "GPU_ROUNDS", 1)
    monkeypatch.setattr(bench, "gpu_clock", time.perf_counter)
    monkeypatch.setattr(bench, "peak_gpu_bytes", bench.peak_cpu_bytes)
    bench.report_cpu("torch")
    assert capsys.readouterr().out.count("peak memory") == 3
    monkeypatch.setattr(torch, "compile", lambda model: model)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "No GPU")
    bench.report_gpu("cpu")
    output = capsys.readouterr().out
    assert (output.count("Training step"), output.count("torch.compile"), output.count("on forces")) == (
        4,
        2,
        2,
    )
