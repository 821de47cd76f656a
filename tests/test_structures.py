"""`Structures`, and its conversions from and to the objects of other libraries."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import StructureError, Structures


def fields():
    return {
        "numbers": [1, 2, 3, 4, 5],
        "positions": np.arange(15).reshape(5, 3),
        "cell": np.arange(27).reshape(3, 3, 3),
        "pbc": np.eye(3),
        "ptr": [0, 2, 2, 5],
        "ids": ["007", "", "é\udcff"],
        "properties": {"gap": np.float32([1, 2, 3])},
        "atom_properties": {"charge": [10, 20, 30, 40, 50]},
    }


@pytest.fixture
def three():
    return Structures(**fields())


@pytest.fixture
def salt():
    return pytest.importorskip("ase.build").bulk("NaCl", "rocksalt", 5.641234567)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ptr": [0, 3, 2, 5]}, "ptr is"),
        ({"ptr": [0, 2, 2, 4]}, "ptr is"),
        ({"numbers": [1, 2, 3, 4, 5.5]}, "whole numbers"),
        ({"positions": np.zeros((5, 2))}, r"positions has shape \(5, 2\)"),
        ({"positions": [[0, 0, 0], [0]]}, "rectangular"),
        ({"pbc": 2 * np.eye(3)}, "booleans"),
        ({"ids": ["a"]}, "1 ids for 3"),
        ({"properties": {"gap": [1]}}, "needs 3 rows"),
        ({"atom_properties": {"charge": 1}}, "needs 5 rows"),
    ],
)
def test_bad_fields_are_refused(change, message):
    with pytest.raises(StructureError, match=message):
        Structures(**fields() | change)


@pytest.mark.parametrize("index", [[2, 0], [-1, -3], slice(None, None, -2), torch.tensor([2, 0])])
def test_indexing(index, three):
    picked = three[index]
    assert (picked.ids, picked.ptr.tolist(), picked.numbers.tolist()) == (
        ["é\udcff", "007"],
        [0, 3, 5],
        [3, 4, 5, 1, 2],
    )
    assert picked.cell[:, 0, 0].tolist() == [18, 0]
    assert picked.properties["gap"].tolist() == [3, 1]
    assert picked.atom_properties["charge"].tolist() == [30, 40, 50, 10, 20]


def test_integers_masks_and_nothing(three):
    assert [len(three[index]) for index in (1, [True, False, True], [], slice(5, None))] == [1, 2, 0, 0]
    with pytest.raises(IndexError):
        three[3]
    with pytest.raises(TypeError):
        three["007"]


def test_a_slice_does_not_carry_the_whole(three):
    assert three[:1].positions.untyped_storage().nbytes() == 2 * 3 * 8


def test_a_loader_fetches_whole_batches(three):
    assert list(DataLoader(three, 2, collate_fn=lambda batch: list(batch.ids))) == [["007", ""], ["é\udcff"]]


def test_joining_fills_with_nan(three):
    joined = three[[]] + three + three[0].replace(properties={"mass": [4]}, atom_properties={})
    assert (joined.ptr.tolist(), joined.ids[-2:]) == ([0, 2, 2, 5, 7], ["é\udcff", "007"])
    np.testing.assert_array_equal(joined.properties["gap"], np.float32([1, 2, 3, np.nan]), strict=True)
    np.testing.assert_array_equal(joined.properties["mass"], [np.nan] * 3 + [4])
    np.testing.assert_array_equal(joined.atom_properties["charge"][4:], [50, np.nan, np.nan])


def test_pickling(three):
    copy = pickle.loads(pickle.dumps(three))
    assert copy.ids == three.ids
    assert torch.equal(copy.positions, three.positions)


def test_what_counts_as_a_pair(salt):
    gather = Structures.from_objects
    assert gather((salt, 1.0)).properties["target"].tolist() == [1.0]
    assert gather([salt, [1, 2]]).properties["target"].tolist() == [[1, 2]]
    assert (gather((salt, salt)).ids, len(gather([]))) == (["0", "1"], 0)
    np.testing.assert_array_equal(gather((salt, (gather(salt), 2))).properties["target"], [np.nan, 2])
    assert gather([(salt, torch.ones(2))] * 3).properties["target"].dtype == torch.float32


def test_mixed_items_keep_their_order(salt, three):
    salt.info["id"] = 42
    assert Structures.from_objects([three[0], salt, salt.copy(), three[2]]).ids == [
        "007",
        "42",
        "42",
        "é\udcff",
    ]


def test_bad_items_are_named(salt):
    with pytest.raises(TypeError, match="Item 2 is a str"):
        Structures.from_objects([salt, salt, "salt.cif"])
    with pytest.raises(StructureError, match="target 'high'"):
        Structures.from_objects((salt, "high"))


def test_objects_are_copied(salt):
    def steps():
        for step in range(2):
            salt.positions[0, 0] = step
            yield salt

    structures = Structures.from_objects(steps())
    single = Structures.from_objects(salt)
    salt.positions[:] = 9
    assert (structures.positions[::2, 0].tolist(), single.positions[0, 0]) == ([0, 1], 1)


def test_a_live_calculator_gives_only_current_results():
    build, emt = pytest.importorskip("ase.build"), pytest.importorskip("ase.calculators.emt")
    atoms = build.bulk("Cu") * (2, 1, 1)
    atoms.calc = emt.EMT()
    energy = atoms.get_potential_energy()
    assert Structures.from_objects(atoms).properties["energy"].tolist() == [energy]
    atoms.rattle()
    assert Structures.from_objects(atoms).properties == {}


def test_to_ase_and_back(salt):
    stress = torch.tensor([[[1.0, 6, 5], [6, 2, 4], [5, 4, 3]]])
    structures = Structures.from_objects(salt).replace(
        ids=["007"],
        properties={"energy": [-1.5], "stress": stress, "gap": [5.0]},
        atom_properties={"forces": np.ones((2, 3)), "bader": [1, -1]},
    )
    [atoms] = structures.to_ase()
    assert atoms == salt
    assert (atoms.get_potential_energy(), atoms.get_stress().tolist()) == (-1.5, [1, 2, 3, 4, 5, 6])
    assert isinstance(atoms.info["gap"], float)
    back = Structures.from_objects(atoms)
    assert back.ids == ["007"]
    torch.testing.assert_close(
        (back.properties, back.atom_properties), (structures.properties, structures.atom_properties)
    )


def test_pymatgen(salt):
    core = pytest.importorskip("pymatgen.core")
    lattice = core.Lattice(salt.cell.array, pbc=(True, True, False))
    slab = core.Structure(
        lattice, ["Na+", "Cl-"], [[0, 0, 0], [0.5] * 3], properties={"material_id": "mp-1", "gap": 5}
    )
    slab[0].properties["magmom"] = 1.5
    structures = Structures.from_objects([slab, core.Molecule(["D"], [[1, 2, 3]])])
    assert (structures.ids, structures.numbers.tolist()) == (["mp-1", "1"], [11, 17, 1])
    assert structures.pbc.sum(dim=1).tolist() == [2, 0]
    np.testing.assert_array_equal(structures.positions, [*slab.cart_coords, [1, 2, 3]])
    np.testing.assert_array_equal(structures.atom_properties["magmom"], [1.5, np.nan, np.nan])
    slab[1] = {"Cl": 0.5, "Br": 0.5}
    with pytest.raises(StructureError, match="site 1 is 50% Cl and 50% Br"):
        Structures.from_objects(slab)


@pytest.mark.parametrize("cartesian", [False, True])
def test_jarvis_and_its_dict_agree_bit_for_bit(cartesian):
    jarvis = pytest.importorskip("jarvis.core.atoms")
    rng = np.random.default_rng(0)
    cell = 5 * np.eye(3) + rng.random((3, 3))
    data = jarvis.Atoms(cell, rng.random((7, 3)), ["Si"] * 7, cartesian=cartesian).to_dict()
    atoms = jarvis.Atoms.from_dict(data)
    for item in (atoms, data):
        structures = Structures.from_objects(item)
        np.testing.assert_array_equal(structures.positions, atoms.cart_coords)
        np.testing.assert_array_equal(structures.cell[0], cell)


def lone_atom(**fields):
    return Structures([1], [[0, 0, 0]], np.zeros((1, 3, 3)), [[False] * 3], [0, 1], **fields)


@pytest.mark.parametrize("ids", [torch.tensor([7]), np.array([7]), np.array([b"7"])])
def test_ids_from_arrays_are_plain_text(ids):
    assert lone_atom(ids=ids).ids == ["7"]


def test_whole_numbers_keep_their_precision_beside_narrow_floats():
    whole, narrow = (lone_atom(properties={"n": values}) for values in ([2**24 + 1], torch.ones(1)))
    assert (whole + narrow).properties["n"].tolist() == [2**24 + 1, 1]
    assert (narrow + whole).properties["n"].tolist() == [1, 2**24 + 1]
    assert (whole + whole).properties["n"].dtype == torch.int64


def test_one_object_gives_what_it_gives_among_others(salt):
    salt.arrays["positions"] = np.asfortranarray(salt.positions, dtype=np.float32)
    salt.arrays["spins"] = np.arange(len(salt), dtype=">f4")
    salt.info = {"id": "é", "gap": np.float32(5), "tensor": np.eye(3, dtype=int)}
    alone, among = Structures.from_objects(salt), Structures.from_objects([salt, salt])[0]
    for name in ("numbers", "positions", "cell", "pbc", "ptr", "properties", "atom_properties"):
        torch.testing.assert_close(getattr(alone, name), getattr(among, name), rtol=0, atol=0)
    assert alone.ids == among.ids == ["é"]


@pytest.mark.parametrize("count", [1, 2])
def test_fractional_atomic_numbers_are_not_rounded(salt, count):
    salt.arrays["numbers"] = salt.numbers + 0.5
    with pytest.raises(TypeError, match="cast"):
        Structures.from_objects([salt] * count)


def test_fields_on_a_device_are_not_read_where_their_types_say_enough():
    """The device "meta" has no values, so any read from it is an error."""
    structures = Structures([1, 1], np.eye(2, 3), np.eye(3)[None], [[True] * 3], [0, 2]).to("meta")
    moved = structures.replace(positions=structures.positions.float(), cell=2 * structures.cell)
    assert moved.positions.dtype == torch.float64
    assert (
        Structures(moved.numbers.int(), moved.positions, moved.cell, moved.pbc, [0, 2]).numbers.dtype
        == torch.int64
    )
    with pytest.raises(StructureError, match="positions has shape"):
        structures.replace(positions=structures.positions[:1])
