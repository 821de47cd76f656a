"""The back ends that one suite runs over."""

from dataclasses import dataclass

import pytest
import torch

from lazygraph import GraphBuilder, _cpu
from lazygraph.engine import dispatch
from lazygraph.engine.cpu import CpuEngine
from tests.emulation import driver, is_stand_in


@dataclass
class Backend:
    name: str
    device: str

    @property
    def is_slow(self):
        return is_stand_in() or self.name in ("emulated", "interpreted+triton")

    def builder(self, *rules, **options):
        return GraphBuilder(*rules, device=self.device, **options)

    def build(self, structures, *rules, dtype=torch.float64, **options):
        return self.builder(*rules, dtype=dtype, **options)(structures).to("cpu")


def backend_names(gpu):
    """The names ending in +triton search on the CPU, as where the CUDA kernels cannot start."""
    return ["cuda", "moved+triton"] if gpu else [*_cpu.simd_levels(), "emulated", "interpreted+triton"]


def select_backend(name, monkeypatch):
    if name == "cuda":
        route = dispatch.find_route(torch.device("cuda", torch.cuda.current_device()), has_line_graph=True)
        assert not route.reason, "a fallback would pass these tests without running the kernels"
        return Backend(name, "cuda")
    if name in _cpu.simd_levels():
        engine = CpuEngine(name)
    else:
        pytest.importorskip("triton")
        engine = driver.engine() if name == "emulated" else CpuEngine(dispatch.simd_level(), triton=True)
    monkeypatch.setattr(dispatch, "engine_for", lambda device, has_line_graph: engine)
    return Backend(name, "cuda" if name == "moved+triton" else "cpu")
