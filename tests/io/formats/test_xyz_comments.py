"""What the comment of an XYZ frame gives: labels, tags, or nothing."""

import time

import pytest

from lazygraph import StructureError
from tests.io.formats.samples import read


def parse(tmp_path, comment):
    structures = read(tmp_path, "a.xyz", f"2\n{comment}\nO 0 0 0\nH 0 0 1\n")
    properties = {name: values[0].tolist() for name, values in structures.properties.items()}
    return properties, {name: texts[0] for name, texts in structures.tags.items()}


@pytest.mark.parametrize(
    "comment",
    [
        "energy=-1.5; gap=2",
        "energy=-1.5;gap=2;",
        "energy = -1.5, gap = 2",
        "energy=-1.5,gap=2",
        "energy=-1.5|gap=2",
        'energy="-1.5";gap=2',
        "energy=\N{MINUS SIGN}1.5 gap=2",
        "energy=\N{EN DASH}15e\N{MINUS SIGN}1 eV gap=2",
    ],
)
def test_numbers_as_people_type_them(comment, tmp_path):
    assert parse(tmp_path, comment) == ({"energy": -1.5, "gap": 2}, {})


@pytest.mark.parametrize(
    "pair",
    [
        "energy=-1,5",
        'energy="-1,5"',
        "energy=********",
        "energy=-1,234.5",
        "REF_energy=-1,5;",
        "gap=1,5",
        "gap=****",
        'stress="1 2 3 ****** 5 6"',
    ],
)
def test_a_garbled_label_is_an_error(pair, tmp_path):
    with pytest.raises(StructureError, match=rf"a\.xyz.*{pair.partition('=')[0]} is '.*no number"):
        parse(tmp_path, pair)


@pytest.mark.parametrize("pair", ["energy=failed", "energy=-1.5eV", "charge=2+"])
def test_other_values_that_are_no_numbers_are_reported(pair, tmp_path):
    with pytest.warns(UserWarning, match="no number, so it is kept as a tag"):
        assert parse(tmp_path, pair) == ({}, dict([pair.split("=")]))


@pytest.mark.parametrize("comment", ["stress=1 2 3 4 5 6", "Properties=species:S:1:pos:R:3 dipole=1 2 3"])
def test_a_list_without_quotes_is_refused(comment, tmp_path):
    with pytest.raises(StructureError, match="between double quotes"):
        parse(tmp_path, comment)


def test_an_energy_in_atomic_units_needs_its_unit(tmp_path):
    with pytest.raises(StructureError, match=r"'energy' is stated to be in 'a\.u\.'"):
        parse(tmp_path, "energy = -75.7 a.u.")


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("cut from a crystal, lattice = fcc", ({}, {"lattice": "fcc"})),
        ("lattice=3x3x3, properties = see: paper", ({}, {"lattice": "3x3x3", "properties": "see:"})),
        ("lattice = 4.05 A", ({"lattice": 4.05}, {})),
        ("properties = unknown, pbc=none", ({}, {"properties": "unknown", "pbc": "none"})),
    ],
)
def test_prose_is_no_layout(comment, expected, tmp_path):
    assert parse(tmp_path, comment) == expected


def test_text_becomes_tags(tmp_path):
    tags = {"config_type": "bulk", "head": "pbe", "date": "2024-01-05", "doi": "10.1000/a;b", "note": "a b"}
    comment = " ".join(f'{name}="{text}"' if " " in text else f"{name}={text}" for name, text in tags.items())
    assert parse(tmp_path, f'id=x {comment} kpts="4,4"') == ({"kpts": [4, 4]}, tags)
    assert parse(tmp_path, "config_type=F split=1")[1] == {"config_type": "F", "split": "1"}


def test_nested_labels_keep_their_innermost_key(tmp_path):
    assert parse(tmp_path, r'data="_JSON {\"a\": {\"e_form\": -2}}"')[0] == {"e_form": -2}


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("charge=-1 spin=1", {"charge": -1, "spin": 1}),
        ("Charge: +1, Multiplicity: 3", {"charge": 1, "multiplicity": 3}),
        ("-1 1", {"charge": -1, "spin": 1}),
        ("0 1", {}),  # Nine electrons make no singlet.
    ],
)
def test_charge_and_spin(comment, expected, tmp_path):
    assert parse(tmp_path, comment) == (expected, {})


@pytest.mark.parametrize("piece", ["1", "1,", "1 ", "[", " ", "\\", "*", "a_", "charge "])
def test_a_long_comment_takes_no_time(piece, tmp_path):
    parse(tmp_path, "")
    start = time.process_time()
    properties, _ = parse(tmp_path, f"{piece * 20_000}x a=b{piece * 20_000}x c=1{piece * 20_000}x n=1")
    assert properties["n"] == 1
    assert time.process_time() - start < 1
