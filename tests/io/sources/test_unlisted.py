"""What `load` makes of structures that a table does not list, of files of frames, and of a run's results."""

import json

import pytest
import torch

from lazygraph import load

POSCAR = "Cu\n1\n{0} 0 0\n0 3 0\n0 0 3\nCu\n1\nDirect\n0 0 0\n"
FRAME = "1\nid={0}\nHe 0 0 0\n"


def assert_gaps(structures, ids, gaps):
    assert list(structures.ids) == ids
    torch.testing.assert_close(structures.properties["gap"], torch.tensor(gaps).double(), equal_nan=True)


def test_files_without_a_row_can_be_kept(tmp_path):
    for length, name in enumerate("abcd", 3):
        (tmp_path / f"{name}.vasp").write_text(POSCAR.format(length))
    (tmp_path / "id_prop.csv").write_text("id,gap\nd,4\nb,2\n")
    structures = load(tmp_path, missing="keep")
    assert_gaps(structures, ["d", "b", "a.vasp", "c.vasp"], [4, 2, torch.nan, torch.nan])
    assert structures.cell[:, 0, 0].tolist() == [6, 4, 3, 5]
    assert (structures.report.unlisted, load(tmp_path).report.unlisted) == ([], ["a.vasp", "c.vasp"])


def test_so_can_frames(tmp_path):
    (tmp_path / "frames.xyz").write_text("".join(map(FRAME.format, "abcd")))
    (tmp_path / "table.csv").write_text("id,gap,note\nd,4,last\nb,2,second\n")
    structures = load(tmp_path / "frames.xyz", targets=tmp_path / "table.csv", missing="keep")
    assert_gaps(structures, ["d", "b", "a", "c"], [4, 2, torch.nan, torch.nan])
    assert list(structures.tags["note"]) == ["last", "second", "", ""]


def test_frames_with_ids_of_their_own_still_know_their_file(tmp_path):
    (tmp_path / "hot.xyz").write_text("".join(map(FRAME.format, "ab")))
    (tmp_path / "cold.xyz").write_text("".join(map(FRAME.format, "cd")))
    structures = load(tmp_path)
    assert list(structures.ids) == list("cdab")
    assert list(structures.tags["source_file"]) == ["cold.xyz", "cold.xyz", "hot.xyz", "hot.xyz"]
    assert not load(tmp_path / "hot.xyz").tags


@pytest.mark.parametrize("folder", [".", "run"])
def test_a_trainings_results_are_no_data(tmp_path, folder):
    (tmp_path / "copper").write_text(POSCAR.format(3))
    (tmp_path / folder / "old_run_1").mkdir(parents=True)
    for name in ("lazygraph.json", "mad", "best_model.pt.partial", "old_run_1/config.json"):
        (tmp_path / folder / name).write_text(json.dumps({"epochs": 1}))
    structures = load(tmp_path, format="poscar")
    assert (list(structures.ids), structures.report.ignored) == (["copper"], [])
