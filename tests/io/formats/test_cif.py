"""CIF: symmetry, elements, formulas and moments."""

import ase.db
import ase.io
import numpy as np
import pytest
from pymatgen.core import Structure
from pymatgen.io.cif import CifWriter

from lazygraph import StructureError, load
from tests.io.formats.samples import QUARTZ, antiferromagnet, read
from tests.io.inputs import assert_same_crystal, cif, load_checking_warnings, write


@pytest.mark.parametrize("group", [2, 14, 62, 88, 148, 166, 194, 205, 225, 227, 230])
def test_symmetry_gives_what_pymatgen_gives(group, tmp_path):
    angles = (80, 85, 95) if group < 3 else (90, 100, 90) if group < 16 else (90, 90, 90)
    lengths = (9, 10, 11) if group < 75 else (9, 9, 11) if group < 195 else (11, 11, 11)
    cell = ase.geometry.cellpar_to_cell([*lengths, *((90, 90, 120) if 143 <= group < 195 else angles)])
    made = Structure.from_spacegroup(group, cell, ["Na", "O"], [[0, 0, 0], [0.07, 0.19, 0.36]])
    text = str(CifWriter(made, symprec=1e-3))
    expected = Structure.from_str(text, fmt="cif")
    found = load_checking_warnings(write(tmp_path, {"a.cif": text}) / "a.cif", primitive=False)
    positions = expected.frac_coords @ found.cell[0].numpy()
    assert_same_crystal(found.cell[0].numpy(), expected.atomic_numbers, positions, found)
    assert not found.report.warnings or "density" in found.report.warnings[0].reason


@pytest.mark.parametrize(
    "group",
    [
        "_symmetry_space_group_name_H-M Fm-3m",
        "_space_group_IT_number 225",
        "_space_group_name_Hall '-F 4 2 3'",
    ],
)
def test_a_name_stands_in_for_operations(group, tmp_path):
    assert read(tmp_path, "a.cif", cif(["Cu1 Cu 0 0 0 1"], extra=group)).num_atoms.tolist() == [4]


def test_an_origin_is_never_assumed(tmp_path):
    name = "_space_group_name_H-M_alt 'F d -3 m'\n"
    for site in ("0 0 0", ".125 .125 .125"):
        with pytest.raises(StructureError, match=r"two origins.*'F d -3 m :2'"):
            read(tmp_path, "a.cif", cif([f"Si1 Si {site} 1"], 5.43, name + "_chemical_formula_sum Si"))
    second = cif(["Si1 Si .125 .125 .125 1"], 5.43, name + "_space_group.IT_coordinate_system_code 2")
    assert read(tmp_path, "a.cif", second).num_atoms.tolist() == [8]


def test_atoms_listed_beside_their_operations_count_once(tmp_path):
    text = cif(["A Fe 0 0 0 1", "B Fe .5 .5 .5 1"], 2.87, "_space_group_IT_number 229")
    assert read(tmp_path, "a.cif", text).num_atoms.tolist() == [2]


def test_many_copies_of_an_atom_count_once(tmp_path):
    sites = ["A Fe 0 0 0 1", "B Fe .5 .5 .5 1", "C Fe .999 0 0 1"] * 5000
    assert read(tmp_path, "a.cif", cif(sites, 2.87)).numbers.tolist() == [26, 26]
    pile = [f"A Fe {index / 1e6:.6f} 0 0 1" for index in range(4000)]
    with pytest.raises(StructureError, match="pairs of atoms overlap"):
        read(tmp_path, "a.cif", cif(pile, 2.87))


def test_rounded_special_positions_become_exact(tmp_path):
    text = cif(["Mg1 Mg 0.3333 0.6667 0.25 1"], 3.2, "_space_group_IT_number 194").replace(
        "gamma 90", "gamma 120"
    )
    structures = read(tmp_path, "a.cif", text)
    np.testing.assert_allclose(structures.positions[0] @ structures.cell[0].inverse(), [1 / 3, 2 / 3, 1 / 4])


