"""A plugin for a GPU machine that can install nothing: a test that needs a missing package is skipped."""

import pytest


def skip_if_missing(report, error):
    if isinstance(error, ModuleNotFoundError) and (error.name or "tests").split(".")[0] not in (
        "lazygraph",
        "tests",
        "bench",
        "triton",
    ):
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {error.name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    failure = report.call.excinfo
    return skip_if_missing(report, failure and failure.value.__cause__)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return skip_if_missing((yield), call.excinfo and call.excinfo.value)
