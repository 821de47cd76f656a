import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.spatial
import torch
from ase import Atoms
from ase.build import bulk, make_supercell
from hypothesis import given, settings
from hypothesis import strategies as st
from pymatgen.core import Structure

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, StructureError, Structures, load
from lazygraph.io.cleanup.primitive import may_reduce
from lazygraph.structures.objects import from_ase
from tests.io.inputs import assert_same, assert_same_crystal, real_atoms, warns_if
from tests.shared import shared_path

SUPERCELLS = [
    np.diag([2, 1, 1]),
    [[1, 1, 0], [0, 1, 1], [1, 0, 1]],
    [[1, 2, 0], [0, 1, 0], [3, 0, 3]],
    np.diag([2, 2, -1]),
]


def scrambled(atoms, matrix, rng):
    """A supercell that is turned, moved out of its cell and shuffled."""
    cell = np.asarray(matrix) @ atoms.cell.array
    atoms = make_supercell(atoms, np.sign(np.linalg.det(matrix)) * np.asarray(matrix))
    atoms = Atoms(atoms.numbers, atoms.positions + rng.normal(0, 20, 3), cell=cell, pbc=True)
    atoms.rotate(rng.uniform(0, 360), rng.normal(size=3), rotate_cell=True)
    return atoms[rng.permutation(len(atoms))]


def reduces_with_pymatgen(atoms, tolerance):
    structure = Structure(
        atoms.cell.array, atoms.numbers.tolist(), atoms.positions, coords_are_cartesian=True
    )
    return len(structure.get_primitive_structure(tolerance)) < len(atoms)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from([1e-5, 1e-3, 0.1]), st.sampled_from([0, 0.2, 0.35, 0.5]))
def test_the_screen_misses_nothing_that_pymatgen_finds(seed, tolerance, noise):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 5)
    cell = np.diag(rng.uniform(3, 9, 3)) + rng.uniform(-1, 1, (3, 3))
    base = Atoms(rng.choice([1, 8, 26], size), scaled_positions=rng.random((size, 3)), cell=cell, pbc=True)
    atoms = scrambled(base, SUPERCELLS[rng.integers(len(SUPERCELLS))], rng)
    atoms.positions += rng.uniform(-noise, noise, (len(atoms), 3)) * tolerance
    flags = may_reduce([from_ase(bulk("Si")), from_ase(atoms), from_ase(bulk("Cu"))], tolerance)
    assert not flags[0]
    assert not flags[2]
    assert flags[1] or (noise and not reduces_with_pymatgen(atoms, tolerance))


@pytest.mark.parametrize(("name", "count"), [("crystals", 1000), ("mofs", 20)])
@pytest.mark.slow
def test_the_screen_passes_the_real_cells_that_reduce_and_few_others(name, count):
    images = real_atoms(name, count)
    passed = may_reduce([from_ase(atoms) for atoms in images], 1e-3)
    reduces = np.array([reduces_with_pymatgen(atoms, 1e-3) for atoms in images])
    assert reduces.any()
    assert passed[reduces].all()
    assert passed[~reduces].mean() < 0.01


def with_defect(atoms, defect, index):
    if defect == "vacancy":
        del atoms[index]
    elif defect == "pair of vacancies":
        del atoms[[index - 2, index - 1]]
    elif defect == "dopant":
        atoms.numbers[index] = 79
    else:
        atoms.positions[index, 2] += {"moved": 0.3, "barely moved": 0.01}[defect]
    return atoms


@pytest.mark.parametrize("index", [0, 501])
@pytest.mark.parametrize("defect", ["vacancy", "pair of vacancies", "dopant", "moved", "barely moved"])
@pytest.mark.parametrize(
    "perfect",
    [bulk("Cu", cubic=True).repeat((3, 3, 24)), bulk("NaCl", "rocksalt", 5.6).repeat(7)],
    ids=["Cu", "NaCl"],
)
def test_a_supercell_with_a_defect_is_ruled_out_in_a_few_passes(perfect, defect, index, monkeypatch):
    queried = []

    class CountingTree(scipy.spatial.cKDTree):
        def query(self, points, **options):
            queried.append(len(points))
            return super().query(points, **options)

    monkeypatch.setattr(scipy.spatial, "cKDTree", CountingTree)
    atoms = with_defect(perfect.copy(), defect, index)
    assert not may_reduce([from_ase(atoms)], 1e-3)[0]
    assert sum(queried) < 15 * len(atoms)


