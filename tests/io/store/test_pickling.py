"""A store pickles as its path, for as long as that stands for its values."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import StoreError, load
from lazygraph.io import store
from tests.io.inputs import assert_same
from tests.io.store.samples import VERSION_1, sample


def test_it_pickles_as_its_path(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with torch.inference_mode():
        structures = load("store")
    assert structures[[0, 1]].positions.sum() == structures.positions.sum()
    pickled = pickle.dumps(structures)
    monkeypatch.chdir("/")
    assert len(pickled) < 150 + len(str(path))
    assert_same(pickle.loads(pickled), sample())


def test_a_pickle_of_release_0_1_opens_its_store(monkeypatch):
    # That release wrote these bytes for the fixture, with its path made relative.
    pickled = (
        b"\x80\x04\x95|\x00\x00\x00\x00\x00\x00\x00\x8c\x1alazygraph.io.store.reading\x94\x8c\x07_reopen"
        b"\x94\x93\x94\x8c\x08store_v1\x94"
        b"\x8c@7933adf3fc85573370bf2940d16ccb0f58c70d87f914167c0213c14db9f2eb42\x94\x86\x94R\x94."
    )
    monkeypatch.chdir(VERSION_1.parent)
    structures = pickle.loads(pickled)
    assert_same(structures, sample())
    assert structures.report == sample().report


@pytest.mark.slow
def test_spawned_workers_map_it(path):
    loader = DataLoader(load(path), 2, num_workers=1, multiprocessing_context="spawn", collate_fn=copy.copy)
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
def test_changes_travel_and_never_reach_the_disk(change, path):
    structures, expected = load(path), sample()
    change(structures)
    change(expected)
    assert_same(pickle.loads(pickle.dumps(structures)), expected)
    store.verify(path)


def test_a_replaced_store_is_never_taken_for_the_old_one(path):
    old = load(path)
    pickled = pickle.dumps(old)
    sample()[[1, 0]].save(path)
    assert_same(pickle.loads(pickle.dumps(old)), sample())
    with pytest.raises(StoreError, match="was replaced"):
        pickle.loads(pickled)
