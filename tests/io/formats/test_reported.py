"""Faults that users of other tools have reported, on the inputs that live outside the repository."""

import numpy as np
import pytest

from lazygraph import StructureError, load
from tests.io.inputs import composition, warns_if
from tests.shared import shared_path

SALT, SPINEL = {"Cs": 1, "Cl": 1}, {"Mg": 8, "Al": 16, "O": 32}
BRINE = {"H": 2, "O": 1, "Na": 1, "Cl": 1}
# The number of structures, and the composition and the volume of each.
LOADED = {
    "cif-bad-metadata": (1, SALT, 68.92),
    "cif-block-name": (1, SALT, 68.92),
    "cif-full-symbol": (1, {"Cu": 4}, 47.24),
    "cif-icsd-suffix": (1, SPINEL, 528.3),
    "cif-origin-two": (1, SPINEL, 528.3),
    "cif-pauling-blocks": (2, SALT, 68.92),
    "cif-pauling-mixed": (1, {"Mo": 2}, 31.26),
    "cif-unique-axis": (1, {"Zr": 4, "O": 8}, 140.59),
    "cif-unquoted-text": (1, SALT, 68.92),
    "gro-frames": (2, {"H": 2, "O": 1}, 8000),
    "gro-guessed-elements": (1, BRINE, 8000),
    "lammps-data-called-empty": (1, SALT, 68.92),
    "lammps-zero-energy": (1, SALT, 68.92),
    "mcif-disordered": (1, {"Fe": 2}, 23.64),
    "mmcif-no-residue-numbers": (1, SALT, 68.92),
    "outcar-ml-steps": (2, {"H": 2}, 729),
    "pdb-guessed-elements": (1, BRINE, 0),
    "vasprun-cut-symbols": (1, {"Xe": 1, "F": 2}, 216),
    "xdatcar-potential-names": (2, SALT, 68.92),
    "xdatcar-symbols": (2, SALT, 68.92),
    "xdatcar-touching": (2, SALT, 68.92),
    "xyz-capital-columns": (1, SALT, 68.92),
    "xyz-vec-lines": (1, SALT, 68.92),
}
DOUBTED = {
    "cif-pauling-mixed": "to Mo2",
    "mcif-disordered": "to Fe2",
}
REFUSED = {
    "cif-identity-only": "do not make space group 'F m -3 m'",
    "cif-pauling-mixed": "70% Mo and 30% W",
    "lammps-data-types-as-elements": "no name or mass",
    "lammps-types-as-elements": "no name or mass",
}


def load_case(name, **options):
    [path] = (path for path in shared_path(f"cases/reported/{name}").iterdir() if path.name != "expect.txt")
    return load(path, primitive=False, **options)


@pytest.mark.parametrize("name", LOADED)
def test_loaded(name):
    count, elements, volume = LOADED[name]
    with warns_if(name in DOUBTED, DOUBTED.get(name)):
        structures = load_case(name, disorder="majority")
    assert [composition(structure) for structure in structures] == [elements] * count
    np.testing.assert_allclose(structures.cell.det(), volume, rtol=2e-4)
    assert structures.pbc.all() == bool(volume)


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    with pytest.raises(StructureError, match=REFUSED[name]):
        load_case(name)


@pytest.mark.parametrize("name", ["lammps-data-types-as-elements", "lammps-types-as-elements"])
def test_named_types(name):
    assert composition(load_case(name, elements=["Cs", "Cl"])) == SALT


def test_labels_and_places():
    forces = load_case("lammps-zero-energy")
    assert ("energy" in forces.properties, "forces" in forces.atom_properties) == (False, True)
    assert load_case("outcar-ml-steps").properties["energy"].tolist() == [-6.7, -6.6]
    with pytest.warns(UserWarning, match="to Fe2"):
        alloy = load_case("mcif-disordered", disorder="majority")
    assert alloy.atom_properties["magmom"][:, 2].tolist() == [2.2, 2]
    np.testing.assert_allclose(load_case("xdatcar-touching").positions[2] / 4.1, [-0.01, -0.02, 0])
    gpumd = load_case("xyz-capital-columns")
    assert (list(gpumd.properties), list(gpumd.atom_properties)) == (["Energy"], ["Force"])
    [zirconia] = load_case("cif-unique-axis").to_ase()
    nearest = np.sort((zirconia * 2).get_distances(0, (zirconia * 2).numbers == 8, mic=True))[:7]
    assert 2.03 < nearest[0] < nearest[-1] < 2.3
