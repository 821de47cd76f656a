import copy
import json
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import StoreError, StructureError, Structures, load
from lazygraph.io import loading, store
from lazygraph.io.store import writing
from lazygraph.report import Reduction, Remark, Report
from tests.io.inputs import assert_same, frame, poscar, write

VERSION_1 = Path(__file__).parents[1] / "fixtures/store_v1"
FORK = multiprocessing.get_context("fork")


def sample():
    """What the fixture of version 1 holds. Neither may ever change."""
    return Structures(
        numbers=[11, 17, 8, 1, 1],
        positions=[[0, 0, 0], [2.82, 0, 0], [0, 0, 0.1], [0, 0.76, -0.48], [0, -0.76, -0.48]],
        cell=[2.82 * (1 - np.eye(3)), np.zeros((3, 3))],
        pbc=[[True] * 3, [False] * 3],
        ptr=[0, 2, 5],
        ids=["007", "H₂O"],
        properties={"energy": [-6.5, np.nan], "../class": [1, 2], "dos": np.float32([[1, 2], [3, 4]])},
        atom_properties={"forces": np.arange(15.0).reshape(5, 3), "fixed": [True, False, False, True, False]},
        report=Report(
            reduced=[Reduction("007", 8, 2)],
            skipped=[Remark("b.cif", "it is empty")],
            unlisted=["c.cif"],
            ignored=["notes.txt"],
            ordered=["007"],
            warnings=[Remark("H₂O", "a doubt")],
            incomplete={"energy": 1},
        ),
    )


@pytest.fixture
def path(tmp_path):
    sample().save(tmp_path / "store")
    return tmp_path / "store"


def contents(folder):
    return {entry.relative_to(folder): entry.is_file() and entry.read_bytes() for entry in folder.rglob("*")}


def edit_manifest(path, change):
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


def in_child(function):
    child = FORK.Process(target=function)
    child.start()
    child.join(60)
    return child.exitcode


def test_version_1_opens():
    structures = load(VERSION_1)
    assert_same(structures, sample())
    assert repr(vars(structures.report)) == repr(vars(sample().report))
    store.verify(VERSION_1)


def test_a_round_trip_needs_only_numpy(path):
    assert_same(load(path), sample())
    assert load(path).report == sample().report
    manifest = json.loads((path / "manifest.json").read_text())
    arrays = {entry.stem: np.load(entry, allow_pickle=False) for entry in path.glob("*.npy")}
    assert arrays[manifest["properties"]["../class"]].tolist() == [1, 2]
    assert arrays["ids"].tobytes().decode() == "007H₂O"


@pytest.mark.parametrize("index", [[], [1], slice(None, None, -1)])
def test_any_structures_can_be_saved(index, tmp_path):
    structures = sample()[index]
    strided = structures.positions.T.contiguous().T.requires_grad_()
    structures = structures.replace(positions=strided, properties={"none": torch.zeros(len(structures), 0)})
    structures.save(tmp_path / "new/folders/store")
    assert_same(load(tmp_path / "new/folders/store"), structures)


def test_a_store_can_be_saved_over_itself(path):
    old = load(path)
    old[[1]].save(path)
    assert load(path).ids == ["H₂O"]
    assert_same(old, sample())
    assert sorted(os.listdir(path.parent)) in (["store"], [".store.lock", "store"])  # noqa: PTH208


def test_a_store_is_a_source_that_is_not_reduced_again(tmp_path):
    iron = Structures([26, 26], [[0, 0, 0], [1.4] * 3], [2.8 * np.eye(3)], [[True] * 3], [0, 2], ids=["Fe"])
    iron.save(tmp_path / "iron")
    joined = load([tmp_path / "iron"] * 2, targets=pd.Series({"Fe": 1.5}), store=tmp_path / "both")
    assert (joined.num_atoms.tolist(), joined.properties["target"].tolist()) == ([2, 2], [1.5, 1.5])


