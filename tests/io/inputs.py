"""Small inputs whose content is known, and ways to compare what `load` makes of them."""

import gzip
import io
import tarfile
import warnings
import zipfile
from collections import Counter
from contextlib import nullcontext
from functools import cache

import ase.io
import numpy as np
import pytest
import torch
from ase.data import chemical_symbols

from lazygraph import load
from lazygraph.common.printable import printable
from tests.shared import shared_path


def poscar(number, a=3.0):
    """One atom in a cubic cell, so that its atomic number tells which file a structure came from."""
    return f"one atom\n1.0\n{a} 0 0\n0 {a} 0\n0 0 {a}\n{chemical_symbols[number]}\n1\nDirect\n0 0 0\n"


def cif(sites, a=4.0, extra="", columns="label type_symbol fract_x fract_y fract_z occupancy"):
    cell = "".join(f"_cell_length_{axis} {a}\n" for axis in "abc")
    angles = "".join(f"_cell_angle_{angle} 90\n" for angle in ("alpha", "beta", "gamma"))
    loop = "".join(f"_atom_site_{column}\n" for column in columns.split())
    return f"data_test\n{cell}{angles}{extra}\nloop_\n{loop}" + "\n".join(sites) + "\n"


def frame(name, number=29, info=""):
    return f'1\nLattice="3 0 0 0 3 0 0 0 3" id={name} {info}\n{chemical_symbols[number]} 0 0 0\n'


def write(folder, files):
    """Write name -> text or bytes under `folder`, and return it."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def archive(path, members):
    members = {name: data if isinstance(data, bytes) else data.encode() for name, data in members.items()}
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
            for name, data in members.items():
                packed.writestr(name, data)
        return path
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as packed:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            packed.addfile(info, io.BytesIO(data))
    return path


def warns_if(condition, match):
    return pytest.warns(UserWarning, match=match) if condition else nullcontext()


def load_checking_warnings(source, **options):
    """Load what may have any fault, and assert that the warnings are exactly those of the report."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        structures = load(source, **options)
    report = structures.report
    said = [str(warning.message) for warning in caught if warning.filename == __file__]
    if report.unknown_labels:
        assert "were not reduced" in said.pop()
    expected = [f"Skipped {reason}" for _, reason in report.skipped[:1]]
    expected += [f"{name}: {reason}" for name, reason in report.warnings[:1]]
    assert [message.partition(" See .report.")[0] for message in said] == list(map(printable, expected))
    return structures


def composition(structures):
    return Counter(chemical_symbols[number] for number in structures.numbers.tolist())


def assert_same(found, expected):
    assert found.ids == expected.ids
    for name in ("numbers", "positions", "cell", "pbc", "ptr", "properties", "atom_properties"):
        torch.testing.assert_close(
            getattr(found, name), getattr(expected, name), rtol=0, atol=0, equal_nan=True
        )


def assert_same_crystal(cell, numbers, positions, other, tolerance=1e-6):
    """Each atom lies on an atom of its element in `other`, whose lattice holds `cell`."""
    inverse = np.linalg.inv(other.cell[0].numpy())
    np.testing.assert_allclose(cell @ inverse, (cell @ inverse).round(), atol=1e-4)
    offsets = (positions[:, None] - other.positions.numpy()) @ inverse
    distances = np.linalg.norm((offsets - offsets.round()) @ other.cell[0].numpy(), axis=-1)
    assert distances.min(axis=1).max() < tolerance
    assert other.numbers[distances.argmin(axis=1)].tolist() == list(numbers)
    assert len(numbers) == round(abs(np.linalg.det(cell @ inverse))) * len(other.numbers)


@cache
def real_text(name, count):
    """The first `count` frames of a real data set."""
    frames = []
    with gzip.open(shared_path(f"data/{name}.extxyz.gz"), "rt") as lines:
        for size in lines:
            frames.append(size + "".join(next(lines) for _ in range(int(size) + 1)))
            if len(frames) == count:
                break
    return "".join(frames)


@cache
def real_atoms(name, count):
    return ase.io.read(io.StringIO(real_text(name, count)), ":", format="extxyz")
