"""LAMMPS's data files and dumps."""

import ase.io
import ase.units
import numpy as np
import pytest
from pymatgen.io.ase import AseAtomsAdaptor
from pymatgen.io.lammps.data import LammpsData

from lazygraph import StructureError, load
from tests.io.formats.samples import QUARTZ, read
from tests.io.inputs import assert_same_crystal

MASSES = "Masses\n\n1 39.098\n2 79.904\n"
ATOMS = "Atoms\n\n2 2 2 2 2\n1 1 0 0 0\n"


def data(sections=MASSES, atoms=ATOMS, title="salt"):
    box = "".join(f"0 4 {axis}lo {axis}hi\n" for axis in "xyz")
    return f"{title}\n\n2 atoms\n2 atom types\n{box}\n{sections}\n{atoms}"


def dump(columns="element", values=("K", "Br"), step=0):
    return (
        f"ITEM: TIMESTEP\n{step}\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 4\n0 4\n"
        f"ITEM: ATOMS id {columns} x y z fx fy fz\n2 {values[1]} 2 2 2 -1 0 0\n1 {values[0]} 0 0 0 1 0 0\n"
    )


@pytest.mark.parametrize("name", ["a.data", "a.lmp", "data.quartz"])
@pytest.mark.parametrize("style", ["atomic", "charge", "full"])
def test_what_ase_and_pymatgen_write(name, style, tmp_path):
    ase.io.write(tmp_path / name, QUARTZ, format="lammps-data", masses=True, atom_style=style)
    first = load(tmp_path / name, primitive=False)
    LammpsData.from_structure(AseAtomsAdaptor.get_structure(QUARTZ), atom_style=style).write_file(
        tmp_path / name
    )
    for structures in (first, load(tmp_path / name, primitive=False)):
        assert_same_crystal(QUARTZ.cell.array, QUARTZ.numbers, QUARTZ.positions, structures, tolerance=1e-3)


@pytest.mark.parametrize(
    ("sections", "atoms"),
    [
        ("Masses\n\n1 39.1\n2 80\n", ATOMS),
        ("Masses\n\n1 1.0 # K\n2 1.0 # Br\n", ATOMS),
        ("Masses\n\n1 40 # K+\n2 79.904 # BR\n\nPair Coeffs # lj/cut\n\n1 0.1 3\n2 0.1 3\n", ATOMS),
        ("Atom Type Labels\n\n1 K\n2 Br\n", ATOMS),
        ("Atom Type Labels\n\n1 a\n2 b\n\nMasses\n\na 39.098\nb 79.904\n", "Atoms\n\n2 b 2 2 2\n1 a 0 0 0\n"),
        (MASSES, "Atoms # molecular\n\n2 1 2 2 2 2 0 0 0\n1 1 1 0 0 0 0 0 0\n"),
        (MASSES, "Atoms # id type q x y z\n\n2 2 -1 2 2 2\n1 1 1 0 0 0"),
    ],
)
def test_elements_of_a_data_file(sections, atoms, tmp_path):
    structures = read(tmp_path, "a.data", data(sections, atoms))
    assert (structures.numbers.tolist(), structures.positions[:, 0].tolist()) == ([19, 35], [0, 2])


@pytest.mark.parametrize("mass", ["14.027", "40", "72"])
def test_a_mass_that_fits_no_single_element(mass, tmp_path):
    with pytest.raises(StructureError, match=r"which element atom type '1' is.*elements="):
        read(tmp_path, "a.data", data().replace("39.098", mass))
    assert load(tmp_path / "a.data", elements={1: "Ca"}).numbers.tolist() == [20, 35]


def test_deuterium(tmp_path):
    assert read(tmp_path, "a.data", data().replace("39.098", "2.014")).numbers.tolist() == [1, 35]


@pytest.mark.parametrize(
    ("columns", "values"),
    [
        ("element", ("K", "Br")),
        ("element", ("K", "BR")),
        ("type", ("K", "Br")),
        ("type typelabel", ("1 K", "2 Br")),
        ("type mass", ("1 39.0983", "2 79.904")),
        ("mass", ("39.0983", "79.904")),
    ],
)
def test_a_dump_has_forces_and_no_energy(columns, values, tmp_path):
    structures = read(
        tmp_path, "a.lammpstrj", dump(columns, values).replace("\n", " \n") + dump(columns, values, step=10)
    )
    assert structures.numbers.tolist() == [19, 35] * 2
    assert {name: column.tolist() for name, column in structures.properties.items()} == {"timestep": [0, 10]}
    np.testing.assert_allclose(structures.atom_properties["forces"][:, 0], [1, -1] * 2, rtol=1e-6)


def test_stated_units_hold_for_every_frame(tmp_path):
    text = "ITEM: UNITS\nreal\n" + ("ITEM: TIME\n0.5\n" + dump()) * 2
    structures = read(tmp_path, "a.dump", text)
    forces = structures.atom_properties["forces"][::2, 0]
    np.testing.assert_allclose(forces, [ase.units.kcal / ase.units.mol] * 2, rtol=1e-5)
    assert "real units" in structures.report.converted[0].reason


