"""A `Structures` that was pickled with a release is data, and opens whole."""

import pickle
import subprocess
import sys
from pathlib import Path

import lazygraph

PICKLE = Path(__file__).parent / "fixtures/structures_f979418.pickle"


def test_pickled_structures_open_whole(tmp_path):
    structures = pickle.loads(PICKLE.read_bytes())
    structures.save(tmp_path / "store")
    for each in (structures, lazygraph.load(tmp_path / "store"), (structures + structures)[2:]):
        assert each.ids == ["salt", "cuivre é"]
        assert each.positions[1].tolist() == [1.7, 1.9, 2.1]
        assert each.properties["target"].tolist() == [1.5, -2.0]
        assert each.atom_properties["charges"].tolist() == [1, -1, 0]
        assert (each.tags, each.report.converted) == ({}, [])
    assert (structures.report.reduced, structures.report.skipped[0].id) == ([("salt", 8, 2)], "bad.cif")


def test_they_open_before_lazygraph_is_imported():
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).ids[0])"
    assert subprocess.check_output([sys.executable, "-c", script], input=PICKLE.read_bytes()) == b"salt\n"
