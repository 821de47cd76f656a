"""JSON of JARVIS and pymatgen, and records in every layout."""

import json

import numpy as np
import pytest
from ase.build import molecule
from pymatgen.core import Molecule
from pymatgen.io.ase import AseAtomsAdaptor

from lazygraph import StructureError, load
from tests.io.formats.samples import QUARTZ, read
from tests.io.inputs import composition, poscar, write


def jarvis(count):
    coords = [[0, 0, index / count] for index in range(count)]
    cell = np.diag([3.0, 3.0, 2.5 * count]).tolist()
    return {"lattice_mat": cell, "coords": coords, "elements": ["Cu"] * count, "cartesian": False}


@pytest.mark.parametrize("layout", ["list", "lines", "by id", "under a key"])
def test_layouts(layout, tmp_path):
    records = [{"jid": f"0{count}", "atoms": jarvis(count), "gap": count / 2} for count in (1, 2)]
    text = {
        "list": json.dumps(records, indent=2),
        "lines": "\n".join(map(json.dumps, records)),
        "by id": json.dumps({record["jid"]: record | {"jid": None} for record in records}),
        "under a key": json.dumps({"about": "two", "entries": records}),
    }[layout]
    structures = read(tmp_path, "a.json", text)
    assert (structures.ids, structures.properties["gap"].tolist()) == (["01", "02"], [0.5, 1])
    with pytest.raises(StructureError, match="cut short"):
        read(tmp_path, "a.json", text[:-1])


def test_rows_for_atoms_are_told_from_rows_that_happen_to_fit(tmp_path):
    def record(count):
        labels = {
            "stresses": np.eye(3),
            "forces": np.ones((count, 3)),
            "bader": np.ones(count),
            "k": np.ones(3),
        }
        return {"atoms": jarvis(count)} | {name: values.tolist() for name, values in labels.items()}

    structures = read(tmp_path, "a.json", json.dumps([record(3), record(2)]))
    assert (set(structures.properties), set(structures.atom_properties)) == (
        {"stresses", "k"},
        {"forces", "bader"},
    )


def test_missing_labels_are_nan(tmp_path):
    records = [{"atoms": jarvis(1), "gap": gap} for gap in ("na", "1.5", None, 2)]
    structures = read(tmp_path, "a.json", json.dumps(records))
    np.testing.assert_array_equal(structures.properties["gap"], [np.nan, 1.5, np.nan, 2])
    assert structures.report.incomplete == {"gap": 2}


def test_numbers_that_only_python_s_json_allows(tmp_path):
    records = [{"id": 10**30, "atoms": jarvis(1), "gap": gap} for gap in (np.nan, 1, -np.inf)]
    structures = read(tmp_path, "a.json", json.dumps(records[:2]))
    np.testing.assert_array_equal(structures.properties["gap"], [np.nan, 1])
    assert structures.ids == [str(10**30)] * 2
    with pytest.raises(StructureError, match="gap is infinite"):
        read(tmp_path, "a.json", json.dumps(records))


def test_a_broken_record_is_named(tmp_path):
    records = [
        {"jid": "good", "atoms": jarvis(2)},
        {"jid": "bad", "atoms": jarvis(2), "forces": [[0, 0, 0]]},
    ]
    with pytest.raises(StructureError, match=r"bad \(.*a\.json\): 'forces' has shape \(1, 3\)"):
        read(tmp_path, "a.json", json.dumps(records))
    with pytest.warns(UserWarning, match="Skipped bad"):
        assert load(tmp_path / "a.json", errors="skip").ids == ["good"]


@pytest.mark.parametrize("layout", ["list", "by id"])
def test_a_record_without_its_structure_is_broken_even_if_first(layout, tmp_path):
    records = [{"id": "lost", "atoms": None, "gap": 1}, {"id": "b", "atoms": jarvis(1), "gap": 2}]
    by_id = {record["id"]: record for record in records} | {"about": {"year": 2020}}
    with pytest.raises(StructureError, match=r"lost \(.*holds no structure"):
        read(tmp_path, "a.json", json.dumps(records if layout == "list" else by_id))
    with pytest.warns(UserWarning, match="Skipped lost"):
        structures = load(tmp_path / "a.json", errors="skip")
    assert (structures.ids, structures.properties["gap"].tolist()) == (["b"], [2])
    assert [remark.id for remark in structures.report.skipped] == ["lost"]


def test_pymatgen(tmp_path):
    water = molecule("H2O")
    members = [Molecule(water.numbers, water.positions), AseAtomsAdaptor.get_structure(QUARTZ)]
    structures = read(tmp_path, "a.json", json.dumps([member.as_dict() for member in members]))
    assert [composition(one) for one in structures] == [{"H": 2, "O": 1}, {"Si": 3, "O": 6}]
    assert structures.pbc.all(dim=1).tolist() == [False, True]
    np.testing.assert_allclose(structures.positions[3:], QUARTZ.positions, atol=1e-12)


def test_settings_are_ignored_only_in_a_folder(tmp_path):
    write(tmp_path, {"config.json": '{"epochs": 3}', "a.vasp": poscar(29)})
    assert load(tmp_path).report.ignored == ["config.json"]
    with pytest.raises(StructureError, match="holds no structure"):
        load(tmp_path / "config.json")
