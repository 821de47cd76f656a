"""Writing leaves the new store or the old one, and loses nothing else."""

import os
import resource
import signal
import sys

import pytest

from lazygraph import StoreError, StructureError, load
from lazygraph.io import store
from lazygraph.io.store import writing
from tests.io.inputs import assert_same, frame, write
from tests.io.store.samples import in_child, sample


def contents(folder):
    return {entry.relative_to(folder): entry.is_file() and entry.read_bytes() for entry in folder.rglob("*")}


@pytest.mark.parametrize(
    "files",
    [{"target": "text"}, {"target/a.cif": ""}, {"target/manifest.json": "{}"}, {"target/ptr.npy": ""}],
    ids=str,
)
def test_what_is_not_a_store_stays_untouched(files, tmp_path):
    before = contents(write(tmp_path, files))
    with pytest.raises(StoreError, match="is not a store"):
        sample().save(tmp_path / "target")
    with pytest.raises(StoreError, match="is not a store"):
        load(sample(), store=tmp_path / "target")
    assert contents(tmp_path) == before


def test_a_user_s_file_in_a_store_is_not_lost(path):
    write(path, {"split.json": "[]"})
    with pytest.raises(StoreError, match=r"also holds 'split\.json'"):
        sample().save(path)


def test_an_empty_folder_and_a_link_are_filled(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "scratch")
    sample().save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert_same(load(tmp_path / "scratch"), sample())


def test_too_many_properties_are_refused(tmp_path):
    with pytest.raises(StoreError, match="at most 256 properties"):
        sample().replace(properties={str(index): [0, 0] for index in range(300)}).save(tmp_path / "store")


def test_a_broken_source_leaves_the_old_store(path):
    write(path.parent, {"a.xyz": frame("a") * 600 + "1\n"})
    with pytest.raises(StructureError):
        load(path.parent / "a.xyz", store=path)
    assert_same(load(path), sample())
    assert not list(path.parent.glob("*.partial"))


def test_an_error_of_the_source_is_not_blamed_on_the_store(path):
    with pytest.raises(FileNotFoundError):
        load((item or (path / "lost").read_text() for item in (sample(), None)), store=path)


@pytest.mark.parametrize("room", [0, 200, 1000, 100_000])
def test_a_full_disk_leaves_the_old_store(room, path):
    large = sample()[[0, 1] * (1 if room < 10_000 else 2000)]

    def save_without_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        with pytest.raises(StoreError, match="cannot be written"):
            large.save(path)

    assert in_child(save_without_room) == 0
    assert_same(load(path), sample())
    assert not list(path.parent.glob("*.partial"))


@pytest.mark.slow
def test_a_kill_at_any_line_leaves_a_whole_store_or_none(path):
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
