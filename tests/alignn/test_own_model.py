"""The model `lazygraph` sees geometry, is smooth, and gives the same for every cell."""

import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.md.verlet import VelocityVerlet

from lazygraph import Structures
from lazygraph.alignn import Predictor
from lazygraph.alignn.config import FADING_NEAREST, FADING_RADIUS, read_config
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.benchmark.prototypes import load_prototypes
from tests.alignn import commands
from tests.alignn.commands import OUR_MODEL, metal_frames, run, write_metal_frames

pytestmark = commands.MARKS
CPU = torch.device("cpu")
CUTOFF, ANGLE_CUTOFF = 4.0, 3.0


def outputs(strategy, structures, fused=True, symmetry=True, with_forces=False):
    """Return the network, with the same random weights each time, and its outputs in float64."""
    settings = {"cutoff": CUTOFF, "three_body_cutoff": ANGLE_CUTOFF, "dtype": "float64", "model": OUR_MODEL}
    config = read_config(settings | {"neighbor_strategy": strategy})
    torch.manual_seed(0)
    network = Alignn(config, fused)
    graph = NetworkGraphs(config, CPU, symmetry)(Structures.from_objects(structures), 1e-12)
    return network, network(graph, with_forces, with_forces)


@pytest.fixture(scope="module")
def force_field(tmp_path_factory):
    folder = tmp_path_factory.mktemp("force_field")
    write_metal_frames(folder / "frames.extxyz", 24)
    config = {"epochs": 12, "dtype": "float64", "cutoff": CUTOFF, "model": OUR_MODEL}
    commands.write_json(folder / "settings.json", config)
    flags = "--root_dir", folder / "frames.extxyz", "--config_name", folder / "settings.json"
    run("train", *flags, "--output_dir", folder / "run")
    return folder / "run"


@pytest.mark.parametrize("strategy", [FADING_NEAREST, FADING_RADIUS])
def test_it_tells_structures_of_one_element_apart(strategy):
    irons = [bulk("Fe", "bcc", 2.87), bulk("Fe", "fcc", 3.6), bulk("Fe", "sc", 2.4), bulk("Fe", "fcc", 3.7)]
    out = outputs(strategy, irons)[1]["out"]
    assert torch.pdist(out).min() > 1e-5


@pytest.mark.parametrize("strategy", [FADING_NEAREST, FADING_RADIUS])
def test_symmetry_and_fusing_change_nothing(strategy):
    crystals = [*load_prototypes()[:60:6].to_ase(), molecule("CH4"), molecule("C6H6"), Atoms("H")]
    results = []
    for fused, symmetry in ((False, False), (False, True), (True, False), (True, True)):
        with_forces = strategy == FADING_RADIUS
        network, found = outputs(strategy, crystals, fused, symmetry, with_forces)
        sum(values.square().sum() for values in found.values()).backward()
        results.append((found, [each.grad for each in network.parameters() if each.grad is not None]))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("strategy", [FADING_NEAREST, FADING_RADIUS])
def test_any_cell_of_a_crystal_gives_the_same(strategy):
    turned = bulk("NaCl", "rocksalt", 5.6, orthorhombic=True).repeat((1, 2, 1))[::-1]
    turned.rotate(37, (1, 2, 3), rotate_cell=True)
    out = outputs(
        strategy, [bulk("NaCl", "rocksalt", 5.6), bulk("NaCl", "rocksalt", 5.6, cubic=True), turned]
    )
    torch.testing.assert_close(out[1]["out"], out[1]["out"][:1].expand(3, 1), rtol=0, atol=1e-12)


