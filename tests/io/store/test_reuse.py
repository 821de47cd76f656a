"""A store is packed again only if its sources or options have changed."""

import os
import shutil
import signal

import pandas as pd
import pytest

from lazygraph import load
from lazygraph.io import load as loading
from lazygraph.io.options import InUse
from tests.io.inputs import assert_same, poscar, write
from tests.io.store.samples import FORK, in_child, sample


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "files", {"a.vasp": poscar(1), "b.vasp": poscar(2), "id_prop.csv": "a,1\nb,2\n"})


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts, across processes, how often the sources are read."""
    log, read = tmp_path / "log", loading._read

    def logged(*arguments):
        with log.open("a") as file:
            file.write(".")
        return read(*arguments)

    monkeypatch.setattr(loading, "_read", logged)
    return lambda: len(log.read_text())


def test_an_unchanged_source_is_read_once(folder, builds):
    first = load(folder, store=folder / "store")
    assert_same(load(folder, store=folder / "store", workers=2), first)
    assert builds() == 1


@pytest.mark.parametrize(
    "options",
    [
        {"primitive": False},
        {"tolerance": 0.1},
        {"extensive": []},
        {"disorder": "majority"},
        {"errors": "skip"},
        {"format": "vasp"},
    ],
    ids=str,
)
def test_other_options_pack_it_again(options, folder, builds):
    load(folder, store=folder / "store")
    load(folder, store=folder / "store", **options)
    assert builds() == 2


def test_the_order_of_a_models_labels_does_not_pack_it_again(folder, builds):
    names = ["target", *(f"label_{index}" for index in range(300))]
    for order in (names, names[::-1]):
        load(folder, store=folder / "store", labels=InUse(order))
    assert builds() == 1


def test_other_files_pack_it_again(folder):
    def packed(**options):
        structures = load(folder, store=folder / "store", **options)
        return structures.numbers.tolist(), [values.tolist() for values in structures.properties.values()]

    assert packed() == ([1, 2], [[1, 2]])
    status = (folder / "a.vasp").stat()
    os.utime(write(folder, {"a.vasp": poscar(8)}) / "a.vasp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert packed() == ([8, 2], [[1, 2]])
    write(folder, {"id_prop.csv": "a,1\nb,3\n"})
    assert packed() == ([8, 2], [[1, 3]])
    for label in (5, 6):
        assert packed(targets=pd.Series({"b": label})) == ([2], [[label]])
    (folder / "id_prop.csv").unlink()
    assert packed() == ([8, 2], [])
    write(folder, {"c.vasp": poscar(3)})
    assert packed() == ([8, 2, 3], [])


def test_objects_are_always_packed_again(path):
    assert [len(load(items, store=path)) for items in (sample(), sample()[0])] == [2, 1]


def test_a_damaged_store_is_packed_again(folder):
    load(folder, store=folder / "store")
    shutil.copy(folder / "store/pbc.npy", folder / "store/positions.npy")
    assert load(folder, store=folder / "store").numbers.tolist() == [1, 2]


def test_ranks_that_start_together_build_it_once(folder, builds):
    barrier = FORK.Barrier(4)

    def rank():
        barrier.wait()
        assert load(folder, store=folder / "store").numbers.tolist() == [1, 2]

    ranks = [FORK.Process(target=rank) for _ in range(barrier.parties)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(60)
    assert ([process.exitcode for process in ranks], builds()) == ([0] * 4, 1)


def test_the_workers_of_a_killed_rank_give_up_its_lock(folder):
    def killed_while_reading():
        loading._Assembly.add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        load(folder, store=folder / "store", workers=2)

    assert in_child(killed_while_reading) == -signal.SIGKILL
    assert in_child(lambda: load(folder, store=folder / "store")) == 0
