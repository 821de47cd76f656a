"""Structures for tests, made or read with NumPy alone so that they serve on any GPU machine."""

import gzip
import itertools
import re
from functools import cache

import numpy as np

from lazygraph import Structures
from lazygraph.structures import concatenate
from tests.shared import shared_path

FCC = np.array([[0, 0, 0], [0, 0.5, 0.5], [0.5, 0, 0.5], [0.5, 0.5, 0]])


def single(positions, cell=None, pbc=None, **fields):
    """One structure of carbon atoms, periodic if it has a cell."""
    positions = np.asarray(positions, dtype=float).reshape(-1, 3)
    pbc = [cell is not None] * 3 if pbc is None else pbc
    cell = np.zeros((3, 3)) if cell is None else np.asarray(cell, dtype=float)
    return Structures([6] * len(positions), positions, cell[None], [pbc], [0, len(positions)], **fields)


def arrays_of(structure):
    return structure.positions.numpy(), structure.cell[0].numpy(), structure.pbc[0].numpy()


def supercell(structure, repeats):
    positions, cell, pbc = arrays_of(structure)
    origins = np.array(list(itertools.product(*map(range, repeats)))) @ cell
    return single(origins[:, None] + positions, cell * np.array(repeats)[:, None], pbc)


def copper(repeats=(1, 1, 1), **fields):
    return supercell(single(3.615 * FCC, 3.615 * np.eye(3)), repeats).replace(**fields)


def mixed_sites(**fields):
    """A whole oxygen, a site of 70% Mg and 30% Fe, and one of 40% Li."""
    nobody = [np.nan, np.nan]
    occupants = {"occupant_0": [nobody, [12, 0.7], [3, 0.4]], "occupant_1": [nobody, [26, 0.3], nobody]}
    crystal = single([[0, 0, 0], [2, 0, 0], [0, 2, 2]], 4 * np.eye(3), ids=["alloy"], **fields)
    return crystal.replace(numbers=[8, 12, 3], atom_properties=occupants)


def random_structure(rng, num_atoms, pbc=(True, True, True), volume_per_atom=14.0):
    """A triclinic cell whose atoms lie up to a few cells away along its periodic axes."""
    cell = np.diag(rng.uniform(0.6, 1.6, 3)) + rng.uniform(-0.25, 0.25, (3, 3))
    cell *= np.cbrt(volume_per_atom * max(num_atoms, 1) / abs(np.linalg.det(cell)))
    fractions = rng.random((num_atoms, 3)) + rng.integers(-2, 3, (num_atoms, 3)) * np.array(pbc)
    return single(fractions @ cell, cell, pbc)


def mixed_batch(seed, sizes=(7, 1, 0, 22, 2, 13, 5, 40)):
    """Structures with every mix of periodic axes."""
    rng = np.random.default_rng(seed)
    axes = itertools.cycle(itertools.product((True, False), repeat=3))
    parts = [random_structure(rng, size, next(axes)) for size in sizes]
    return concatenate(parts).replace(ids=[f"mixed-{index}" for index in range(len(sizes))])


@cache
def real_geometry(name, count):
    """The first `count` frames of a real data set, without elements or labels."""
    frames = []
    with gzip.open(shared_path(f"data/{name}.extxyz.gz"), "rt") as lines:
        for size in itertools.islice(lines, count):
            header = next(lines)
            lattice = re.search(r'Lattice="(.*?)"', header)
            cell = np.array(lattice[1].split(), dtype=float).reshape(3, 3) if lattice else None
            pbc = [flag == "T" for flag in re.search(r'pbc="(.*?)"', header)[1].split()]
            positions = [next(lines).split()[1:4] for _ in range(int(size))]
            frames.append(single(positions, cell, pbc, ids=[re.search(r"\bid=(\S+)", header)[1]]))
    return concatenate(frames)