class TestPickling:
    def test_it_pickles_as_its_path(self, path, monkeypatch):
        monkeypatch.chdir(path.parent)
        with torch.inference_mode():
            structures = load("store")
        assert structures[[0, 1]].positions.sum() == structures.positions.sum()
        pickled = pickle.dumps(structures)
        monkeypatch.chdir("/")
        assert len(pickled) < 150 + len(str(path))
        assert_same(pickle.loads(pickled), sample())

    def test_spawned_workers_map_it(self, path):
        loader = DataLoader(
            load(path), 2, num_workers=1, multiprocessing_context="spawn", collate_fn=copy.copy
        )
        assert_same(next(iter(loader)), sample())

    @pytest.mark.parametrize(
        "change",
        [
            lambda structures: structures.positions.add_(1),
            lambda structures: structures.properties["energy"][:1].zero_(),
            lambda structures: structures.properties.pop("dos"),
            lambda structures: structures.properties.update(new=torch.ones(2)),
            lambda structures: setattr(structures, "cell", 2 * structures.cell),
            pytest.param(
                lambda structures: structures.properties["energy"].numpy().fill(3),
                marks=pytest.mark.skipif(
                    not Path("/proc/self/pagemap").exists(), reason="needs Linux's page map"
                ),
            ),
        ],
    )
    def test_changes_travel_and_never_reach_the_disk(self, change, path):
        structures, expected = load(path), sample()
        change(structures)
        change(expected)
        assert_same(pickle.loads(pickle.dumps(structures)), expected)
        store.verify(path)

    def test_a_replaced_store_is_never_taken_for_the_old_one(self, path):
        old = load(path)
        pickled = pickle.dumps(old)
        sample()[[1, 0]].save(path)
        assert_same(pickle.loads(pickle.dumps(old)), sample())
        with pytest.raises(StoreError, match="was replaced"):
            pickle.loads(pickled)


class TestDamage:
    @pytest.mark.parametrize("name", sorted(entry.name for entry in VERSION_1.glob("*")))
    @pytest.mark.parametrize("size", [None, 0, 20, -2])
    def test_a_missing_or_truncated_file(self, name, size, path):
        data = (path / name).read_bytes()
        (path / name).unlink() if size is None else (path / name).write_bytes(data[:size])
        with pytest.raises(StoreError, match=name):
            load(path)

    @pytest.mark.parametrize(
        ("name", "values"),
        [
            ("ptr", [0, 6, 5]),
            ("ptr", [1, 2, 5]),
            ("ptr", [0, 2, 4]),
            ("ids_ptr", [0, 3, 99]),
            ("positions", np.zeros((3, 5))),
            ("positions", np.zeros((5, 3), order="F")),
            ("numbers", np.zeros(5)),
            ("numbers", np.array([None] * 5)),
        ],
    )
    def test_an_inconsistent_array(self, name, values, path):
        np.save(path / f"{name}.npy", values)
        with pytest.raises(StoreError, match=f"{name}.npy"):
            load(path)

    @pytest.mark.parametrize(
        "fields",
        [
            {"atoms": 6},
            {"structures": 1},
            {"structures": "2"},
            {"version": "1"},
            {"format": "other"},
            {"arrays": {}},
            {"arrays": []},
            {"properties": {"energy": "../outside"}},
            {"properties": {"energy": "atom_property_0"}},
            {"properties": {"energy": "numbers"}},
        ],
        ids=str,
    )
    def test_an_inconsistent_manifest(self, fields, path):
        edit_manifest(path, lambda manifest: manifest.update(fields))
        with pytest.raises(StoreError, match="damaged"):
            load(path)

    def test_a_newer_store_is_neither_opened_nor_replaced(self, path):
        edit_manifest(path, lambda manifest: manifest.update(version=2, arrays=None))
        with pytest.raises(StoreError, match=r"version 2.*Upgrade"):
            load(path)
        with pytest.raises(StoreError, match="newer"):
            sample().save(path)

    def test_unknown_keys_are_passed_over(self, path):
        edit_manifest(path, lambda manifest: manifest.update(added_later=True))
        assert_same(load(path), sample())

    def test_checksums_find_a_changed_bit(self, path):
        data = (path / "positions.npy").read_bytes()
        (path / "positions.npy").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(StoreError, match=r"positions\.npy does not match its checksum"):
            store.verify(path)


