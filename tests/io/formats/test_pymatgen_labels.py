"""The spins, charges and text of objects and of their dicts."""

from datetime import date

import numpy as np
import pytest
from ase.build import bulk
from pymatgen.core import Lattice, Molecule, Species, Structure
from pymatgen.io.ase import AseAtomsAdaptor

from lazygraph import StructureError, Structures, load
from tests.io.formats.public_sets import save
from tests.io.inputs import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["object", "file", "from_objects"])
def read(request, tmp_path):
    return {
        "object": lambda one: load([one]),
        "file": lambda one: load(save(tmp_path / "a.json", one.as_dict())),
        "from_objects": lambda one: Structures.from_objects([one]),
    }[request.param]


def bcc(*species, **options):
    return Structure(Lattice.cubic(2.87), species, [[0, 0, 0], [0.5, 0.5, 0.5]], **options)


def test_opposite_spins_keep_the_cell_whole(read):
    structures = read(bcc(Species("Cr", 0, spin=2), Species("Cr", 0, spin=-2)))
    assert structures.atom_properties["spins"].tolist() == [2, -2]


def test_mixed_valence_keeps_the_cell_whole(read):
    assert read(bcc("Fe2+", "Fe3+")).atom_properties["oxidation_states"].tolist() == [2, 3]


def test_one_valence_does_not_stop_reduction():
    assert load([bcc("Fe2+", "Fe2+")]).numbers.tolist() == [26]


def test_the_spin_of_a_shared_site_is_its_mean():
    shared = {Species("Fe", 2, spin=4): 0.75, Species("Mg", 2): 0.25}
    with pytest.warns(UserWarning, match="changes the composition"):
        structures = load([bcc(shared, "O2-")], disorder="majority")
    assert structures.atom_properties["spins"].tolist() == [3, 0]


def test_a_molecule_s_charge_and_spin(read):
    cation = Molecule(["O", "O"], [[0, 0, 0], [0, 0, 1.1]], charge=1, spin_multiplicity=4)
    for structures in (read(cation), Structures.from_objects([AseAtomsAdaptor.get_atoms(cation)])):
        assert [structures.properties[name].tolist() for name in ("charge", "spin")] == [[1], [4]]


def test_only_a_charged_cell_has_a_charge(read):
    assert read(bcc("Na+", "N3-", charge=-2)).properties["charge"].tolist() == [-2]
    assert not read(bcc("Ni", "Al")).properties


def test_text_becomes_tags(read):
    structures = read(bcc("Ni", "Al", properties={"id": "a", "material_id": "mp-1", "split": "test"}))
    assert structures.tags == {"material_id": ["mp-1"], "split": ["test"]}
    atoms = bulk("Cu")
    atoms.info = {"config_type": "bulk", "made": date(2024, 5, 6), "gap": 1.0}
    assert Structures.from_objects([atoms]).tags == {"config_type": ["bulk"], "made": ["2024-05-06"]}


def test_a_dict_gives_the_arrays_of_its_object():
    random = np.random.default_rng(0)
    lattice = Lattice(4 * np.eye(3) + random.random((3, 3)), pbc=(True, False, True))
    labels = {"magmom": [1.0, 0.5, 2.0] * 3, "selective_dynamics": [[True] * 3] * 9}
    structure = Structure(lattice, ["Si", "O", "H"] * 3, random.random((9, 3)), site_properties=labels)
    assert_same(load([structure.as_dict()]), load([Structure.from_dict(structure.as_dict())]))


def test_a_broken_dict_is_named():
    broken = bcc("Ni", "Al").as_dict()
    broken["sites"][0]["abc"] = [0, 0]
    with pytest.raises(StructureError, match="bad: it cannot be read"):
        load([{"id": "bad", "structure": broken}])


def test_labels_nested_in_an_object_go_by_their_innermost_keys(read):
    nested = {
        "gap": 1.0,
        "outputs": {"gap": 2.0, "forces": [[0, 0, 1]], "pbe": {"e_form": -1.5, "code": "vasp"}},
    }
    crystal = Structure(Lattice.cubic(3.0), ["Fe"], [[0, 0, 0]], properties=nested)
    atoms = bulk("Fe")
    atoms.info = nested | {"adsorbate_info": {"cell": np.eye(2)}}
    for structures in (read(crystal), load(atoms)):
        assert {name: row.item() for name, row in structures.properties.items()} == {"gap": 1, "e_form": -1.5}
        assert structures.atom_properties["forces"].tolist() == [[0, 0, 1]]
        assert structures.tags == {"code": ["vasp"]}
