"""CIFs that name their symmetry, against spglib's table of all 530 settings."""

import numpy as np
import pytest
import spglib

from lazygraph import StructureError
from tests.io.formats.samples import read
from tests.io.inputs import cif, composition

pytestmark = pytest.mark.filterwarnings("ignore:Set OLD_ERROR_HANDLING:DeprecationWarning")

POINT = np.array([0.07, 0.19, 0.36])
SPINEL = {
    1: ["A Zn 0 0 0 1", "B Fe .625 .625 .625 1", "C O .385 .385 .385 1"],
    2: ["A Zn .125 .125 .125 1", "B Fe .5 .5 .5 1", "C O .26 .26 .26 1"],
}
FORMULA = "_chemical_formula_sum 'Fe2 O4 Zn'\n_cell_formula_units_Z 8\n"


def named(name):
    return f"_symmetry_space_group_name_H-M '{name}'\n"


def with_cell(sites, extra, lengths, angles=(90, 90, 90)):
    text = cif(sites, 1, extra)
    for axis, length, name, angle in zip("abc", lengths, ("alpha", "beta", "gamma"), angles, strict=True):
        text = text.replace(f"length_{axis} 1\n", f"length_{axis} {length}\n")
        text = text.replace(f"{name} 90", f"{name} {angle}")
    return text


def general_position(kind, extra):
    """One whole atom in a general position, in a cell with no more symmetry than the group needs."""
    number, lengths, angles = kind.number, [31, 33, 35], [90, 90, 90]
    if number < 3:
        angles = [80, 85, 95]
    elif number < 16:
        angles["abc".index(kind.choice.strip("-123"))] = 100
    elif number > 194 or kind.choice == "R":
        lengths, angles = [31] * 3, [70 if kind.choice == "R" else 90] * 3
    elif number > 74:
        lengths[1], angles[2] = 31, 120 if number > 142 else 90
    return with_cell(["A Cu 0.07 0.19 0.36 1"], extra, lengths, angles)


def assert_orbit(structure, hall):
    symmetry = spglib.get_symmetry_from_database(hall)
    expected = symmetry["rotations"] @ POINT + symmetry["translations"]
    found = (structure.positions @ structure.cell[0].inverse()).numpy()
    as_set = [
        {tuple(row) for row in (points * 1200).round().astype(int) % 1200} for points in (found, expected)
    ]
    assert as_set[0] == as_set[1], spglib.get_spacegroup_type(hall)


def origin_of(kind):
    return f" :{kind.choice[0]}" if kind.choice[:1] in ("1", "2") else ""


SPELLINGS = {
    "number and code": lambda kind: (
        f"_space_group_IT_number {kind.number}\n"
        f"_space_group_IT_coordinate_system_code {kind.choice.lower() or '?'}"
    ),
    "full": lambda kind: named(kind.international_full + origin_of(kind)),
    "without spaces": lambda kind: named(kind.international_full.replace(" ", "") + origin_of(kind)),
    "short": lambda kind: named(
        (kind.international_full.replace(" 1", "") if 2 < kind.number < 16 else kind.international)
        + origin_of(kind)
    ),
}


@pytest.mark.filterwarnings("ignore:.*too low for bonds")
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_setting(spelling, tmp_path):
    kinds = [spglib.get_spacegroup_type(hall) for hall in range(1, 531)]
    if spelling != "number and code":
        # With the glide e, two settings of these groups have one name.
        names = [(kind.international_full, origin_of(kind), kind.choice == "R") for kind in kinds]
        kinds = [kind for kind, name in zip(kinds, names, strict=True) if names.count(name) == 1]
    text = "".join(general_position(kind, SPELLINGS[spelling](kind)) for kind in kinds)
    structures = read(tmp_path, "a.cif", text)
    assert len(structures) == len(kinds) > 500
    assert all("too low for bonds" in reason for _, reason in structures.report.warnings)
    for structure, kind in zip(structures, kinds, strict=True):
        assert_orbit(structure, kind.hall_number)


@pytest.mark.filterwarnings("ignore:.*too low for bonds")
@pytest.mark.parametrize(
    ("extra", "hall"),
    [
        (named("P2_1/c"), 81),
        (named("P2(1)/c"), 81),
        (named("P 21/a"), 84),
        (named("C 2/m 2/c 21/a"), 304),
        (named("Pnma (62)"), 292),
        (named("Pbnm") + "_space_group_IT_coordinate_system_code none", 294),
        (named("F d -3 m S"), 525),
        (named("F d 3 m Z"), 526),
        (named("Fd-3m O2"), 526),
        (named("F d -3 m (origin choice 2)"), 526),
        (named("P n n n 2"), 229),
        (named("R -3 c R"), 461),
        ("_space_group_IT_number 167", 461),
        ("_space_group_IT_number 227\n_symmetry_space_group_setting 2", 526),
        ("_space_group_IT_number 14\n_space_group_IT_coordinate_system_code -b1", 83),
        ("_space_group_IT_number 47\n_space_group_IT_coordinate_system_code cab", 227),
        (named("P n m a") + "_space_group_IT_coordinate_system_code cab", 294),
    ],
)
def test_other_spellings(extra, hall, tmp_path):
    assert_orbit(read(tmp_path, "a.cif", general_position(spglib.get_spacegroup_type(hall), extra)), hall)