def test_a_property_is_continuous_as_a_neighbor_leaves():
    """As bcc is stretched, two of the six second neighbors tie with the others, and then fade out."""
    crystals = [
        Atoms("CsCl", scaled_positions=[(0, 0, 0), (0.5, 0.5, 0.5)], cell=(3, 3, c), pbc=True)
        for c in np.linspace(2.95, 3.15, 101)
    ]
    graph = NetworkGraphs(read_config({"neighbor_strategy": FADING_NEAREST, "model": OUR_MODEL}), CPU)
    assert len(graph.count(Structures.from_objects(crystals)).num_edges.unique()) > 1
    slopes = outputs(FADING_NEAREST, crystals)[1]["out"][:, 0].diff().abs()
    # A jump would stand out from the steps on both of its sides.
    assert (slopes[1:-1] < 1.5 * torch.maximum(slopes[:-2], slopes[2:])).all()


@pytest.mark.parametrize("cutoff", [CUTOFF, ANGLE_CUTOFF])
def test_energy_and_forces_are_continuous_at_each_cutoff(cutoff):
    sides = [Atoms("CuAuO", [(0, 0, 0), (-1.2, 1.9, 0), (cutoff + by, 0, 0)]) for by in (-1e-7, 1e-7)]
    config = read_config(
        {
            "neighbor_strategy": FADING_RADIUS,
            "cutoff": CUTOFF,
            "three_body_cutoff": ANGLE_CUTOFF,
            "model": OUR_MODEL,
        }
    )
    counts = NetworkGraphs(config, CPU).count(Structures.from_objects(sides))
    inside, outside = counts.num_edges if cutoff == CUTOFF else counts.num_triplets
    assert inside > outside
    found = outputs(FADING_RADIUS, sides, with_forces=True)[1]
    torch.testing.assert_close(*found["out"], rtol=0, atol=1e-8)
    torch.testing.assert_close(*found["forces"].split(3), rtol=0, atol=1e-6)


def test_it_learns_forces_and_stress_without_being_told_to(force_field):
    calculator, unseen = Predictor(force_field).calculator(), metal_frames(40)[24:]
    forces = np.concatenate([atoms.arrays["forces"] for atoms in unseen])
    assert (
        abs(np.concatenate(list(map(calculator.get_forces, unseen))) - forces).mean() < abs(forces).mean() / 4
    )
    stresses = np.array([atoms.info["stress"] for atoms in unseen])
    assert abs(list(map(calculator.get_stress, unseen)) - stresses).mean() < abs(stresses).mean() / 4


def test_forces_and_stress_are_the_gradient_of_an_extensive_energy(force_field):
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1, seed=1)
    doubled = atoms.repeat((2, 1, 1))
    atoms.calc = doubled.calc = Predictor(force_field).calculator()
    assert doubled.get_potential_energy() == pytest.approx(2 * atoms.get_potential_energy(), abs=1e-9)

    random, step = np.random.default_rng(0), 1e-5
    move, strain = random.normal(size=(4, 3)), np.diag(random.normal(size=3))
    expected = (
        -(atoms.get_forces() * move).sum()
        + (atoms.get_stress(voigt=False) * strain).sum() * atoms.get_volume()
    )
    energies = []
    for by in (step, -step):
        moved = atoms.copy()
        moved.positions += by * move
        moved.set_cell(atoms.cell @ (np.eye(3) + by * strain), scale_atoms=True)
        energies.append(atoms.calc.get_potential_energy(moved))
    assert (energies[0] - energies[1]) / (2 * step) == pytest.approx(expected, rel=1e-6)


def test_halving_the_time_step_quarters_the_drift(force_field):
    def drift(femtoseconds):
        atoms = bulk("Cu", cubic=True)
        atoms.set_velocities(np.random.default_rng(0).normal(0, 0.04, (4, 3)))
        atoms.calc = Predictor(force_field).calculator()
        dynamics, start = VelocityVerlet(atoms, femtoseconds * units.fs), atoms.get_total_energy()
        return max(abs(atoms.get_total_energy() - start) for _ in dynamics.irun(120 // femtoseconds))

    assert drift(4) / drift(2) == pytest.approx(4, rel=0.1)
