import pytest


def pytest_collection_modifyitems(items):
    """A test must expect each warning of `load`, which names its caller."""
    for item in items:
        if "tests/io/" in item.path.as_posix():
            item.add_marker(pytest.mark.filterwarnings(r"error::UserWarning:tests\.io\..*"), append=False)