def test_a_number_with_another_unique_axis_leaves_the_glide_open(tmp_path):
    text = with_cell(["A Cu 0.07 0.19 0.36 1"], "_space_group_IT_number 14", (4, 4.2, 4.4), (90, 90, 100))
    with pytest.raises(StructureError, match=r"not in the standard setting.*'P 1 1 21/a'"):
        read(tmp_path, "a.cif", text)


@pytest.mark.parametrize("origin", [1, 2])
def test_the_formula_chooses_the_origin(origin, tmp_path):
    structures = read(tmp_path, "a.cif", cif(SPINEL[origin], 8.44, FORMULA + named("F d -3 m")))
    assert composition(structures) == {"Zn": 8, "Fe": 16, "O": 32}


@pytest.mark.parametrize(("name", "fault"), [("Oh^5", "is unknown"), ("P 1", "is not number 225")])
def test_a_name_that_does_not_go_with_the_number(name, fault, tmp_path):
    extra = named(name) + "_space_group_IT_number 225\n"
    with pytest.raises(StructureError, match=fault):
        read(tmp_path, "a.cif", cif(["A Cu 0 0 0 1"], 3.6, extra))
    stated = cif(["A Cu 0 0 0 1"], 3.6, extra + "_chemical_formula_sum Cu\n_cell_formula_units_Z 4")
    assert composition(read(tmp_path, "a.cif", stated)) == {"Cu": 4}


def test_multiplicities_choose_the_origin(tmp_path):
    columns = "label fract_x fract_y fract_z symmetry_multiplicity"
    text = cif(["Ge1 .125 .125 .125 8"], 5.66, "_space_group_IT_number 227", columns)
    assert composition(read(tmp_path, "a.cif", text)) == {"Ge": 8}


@pytest.mark.parametrize(
    "group", [named("I m -3 m"), "_space_group_IT_number 229\n", "_space_group_name_Hall '-I 4 2 3'\n"]
)
def test_operations_that_fall_short_of_the_name(group, tmp_path):
    extra = group + "_symmetry_equiv_pos_as_xyz x,y,z\n"
    corner, centre = "A Fe 0 0 0 1", "B Fe .5 .5 .5 1"
    with pytest.raises(StructureError, match="do not make space group"):
        read(tmp_path, "a.cif", cif([corner], 2.87, extra + "_chemical_formula_sum Fe"))
    stated = extra + "_chemical_formula_sum Fe\n_cell_formula_units_Z 2"
    for text in (cif([corner, centre], 2.87, extra), cif([corner], 2.87, stated)):
        assert composition(read(tmp_path, "a.cif", text)) == {"Fe": 2}


@pytest.mark.parametrize(
    "shifts", [("x+1/5", "2/5+x", "x-2/5", "x - 1/5"), ("x+0.2", ".4+x", "x+0.6", "x+.8")]
)
def test_shifts_of_a_supercell(shifts, tmp_path):
    extra = "loop_\n_symmetry_equiv_pos_as_xyz\n" + "".join(f"'{x},y,z'\n" for x in ("x", *shifts))
    structures = read(tmp_path, "a.cif", with_cell(["A Po 0 0 0 1"], extra, (15, 3, 3)))
    np.testing.assert_allclose(structures.positions[:, 0], [0, 3, 6, 9, 12], atol=1e-12)


@pytest.mark.parametrize(
    ("extra", "lengths", "angles", "cause"),
    [
        (named("F m -3 m"), (90, 90, 90), (4.1, 4.1, 4.1), "does not fit space group"),
        (named("P 4/m m m"), (3, 4, 3), (90, 90, 90), "does not fit space group"),
        (named("R -3 m :R"), (3, 3, 9), (90, 90, 120), "does not fit space group"),
        (
            "loop_\n_symmetry_equiv_pos_as_xyz x,y,z y,x,z",
            (3, 4, 3),
            (90, 90, 90),
            "does not fit the symmetry",
        ),
        (named("P 42/m m c S"), (3, 3, 4), (90, 90, 90), "is unknown"),
        (named("C 21/m"), (3, 3, 4), (90, 99, 90), "is unknown"),
        (
            "_space_group_IT_number 62\n_space_group_IT_coordinate_system_code aab",
            (3, 4, 5),
            (90,) * 3,
            "'aab'",
        ),
        ("_symmetry_equiv_pos_as_xyz x+1/0,y,z", (3, 3, 3), (90, 90, 90), "operation cannot be read"),
    ],
)
def test_refusals(extra, lengths, angles, cause, tmp_path):
    with pytest.raises(StructureError, match=rf"a\.cif.*{cause}"):
        read(tmp_path, "a.cif", with_cell(["A Cu 0 0 0 1"], extra, lengths, angles))
