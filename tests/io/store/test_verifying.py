"""Damage that opening cannot see is found by packing and copying, and never gets new checksums."""

import errno
import json
import pickle
import shutil

import pytest
from typer.testing import CliRunner

from lazygraph import StoreError, load
from lazygraph.cli import app
from lazygraph.io.store import reading, verify, verifying
from tests.io.inputs import assert_same, poscar, write
from tests.io.store.samples import VERSION_1, sample


def flip(file, bit=1):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ bit]))


def rename_label(store, old, new):
    manifest = store / "manifest.json"
    manifest.write_text(manifest.read_text().replace(f'"{old}"', f'"{new}"'))


def pack(source, store):
    return CliRunner().invoke(app, ["pack", str(source), str(store)])


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "files", {"a.vasp": poscar(1), "b.vasp": poscar(2), "id_prop.csv": "a,1\nb,2\n"})


@pytest.fixture
def packed(folder, tmp_path):
    load(folder, store=tmp_path / "packed")
    return tmp_path / "packed"


@pytest.mark.parametrize(
    "damage",
    [
        lambda store: flip(store / "positions.npy"),
        lambda store: flip(store / "property_0.npy"),
        lambda store: flip(store / "report.npy"),
        lambda store: rename_label(store, "target", "targeu"),
        lambda store: (store / "cell.npy").unlink(),
        lambda store: (store / "manifest.json").write_text("{"),
    ],
)
def test_pack_repairs_a_damaged_store(damage, folder, packed):
    damage(packed)
    result = pack(folder, packed)
    assert (result.exit_code, "is damaged" in result.output, "packed again" in result.output) == (
        0,
        True,
        True,
    )
    verify(packed)
    assert_same(load(packed), load(folder))


def test_pack_leaves_a_sound_store_alone(folder, packed):
    before = [entry.stat().st_ino for entry in sorted(packed.iterdir())]
    assert "damaged" not in pack(folder, packed).output
    assert [entry.stat().st_ino for entry in sorted(packed.iterdir())] == before


def test_a_damaged_store_stays_until_there_is_a_new_one_but_is_not_reused(folder, packed):
    flip(packed / "cell.npy")
    assert pack(folder / "gone", packed).exit_code == 1
    assert load(packed).ids == ["a", "b"]
    assert_same(load(folder, store=packed), load(folder))


@pytest.mark.parametrize("target", ["store", "copy"])
def test_pack_refuses_a_damaged_source(target, path):
    flip(path / "positions.npy")
    result = pack(path, path.with_name(target))
    assert (result.exit_code, "positions.npy does not match" in result.output) == (1, True)
    assert not path.with_name("copy").exists()


def changed_in_place(structures):
    structures.cell += 1
    return pickle.loads(pickle.dumps(structures))


@pytest.mark.parametrize(
    "derive",
    [
        lambda stored: stored,
        lambda stored: stored[:1],
        lambda stored: load(stored._path, labels=["energy"]),
        lambda stored: sample() + stored,
        lambda stored: stored.to("cpu").replace(properties=None).replace(ids=["a", "b"]),
        lambda stored: pickle.loads(pickle.dumps(stored[1:])),
        changed_in_place,
    ],
)
def test_what_comes_from_a_damaged_store_is_not_saved(derive, path):
    flip(path / "positions.npy")
    for copy in (lambda each, to: each.save(to), lambda each, to: load(each, store=to)):
        with pytest.raises(StoreError, match=r"positions\.npy does not match its checksum"):
            copy(derive(load(path)), path.with_name("copy"))
    assert not path.with_name("copy").exists()


def test_a_damaged_id_is_damage_and_no_file_to_skip(path):
    flip(path / "ids.npy", 0x80)
    with pytest.raises(StoreError, match=r"ids\.npy.*does not match"):
        load([path], errors="skip", store=path.with_name("copy"))
    with pytest.raises(StoreError, match=r"ids\.npy.*does not match"):
        load(path)


@pytest.fixture
def checksums(monkeypatch):
    """The names of the files that are read for their checksums."""
    names, compute = [], verifying.checksum
    monkeypatch.setattr(verifying, "checksum", lambda file: names.append(file.name) or compute(file))
    return names


def test_opening_and_reuse_do_not_verify_the_store(folder, packed, checksums):
    assert len(load(folder, store=packed)) == len(load(packed)[:2].to_ase()) == 2
    assert list(load(packed, labels={"gap": "target"}).properties) == ["gap"]
    assert checksums == []


def test_many_slices_verify_their_store_once(path, checksums):
    assert len(load(iter(load(path)))) == 2
    assert len(checksums) == len(list(path.glob("*.npy")))


def test_structures_are_saved_after_their_store_is_gone(path):
    stored = load(path)
    shutil.rmtree(path)
    stored.save(path)
    assert_same(load(path), sample())


def test_a_store_of_version_1_verifies_and_keeps_the_digest_that_pickles_hold():
    verify(VERSION_1)
    digest = "7933adf3fc85573370bf2940d16ccb0f58c70d87f914167c0213c14db9f2eb42"
    stored = reading._reopen(str(VERSION_1), digest)
    assert (stored.tags, stored.report.converted) == ({}, [])


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EMFILE, "Too many open files")])
def test_a_machine_at_its_limit_is_no_damage(error, folder, packed, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(reading, "map_array", fail)
    with pytest.raises(type(error)):
        load(folder, store=packed)


def test_a_reused_store_repeats_its_warnings(folder, tmp_path):
    write(
        folder,
        {"c.vasp": "", "b.vasp": poscar(29, a=9).replace("0 0 9", "0 1 9"), "id_prop.csv": "a,1\nb,2\nc,3\n"},
    )
    said = []
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped c|too low") as caught:
            load(folder, errors="skip", store=tmp_path / "store")
        said.append([(str(each.message), each.filename) for each in caught])
    assert said[0] == said[1]
    assert [file for _, file in said[1]] == [__file__] * 2


def test_hidden_files_survive_a_rewrite(path):
    write(path, {".gitignore": "*", ".nfs000000000012abcd00000001": "a deleted array"})
    (path / ".notes").symlink_to("../gone")
    sample()[:1].save(path)
    assert (len(load(path)), (path / ".gitignore").read_text()) == (1, "*")
    assert sorted(entry.name for entry in path.glob(".*")) == [".gitignore", ".notes"]


def test_a_hidden_folder_stops_a_rewrite(path):
    write(path, {".git/HEAD": "main"})
    with pytest.raises(StoreError, match=r"also holds '\.git'"):
        sample().save(path)


def test_only_a_store_that_an_old_release_would_misread_has_version_2(path):
    def version(structures):
        structures.save(path)
        return json.loads((path / "manifest.json").read_text())["version"]

    assert version(sample().replace(tags={"split": ["a", "b"]})) == 2
    assert version(sample().replace(atom_properties={"occupant_0": [[11, 0.5]] * 5})) == 2
    assert version(sample()) == 1