@pytest.mark.parametrize("defect", ["vacancy", "dopant", "moved"])
def test_a_supercell_of_a_cell_with_a_defect_still_reduces(defect):
    atoms = with_defect(bulk("Cu", cubic=True).repeat(2), defect, 5)
    assert load([atoms.repeat((1, 3, 1))]).num_atoms.tolist() == [len(atoms)]


def per_atom_graphs(structures, rule):
    graph = GraphBuilder(rule, LineGraph(), device="cpu", dtype=torch.float64)(structures)
    owner = graph.batch[graph.edge_index[0]]
    lengths = torch.zeros(len(structures), dtype=torch.float64).index_add(0, owner, graph.distances)
    return torch.stack([graph.num_edges, graph.num_triplets, lengths]) / graph.num_atoms


def test_supercells_of_real_crystals_come_back_with_the_same_graph():
    rng = np.random.default_rng(0)
    originals = load([atoms for atoms in real_atoms("crystals", 80) if len(atoms) <= 40])
    supercells = [
        scrambled(atoms, SUPERCELLS[index % 4], rng) for index, atoms in enumerate(originals.to_ase())
    ]
    reduced = load(supercells)
    assert reduced.num_atoms.tolist() == originals.num_atoms.tolist()
    assert [entry.atoms_read for entry in reduced.report.reduced] == [len(atoms) for atoms in supercells]
    for atoms, one in zip(supercells, reduced, strict=True):
        assert_same_crystal(atoms.cell.array, atoms.numbers, atoms.positions, one)
    for rule in (Nearest(12), Radius(4.0)):
        torch.testing.assert_close(per_atom_graphs(reduced, rule), per_atom_graphs(originals, rule))


@pytest.mark.parametrize(
    "repeats", [(1, 1, 1), (3, 2, 1), (5, 5, 6)], ids=["conventional", "small", "folded"]
)
def test_the_cartesian_frame_is_kept(repeats):
    atoms = scrambled(bulk("ZnS", "zincblende", 5.4, cubic=True), np.diag(repeats), np.random.default_rng(1))
    structures = load(atoms)
    assert structures.report.reduced == [("0", len(atoms), 2)]
    assert_same_crystal(atoms.cell.array, atoms.numbers, atoms.positions, structures)


def test_no_thermal_snapshot_loses_an_atom():
    whole = load(shared_path("data/forces.extxyz.gz"), primitive=False)
    assert_same(load(shared_path("data/forces.extxyz.gz")), whole)
    # Without their forces only the tolerance protects them. Strained perfect crystals rightly reduce.
    is_thermal = torch.tensor(
        [atoms.info["group"].startswith("AIMD") for atoms in real_atoms("forces", len(whole))]
    )
    snapshots = whole[is_thermal].replace(atom_properties={})
    assert len(snapshots) > 100
    assert_same(load(snapshots), snapshots)


def test_the_tolerance_is_in_angstrom():
    atoms = bulk("Cu", cubic=True) * (2, 1, 1)
    atoms.positions[0, 1] += 0.01
    assert [len(load(atoms, tolerance=tolerance).numbers) for tolerance in (1e-3, 0.05)] == [8, 1]


def test_what_is_left_alone():
    slab, magnet = bulk("W", cubic=True), bulk("W", cubic=True)
    slab.pbc[2] = False
    magnet.set_initial_magnetic_moments([2, -2])
    assert load([slab, magnet, bulk("W", cubic=True)]).num_atoms.tolist() == [2, 2, 1]
    assert_same(load(bulk("Mg")), Structures.from_objects(bulk("Mg")))


