"""Objects, records, pairs and DataFrames as sources."""

import numpy as np
import pandas as pd
import pytest
from ase.build import bulk
from pymatgen.io.ase import AseAtomsAdaptor

from lazygraph import StructureError, Structures, load
from tests.io.inputs import poscar, write


def test_objects_are_consumed_lazily():
    def structures():
        yield bulk("Cu")
        yield Structures([1], [[np.nan, 0, 0]], np.zeros((1, 3, 3)), [[False] * 3], [0, 1], ids=["bad"])
        yield from [bulk("Cu")] * 1000
        pytest.fail("it was read to the end before any was checked")

    with pytest.raises(StructureError, match="Structure bad: atom 0"):
        load(structures())


def test_a_generator_may_change_and_yield_one_object():
    def steps(wrap):
        atoms = bulk("Cu")
        for step in range(3):
            atoms.positions[0, 0] = step
            yield wrap(atoms)

    for wrap in (lambda atoms: atoms, lambda atoms: (atoms, 1.0), lambda atoms: {"atoms": atoms}):
        assert load(steps(wrap)).positions[:, 0].tolist() == [0, 1, 2]


def test_objects_are_reduced_with_their_targets():
    structures = load(
        [(bulk("Cu", cubic=True), 8), (Structures.from_objects(bulk("W", cubic=True)), 8)], extensive="target"
    )
    assert (structures.num_atoms.tolist(), structures.properties["target"].tolist()) == ([1, 1], [2, 4])


@pytest.mark.parametrize("ids", ["column", "index"])
def test_a_dataframe_of_structures(ids):
    members = [AseAtomsAdaptor.get_structure(bulk(symbol)) for symbol in ("Cu", "Si")]
    forces = [np.ones((1, 3)), np.zeros((2, 3))]
    data = pd.DataFrame(
        {"mbid": ["007", "x"], "crystal": members, "gap": [0, 1.1], "forces": forces, "note": "text"}
    )
    structures = load(data.rename(columns={"mbid": "task_id"}) if ids == "column" else data.set_index("mbid"))
    assert (structures.ids, structures.numbers.tolist()) == (["007", "x"], [29, 14, 14])
    assert {name: values.tolist() for name, values in structures.properties.items()} == {"gap": [0, 1.1]}
    assert structures.atom_properties["forces"][:, 0].tolist() == [1, 0, 0]


def test_a_generator_may_change_and_yield_one_record():
    def records():
        atoms = {"lattice_mat": 2.5 * np.eye(3), "coords": [[0, 0, 0]], "elements": [""], "cartesian": True}
        spectrum = np.zeros(2)
        for symbol, spectrum[:] in (("H", 1), ("He", 2)):
            atoms["elements"][0] = symbol
            yield {"atoms": atoms, "spectrum": spectrum}

    structures = load(records())
    assert structures.numbers.tolist() == structures.properties["spectrum"][:, 0].tolist() == [1, 2]


def test_arrays_that_some_rows_of_a_dataframe_lack_are_nan():
    copper = AseAtomsAdaptor.get_structure(bulk("Cu"))
    rows = [{"structure": copper}, {"structure": copper, "forces": np.ones((1, 3)), "stress": np.ones(6)}]
    structures = load(pd.DataFrame(rows))
    np.testing.assert_array_equal(structures.atom_properties["forces"][:, 0], [np.nan, 1])
    np.testing.assert_array_equal(structures.properties["stress"][:, 0, 0], [np.nan, 1])
    assert structures.report.incomplete == {"forces": 1, "stress": 1}


def test_pairs_are_told_from_two_items(tmp_path):
    copper, silver = bulk("Cu"), AseAtomsAdaptor.get_structure(bulk("Ag")).as_dict()
    assert load([(silver, 1.5)]).properties["target"].tolist() == [1.5]
    for second in (silver, {"structure": silver}, write(tmp_path, {"a.vasp": poscar(47)}) / "a.vasp"):
        assert load([copper, second]).numbers.tolist() == [29, 47]
    with pytest.raises(StructureError, match=r"^Structure 1: it has the target None"):
        load([(copper, 1), (copper, None)])
