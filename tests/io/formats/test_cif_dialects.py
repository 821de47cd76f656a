"""CIFs that bend the syntax, and those of the Pauling File, of MAGNDATA and of macromolecules."""

import numpy as np
import pytest

from lazygraph import StructureError
from tests.io.formats.samples import antiferromagnet, read
from tests.io.inputs import assert_same, cif, composition, warns_if

NICKEL = cif(["A Ni 0 0 0 1"], 3.52, "_space_group_name_H-M_alt 'F m -3 m'")


@pytest.mark.parametrize(
    ("clean", "sloppy"),
    [
        ("data_test", "data_\N{GREEK SMALL LETTER ALPHA}-Ni"),
        ("A Ni 0 0", "\N{GREEK SMALL LETTER BETA}1 Ni\N{NO-BREAK SPACE}\N{MINUS SIGN}0 0"),
        ("data_test", "data_nickel, run 2 (final)"),
        ("data_test", "data_test\n_journal_name_full 'Some Journal',\n_journal_year 1950"),
        ("data_test", "data_test\n_audit_creation_method by hand at 25°C"),
        ("data_test", "data_test\n_publ_section_title 'Nobody closed this"),
        ("data_test", "data_test\nloop_\n_author_name\n_author_town\nA. Writer Leeds"),
        ("data_test", "data_a b\n_publ_section_title\n;\n_cell_length_a 9\ndata_x\n;"),
        ("'F m -3 m'", "F m -3 m  # no quotes"),
        ("'F m -3 m'", "'F m -3 m',"),
        ("0 0 0 1\n", "0 0 0 1\n_audit_update_record checked twice\n"),
    ],
)
def test_flaws_that_touch_no_atom(clean, sloppy, tmp_path):
    assert_same(read(tmp_path, "a.cif", NICKEL.replace(clean, sloppy)), read(tmp_path, "a.cif", NICKEL))


@pytest.mark.parametrize(
    "tail",
    [
        "B Ni .5 .5",
        "B Ni .5 .5\n",
        "_note a b\nB Ni .5 .5 .5 1\n",
        "_title 'cut sh",
        "_title\n;\ncut short\n",
    ],
)
def test_mending_loses_no_atom_and_hides_no_cut(tail, tmp_path):
    with pytest.raises(StructureError, match="not valid CIF"):
        read(tmp_path, "a.cif", NICKEL.replace("data_test", "data_a b") + tail)


@pytest.mark.parametrize("name", ["sm_isp_1-niggli_reduced_cell", "other"])
def test_a_block_without_coordinates_is_left_out(name, tmp_path):
    blank = cif(["? ? ? ? ? ?"], 2.49).replace("data_test", f"data_{name}")
    with warns_if(name == "other", "'other' gives no coordinates"):
        assert read(tmp_path, "a.cif", NICKEL + blank).num_atoms.tolist() == [4]
    with pytest.raises(StructureError, match="no atoms"):
        read(tmp_path, "a.cif", blank)


@pytest.mark.parametrize(
    "symbol",
    [
        "0.1Cu + 0.9Ni",
        "0.1Cu+0.9Ni",
        ".1Cu<sup>2+</sup> + .9Ni",
        "Cu0.1Ni0.9",
        "0.10(2)Cu + 0.90(2)Ni",
        "Cu0.1(1)Ni0.9(1)",
    ],
)
def test_shares_in_a_type_symbol(symbol, tmp_path):
    text = NICKEL.replace("A Ni", f"M1 '{symbol}'")
    with pytest.raises(StructureError, match="M1 is 10% Cu and 90% Ni"):
        read(tmp_path, "a.cif", text)
    with pytest.warns(UserWarning, match=r"from Cu0\.4Ni3\.6 to Ni4"):
        assert composition(read(tmp_path, "a.cif", text, disorder="majority")) == {"Ni": 4}


def test_several_elements_without_shares(tmp_path):
    with pytest.raises(StructureError, match="'Cu/Ni' has several elements"):
        read(tmp_path, "a.cif", NICKEL.replace("A Ni", "A Cu/Ni"))


def test_moments_on_shared_sites(tmp_path):
    extra = antiferromagnet("Mn1 0 0 4\nCr1 0 0 3")
    text = cif(["Cr1 Cr 0 0 0 .1", "Mn1 Mn 0 0 0 .9", "O1 O .5 0 0 1"], 3.9, extra)
    with pytest.raises(StructureError, match="10% Cr and 90% Mn"):
        read(tmp_path, "a.mcif", text)
    structures = read(tmp_path, "a.mcif", text, disorder="majority")
    assert structures.numbers.tolist() == [8, 8, 25, 25]
    np.testing.assert_allclose(structures.atom_properties["magmom"][:, 2], [0, 0, 4, -4], atol=1e-12)


@pytest.mark.parametrize("missing", ["id", "label_atom_id", "label_comp_id", "label_asym_id", "label_seq_id"])
def test_mmcif_with_few_columns(missing, tmp_path):
    columns = {
        "id": "12", "type_symbol": "CO", "label_atom_id": "CO", "label_alt_id": "..", "label_comp_id": "XX",
        "label_asym_id": "AA", "label_seq_id": "11", "Cartn_x": "01", "Cartn_y": "00", "Cartn_z": "00",
    }  # fmt: skip
    del columns[missing]
    rows = "\n".join(map(" ".join, zip(*columns.values(), strict=True)))
    text = "data_a\nloop_\n" + "".join(f"_atom_site.{name}\n" for name in columns) + rows
    structures = read(tmp_path, "a.mmcif", text)
    assert (structures.numbers.tolist(), structures.positions[:, 0].tolist()) == ([6, 8], [0, 1])
