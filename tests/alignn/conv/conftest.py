import pytest

from lazygraph.alignn.conv import backends, operators


@pytest.fixture
def small_chunks(monkeypatch):
    """37 rows of the tests' width, so that a node's edges lie in several chunks."""
    monkeypatch.setattr(operators, "CPU_CHUNK", 37 * 16)


@pytest.fixture
def interpreter(request, monkeypatch):
    """The CPU takes the path of a GPU, with a self-check that is run afresh."""
    pytest.importorskip("triton", minversion="3.6")
    if request.config.getoption("--gpu"):
        pytest.skip("Triton does not interpret in a run on the GPU")
    monkeypatch.setattr(backends, "runs_triton", lambda device: True)
    backends.checked_backend.cache_clear()
    yield
    backends.checked_backend.cache_clear()