UNNAMED = {
    "a.dump": dump("type", "12"),
    "default.dump": dump("type element", ("1 C", "2 C")),
    "a.data": data(""),
    "unit.data": data("Masses\n\n1 1.0\n2 1.0\n"),
    "a.xyz": "2\nAtoms. Timestep: 0\n1 0 0 0\n2 2 2 2\n",
    "untitled.xyz": "2\n\n1 0 0 0\n2 2 2 2\n",
    "a.extxyz": '2\nTimestep=0 Lattice="4 0 0 0 4 0 0 0 4"\n1 0 0 0\n2 2 2 2\n',
}


@pytest.mark.parametrize("name", UNNAMED)
def test_elements_names_the_types(name, tmp_path):
    for options in ({}, {"elements": ["K"]}):
        with pytest.raises(StructureError, match=r"which element atom type '\d' is.*elements=\["):
            read(tmp_path, name, UNNAMED[name], **options)
    for elements in (["K", "Br"], {2: "Br", 1: "K", 7: "O"}):
        structures = load(tmp_path / name, elements=elements)
        assert (structures.numbers.tolist(), structures.positions[:, 0].tolist()) == ([19, 35], [0, 2])


@pytest.mark.parametrize("text", [dump("type element", ("1 C", "1 C")), dump("element", "CC")])
def test_the_default_element_is_not_taken_for_carbon(text, tmp_path):
    with pytest.raises(StructureError, match="elements="):
        read(tmp_path, "a.dump", text)
    assert load(tmp_path / "a.dump", elements=["C"]).numbers.tolist() == [6, 6]


@pytest.mark.parametrize("text", [data(), dump("type element", ("1 K", "2 Br"))])
def test_elements_must_agree_with_the_file(text, tmp_path):
    with pytest.raises(StructureError, match=r"type '1' is K by its \w+ but Br by elements="):
        read(tmp_path, "a.lmp", text, elements=["Br", "K"])


@pytest.mark.parametrize("positions", ["x y z", "xu yu zu", "xs ys zs", "xsu ysu zsu"])
def test_columns_that_dumps_often_have(positions, tmp_path):
    text = dump("mol type q ix c_pe v_a c_s[1]", ("1 1 0.5 0 -3 1 2", "1 2 -0.5 0 -4 1 2"))
    structures = read(tmp_path, "a.dump", text.replace("x y z", positions), elements=["K", "Br"])
    assert structures.numbers.tolist() == [19, 35]
    assert structures.positions[1].tolist() == [8 if "xs" in positions else 2] * 3
    assert structures.atom_properties["c_pe"].flatten().tolist() == [-3, -4]


def test_scaled_positions_in_a_tilted_box(tmp_path):
    box = "xy xz yz pp pp ff\n-2 4 -1\n0 4 0\n0 4 0\n"
    text = dump("type", "12").replace("pp pp pp\n0 4\n0 4\n0 4\n", box).replace("x y z", "xs ys zs")
    structures = read(tmp_path, "a.dump", text.replace("2 2 2 -1", ".5 .5 .5 -1"), elements=["K", "Br"])
    assert structures.cell[0].tolist() == [[5, 0, 0], [-1, 4, 0], [0, 0, 4]]
    assert (structures.positions[1].tolist(), structures.pbc.tolist()) == ([2, 2, 2], [[True, True, False]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (data().replace("39.098", "39.098 # Na"), "Na by its name but K by its mass"),
        (data(title="via write_data, units = lj"), "units are lj"),
        (data() + "3 1 1 1 1\n", "2 atoms are declared, but 3"),
        (data(atoms="Atoms\n\n1 1 1 0 0 0\n2 1 2 2 2 2\n"), "style is not stated"),
        (data(atoms="Atoms # sphere\n\n1 1 1 1 0 0 0\n2 2 1 1 2 2 2\n"), "style is 'sphere'"),
        (dump()[1:] + dump(), "'TEM: TIMESTEP.*should begin a step"),
        (dump().replace("TIMESTEP", "TIMESTP") + dump(), "should begin a step"),
        (dump() + dump().replace("TIMESTEP", "TIMESTP") + dump(), "should begin a step"),
        (dump().replace(" pp pp pp", ""), "its box with boundaries"),
        (dump() + dump().rpartition("1 K")[0], "cut short"),
        (dump().replace("fz", "fz\x1b"), "control character"),
        (dump()[:-5], "lacks or exceeds the columns"),
    ],
    ids=range(12),
)
def test_refusals(text, cause, tmp_path):
    with pytest.raises(StructureError, match=rf"a\.lmp.*{cause}"):
        read(tmp_path, "a.lmp", text)


def test_a_file_of_another_format_is_not_called_empty(tmp_path):
    with pytest.raises(StructureError, match=r"read as runnerdata.*pass format="):
        read(tmp_path, "a.data", "some text\n")