class TestWriting:
    @pytest.mark.parametrize(
        "files",
        [{"target": "text"}, {"target/a.cif": ""}, {"target/manifest.json": "{}"}, {"target/ptr.npy": ""}],
        ids=str,
    )
    def test_what_is_not_a_store_stays_untouched(self, files, tmp_path):
        before = contents(write(tmp_path, files))
        with pytest.raises(StoreError, match="is not a store"):
            sample().save(tmp_path / "target")
        with pytest.raises(StoreError, match="is not a store"):
            load(sample(), store=tmp_path / "target")
        assert contents(tmp_path) == before

    def test_a_user_s_file_in_a_store_is_not_lost(self, path):
        write(path, {"split.json": "[]"})
        with pytest.raises(StoreError, match=r"also holds 'split\.json'"):
            sample().save(path)

    def test_an_empty_folder_and_a_link_are_filled(self, tmp_path):
        (tmp_path / "scratch").mkdir()
        (tmp_path / "link").symlink_to(tmp_path / "scratch")
        sample().save(tmp_path / "link")
        assert (tmp_path / "link").is_symlink()
        assert_same(load(tmp_path / "scratch"), sample())

    def test_too_many_properties_are_refused(self, tmp_path):
        with pytest.raises(StoreError, match="at most 256 properties"):
            sample().replace(properties={str(index): [0, 0] for index in range(300)}).save(tmp_path / "store")

    def test_a_broken_source_leaves_the_old_store(self, path):
        write(path.parent, {"a.xyz": frame("a") * 600 + "1\n"})
        with pytest.raises(StructureError):
            load(path.parent / "a.xyz", store=path)
        assert_same(load(path), sample())
        assert not list(path.parent.glob("*.partial"))

    def test_an_error_of_the_source_is_not_blamed_on_the_store(self, path):
        with pytest.raises(FileNotFoundError):
            load((item or (path / "lost").read_text() for item in (sample(), None)), store=path)

    @pytest.mark.parametrize("room", [0, 200, 1000, 100_000])
    def test_a_full_disk_leaves_the_old_store(self, room, path):
        large = sample()[[0, 1] * (1 if room < 10_000 else 2000)]

        def save_without_room():
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
            with pytest.raises(StoreError, match="cannot be written"):
                large.save(path)

        assert in_child(save_without_room) == 0
        assert_same(load(path), sample())
        assert not list(path.parent.glob("*.partial"))

    def test_a_kill_at_any_line_leaves_a_whole_store_or_none(self, path):
        new, seen, outcomes = sample()[[1]], set(), set()

        def save_until(place):
            def trace(frame, event, argument):
                if frame.f_code.co_filename != writing.__file__:
                    return None
                if frame.f_lineno == place:
                    os.kill(os.getpid(), signal.SIGKILL)
                seen.add(frame.f_lineno)
                return trace

            previous = sys.gettrace()
            sys.settrace(trace)
            new.save(path)
            sys.settrace(previous)

        save_until(None)
        for line in sorted(seen):
            sample().save(path)  # Which also shows that nothing left by the last kill is in the way.
            assert in_child(lambda line=line: save_until(line)) == -signal.SIGKILL
            outcomes.add(len(load(path)) if path.exists() else None)
            if path.exists():
                store.verify(path)
                assert_same(load(path), sample() if len(load(path)) == 2 else new)
        assert outcomes == {2, None, 1}


class TestReuse:
    @pytest.fixture
    def folder(self, tmp_path):
        return write(
            tmp_path / "files", {"a.vasp": poscar(1), "b.vasp": poscar(2), "id_prop.csv": "a,1\nb,2\n"}
        )

    @pytest.fixture
    def builds(self, tmp_path, monkeypatch):
        """Counts, across processes, how often the sources are read."""
        log, read = tmp_path / "log", loading.assemble

        def logged(*arguments):
            with log.open("a") as file:
                file.write(".")
            return read(*arguments)

        monkeypatch.setattr(loading, "assemble", logged)
        return lambda: len(log.read_text())

    def test_an_unchanged_source_is_read_once(self, folder, builds):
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
    def test_other_options_pack_it_again(self, options, folder, builds):
        load(folder, store=folder / "store")
        load(folder, store=folder / "store", **options)
        assert builds() == 2

    def test_other_files_pack_it_again(self, folder):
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

    def test_objects_are_always_packed_again(self, path):
        assert [len(load(items, store=path)) for items in (sample(), sample()[0])] == [2, 1]

    def test_a_damaged_store_is_packed_again(self, folder):
        load(folder, store=folder / "store")
        shutil.copy(folder / "store/pbc.npy", folder / "store/positions.npy")
        assert load(folder, store=folder / "store").numbers.tolist() == [1, 2]

    def test_ranks_that_start_together_build_it_once(self, folder, builds):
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

    def test_the_workers_of_a_killed_rank_give_up_its_lock(self, folder):
        def killed_while_reading():
            loading.Assembly.add = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            load(folder, store=folder / "store", workers=2)

        assert in_child(killed_while_reading) == -signal.SIGKILL
        assert in_child(lambda: load(folder, store=folder / "store")) == 0