def test_elements_from_labels(tmp_path):
    labels = ["HO1", "OW", "Wat2", "C12A", "CA", "NO3", "D1", "Cl-"]
    sites = [f"{label} 0 0 {index / 8}" for index, label in enumerate(labels)]
    text = cif(sites, 9, "_chemical_formula_sum 'C Ca Cl H2 N O2'", "label fract_x fract_y fract_z")
    assert read(tmp_path, "a.cif", text).numbers.tolist() == [1, 8, 8, 6, 20, 7, 1, 17]


def salt(formula, units="?", angle=90):
    extra = f"_chemical_formula_sum '{formula}'\n_cell_formula_units_Z {units}"
    return cif(["A Cs 0 0 0 1", "B Cl .5 .5 .5 1"], extra=extra).replace(" 90", f" {angle}")


@pytest.mark.parametrize(
    "text",
    [
        salt("Cs Cl", 1),
        salt("(Cs Cl)0.5", 2),
        salt("Cs Cl", 4, 60),
        salt("Cs4 Cl4", angle=60),
        salt("CsCl.aq"),
    ],
    ids=["plain", "bracket", "primitive", "primitive without Z", "no formula"],
)
def test_atoms_that_fit_the_formula(text, tmp_path):
    assert read(tmp_path, "a.cif", text).numbers.tolist() == [55, 17]


@pytest.mark.parametrize(
    ("formula", "units"), [("Cs Cl2", 1), ("Cs Br", "?"), ("Cs Cl", 4), ("Cs4 Cl4", "?"), ("Cs Cl H2 O", 1)]
)
def test_atoms_that_contradict_the_formula(formula, units, tmp_path):
    with pytest.raises(StructureError, match=r"make Cl1 Cs1, but the stated formula.*_chemical_formula_sum"):
        read(tmp_path, "a.cif", salt(formula, units))


def test_missing_hydrogen_is_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="stated formula is Cl1 Cs1 H2"):
        assert read(tmp_path, "a.cif", salt("Cs Cl H2", 1)).numbers.tolist() == [55, 17]


@pytest.mark.filterwarnings("ignore::UserWarning:pymatgen.*")
def test_a_magnetic_cell_must_fit_its_formula(tmp_path):
    text = cif(["Cr1 Cr 0 0 0 1"], 2.9, antiferromagnet("Cr1 0 0 2\n_chemical_formula_sum 'Cr O'"))
    with pytest.raises(StructureError, match="make Cr2, but"):
        read(tmp_path, "a.mcif", text)


def test_blocks_and_dotted_tags(tmp_path):
    dotted = cif(["A Ag 0 0 0 1"]).replace("_cell_", "_cell.").replace("_site_", "_site.")
    structures = read(tmp_path, "a.cif", "data_global\n_journal_year 1999\n" + cif(["A Cu 0 0 0 1"]) + dotted)
    assert (structures.ids, structures.numbers.tolist()) == (["a.cif@0", "a.cif@1"], [29, 47])


def test_a_setting_that_does_not_fit_is_refused(tmp_path):
    text = cif(["A Cu .1 .2 .3 1"], 5, "_space_group_name_H-M_alt 'P 21/c'")
    assert not read(tmp_path, "a.cif", text.replace("beta 90", "beta 110")).report.warnings
    with pytest.raises(StructureError, match="does not fit space group 'P 21/c'"):
        read(tmp_path, "a.cif", text.replace("gamma 90", "gamma 110"))


def test_dummy_sites_are_no_atoms(tmp_path):
    text = cif(
        ["O1 .5 0 0 d", "H1 -1 -1 -1 dum", "H2 . . . dum"],
        3,
        "",
        "label fract_x fract_y fract_z calc_flag",
    )
    with pytest.warns(UserWarning, match="2 sites are flagged as dummies"):
        assert read(tmp_path, "a.cif", text).numbers.tolist() == [8]


