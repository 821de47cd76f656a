"""SDF and MOL."""

import numpy as np
import pytest

from lazygraph import StructureError
from tests.io.formats.samples import read, sdf

V3000 = """name


  0  0  0     0  0            999 V3000
M  V30 BEGIN CTAB
M  V30 COUNTS 2 0 0 0 0
M  V30 BEGIN ATOM
M  V30 1 Cl 0 0 -
M  V30 1.27 0
M  V30 2 H 0 0 0 0 CHG=1
M  V30 END ATOM
M  V30 END CTAB
M  END
"""


def test_records_and_their_fields(tmp_path):
    structures = read(tmp_path, "a.sdf", sdf("first") + sdf("", gap="n/a").removesuffix("$$$$\n"))
    assert structures.ids == ["first", "a.sdf@1"]
    assert structures.numbers.tolist() == [8, 1, 1] * 2
    assert structures.positions[1].tolist() == [-1000.75, -1000.59, 0]
    np.testing.assert_array_equal(structures.properties.pop("gap"), [7.5, np.nan])
    assert (structures.properties, structures.report.incomplete) == ({}, {"gap": 1})


def test_sodium_is_no_missing_value(tmp_path):
    text = sdf("first", gap="Na") + sdf("second", gap="NA")
    assert read(tmp_path, "a.sdf", text.replace("<gap>", "<metal>")).tags["metal"] == ["Na", ""]


def test_v3000(tmp_path):
    structures = read(tmp_path, "a.mol", V3000)
    assert (structures.numbers.tolist(), structures.positions[0].tolist()) == ([17, 1], [0, 0, 1.27])


def flat(dimension, count, spacing=1.2):
    atoms = "".join(f"{spacing * index:10.4f}    0.0000    0.0000 C   0  0\n" for index in range(count))
    return (
        f"\n  program 0101011200{dimension}\n\n{count:3}  0  0  0  0  0  0  0  0  0999 V2000\n{atoms}M  END\n"
    )


@pytest.mark.parametrize("text", [flat("2D", 2), flat("", 4), flat("3D", 3, 0)])
def test_a_drawing_is_refused(text, tmp_path):
    with pytest.raises(StructureError, match="2D drawing"):
        read(tmp_path, "a.sdf", text)


@pytest.mark.parametrize(("dimension", "count"), [("2D", 1), ("", 3), ("3D", 4)])
def test_a_flat_geometry_is_no_drawing(dimension, count, tmp_path):
    assert read(tmp_path, "a.sdf", flat(dimension, count)).num_atoms.tolist() == [count]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("text", [V3000, flat("3D", 2)])
def test_the_count_of_atoms_is_checked(text, count, tmp_path):
    text = text.replace("COUNTS 2", f"COUNTS {count}").replace("\n  2  0", f"\n  {count}  0")
    with pytest.raises(StructureError, match=f"counts {count} atoms, but lists 2"):
        read(tmp_path, "a.sdf", text)


def test_truncation(tmp_path):
    with pytest.raises(StructureError, match="cut short"):
        read(tmp_path, "a.sdf", sdf() + sdf()[:120])


BONDED = sdf().partition("M  END")[0].replace("  3  0", "  3  2") + "  1  2  1  0\n  1  3  1  0\n"


@pytest.mark.parametrize("text", [BONDED, BONDED.rstrip(), sdf().partition("M  END")[0], V3000[:-7]])
def test_a_whole_molecule_needs_no_end(text, tmp_path):
    assert read(tmp_path, "a.mol", text).numbers.tolist() in ([8, 1, 1], [17, 1])


@pytest.mark.parametrize("text", [BONDED[:-13], BONDED[:-7], sdf().partition("   0  0\nM")[0], V3000[:-23]])
def test_a_cut_molecule_without_an_end(text, tmp_path):
    with pytest.raises(StructureError, match="cut short"):
        read(tmp_path, "a.mol", text)


def test_text_fields_are_tags(tmp_path):
    structures = read(tmp_path, "a.sdf", sdf().replace("$$$$", "> <smiles>\nO\n\n$$$$"))
    assert {name: list(texts) for name, texts in structures.tags.items()} == {"smiles": ["O"]}
    with pytest.raises(StructureError, match="gap is '7,5', which is no number"):
        read(tmp_path, "a.sdf", sdf(gap="7,5"))


@pytest.mark.parametrize(("code", "lines", "charge"), [(5, "", -1), (5, "M  CHG  2   1  -3   2   1\n", -2)])
def test_an_ion_keeps_its_charge(code, lines, charge, tmp_path):
    atoms = f"    0.0000    0.0000    0.1000 O   0  {code}\n    0.0000    0.0000    1.1000 H   0  0\n"
    text = f"ion\n\n\n  2  0  0  0  0  0  0  0  0  0999 V2000\n{atoms}{lines}M  END\n"
    assert read(tmp_path, "a.mol", text).properties["charge"].tolist() == [charge]
    assert read(tmp_path, "b.mol", V3000).properties["charge"].tolist() == [1]
