"""The limits on what is read at once."""

import gzip
import io

import pytest

from lazygraph import StructureError, load
from lazygraph.io.formats import parsing
from tests.io.inputs import archive, frame, poscar, write


@pytest.mark.parametrize("name", ["a.cif", "a.xyz", "a.json", "a.sdf", "a.traj"])
def test_the_size_of_a_structure_is_limited(name, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", 2**20)
    large = b" " * 2**21 + b"1" if name != "a.json" else b'["' + b" " * 2**21
    write(tmp_path, {name: large, f"{name}.gz": gzip.compress(large)})
    for path in (tmp_path / f"{name}.gz", archive(tmp_path / "set.zip", {name: large})):
        with pytest.raises(StructureError, match="more than 1 MiB"):
            load(path)


def test_a_packed_file_may_reach_the_limit(tmp_path, monkeypatch):
    text = poscar(29) + "\n" * 1000
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", len(text))
    assert load(write(tmp_path, {"a.vasp.gz": gzip.compress(text.encode())})).numbers.tolist() == [29]


@pytest.mark.parametrize("name", ["a.xyz", "a.cif", "a.vasp", "a.pdb", "a.sdf"])
def test_the_lines_of_a_structure_are_limited(name, tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_LINES", 100_000)
    with pytest.raises(StructureError, match="100,000 lines"):
        load(write(tmp_path, {name: "\n" * 200_000 + frame("a")}))


def test_what_is_known_to_be_too_large_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", 100)
    with pytest.raises(StructureError, match="which is the limit"):
        parsing.File("a.cif", "a.cif", 101, lambda: pytest.fail("it was opened")).read_text()
    for name, text in {"a.xyz": "5000001\n\nH 0 0 0\n", "a.gro": "title\n5000001\n"}.items():
        with pytest.raises(StructureError, match="5,000,000 lines"):
            load(write(tmp_path, {name: text}) / name)


@pytest.mark.parametrize("piece", [1, 3, 7, 100])
def test_sections_do_not_depend_on_where_a_read_ends(piece, monkeypatch):
    monkeypatch.setattr(parsing, "_PIECE", piece)
    data = b"a\r\nno END\r\nEND\r\nEND\r\nb\r\nc"
    file = parsing.File("a", "a", len(data), lambda: io.BytesIO(data))
    sections = file.sections("END", lambda line: line.startswith("END"))
    assert list(sections) == [("a\nno END\n", "END\n"), ("", "END\n"), ("b\nc", "")]


def test_a_file_of_many_structures_may_pass_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", 2**20)
    write(tmp_path, {"a.xyz": frame("a", info="note=" + "x" * 10_000) * 300})
    assert len(load(tmp_path / "a.xyz")) == 300


def test_a_file_is_not_read_ahead_to_its_end(tmp_path):
    write(tmp_path, {"b.sdf": "$$$$\n" * 30 + "cut short"})
    with pytest.raises(StructureError, match=r"b\.sdf@0"):  # Its end would give another error.
        load(tmp_path / "b.sdf")


def test_a_small_file_that_breaks_off_is_left_out_whole(tmp_path):
    frames = "1\nlost=1\nH 0 0 0\n" * 1000 + "2\n"
    write(tmp_path, {"a.xyz": frame("a"), "b.xyz.gz": gzip.compress(frames.encode()), "c.xyz": frame("c")})
    with pytest.warns(UserWarning, match=r"Skipped .*b\.xyz"):
        structures = load(tmp_path, errors="skip")
    assert (structures.ids, structures.properties) == (["a.xyz", "c.xyz"], {})