@pytest.mark.parametrize(
    "matrix", [np.diag([9, 9, 9]), np.diag([1, 1, 523]), [[7, 1, 0], [-2, 9, 3], [1, 0, 11]]], ids=str
)
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_large_supercell_is_folded(matrix, noise):
    rng = np.random.default_rng(2)
    atoms = scrambled(bulk("ZnO", "wurtzite", 3.25, c=5.2), np.array(matrix), rng)
    atoms.positions += rng.uniform(-noise, noise, atoms.positions.shape)
    structures = load(atoms)
    assert structures.report.reduced == [("0", len(atoms), 4)]
    assert_same_crystal(atoms.cell.array, atoms.numbers, atoms.positions, structures, tolerance=1e-3)


def test_folding_keeps_a_defect_and_a_slow_wave():
    cell = with_defect(bulk("Cu", cubic=True).repeat(3), "vacancy", 5)
    assert load(cell.repeat((2, 3, 1))).num_atoms.tolist() == [107]
    # Each atom is within the tolerance of the next one's place, but not of all.
    chain = bulk("Po", "sc", 3.0).repeat((600, 1, 1))
    chain.positions[:, 1] += 0.05 * np.sin(2 * np.pi * np.arange(600) / 600)
    assert load(chain).num_atoms.tolist() == [600]


def labelled_copper():
    atoms = bulk("Cu", cubic=True)
    atoms.info = {"energy": -8, "free_energy": np.float32(-4), "gap": 1.0, "dipole": [4.0, 0, 8]}
    return [atoms, atoms[:1]]


def test_a_label_of_unknown_kind_keeps_the_cell_and_one_warning_says_so():
    with pytest.warns(UserWarning, match=r"\['dipole'\] were not reduced.*primitive=True") as caught:
        structures = load(labelled_copper() * 200)
    assert [warning.filename for warning in caught] == [__file__]
    assert (structures.num_atoms[0], structures.properties["energy"][0]) == (4, -8)
    assert structures.report.unknown_labels == ["dipole"]


@pytest.mark.parametrize(
    ("name", "atoms", "value"),
    [
        *((name, 1, 2) for name in ("energy", "REF_energy", "Energy", "corrected_total_energy")),
        *((name, 1, 8) for name in ("target", "band_gap", "gap pbe", "log10(K_VRH)", "bulk_modulus_kv")),
        *((name, 1, 8) for name in ("density", "formation_energy_peratom", "energy_above_hull", "Tc")),
        *((name, 4, 8) for name in ("magnetization", "total_energy", "volume", "nsites", "formation_energy")),
        *((name, 4, 8) for name in ("gap_energy", "density_of_states", "charge", "copper_atoms")),
        *((name, 4, 8) for name in ("free_energy_room_temperature", "magnetization_at_tc")),
    ],
)
@pytest.mark.parametrize("way", ["own", "by id", "by file"])
def test_a_label_is_scaled_or_intensive_or_keeps_the_cell(name, atoms, value, way, tmp_path):
    copper, table = bulk("Cu", cubic=True), pd.DataFrame({"id": ["a"], name: [8.0]})
    copper.write(tmp_path / "a.vasp")
    copper.info = {"id": "a", name: 8.0} if way == "own" else {"id": "a"}
    with warns_if(atoms == 4, "were not reduced"):
        structures = load(tmp_path if way == "by file" else copper, targets=None if way == "own" else table)
    assert (len(structures.numbers), structures.properties[name].item()) == (atoms, value)


def test_primitive_true_says_that_the_other_labels_are_intensive():
    properties = load(labelled_copper(), primitive=True).properties
    assert properties["dipole"][0].tolist() == [4, 0, 8]
    assert (properties["energy"][:2].tolist(), properties["gap"][0]) == ([-2, -8], 1)
    assert (properties["free_energy"][0], properties["free_energy"].dtype) == (-1, torch.float32)


def test_extensive_names_exactly_what_scales():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        properties = load(labelled_copper(), extensive=["dipole"]).properties
    assert (properties["energy"].tolist(), properties["dipole"].tolist()) == (
        [-8, -8],
        [[1, 0, 2], [4, 0, 8]],
    )
    with pytest.raises(StructureError, match=r"extensive names \['enrgy'\]"):
        load(labelled_copper(), extensive=["enrgy"])
