import pytest

from tests.io.inputs import frame, poscar, write


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Copper, silver and gold show who got which label."""
    files = {"007.vasp": poscar(29), "1e5.vasp": poscar(47), "café.vasp": poscar(79)}
    return write(tmp_path_factory.mktemp("files"), files)


@pytest.fixture(params=["files", "frames"])
def source(request, folder, tmp_path):
    """A table names either files, or the frames of one file."""
    frames = {"all.extxyz": frame("007", 29) + frame("1e5", 47) + frame("café", 79)}
    return folder if request.param == "files" else write(tmp_path, frames) / "all.extxyz"
