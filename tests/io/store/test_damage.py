"""A damaged store is refused."""

import json

import numpy as np
import pytest

from lazygraph import StoreError, load
from tests.io.inputs import assert_same
from tests.io.store.samples import VERSION_1, sample


def edit_manifest(path, change):
    manifest = json.loads((path / "manifest.json").read_text())
    change(manifest)
    (path / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("name", sorted(entry.name for entry in VERSION_1.glob("*")))
@pytest.mark.parametrize("size", [None, 0, 20, -2])
def test_a_missing_or_truncated_file(name, size, path):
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
def test_an_inconsistent_array(name, values, path):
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
def test_an_inconsistent_manifest(fields, path):
    edit_manifest(path, lambda manifest: manifest.update(fields))
    with pytest.raises(StoreError, match="damaged"):
        load(path)


def test_a_newer_store_is_neither_opened_nor_replaced(path):
    edit_manifest(path, lambda manifest: manifest.update(version=3, arrays=None))
    with pytest.raises(StoreError, match=r"version 3.*Upgrade"):
        load(path)
    with pytest.raises(StoreError, match="newer"):
        sample().save(path)


def test_unknown_keys_are_passed_over(path):
    edit_manifest(path, lambda manifest: manifest.update(added_later=True))
    assert_same(load(path), sample())
