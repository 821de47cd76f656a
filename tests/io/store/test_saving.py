"""What is saved comes back, from this release and from the first."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import torch

from lazygraph import Structures, load
from tests.io.inputs import assert_same
from tests.io.store.samples import VERSION_1, sample


def test_version_1_opens():
    structures = load(VERSION_1)
    assert_same(structures, sample())
    assert repr(vars(structures.report)) == repr(vars(sample().report))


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
    iron.replace(ids=["other"]).save(tmp_path / "other")
    targets = pd.Series({"Fe": 1.5, "other": 2.5})
    joined = load([tmp_path / "iron", tmp_path / "other"], targets=targets, store=tmp_path / "both")
    assert (joined.num_atoms.tolist(), joined.properties["target"].tolist()) == ([2, 2], [1.5, 2.5])
