import pytest

from tests.alignn import reference


@pytest.fixture
def in_a_folder_of_its_own(monkeypatch, tmp_path):
    """ALIGNN writes its caches and outputs into the current folder."""
    reference.require_alignn()
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def needs_alignn():
    """Unlike `require_alignn`, it needs no DGL."""
    pytest.importorskip("jarvis")
    pytest.importorskip("alignn")
