"""Every kernel compiles for Ampere and Hopper without spilling, and Triton's only once. No GPU is needed."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from bench.gpu_kernels import ARCHITECTURES, CUDA_SOURCES, Usage, cuda_usage, read_report, summarize
from tests.native import ROOT

TRITON_KERNELS = {"write_triplets", "gaussians", "bessels", "polynomials", "harmonics"}
# Nearly all of the device's time goes to these. With so many registers, 24 warps fit on a multiprocessor.
HOT_KERNELS, MOST_REGISTERS = {"select_nearest", "count_edges", "write_edges", "write_triplets"}, 80

SPILLING_REPORT = """
ptxas info    : Compiling entry function '_ZN3foo12_GLOBAL__N_15writeIfEEvT_' for 'sm_80'
    136 bytes stack frame, 220 bytes spill stores, 244 bytes spill loads
ptxas info    : Used 80 registers, used 0 barriers
ptxas info    : Compiling entry function 'read' for 'sm_90a'
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 32 registers, used 1 barriers, 496 bytes smem
"""


@pytest.fixture(scope="module")
def jit():
    """What Triton compiles, found in a process of its own because the suite's is set to interpret."""
    pytest.importorskip("triton", minversion="3.6")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.jit_trial"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def would_stall(usage):
    return usage.spills > 0 or (usage.name in HOT_KERNELS and usage.registers > MOST_REGISTERS)


def test_report_is_read():
    assert list(read_report(SPILLING_REPORT)) == [("write", 80, 80, 0, 136, 220), ("read", 90, 32, 496, 0, 0)]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("source", CUDA_SOURCES, ids=lambda path: path.name)
def test_cuda_kernels_do_not_spill(source):
    usages = list(cuda_usage(source))
    assert {usage.architecture for usage in usages} == set(ARCHITECTURES)
    assert [usage for usage in usages if would_stall(usage) or usage.stack] == []


def test_triton_kernels_do_not_spill(jit):
    usages = [Usage(*usage) for usage in jit["usages"]]
    assert {row["Kernel"] for row in summarize(usages)} == {f"`{name}`" for name in TRITON_KERNELS}
    assert [usage for usage in usages if would_stall(usage)] == []
    # The sine keeps a table on the stack, which only a huge argument reads.
    assert {usage.name for usage in usages if usage.stack} <= {"bessels"}


def test_no_size_or_address_compiles_a_kernel_again(jit):
    assert jit["compiled"] == dict.fromkeys(TRITON_KERNELS, 1)


def test_the_same_trial_compiles_a_specializing_kernel_again(jit):
    assert jit["compiled_if_specializing"] == 6


def test_compiled_line_graph_is_launched_as_the_jit_would(jit):
    through_jit, direct = jit["launches"]
    assert direct == through_jit
    assert jit["direct_launches_skip_the_jit"]
