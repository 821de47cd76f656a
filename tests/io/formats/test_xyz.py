"""XYZ: plain, extended, and QM9's."""

import ase.io
import ase.units
import numpy as np
import pytest

from lazygraph import StructureError, load
from tests.io.formats.samples import QUARTZ, read
from tests.io.inputs import frame
from tests.shared import shared_path

QM9 = """2
gdb 7\t1\t2\t3\t4\t5\t6\t7\t8\t9\t10\t11\t12\t13\t14\t15\t
F\t0.\t0.\t1.5*^-1\t-0.25
H\t0.\t0.\t1.07\t0.25
4000.1
F\tF
InChI=1S/FH/h1H\tInChI=1S/FH/h1H
"""


def test_values_of_every_kind(tmp_path):
    comment = 'id=007 empty= n=3 x = 1.5d-1 ok=T v="1 2 3" '
    comment += 'm=[[1, 2], [3, 4]] j="_JSON [5, 6]" text="a \\"b=1" bare'
    structures = read(tmp_path, "a.xyz", f"1\n{comment}\nH 0 0 0\n")
    assert structures.ids == ["007"]
    assert {name: values[0].tolist() for name, values in structures.properties.items()} == {
        "n": 3, "x": 0.15, "ok": True, "v": [1, 2, 3], "m": [[1, 2], [3, 4]], "j": [5, 6]
    }  # fmt: skip


def test_forces_beside_constraints(tmp_path):
    text = "1\nProperties=Z:I:1:pos:R:3:move_mask:L:1:forces:R:3\n8 0 0 0 F 1 2 3\n"
    structures = read(tmp_path, "a.xyz", text)
    assert {name: values.tolist() for name, values in structures.atom_properties.items()} == {
        "forces": [[1, 2, 3]]
    }


@pytest.mark.parametrize("species", [("O", "Cl"), ("o", "CL"), ("O1", "Cl12"), ("8", "17")])
def test_species(species, tmp_path):
    text = "2\nit's a \"title\n{} 0 0 0\n{} 0 0 1.6\n".format(*species)
    assert read(tmp_path, "a.xyz", text).numbers.tolist() == [8, 17]


def test_qm9(tmp_path):
    structures = read(tmp_path, "a.xyz", QM9 * 2)
    assert structures.positions[:, 2].tolist() == [0.15, 1.07] * 2
    assert structures.properties["gap"].tolist() == [8, 8]
    assert structures.atom_properties["charges"].tolist() == [-0.25, 0.25] * 2


def test_unnamed_columns_are_reported(tmp_path):
    with pytest.warns(UserWarning, match="columns after x, y and z"):
        read(tmp_path, "a.xyz", "1\n\nH 0 0 0 0.1\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (frame("a") + "2\n\nH 0 0 0\n", "announces 2 atoms, but 1 follow"),
        (frame("a") + "2\n\nH 0 0 0\nH 0 0", "lacks columns"),
        (frame("a") + "1\n", "announces 1 atoms, but 0 follow"),
        ("1\n\nH 0 0 0\nH 0 0 1\n", "line 4 is 'H 0 0 1'"),
        ("1\n\n1 0 0 0\n1 0 0 1\n", "line 4 is '1 0 0 1'"),
        ("999999999999\n\nH 0 0 0\n", "the limit"),
        ("1\n\nH 0 0,5 0\n", "'0,5' stands where a number should"),
        ("1\n\nH 0 nan 0\n", "finite"),
        ("1\n\nQq 0 0 0\n", "not an element"),
        ("1\n\n300 0 0 0\n", "300 is not an atomic number"),
        ('1\nLattice="3 0 0 0 3 0"\nH 0 0 0\n', "nine numbers"),
        ("1\nLattice=3 0 0 0 3 0 0 0 3\nH 0 0 0\n", "nine numbers"),
        ('1\nLattice="3 0 0 0 3 0 0 0 3\nH 0 0 0\n', "nine numbers"),
        ("1\n\nH 0 1e300 0\n", "finite"),
        ('1\npbc="T T T"\nH 0 0 0\n', "zero, dependent"),
        ("1\nProperties=species:S:1:pos:R:3\nH 0 0 0 1\n", "more columns"),
        ("0\n\n", "no atoms"),
        ("2\n\nO 8.0 0 0 0\nH 1.0 0 0 1\n", "second column from line 3 seems to be no coordinate"),
        ("2\n\nO 1 0 0 0\nH 2 0 0 1\n", "seems to be no coordinate"),
        (frame("a", info="energy=1 energy-unit=furlong"), "furlong"),
        (frame("a", info="pos-unit=bohr Lattice-unit=nm"), "different units"),
    ],
)
def test_refusals(text, cause, tmp_path):
    with pytest.raises(StructureError, match=rf"a\.xyz.*{cause}"):
        read(tmp_path, "a.xyz", text)


