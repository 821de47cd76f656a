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


@pytest.fixture
def in_an_empty_folder(monkeypatch, tmp_path):
    """It needs no ALIGNN. Drawing takes longer than a tiny training, so the figures are left out."""
    monkeypatch.chdir(tmp_path)
    for name in ("draw_learning_curve", "draw_parity"):
        monkeypatch.setattr(f"lazygraph.alignn.train.figures.{name}", lambda *_: None)
