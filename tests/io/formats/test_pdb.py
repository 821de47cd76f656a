"""PDB, and mmCIF as gemmi writes it."""

import ase.db
import ase.io
import gemmi
import numpy as np
import pytest
from ase.build import bulk
from ase.spacegroup import crystal

from lazygraph import StructureError, load
from tests.io.formats.samples import read
from tests.io.inputs import assert_same_crystal


def atom(name, x, place=" ", share=1.0):
    return f"ATOM      1 {name}{place}ALA A   1    {x:8.3f}   0.000   0.000{share:6.2f}  0.00\n"


def test_names_give_elements_and_a_unit_cube_is_no_cell(tmp_path):
    cube = "CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1           1\n"
    structures = read(tmp_path, "a.pdb", cube + atom(" CA ", 0, share=0) + atom("CA  ", 3, share=0))
    assert (structures.numbers.tolist(), structures.pbc.any()) == ([6, 20], False)


def test_each_frame_has_its_own_cell(tmp_path):
    ase.io.write(tmp_path / "a.pdb", [bulk("Cu", a=a, cubic=True) for a in (3.5, 3.75)])
    assert load(tmp_path / "a.pdb", primitive=False).cell[:, 0, 0].tolist() == [3.5, 3.75]
    with pytest.raises(StructureError, match="lacks its ENDMDL"):
        read(tmp_path, "a.pdb", (tmp_path / "a.pdb").read_text().removesuffix("ENDMDL\n"))


def cell_line(group, lengths=(4.59, 4.59, 2.96)):
    return "CRYST1" + "".join(f"{length:9.3f}" for length in lengths) + f"  90.00  90.00  90.00 {group}\n"


def site(symbol, position, share=1.0):
    coordinates = "".join(f"{value:8.3f}" for value in position)
    return f"HETATM    1 {symbol:4} LIG A   1    {coordinates}{share:6.2f}  0.00          {symbol:>2}\n"


@pytest.mark.parametrize("name", ["a.pdb", "a.cif"])
@pytest.mark.parametrize("shares", [(1, 1), (0.13, 0.25)], ids=["whole", "by multiplicity"])
def test_a_crystal_is_expanded_as_ase_does_it(name, shares, tmp_path):
    text = cell_line("P 42/m n m") + site("TI", (0, 0, 0), shares[0]) + site("O", (1.4, 1.4, 0), shares[1])
    if name == "a.cif":
        text = gemmi.read_pdb_string(text).make_mmcif_document().as_string()
    basis = [(0, 0, 0), (1.4 / 4.59, 1.4 / 4.59, 0)]
    rutile = crystal(["Ti", "O"], basis, spacegroup=136, cellpar=[4.59, 4.59, 2.96, 90, 90, 90])
    structures = read(tmp_path, name, text)
    assert_same_crystal(rutile.cell.array, rutile.numbers, rutile.positions, structures, 1e-3)


def test_each_image_keeps_its_likeliest_location(tmp_path):
    text = cell_line("P -1", (6, 3, 3)) + atom(" CA ", 1, "A", 0.4) + atom(" CA ", 2, "B", 0.6)
    np.testing.assert_allclose(read(tmp_path, "a.pdb", text, disorder="majority").positions[:, 0], [2, 4])


COPY = "".join(
    f"MTRIX{row + 1}   2" + "".join(f"{value:10.6f}" for value in np.eye(3)[row]) + "        1.50000\n"
    for row in range(3)
)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (cell_line("Q 9"), "'Q 9' is unknown"),
        (cell_line("F m -3 m"), "does not fit space group"),
        (cell_line("P -1"), "on top of each other"),
        (cell_line("P 1") + COPY, "further copies"),
    ],
)
def test_a_crystal_that_cannot_be_completed(header, cause, tmp_path):
    with pytest.raises(StructureError, match=cause):
        read(tmp_path, "a.pdb", header + site("O", (0.3, 0, 0)))


@pytest.mark.parametrize("opening", ["MODEL        1\n{}", "{}MODEL        1\n", "{}"])
def test_frames_without_an_end_stay_apart(opening, tmp_path):
    frames = [opening.format(cell_line("P 1", (a, 2, 2))) + site("CU", (0, 0, 0)) for a in (2.5, 3)]
    assert read(tmp_path, "a.pdb", "".join(frames) + "END\n").cell[:, 0, 0].tolist() == [2.5, 3]


def test_a_cell_below_its_atoms(tmp_path):
    frames = [site("CU", (0, 0, 0)) + cell_line("P 1", (a, 2, 2)) + "END\n" for a in (2.5, 3)]
    assert read(tmp_path, "a.pdb", "".join(frames)).cell[:, 0, 0].tolist() == [2.5, 3]


@pytest.mark.parametrize("name", ["a.pdb", "a.cif"])
def test_alternate_locations(name, tmp_path):
    text = atom(" N  ", 0) + atom(" CA ", 1.5, "A", 0.4) + atom(" CA ", -1.5, "B", 0.6)
    if name == "a.cif":
        text = gemmi.read_pdb_string(text).make_mmcif_document().as_string()
    with pytest.raises(StructureError, match="in several places"):
        read(tmp_path, name, text)
    assert load(tmp_path / name, disorder="majority").positions[:, 0].tolist() == [0, -1.5]


def test_no_atom_is_lost_after_a_damaged_line(tmp_path):
    text = atom(" N  ", 0).replace("\n", "\0\n") + atom(" CA ", 1.5) + atom(" C  ", 3)
    with pytest.raises(StructureError, match="3 atoms are listed, but only 2"):
        read(tmp_path, "a.pdb", text)


@pytest.mark.parametrize("stray", [" ", "\t", "\0", "\ufeff", "\x1b[1;32m"])
def test_no_atom_is_lost_behind_stray_characters(stray, tmp_path):
    with pytest.raises(StructureError, match="characters before its record"):
        read(tmp_path, "a.pdb", atom(" N  ", 0) + stray + atom(" CA ", 1.5))
