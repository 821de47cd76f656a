"""Workers and executors change nothing but the time."""

import io
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from ase.build import bulk

from lazygraph import StructureError, load
from lazygraph.io.jobs import map_in_order
from tests.io.inputs import assert_same, cif, frame, load_checking_warnings, poscar, write


@contextmanager
def dask_executor():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            memory_limit=0,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client.get_executor()


@pytest.fixture(scope="module", params=["workers", "threads", "dask"])
def parallel(request):
    if request.param == "workers":
        yield {"workers": 2}
        return
    with dask_executor() if request.param == "dask" else ThreadPoolExecutor(3) as executor:
        yield {"executor": executor}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    files = {f"{index}.vasp": poscar(1 + index % 90) for index in range(600)}
    files |= {"bcc.cif": cif(["A Fe 0 0 0 1", "B Fe .5 .5 .5 1"]), "10.vasp": "", "500.vasp": ""}
    table = "".join(f"{name},{row}\n" for row, name in enumerate(files))
    write(root / "folder", files | {"id_prop.csv": table})
    write(
        root,
        {"large.xyz": "".join(frame(index, info=f"e={index} note={'x' * 4000}") for index in range(600))},
    )
    archive = shutil.make_archive(str(root / "set"), "gztar", root / "folder")
    return [
        root / "folder",
        root / "large.xyz",
        archive,
        bulk("Cu", cubic=True),
        {"atoms": bulk("Si"), "e": 1},
    ]


@pytest.mark.slow
def test_results_do_not_depend_on_workers(parallel, sources, tmp_path):
    expected = load_checking_warnings(sources, errors="skip")
    assert (len(expected), len(expected.report.skipped), len(expected.report.reduced)) == (1800, 4, 3)
    found = load_checking_warnings(sources, errors="skip", store=tmp_path / "store", **parallel)
    assert_same(found, expected)
    assert found.report == expected.report


def test_the_first_broken_file_is_the_one_named(parallel, sources):
    with pytest.raises(StructureError, match=r"folder/10\.vasp: the file is empty"):
        load(sources, **parallel)


def test_only_a_few_jobs_are_ahead():
    jobs = iter(range(100))
    with ThreadPoolExecutor(1) as executor:
        results = map_in_order(str, jobs, 3, executor)
        assert (next(results), next(jobs)) == ("0", 6)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_only_on_a_terminal(is_terminal, sources, monkeypatch):
    stream = io.StringIO()
    monkeypatch.setattr(stream, "isatty", lambda: is_terminal)
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("lazygraph.common.printable.QUIET_SECONDS", 0)
    load(sources[1])
    assert ("Reading" in stream.getvalue(), bool(stream.getvalue())) == (is_terminal, is_terminal)


def test_no_two_calls_look_alike_to_an_executor_that_remembers(tmp_path):
    class Remembering(ThreadPoolExecutor):
        """As Dask's does for as long as a result is alive."""

        def submit(self, *call):
            return results.setdefault(pickle.dumps(call), super().submit(*call))

    results = {}
    with Remembering(1) as executor:
        for number in (29, 47):
            folder = write(tmp_path, {"a.vasp": poscar(number)})
            assert load(folder, executor=executor).numbers.tolist() == [number]


@pytest.mark.slow
def test_a_script_without_a_guard_is_told_so_where_python_does_not_fork(tmp_path):
    script = """
import multiprocessing, lazygraph
multiprocessing.set_start_method("spawn", force=True)
lazygraph.load("a.vasp", workers=2, store="store")
"""
    write(tmp_path, {"a.vasp": poscar(29), "script.py": script})
    result = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False
    )
    assert 'if __name__ == "__main__"' in result.stderr.splitlines()[-1]
