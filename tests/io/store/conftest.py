import pytest

from tests.io.store.samples import sample


@pytest.fixture
def path(tmp_path):
    sample().save(tmp_path / "store")
    return tmp_path / "store"
