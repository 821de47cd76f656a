"""A store or a pickled `Structures` that a release wrote is data, and opens whole."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lazygraph
from tests.shared import shared_path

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


@pytest.mark.parametrize(
    ("name", "labels", "tags"),
    [
        ("f979418/store", ["energy", "stress", "band_gap", "forces"], []),
        ("9abd0ca/store", ["energy", "stress", "band_gap", "forces"], ["group", "source"]),
        ("9abd0ca/mixed", ["occupant_0", "occupant_1"], ["part"]),
    ],
)
def test_a_released_store_opens_with_all_its_arrays(name, labels, tags):
    folder = shared_path(f"released/{name}")
    store = lazygraph.load(folder)
    assert ([*store.properties, *store.atom_properties], list(store.tags)) == (labels, tags)
    arrays = {field: getattr(store, field) for field in ("numbers", "positions", "cell", "pbc", "ptr")}
    for kind, columns in (("property", store.properties), ("atom_property", store.atom_properties)):
        arrays |= {f"{kind}_{place}": values for place, values in enumerate(columns.values())}
    texts = {"ids": store.ids} | {f"tag_{place}": each for place, each in enumerate(store.tags.values())}
    for field, each in texts.items():
        encoded = [text.encode() for text in each]
        arrays[field] = np.frombuffer(b"".join(encoded), np.uint8)
        arrays[f"{field}_ptr"] = np.cumsum([0, *map(len, encoded)])
    assert arrays.keys() == {path.stem for path in folder.glob("*.npy")} - {"report"}
    for field, values in arrays.items():
        np.testing.assert_array_equal(values, np.load(folder / f"{field}.npy"), err_msg=field)
