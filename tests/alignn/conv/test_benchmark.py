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


def test_a_row_compares_with_the_first_model():
    assert bench.row("kB", "ab", [6, 2]) == {"Measure": "kB", "a": "6.0", "b": "2.0 (3.00)"}


def test_every_row_is_printed(monkeypatch, capsys):
    monkeypatch.setattr(bench, "PUBLISHED", reference.TINY_MODEL)
    monkeypatch.setattr(bench, "read_crystals", lambda: compounds(2))
    monkeypatch.setattr(bench, "GPU_ROUNDS", 1)
    monkeypatch.setattr(bench, "gpu_clock", time.perf_counter)
    monkeypatch.setattr(bench, "peak_gpu_bytes", bench.peak_cpu_bytes)
    bench.report_cpu("torch")
    assert capsys.readouterr().out.count("peak memory") == 3
    monkeypatch.setattr(torch, "compile", lambda model: model)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "No GPU")
    settings, tf32_products = [], bench.tf32_products
    monkeypatch.setattr(bench, "tf32_products", lambda is_on: settings.append(is_on) or tf32_products(is_on))
    bench.report_gpu("cpu")
    output = capsys.readouterr().out
    assert [output.count(name) for name in ("Our network", "torch.compile", "TF32")] == [3, 2, 1]
    assert settings == [True, False, False]