@pytest.mark.parametrize("names_group", [False, True])
def test_what_jarvis_writes(names_group, tmp_path):
    jarvis = pytest.importorskip("jarvis.core.atoms")
    jarvis.ase_to_atoms(QUARTZ).write_cif(str(tmp_path / "a.cif"), with_spg_info=names_group)
    structures = load(tmp_path / "a.cif")
    assert_same_crystal(QUARTZ.cell.array, QUARTZ.numbers, QUARTZ.positions, structures, 1e-3)
    assert not structures.report.warnings


def test_a_title_may_precede_the_first_block_but_no_data(tmp_path):
    text = cif(["A Cu 0 0 0 1"])
    assert read(tmp_path, "a.cif", "Someone's copper\n\n" + text).numbers.tolist() == [29]
    with pytest.raises(StructureError, match="not valid CIF"):
        read(tmp_path, "a.cif", text.removeprefix("data_test") + text)


@pytest.mark.filterwarnings("ignore:No magnetic symmetry:UserWarning:pymatgen.*")
def test_moments_as_pymatgen_writes_them(tmp_path):
    sites = [[0, 0, 0], [0.5, 0.5, 0.5]]
    chromium = Structure(2.9 * np.eye(3), ["Cr"] * 2, sites, site_properties={"magmom": [2.0, -2.0]})
    structures = read(tmp_path, "a.mcif", str(CifWriter(chromium, write_magmoms=True)), primitive=True)
    np.testing.assert_allclose(structures.atom_properties["magmom"], [[0, 0, 2], [0, 0, -2]], atol=1e-12)


def test_moments_beside_plain_operations_cost_no_atom(tmp_path):
    moments = "".join(f"_atom_site_moment_crystalaxis_{axis}\n" for axis in "xyz")
    extra = f"_space_group_name_H-M_alt 'I m -3 m'\nloop_\n_atom_site_moment_label\n{moments}A 0 0 2"
    with pytest.warns(UserWarning, match="moments are left out"):
        structures = read(tmp_path, "a.cif", cif(["A Fe 0 0 0 1"], 2.9, extra), primitive=False)
    assert structures.numbers.tolist() == [26, 26]
    assert "moments are left out" in structures.report.warnings[0].reason


def test_magnetic_moments(tmp_path):
    extra = antiferromagnet("Cr1 0 0 2\n_space_group_magn.name_BNS 'P 1'")
    structures = read(tmp_path, "a.mcif", cif(["Cr1 Cr 0 0 0 1"], 2.9, extra), primitive=True)
    np.testing.assert_allclose(structures.atom_properties["magmom"], [[0, 0, 2], [0, 0, -2]], atol=1e-12)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (cif(["A Cu 0 ? 0 1", "B Cu .5 .5 .5 1"]), r"fract_y holds '\?'"),
        (cif(["A Cu 0 0,5 0 1"]), "fract_y holds '0,5'"),
        (cif(["T1 ? 0 0 0 1"]), "'T1' names no element"),
        (cif(["A Cu 0 0 0 1"], a=-4), "no cell has the lengths"),
        (cif(["A Cu 0 0 0 1"]).replace(" 90", " 130"), "no cell has the lengths"),
        (cif(["A Cu 0 0 0 1"], a="?"), "no cell"),
        (cif(["A Cu 0 0 0 1"], extra="_space_group_name_H-M_alt Q9"), "'Q9' is unknown"),
        (cif(["A Cu 0 0 0 1"], extra="_symmetry_equiv_pos_as_xyz x,y"), "symmetry operation"),
        (cif(["A Cu 0 0 0 1"]) + cif(["A Ag .5 0 0 1"])[9:], "given twice"),
        (cif(["A Cu 0 0 0 1"]) + "data_cut\n_cell_length_a 3\n", "no cell has the lengths"),
        (cif(["A Cu 0 0 0 1"] * 30_000, extra="_space_group_IT_number 225"), "limit of 5,000,000"),
        ("<html>Not found</html>", "not valid CIF"),
    ],
    ids=lambda value: value[-24:],
)
def test_refusals(text, cause, tmp_path):
    with pytest.raises(StructureError, match=rf"a\.cif.*{cause}"):
        read(tmp_path, "a.cif", text)
