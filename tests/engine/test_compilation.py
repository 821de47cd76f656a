"""Every kernel compiles for Ampere and Hopper without spilling, and Triton's only once. No GPU is needed."""

import json
import os
import struct
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

from lazygraph import _cuda
from lazygraph.engine import nvrtc
from tests.engine.kernel_usage import ARCHITECTURES, Usage, compile_cuda, read_report
from tests.native import ROOT

TRITON_KERNELS = {"write_triplets", "gaussians", "bessels", "polynomials", "harmonics"}
# Nearly all of the device's time goes to these. With so many registers, 24 warps fit on a multiprocessor.
HOT_KERNELS, MOST_REGISTERS = {"select_nearest", "count_edges", "write_edges", "write_triplets"}, 80

SPILLING_REPORT = """
ptxas info    : Compiling entry function 'write' for 'sm_80'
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


def parameter_bytes(cubin):
    """Read each kernel's EIATTR_CBANK_PARAM_SIZE from its section of the ELF file."""
    (table,), (size, count, names) = (
        struct.unpack_from("<Q", cubin, 0x28),
        struct.unpack_from("<3H", cubin, 0x3A),
    )
    sections = [struct.unpack_from("<I20x2Q", cubin, table + size * index) for index in range(count)]
    found = {}
    for name, start, length in sections:
        name, at = cubin[sections[names][1] + name :].partition(b"\0")[0].decode(), start
        while name.startswith(".nv.info.") and at < start + length:
            form, attribute, value = struct.unpack_from("<BBH", cubin, at)
            if attribute == 0x19:
                found[name.removeprefix(".nv.info.")] = value
            at += 4 + (value if form == 4 else 0)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("major", [12, 13])
def test_cuda_kernels_take_the_hosts_parameters_and_do_not_spill(major, architecture):
    wheels = [path for path in nvrtc.candidates() if isinstance(path, Path) and f".so.{major}" in path.name]
    if not wheels:
        assert not os.environ.get("CI"), "requirements-dev.txt installs both"
        pytest.skip(f"needs the wheel of NVRTC {major}")
    cubin, usages = compile_cuda(nvrtc.Nvrtc(wheels[0]), architecture)
    assert parameter_bytes(cubin) == _cuda.parameter_bytes()
    assert {(usage.name, usage.architecture) for usage in usages} == {
        (name, architecture) for name in _cuda.parameter_bytes()
    }
    assert [usage for usage in usages if would_stall(usage) or usage.stack] == []


def test_triton_kernels_do_not_spill(jit):
    usages = [Usage(*usage) for usage in jit["usages"]]
    assert {(usage.name, usage.architecture) for usage in usages} == set(
        product(TRITON_KERNELS, ARCHITECTURES)
    )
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
