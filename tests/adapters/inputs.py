"""Structures with elements and labels, and their pymatgen twins for the projects' own converters."""

from functools import cache

import numpy as np
import torch

from lazygraph import Structures, load
from lazygraph.structures import concatenate
from tests.samples import random_structure
from tests.shared import shared_path

GPA = 160.21766208  # in an eV/Å³, as CHGNet has it


@cache
def real_crystals():
    """The first 100 of up to eight atoms, which keeps the models quick."""
    crystals = load(shared_path("data/crystals.extxyz.gz"), primitive=False, workers=1)
    return crystals[crystals.num_atoms <= 8][:100]


def made_up_crystals(sizes=(3, 1, 6, 2)):
    """Triclinic and not wrapped, with every label."""
    rng = np.random.default_rng(0)
    crystals = concatenate([random_structure(rng, size, volume_per_atom=20.0) for size in sizes])
    count, num_atoms = len(sizes), sum(sizes)
    return crystals.replace(
        numbers=rng.choice([3, 8, 14, 26], num_atoms),
        ids=[f"made-up-{index}" for index in range(count)],
        properties={"energy": rng.normal(size=count), "stress": rng.normal(size=(count, 3, 3)) / 100},
        atom_properties={"forces": rng.normal(size=(num_atoms, 3)), "magmoms": rng.normal(size=num_atoms)},
    )


def to_pymatgen(structures):
    from pymatgen.core import Molecule, Structure

    return [
        Structure(one.cell[0].numpy(), one.numbers.tolist(), one.positions.numpy(), coords_are_cartesian=True)
        if one.pbc.any()
        else Molecule(one.numbers.tolist(), one.positions.numpy())
        for one in structures
    ]


def in_a_box(structures):
    """The same atoms as crystals, with so much vacuum along the open axes that no edge crosses it."""
    cell = torch.where(structures.pbc.unsqueeze(2), structures.cell, 30 * torch.eye(3))
    return structures.replace(cell=cell, pbc=torch.ones_like(structures.pbc))


def slab_and_molecule():
    """Their open axes have no cell vectors."""
    from ase.build import fcc111, molecule

    structures = Structures.from_objects([fcc111("Cu", (1, 1, 3)), molecule("CH3OH")])
    return structures.replace(properties=None, atom_properties=None)


def rows_of(*columns):
    return [tuple(row) for row in torch.column_stack([column.long() for column in columns]).tolist()]


def varied_atoms():
    """Labelled ASE objects of every kind that a potential meets. None has two neighbors at one distance."""
    from ase import Atoms
    from ase.build import bulk, fcc111, molecule
    from ase.calculators.singlepoint import SinglePointCalculator

    crystals = made_up_crystals((3, 6, 2)).replace(properties=None, atom_properties=None).to_ase()
    left_handed = bulk("Si").repeat((1, 1, 2))
    left_handed.set_cell(left_handed.cell[[1, 0, 2]])
    tilted = fcc111("Cu", (2, 1, 3))
    tilted.rotate(35, (1, 2, 0), rotate_cell=True)
    wire = Atoms("CO", [(0, 0, 0), (1, 0.8, 0.4)], cell=[(0, 0, 0), (1.9, 1.7, 0), (0, 0, 0)], pbc=(0, 1, 0))
    others = {
        "left-handed": left_handed,
        "slab": fcc111("Cu", (2, 1, 3), vacuum=6.0),
        "slab-without-box": fcc111("Cu", (2, 1, 3)),
        "tilted-slab": tilted,
        "wire": wire,
        "molecule": molecule("CH3OH"),
        "molecule-in-a-box": molecule("H2O", vacuum=1.0),
        "atom": Atoms("Li"),
        "isolated-atom": Atoms("H2O", [(0, 0, 0), (0.7, 0, 0), (15, 15, 15)], cell=[30, 31, 32], pbc=True),
    }
    for name, atoms in others.items():
        atoms.info = {"id": name}
    rng = np.random.default_rng(1)
    for atoms in (frames := [*crystals, *others.values()]):
        atoms.rattle(0.05, rng=rng)
        atoms.set_tags(None)
        labels = {"energy": rng.normal() - 173_795, "forces": rng.normal(size=(len(atoms), 3))}
        if atoms.pbc.all():
            labels["stress"] = rng.normal(size=6) / 100
        atoms.calc = SinglePointCalculator(atoms, **labels)
    return frames


def real_frames():
    """Every 40th of the frames with forces, as ASE reads them."""
    from ase.io import read

    return read(shared_path("data/forces.extxyz.gz"), "::40")


def elements_of(frames):
    return sorted({int(number) for atoms in frames for number in atoms.numbers})


def assert_within(ours, theirs, tolerance, name=""):
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=tolerance, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )
