"""A store honours each option of `load`, or refuses it."""

import json

import pandas as pd
import pytest
from ase.build import bulk
from pymatgen.core import Lattice, Structure

from lazygraph import StoreError, StructureError, load
from tests.io.inputs import assert_same, poscar, write


def copper(**labels):
    atoms = bulk("Cu", cubic=True)
    atoms.info = {"id": "a"} | labels
    return atoms


def table(**labels):
    return pd.DataFrame([{"id": "a"} | labels])


@pytest.fixture(params=["new", "slice", "joined", "old", "old slice", "version 1"])
def reduced(request, tmp_path):
    """A store of a reduced cell, which shows that in its manifest, only in its report, or hardly."""
    structures, path = load(copper(energy=8.0, gap=1.0)), tmp_path / "reduced"
    if request.param == "joined":
        structures = structures + load(copper(), primitive=False)[:0]
    (structures[:] if "slice" in request.param else structures).save(path)
    if request.param in ("old", "old slice", "version 1"):
        manifest = json.loads((path / "manifest.json").read_text())
        manifest["reading"] = None if request.param == "version 1" else {"primitive": True, "tolerance": 1e-3}
        (path / "manifest.json").write_text(json.dumps(manifest))
    return path


@pytest.mark.parametrize(
    "options",
    [
        {"primitive": False},
        {"tolerance": 0.1},
        {"extensive": []},
        {"extensive": ["energy", "gap"]},
        {"labels": {"energy": "gap"}},
        {"reader": "alignn"},
        {"elements": ["Cu"]},
    ],
    ids=str,
)
def test_what_would_undo_the_packing_is_refused(reduced, options, tmp_path):
    for source, store in ((reduced, None), ([reduced], None), (reduced, tmp_path / "copy")):
        with pytest.raises(StoreError, match="cannot honour"):
            load(source, store=store, **options)
    assert_same(load(reduced, primitive=True), load(reduced))


@pytest.mark.parametrize("name", ["energy", "magnetization"])
def test_a_table_cannot_give_reduced_cells_a_label_that_may_grow(reduced, name):
    for source in (reduced, load(reduced), load(reduced, labels=["gap"])[:1]):
        with pytest.raises(StructureError, match=rf"primitive cells, but the table's \['{name}'\]"):
            load(source, targets=table(**{name: 8.0}))
    assert load(reduced, targets=table(band_gap=3.0)).properties["band_gap"].tolist() == [3]
    stated = load(reduced, targets=table(**{name: 8.0}), labels=[name], extensive=[])
    assert stated.properties[name].tolist() == [8]


def test_whole_cells_stay_unless_a_reduction_is_asked_for(tmp_path):
    load(copper(energy=8.0), primitive=False, store=tmp_path / "whole")
    for options, atoms in (({}, 4), ({"primitive": False}, 4), ({"primitive": True}, 1)):
        for energy, targets in ((8, None), (4, table(energy=4.0))):
            structures = load(tmp_path / "whole", targets=targets, **options)
            assert (len(structures.numbers), structures.properties["energy"]) == (atoms, energy * atoms / 4)


def test_a_store_whose_cells_were_all_primitive_takes_any_table(tmp_path):
    load(write(tmp_path / "files", {"a.vasp": poscar(29)}), store=tmp_path / "store")
    structures = load(tmp_path / "store", targets=table(energy=2.0), primitive=False)
    assert structures.properties["energy"].tolist() == [2]


def test_reuse_repeats_why_cells_were_kept(tmp_path):
    copper(magnetization=8.0).write(tmp_path / "a.xyz")
    for _ in range(2):
        with pytest.warns(UserWarning, match="were not reduced"):
            load(tmp_path / "a.xyz", store=tmp_path / "store")
    assert load(tmp_path / "store", extensive=["magnetization"]).properties["magnetization"].tolist() == [2]


def test_occupants_that_were_dropped_cannot_be_asked_for(tmp_path):
    alloy = Structure(Lattice.cubic(2.5), [{"Cu": 0.96, "Au": 0.04}], [[0, 0, 0]])
    load(alloy, disorder="majority", store=tmp_path / "store")
    with pytest.raises(StoreError, match='cannot honour disorder="mix"'):
        load(tmp_path / "store", disorder="mix")


def test_a_table_never_shrinks_the_only_copy(tmp_path):
    folder, store = (
        write(tmp_path / "files", {"a.vasp": poscar(1), "b.vasp": poscar(2)}),
        tmp_path / "all.store",
    )
    load(folder, store=store)
    for source in (store, [store], str(tmp_path / "*.store")):
        with pytest.raises(StoreError, match="would overwrite the source"):
            load(source, targets=table(gap=1.0), store=store)
    assert len(load(store)) == 2


def test_a_manifest_of_deep_json_is_damage(reduced):
    (reduced / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(StoreError, match="is damaged"):
        load(reduced)


@pytest.mark.parametrize(
    "part", [lambda whole: whole[:1], lambda whole: whole + whole], ids=["slice", "join"]
)
def test_a_slice_or_a_join_is_not_converted_twice(part, tmp_path):
    units = {"energy": "meV"}
    part(load(copper(energy=8000.0), units=units, primitive=False)).save(tmp_path / "store")
    for source in tmp_path / "store", load(tmp_path / "store", labels=["energy"])[:1]:
        with pytest.warns(UserWarning, match="not applied again"):
            assert load(source, units=units, primitive=False).properties["energy"][0] == 8
