"""POSCAR of VASP 4 to 6."""

import pytest

from lazygraph import StructureError
from tests.io.formats.samples import read
from tests.io.inputs import poscar, warns_if

LATTICE = "2 0 0\n0 2 0\n0 0 2\n"


def test_three_scales_stretch_cartesian_axes(tmp_path):
    text = "t\n1 2 3 ! scales\n2 2 0\n0 2 0\n0 0 2\nFe_pv/7a O\n1 1\n"
    text += "kartesian\n0 0 0\n1 1 1D0\n\n1 1 1\n1 1 1\n"
    structures = read(tmp_path, "POSCAR", text)
    assert structures.cell.tolist() == [[[2, 4, 0], [0, 4, 0], [0, 0, 6]]]
    assert (structures.numbers.tolist(), structures.positions[1].tolist()) == ([26, 8], [1, 2, 3])


def test_wrapped_lists_of_species(tmp_path):
    text = f"t\n2\n{LATTICE}H He\nLi\n1 1\n1\nD\n0 0 0\n0 0 .5\n0 .5 0\n"
    assert read(tmp_path, "POSCAR", text).numbers.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("title", "tails"), [("Ca F fluorite", " | "), ("CaF2 relaxed", " | "), ("x", "T T F Ca|T T F F")]
)
def test_vasp_4(title, tails, tmp_path):
    calcium, fluorine = tails.split("|")
    text = f"{title}\n2\n{LATTICE}1 2\nSel\nD\n0 0 0 {calcium}\n0 0 .5 {fluorine}\n0 .5 0 {fluorine}\n"
    with warns_if(not calcium.strip(), "taken from the title"):
        assert read(tmp_path, "POSCAR", text).numbers.tolist() == [20, 9, 9]


@pytest.mark.parametrize("title", ["Input for a run", "F2Ca", "Ca Ti O", ""])
def test_species_are_never_invented(title, tmp_path):
    text = f"{title}\n2\n{LATTICE}1 2\nSel\nD\n0 0 0 F F F\n0 0 .5 F F F\n0 .5 0 F F F\n"
    with pytest.raises(StructureError, match="no line of species"):
        read(tmp_path, "POSCAR", text)


def test_more_atoms_than_declared(tmp_path):
    with pytest.raises(StructureError, match="more atoms are listed"):
        read(tmp_path, "POSCAR", poscar(29) + "0.5 0.5 0.5\n")


VELOCITIES = "\n0.1 0.2 0.3\n\n1\n2.0\n0.1 0 0 0\n" + "0.1 0.2 0.3\n" * 3
MOVING_CELL = "Lattice velocities and vectors\n1\n" + "0.1 0.2 0.3\n" * 6 + "Cartesian\n0 0 0\n"


@pytest.mark.parametrize("between", ["", "\n\n", VELOCITIES, MOVING_CELL])
def test_structures_end_to_end(between, tmp_path):
    structures = read(tmp_path, "POSCAR", poscar(29) + between + poscar(47) + between)
    assert (structures.ids, structures.numbers.tolist()) == (["POSCAR@0", "POSCAR@1"], [29, 47])


def test_a_second_structure_is_never_lost_in_silence(tmp_path):
    with pytest.raises(StructureError, match="cut short"):
        read(tmp_path, "POSCAR", poscar(29) + poscar(47).removesuffix("0 0 0\n"))
    for second in (poscar(47)[:20], poscar(47).replace("\n1.0\n", "\n1 1 1\n")):
        with pytest.raises(StructureError, match="another structure seems to begin"):
            read(tmp_path, "POSCAR", poscar(29) + second)


def test_a_species_that_vasp_may_have_cut(tmp_path):
    with pytest.raises(StructureError, match="cuts Xe to X"):
        read(tmp_path, "CONTCAR", poscar(0))
