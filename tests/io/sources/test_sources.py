"""Folders, globs and archives: what is read, under which id, and in which order."""

import gzip
import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk

from lazygraph import StructureError, load
from tests.io.inputs import archive, assert_same, frame, poscar, write

DATASET = {
    "b.vasp": poscar(2),
    "c.vasp.gz": gzip.compress(poscar(3).encode()),
    "a.vasp": poscar(1),
    "more/POSCAR": poscar(4),
    "notes.txt": "not a structure",
    "._a.vasp": b"\0\5",
}
TABLE = {"id_prop.csv": "c,3\nmore/POSCAR,4\na,1\n"}


def test_importing_needs_only_torch_and_numpy():
    code = (
        "import sys, numpy, torch; before = set(sys.modules); import lazygraph; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    imported = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert set(imported.split()) - {"numpy", "torch"} == {"lazygraph"}


def test_a_folder(tmp_path):
    (write(tmp_path, DATASET) / "more/loop").symlink_to(tmp_path)
    structures = load(tmp_path)
    assert structures.ids == ["a.vasp", "b.vasp", "c.vasp.gz", "more/POSCAR"]
    assert structures.numbers.tolist() == [1, 2, 3, 4]
    assert structures.report.ignored == ["notes.txt"]


@pytest.mark.parametrize("name", ["set.zip", "set.tar", "set.tgz"])
@pytest.mark.parametrize("prefix", ["", "./", "top/level/"])
@pytest.mark.parametrize("members", [DATASET, DATASET | TABLE], ids=["bare", "labelled"])
def test_an_archive_gives_what_its_folder_gives(name, prefix, members, tmp_path):
    expected = load(write(tmp_path / "folder", members))
    members = {prefix + name: data for name, data in members.items()} | {"__MACOSX/a.vasp": "junk"}
    path = archive(tmp_path / name, members)
    for found in (load(path), load(path, store=tmp_path / "store")):
        assert_same(found, expected)
        assert found.report == expected.report


@pytest.mark.parametrize("name", ["set.zip", "set.tar"])
def test_members_are_never_written_by_their_names(name, tmp_path, monkeypatch):
    bulk("Cu").write(tmp_path / "source.traj")
    data = (tmp_path / "source.traj").read_bytes()
    (scratch := tmp_path / "deep/scratch").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    path = archive(
        tmp_path / name, {"../../up.traj": data, f"{tmp_path}/absolute.traj": data, "plain.traj": data}
    )
    before = set(tmp_path.rglob("*"))
    assert load(path).numbers.tolist() == [29] * 3
    assert set(tmp_path.rglob("*")) == before


def test_a_link_in_an_archive_is_not_followed(tmp_path):
    link = tarfile.TarInfo("a.vasp")
    link.type, link.linkname = tarfile.SYMTYPE, str(write(tmp_path, {"b.vasp": poscar(1)}) / "b.vasp")
    with tarfile.open(tmp_path / "set.tar", "w") as packed:
        packed.addfile(link)
    with pytest.raises(StructureError, match="is a link"):
        load(tmp_path / "set.tar")


@pytest.mark.parametrize(
    ("name", "size"), [("set.zip", 300), ("set.tgz", 150), ("set.tar", 1024), ("set.tar", 1600)]
)
def test_a_truncated_archive_is_refused(name, size, tmp_path):
    path = archive(tmp_path / name, DATASET)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(StructureError, match="damaged or cut short"):
        load(path, errors="skip")


def test_globs_and_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(
        write(tmp_path, {"x/run[1]/POSCAR": poscar(1), "x/run2/POSCAR": poscar(2), "b.vasp": poscar(3)})
    )
    assert load("x/*/POSCAR").ids == load("x/**").ids == ["run2/POSCAR", "run[1]/POSCAR"]
    assert load("x/run[1]").numbers.tolist() == [1]
    assert load(["x/run2/POSCAR", tmp_path / "b.vasp"]).ids == ["x/run2/POSCAR", "b.vasp"]
    assert load(tmp_path.glob("*.vasp")).ids == ["b.vasp"]
    assert load(["b.vasp", bulk("Cu"), "x"]).numbers.tolist() == [3, 29, 2, 1]
    with pytest.warns(UserWarning, match="Skipped lost"):
        assert load(["lost.vasp", "b.vasp"], errors="skip").report.skipped[0].id == "lost.vasp"


def test_each_folder_of_a_list_has_its_own_table(tmp_path):
    write(
        tmp_path,
        {"x/a.vasp": poscar(1), "x/id_prop.csv": "a,1", "y/a.vasp": poscar(2), "y/id_prop.csv": "a,2"},
    )
    structures = load([tmp_path / "y", tmp_path / "x"])
    assert (structures.ids, structures.properties["target"].tolist()) == (["y/a", "x/a"], [2, 1])


RUNS = {"runs/a/POSCAR": poscar(1), "runs/b/POSCAR": poscar(2), "runs/b/only.vasp": poscar(3)}


def test_only_names_that_repeat_get_their_folder(tmp_path):
    frames = frame("") * 2
    write(tmp_path, RUNS | {"runs/POSCAR": poscar(4), "runs/a/md.xyz": frames, "runs/notes.txt": ""})
    archive(tmp_path / "runs/c.zip", {"md.xyz": frames})
    structures = load(tmp_path / "runs/*")
    assert structures.ids == [
        *("POSCAR", "a/POSCAR", "a/md.xyz@0", "a/md.xyz@1"),
        *("b/POSCAR", "only.vasp", "c.zip/md.xyz@0", "c.zip/md.xyz@1"),
    ]
    assert structures.numbers.tolist() == [4, 1, 29, 29, 2, 3, 29, 29]
    assert structures.report.ignored == ["notes.txt"]


def test_a_folder_before_a_name_makes_no_new_repeat(tmp_path):
    write(tmp_path, RUNS | {"runs/c/a/POSCAR": poscar(4)})
    assert load(tmp_path / "runs/*").ids == [f"{tmp_path}/runs/a/POSCAR", "b/POSCAR", "only.vasp", "a/POSCAR"]


@pytest.mark.parametrize(
    "ids", [["only", "b/POSCAR", "a/POSCAR"], ["b/only.vasp", "runs/b/POSCAR", "runs/a/POSCAR"]]
)
def test_a_table_names_the_files_of_several_folders_by_any_distinct_path(ids, tmp_path):
    structures = load(write(tmp_path, RUNS) / "runs/*", targets=pd.Series([3, 2, 1], ids))
    assert structures.ids == ids
    assert structures.numbers.tolist() == structures.properties["target"].tolist() == [3, 2, 1]


def test_one_row_does_not_label_the_files_of_several_folders(tmp_path):
    with pytest.raises(StructureError, match=r"several files have this name\. Write it as in 'a/POSCAR'"):
        load(write(tmp_path, RUNS) / "runs/*", targets=pd.Series({"POSCAR": 1}))


def test_one_table_for_several_folders(tmp_path):
    write(
        tmp_path, {"x/a.vasp": poscar(1), "y/b.vasp": poscar(2), "y/c.vasp": poscar(3), "t.csv": "b,2\na,1"}
    )
    structures = load([tmp_path / "x", tmp_path / "y"], targets=tmp_path / "t.csv")
    assert structures.numbers.tolist() == structures.properties["target"].tolist() == [2, 1]
    assert (structures.ids, structures.report.unlisted) == (["b", "a"], ["c.vasp"])


def test_alignn_s_zipped_records_come_first(tmp_path):
    atoms = {
        "lattice_mat": (3 * np.eye(3)).tolist(),
        "coords": [[0, 0, 0]],
        "elements": ["Cu"],
        "cartesian": True,
    }
    archive(
        tmp_path / "id_prop.json.zip",
        {"id_prop.json": json.dumps([{"jid": "007", "atoms": atoms, "target": 2}])},
    )
    structures = load(tmp_path)
    assert (structures.ids, structures.properties["target"].tolist()) == (["007"], [2])


def test_ids_of_frames(tmp_path):
    write(tmp_path, {"one.xyz": frame("own"), "two.xyz": frame("x") + "1\n\nH 0 0 0\n"})
    assert load(tmp_path).ids == ["one.xyz", "x", "two.xyz@1"]
    assert load(tmp_path / "one.xyz").ids == ["own"]


@pytest.mark.parametrize("source", ["lost.cif", "lost/*.cif", ""])
def test_a_missing_path(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StructureError) as caught:
        load(source, errors="skip")
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("content", [{}, {"config.json": "{}"}, {"notes.txt": ""}])
def test_a_folder_without_structures(content, tmp_path):
    with pytest.raises(StructureError, match="Check the path"):
        load(write(tmp_path, content))


@pytest.mark.parametrize(
    "options",
    [
        {"errors": "ignore"},
        {"disorder": True},
        {"tolerance": 0},
        {"tolerance": np.nan},
        {"format": "x"},
        {"workers": -1},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load([], **options)


@pytest.mark.parametrize("source", [3, None, [3], io.StringIO("1\n\nH 0 0 0\n")])
def test_bad_sources(source):
    with pytest.raises(TypeError):
        load(source)


def test_nothing_gives_empty_structures(tmp_path):
    assert len(load([])) == len(load(iter([]), store=tmp_path / "store")) == 0


@pytest.mark.parametrize("source", ["runs", "runs.zip"])
def test_a_table_may_name_the_top_folder(source, tmp_path):
    members = {"runs/a/POSCAR": poscar(1), "runs/b/POSCAR": poscar(2)}
    write(tmp_path, members | {"labels.csv": "runs/b/POSCAR,2\nruns/a/POSCAR,1\n"})
    archive(tmp_path / "runs.zip", members)
    structures = load(tmp_path / source, targets=tmp_path / "labels.csv")
    assert structures.numbers.tolist() == structures.properties["target"].tolist() == [2, 1]


def test_files_without_a_row_can_be_kept(tmp_path):
    files = {f"{name}.vasp": poscar(number) for number, name in enumerate("abcd", 1)}
    structures = load(write(tmp_path, files | {"id_prop.csv": "id,gap\nd,4\nb,2\n"}), missing="keep")
    assert (structures.ids, structures.numbers.tolist()) == (["d", "b", "a.vasp", "c.vasp"], [4, 2, 1, 3])
    np.testing.assert_array_equal(structures.properties["gap"], [4, 2, np.nan, np.nan])
    assert (structures.report.unlisted, load(tmp_path).report.unlisted) == ([], ["a.vasp", "c.vasp"])


def test_frames_without_a_row_can_be_kept(tmp_path):
    write(tmp_path, {"a.xyz": "".join(map(frame, "abcd")), "a.csv": "id,gap,note\nd,4,last\nb,2,second\n"})
    structures = load(tmp_path / "a.xyz", targets=tmp_path / "a.csv", missing="keep")
    assert (structures.ids, structures.tags["note"]) == (["d", "b", "a", "c"], ["last", "second", "", ""])
    np.testing.assert_array_equal(structures.properties["gap"], [4, 2, np.nan, np.nan])


def test_frames_with_ids_of_their_own_still_know_their_file(tmp_path):
    write(tmp_path, {"hot.xyz": frame("a") + frame("b"), "cold.xyz": frame("c") + frame("d")})
    structures = load(tmp_path)
    assert structures.ids == list("cdab")
    assert structures.tags["source_file"] == ["cold.xyz", "cold.xyz", "hot.xyz", "hot.xyz"]
    assert not load(tmp_path / "hot.xyz").tags


@pytest.mark.parametrize("folder", [".", "run"])
def test_a_trainings_results_are_no_data(tmp_path, folder):
    names = ("lazygraph.json", "mad", "best_model.pt.partial", "old_run_1/config.json")
    write(tmp_path, {"copper": poscar(29)} | {f"{folder}/{name}": '{"epochs": 1}' for name in names})
    structures = load(tmp_path, format="poscar")
    assert (structures.ids, structures.report.ignored) == (["copper"], [])
