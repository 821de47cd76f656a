"""The script of `make gpu-check`, with programs that only note how they were called."""

import os
import subprocess

import pytest

from tests.native import ROOT

STAGES = ["build", "self-check", "tests", "initcheck", "memcheck", "racecheck", "synccheck"]


@pytest.fixture
def check(tmp_path):
    def run(python, seconds=60):
        for name, body in {"python": python, "compute-sanitizer": "true"}.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        variables = {"GPU_CHECK_OUTPUT": str(tmp_path), "GPU_CHECK_SECONDS": str(seconds)}
        variables["PATH"] = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
        command = ["bash", ROOT / ".ci/gpu-check", tmp_path / "python"]
        status = subprocess.run(command, env=os.environ | variables, capture_output=True).returncode
        return status, (tmp_path / "results.txt").read_text().splitlines()

    return run


def test_the_stages_come_in_order_of_worth(check):
    status, results = check("""echo '"self_check": "passed: all is well"'""")
    names = [line.split()[1] for line in results if line.startswith("passed")]
    assert status == 0
    assert [*names[:3], *sorted(names[3:7])] == STAGES
    assert all("benchmark" in line for line in results[7:11])


def test_a_failed_self_check_fails_the_run_but_does_not_stop_it(check):
    status, results = check("""echo '"self_check": "failed"'""")
    assert status == 1
    assert results[1].startswith("FAILED: self-check")
    assert results[2].startswith("passed: tests")


def test_a_run_that_is_cut_short_keeps_what_it_found(check):
    status, results = check("""[[ $* == *pytest* ]] && sleep 60; echo '"self_check": "passed"'""", seconds=3)
    assert status == 1
    assert results[1].startswith("passed: self-check")
    assert "tests was killed or ran out of time" in results[2]
