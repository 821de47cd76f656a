"""What `errors="skip"` must not hide: a failing machine, and a load that leaves nothing."""

import errno
import os
import sqlite3
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from lazygraph import LazygraphError, StructureError, load
from lazygraph.io.formats import vasp
from lazygraph.io.jobs import map_in_order
from tests.io.inputs import archive, frame, poscar, write

FAILURES = [
    MemoryError(),
    ModuleNotFoundError("No module named 'netCDF4'"),
    sqlite3.OperationalError("disk I/O error"),
    *(
        OSError(code, os.strerror(code))
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ESTALE)
    ),
]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "files", {"a.vasp": poscar(29), "b.xyz": frame("b", 47)})


def failing_with(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize("failure", FAILURES, ids=repr)
def test_a_failing_machine_is_no_broken_file(failure, folder, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(vasp, "split_poscar", failing_with(failure))
        with pytest.raises(type(failure)) as caught:
            load(folder, errors="skip", store=tmp_path / "store")
    assert caught.value is failure
    assert load(folder, errors="skip", store=tmp_path / "store").numbers.tolist() == [29, 47]


@pytest.mark.parametrize("wrapper", [RuntimeError, StructureError])
def test_a_library_cannot_hide_the_failure_in_its_own_error(wrapper, folder, monkeypatch):
    error = wrapper("cannot parse")
    error.__cause__ = MemoryError()
    monkeypatch.setattr(vasp, "split_poscar", failing_with(error))
    with pytest.raises(MemoryError):
        load(folder, errors="skip")


@pytest.mark.parametrize("error", [PermissionError(errno.EACCES, "denied"), OSError("Not a gzipped file")])
def test_a_file_that_cannot_be_read_is_skipped(error, folder, monkeypatch):
    monkeypatch.setattr(vasp, "split_poscar", failing_with(error))
    with pytest.warns(UserWarning, match=r"Skipped .*a\.vasp"):
        assert load(folder, errors="skip").numbers.tolist() == [47]


def test_a_retry_after_a_lack_of_memory_still_skips_broken_files(folder):
    write(folder, {"a.vasp": ""})
    try:
        raise MemoryError
    except MemoryError:
        with pytest.warns(UserWarning, match=r"Skipped .*a\.vasp"):
            assert load(folder, errors="skip").numbers.tolist() == [47]


def test_an_archive_is_not_called_damaged_for_a_lack_of_open_files(tmp_path, monkeypatch):
    path = archive(tmp_path / "a.tar", {"a.vasp": poscar(29)})
    monkeypatch.setattr("tarfile.open", failing_with(OSError(errno.EMFILE, "Too many open files")))
    with pytest.raises(OSError, match="Too many open files"):
        load(path)


def test_a_killed_worker_is_explained():
    with pytest.raises(LazygraphError, match=r"worker process was killed.*fewer workers"):
        list(map_in_order(os._exit, [1], 2, None))
    with ProcessPoolExecutor(1, get_context("fork")) as pool, pytest.raises(LazygraphError, match="killed"):
        list(map_in_order(os._exit, [1], None, pool))


@pytest.mark.parametrize(
    ("files", "first"),
    [
        ({"a.vasp": "", "b.vasp": ""}, r"skipping 2\. The first was .*a\.vasp"),
        ({"a.xyz": frame("a") + frame("b"), "id_prop.csv": "c,1\n"}, r"skipping 1\. The first was c "),
    ],
)
def test_skipping_everything_is_an_error_and_writes_no_store(files, first, tmp_path):
    with pytest.raises(StructureError, match=first):
        load(write(tmp_path / "files", files), errors="skip", store=tmp_path / "store")
    assert not (tmp_path / "store").exists()
