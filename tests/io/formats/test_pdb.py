"""PDB, and mmCIF as gemmi writes it."""

import ase.db
import ase.io
import gemmi
import pytest
from ase.build import bulk

from lazygraph import StructureError, load
from tests.io.formats.samples import read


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