def test_atomic_numbers_come_before_species(tmp_path):
    text = "2\nProperties=species:S:1:pos:R:3:Z:I:1\nCA 0 0 0 6\nOXT 0 0 1.2 8\n"
    assert read(tmp_path, "a.xyz", text).numbers.tolist() == [6, 8]
    with pytest.raises(StructureError, match="species Ca but Z = 6"):
        read(tmp_path, "a.xyz", text.replace("CA", "Ca"))


@pytest.mark.parametrize("prefix", ["", "REF_"])
@pytest.mark.parametrize("suffix", ["-unit", "_unit", "_units"])
def test_stated_units_are_obeyed(prefix, suffix, tmp_path):
    comment = (
        f'Lattice="6 0 0 0 6 0 0 0 6" Properties=species:S:1:pos:R:3:{prefix}forces:R:3 {prefix}energy=2'
    )
    units = f'energy{suffix}=Ha force{suffix}="kcal/mol/Ang" positions{suffix}=bohr volume{suffix}=L'
    structures = read(tmp_path, "a.xyz", f"1\n{comment} {units}\nCu 1 0 0 3 0 0\n")
    found = [structures.properties[f"{prefix}energy"][0], structures.atom_properties[f"{prefix}forces"][0, 0]]
    np.testing.assert_allclose(found, [2 * ase.units.Hartree, 3 * ase.units.kcal / ase.units.mol])
    lengths = [structures.positions[0, 0], structures.cell[0, 0, 0]]
    np.testing.assert_allclose(lengths, [ase.units.Bohr, 6 * ase.units.Bohr])
    # A key that was obeyed must go, or a file written from the result would be converted again.
    assert list(structures.tags) == [f"volume{suffix}"]


def test_each_frame_has_its_own_units(tmp_path):
    infos = ["energy=1 energy-unit=meV", "energy=1", "energy=1 Ry", "energy=1 energy-unit=eV/atom"]
    structures = read(tmp_path, "a.xyz", "".join(f"2\n{info}\nH 0 0 0\nH 0 0 1\n" for info in infos))
    np.testing.assert_allclose(structures.properties["energy"], [1e-3, 1, ase.units.Rydberg, 2])


def test_a_reported_stress_in_gpa():
    structures = load(shared_path("cases/reported_2/stated-units-ignored/argon.xyz"))
    np.testing.assert_allclose(structures.properties["stress"][0], 0.01 * np.eye(3), rtol=1e-6)


def test_columns_in_any_case(tmp_path):
    structures = read(tmp_path, "a.xyz", "1\nPROPERTIES=SPECIES:s:1:Pos:r:3:Force:R:3\nH 0 0 1 2 3 4\n")
    assert structures.atom_properties["Force"].tolist() == [[2, 3, 4]]


def test_flags_without_quotes(tmp_path):
    assert read(tmp_path, "a.xyz", frame("a", info="pbc=T T F")).pbc.tolist() == [[True, True, False]]


@pytest.mark.parametrize("pbc", [[True] * 3, [True, True, False]])
def test_a_cell_after_the_atoms(pbc, tmp_path):
    atoms = QUARTZ.copy()
    atoms.pbc = pbc
    ase.io.write(tmp_path / "a.xyz", [atoms] * 2, vec_cell=True)
    structures = load(tmp_path / "a.xyz")
    assert (structures.num_atoms.tolist(), structures.pbc.tolist()) == ([9, 9], [pbc] * 2)
    np.testing.assert_allclose(structures.cell[1][pbc], atoms.cell[pbc], atol=1e-7)
    with pytest.raises(StructureError, match="VEC1 to VEC3"):
        read(tmp_path, "a.xyz", "1\n\nH 0 0 0\nVEC2 0 3 0\n")


def test_a_file_of_any_name(tmp_path):
    assert list(read(tmp_path, "frames", frame("a", info="energy=1;head=b")).tags["head"]) == ["b"]


@pytest.mark.parametrize("kind", "RIL")
def test_a_spoiled_column_matters_only_if_it_is_chosen(kind, tmp_path):
    text = f"1\nProperties=species:S:1:pos:R:3:q:{kind}:1 energy=1.5\nH 0 0 0 *****\n"
    with pytest.raises(StructureError, match="in the column 'q'"):
        read(tmp_path, "a.xyz", text)
    assert load(tmp_path / "a.xyz", labels=["energy"]).properties["energy"].tolist() == [1.5]


def test_an_energy_in_a_plain_comment_is_not_lost_without_a_word(tmp_path):
    path = tmp_path / "xtbopt.xyz"
    path.write_text("1\n energy: -5.070544 gnorm: 0.000042 xtb: 6.6.1\nH 0 0 0\n" * 3)
    with pytest.warns(UserWarning, match="`energy:` in a comment is not read"):
        structures = load(path)
    assert (structures.properties, len(structures.report.warnings)) == ({}, 1)
    assert not load(path, labels=[]).report.warnings
