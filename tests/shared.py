"""Real data and hard cases, which live outside the repository. Tests that need them skip without."""

import os
from pathlib import Path

import pytest

SHARED = Path(os.environ.get("LAZYGRAPH_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def shared_path(relative):
    path = SHARED / relative
    if not path.exists():
        pytest.skip(_absence(relative))
    return path


def shared_cases(relative, parse, name, keep=lambda case: True):
    """Return a parameter for each case in a file, or without the file one that skips and says why."""
    path = SHARED / relative
    if not path.exists():
        return [pytest.param(None, id="absent", marks=pytest.mark.skip(reason=_absence(relative)))]
    cases = [pytest.param(case, id=case[name]) for case in parse(path.read_text()) if keep(case)]
    assert cases, f"{path} has no such case"
    return cases


def _absence(relative):
    return f"{relative} is not under {SHARED}; set LAZYGRAPH_SHARED"
