"""Which labels `lazygraph train` finds in its files, and in which units."""

import json
from pathlib import Path

import numpy as np
import pytest

from lazygraph import StructureError
from lazygraph.alignn.configs import read_config
from lazygraph.alignn.runs.reading import Reading
from lazygraph.alignn.runs.training_data import Keys, read_training_data
from tests.alignn import reference
from tests.alignn.commands import FORCE_FIELD, MARKS, PROPERTY_MODEL, train, write_config
from tests.alignn.reference import prototype_records

pytestmark = MARKS


@pytest.mark.parametrize("source", ["data", "data/id_prop.json"])
@pytest.mark.parametrize("id_key", ["jid", "name"])
def test_records_keep_their_ids_and_their_unit_of_stress(source, id_key):
    atoms = prototype_records()[0]["atoms"]
    labels = {
        "total_energy": 1.0,
        "forces": [[0, 0, 1]] * len(atoms["elements"]),
        "stress": [2, 2, 2, 0, 0, 0],
    }
    Path("data").mkdir()
    Path("data/id_prop.json").write_text(json.dumps([{"atoms": atoms, id_key: "mine"} | labels]))
    config = read_config({"model": FORCE_FIELD})
    structures, _ = read_training_data(source, config, Reading("lazygraph"), Keys(id_key))
    assert list(structures.ids) == ["mine"]
    np.testing.assert_array_equal(structures.properties["stresses"][0], 2 * np.eye(3))


@pytest.mark.parametrize(("reader", "id_key"), [("lazygraph", "jid"), ("alignn", "jid"), ("lazygraph", "no")])
def test_the_target_is_total_energy_or_the_only_label(reader, id_key):
    def targets(**labels):
        atoms = prototype_records()[0]["atoms"]
        others = {id_key: 7, "formula": "C", "modes": [], "forces": [[0, 0, 1]] * len(atoms["elements"])}
        Path("id_prop.json").write_text(json.dumps([{"atoms": atoms} | others | labels]))
        config = read_config({"model": PROPERTY_MODEL})
        return read_training_data(".", config, Reading(reader), Keys(id_key))[0].properties["target"].tolist()

    assert targets(gap=1.5) == targets(target=1.5, gap=2) == targets(total_energy=1.5, target=2) == [1.5]
    with pytest.raises(StructureError, match=r"labels \['gap', 'mass'\]. Choose with --target_key"):
        targets(gap=1, mass=2)
    with pytest.raises(StructureError, match="no target"):
        targets()


def test_ases_energies_and_stresses_become_alignns():
    from ase.io import write

    frames = reference.real_atoms("forces", 12, 54)
    write("frames.extxyz", frames)
    write_config(FORCE_FIELD, epochs=1, neighbor_strategy="pure_torch")
    assert "'energy' per atom" in train("frames.extxyz", "--target_key", "energy").stderr
    result, atoms = json.loads(Path("ours/Test_results.json").read_text())[-1], frames[-1]
    assert result["target_out"] == pytest.approx([atoms.get_potential_energy() / len(atoms)])
    np.testing.assert_allclose(result["target_grad"], atoms.get_forces(), atol=1e-6)
    np.testing.assert_allclose(
        result["target_stress"][0], 160.21766 * atoms.get_stress(voigt=False), atol=1e-4
    )
