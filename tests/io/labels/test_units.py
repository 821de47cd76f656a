"""The units that `load` understands, against ASE's constants and published factors."""

import pytest
from ase import units

from lazygraph import load
from lazygraph.labels import unit_of


@pytest.mark.parametrize(
    ("spellings", "factor"),
    [
        (["eV", "EV", " ev ", "eV/Å", "eV/\N{ANGSTROM SIGN}", "eV/A^3", "eV/Ang**3", "eV Å⁻³", 1], 1),
        (["hartree", "Hartree", "Ha", "2*Ry", units.Hartree], units.Hartree),
        (["meV", "mev", "1e-3*eV", "0.001 eV", "1e-3", 0.001], 1e-3),
        (["-hartree/bohr", "\N{MINUS SIGN}Ha / a0", "-(Eh/Bohr)"], -units.Hartree / units.Bohr),
        (["Ry/bohr^3", "Ry/bohr3", "Ry/bohr³", "Ry*bohr^-3", "Ry/a0^3"], units.Ry / units.Bohr**3),
        (["kcal/mol/Ang", "kcal/(mol·Å)", "kcal/(mol Ang)", "kcal mol-1 A-1"], units.kcal / units.mol),
        (["-kbar", "-kBar", "-0.1*GPa", "-100 MPa"], -0.1 * units.GPa),
    ],
)
def test_spellings(spellings, factor):
    found = [unit_of("label", spelling).factor for spelling in spellings]
    assert found == pytest.approx([factor] * len(spellings), rel=1e-12)


@pytest.mark.parametrize(
    ("name", "unit", "factor"),
    [
        ("positions", "bohr", 0.529177),
        ("positions", "nm", 10),
        ("positions", "pm", 0.01),
        ("energy", "hartree", 27.211386),
        ("energy", "kJ/mol", 1 / 96.48533),
        ("energy", "kcal/mol", 1 / 23.06055),
        ("forces", "kJ/mol/nm", 1 / 964.8533),
        ("forces", "nN", 1 / 1.602177),
        ("stress", "GPa", 1 / 160.21766),
        ("stress", "atm", 1 / 1.581225e6),
        ("dipole", "debye", 0.2081943),
        ("dipole", "e*bohr", 0.529177),
    ],
)
def test_published_factors(name, unit, factor):
    assert unit_of(name, unit).factor == pytest.approx(factor, rel=2e-6)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"energy": "hartre"}, "'hartre' is unknown.*hartree"),
        ({"energy": "MeV"}, "'MeV' is unknown"),
        ({"stress": "kB"}, "'kB' is unknown.*kbar"),
        ({"energy": "meV/atom"}, "stays per atom"),
        ({"forces": "hartree"}, "measures something else.*hartree/bohr"),
        ({"stress": "eV/Å"}, "measures something else"),
        ({"positions": "eV"}, "measures something else"),
        ({"positions": "-bohr"}, "would multiply"),
        ({"gap": 0}, "would multiply"),
        ({"gap": float("nan")}, "would multiply"),
        ({"cell": "bohr"}, "has the unit of 'positions'"),
        ("bohr", "must map names to units"),
        *(
            ({"gap": text}, "is no unit")
            for text in ("", "eV+eV", "eV/0", "9^9^9^9", "eV^0.5", "eV^eV", "abs(1)", "eV.real", None, True)
        ),
    ],
)
def test_a_bad_unit_is_refused_before_anything_is_read(given, message):
    with pytest.raises(ValueError, match=message):
        load("no such path", units=given)
