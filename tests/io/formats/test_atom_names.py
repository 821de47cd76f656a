"""Elements in .gro files, and in PDB files without a column for them."""

import ase.io
import numpy as np
import pytest
from ase.build import molecule

from lazygraph import StructureError, load
from tests.io.formats.samples import read

WATER = [("SOL", "OW"), ("SOL", "HW1"), ("SOL", "HW2")]


def gro(*residues, box="   3.0   3.0   3.0"):
    atoms = [(number, *atom) for number, atoms in enumerate(residues, 1) for atom in atoms]
    lines = [
        f"{number:5}{residue:5}{name:>5}{row:5}{row / 10:8.3f}{0:8.3f}{0:8.3f}\n"
        for row, (number, residue, name) in enumerate(atoms, 1)
    ]
    return f"title\n{len(lines)}\n{''.join(lines)}{box}\n"


def pdb(*residues, indent=" "):
    atoms = [(number, *atom) for number, atoms in enumerate(residues, 1) for atom in atoms]
    return "".join(
        f"ATOM  {row:5} {(indent + name)[-4:]:4} {residue:4}A{number:4}    "
        f"{row:8.3f}   0.000   0.000  1.00  0.00\n"
        for row, (number, residue, name) in enumerate(atoms, 1)
    )


WRITERS = {"a.gro": gro, "a.pdb": pdb, "left.pdb": lambda *residues: pdb(*residues, indent="")}


@pytest.mark.parametrize("name", WRITERS)
def test_ions_water_and_proteins(name, tmp_path):
    ions = [
        ("NA", "NA"),
        ("CL-", "CL"),
        ("CA", "CA"),
        ("ION", "MG"),
        ("SOD", "SOD"),
        ("K", "K"),
        ("Cs+", "Cs+"),
    ]
    protein = [("ARG", atom) for atom in ("N", "CA", "CD", "NE", "HG2", "1HB", "HH11")]
    structures = read(
        tmp_path, name, WRITERS[name](WATER, *([ion] for ion in ions), protein, [("GLY", "CA")])
    )
    assert structures.numbers.tolist() == [8, 1, 1, 11, 17, 20, 12, 11, 19, 55, 7, 6, 6, 7, 1, 1, 1, 6]


@pytest.mark.parametrize("name", WRITERS)
def test_a_name_of_two_meanings_is_refused(name, tmp_path):
    ligand = [("LIG", atom) for atom in ("C1", "OAB", "CL1", "ZN", "BR", "F2", "Ca")]
    assert read(tmp_path, name, WRITERS[name](ligand)).numbers.tolist() == [6, 8, 17, 30, 35, 9, 20]
    with pytest.raises(StructureError, match="'CA' of residue 'LIG' may be C or Ca"):
        read(tmp_path, name, WRITERS[name]([*ligand, ("LIG", "CA")]))


@pytest.mark.parametrize("name", WRITERS)
def test_a_virtual_site_is_no_tungsten(name, tmp_path):
    with pytest.warns(UserWarning, match="1 virtual sites"):
        assert read(tmp_path, name, WRITERS[name]([*WATER, ("SOL", "MW")])).numbers.tolist() == [8, 1, 1]


def test_frames_end_to_end(tmp_path):
    structures = read(tmp_path, "a.gro", gro(WATER) + gro(WATER, box="2 2 2 0 0 1 0 0 0") + "\n")
    assert structures.cell[:, 1].tolist() == [[0, 30, 0], [10, 20, 0]]
    assert structures.positions[:, 0].tolist() == [1, 2, 3] * 2


def test_a_molecule_has_a_box_of_zeros(tmp_path):
    with pytest.raises(StructureError, match="the box 0 0 0"):
        read(tmp_path, "a.gro", gro(WATER, box="").rstrip())
    structures = read(tmp_path, "a.gro", gro(WATER, box="0 0 0"))
    assert (structures.numbers.tolist(), structures.pbc.any()) == ([8, 1, 1], False)


def test_velocities_go_with_the_right_masses(tmp_path):
    atoms = molecule("NaCl", vacuum=5, pbc=True)
    atoms.set_velocities([[0.1, 0, 0], [0, 0.2, 0]])
    ase.io.write(tmp_path / "a.gro", atoms)
    np.testing.assert_allclose(load(tmp_path / "a.gro").atom_properties["momenta"], atoms.get_momenta(), 1e-4)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (gro(WATER) + gro(WATER, box=""), "does not end with its box"),
        (gro(WATER).replace("\n3\n", "\n2\n"), "does not end with its box"),
        (gro(WATER) + "title\n", "where a number of atoms should"),
        (gro(WATER).replace("00   ", "000   "), "not in columns of 8"),
        (gro([("LIG", "Q1")]), "'Q1' of residue 'LIG' has no known element"),
    ],
)
def test_refusals(text, cause, tmp_path):
    with pytest.raises(StructureError, match=rf"a\.gro.*{cause}"):
        read(tmp_path, "a.gro", text)
