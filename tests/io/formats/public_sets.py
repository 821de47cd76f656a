"""Invented records in the layouts of the public sets, whose labels are known."""

import json

import numpy as np
from pymatgen.core import Lattice, Structure

# A kbar is 1e8 J/m³.
KBAR = 1e8 * 1e-30 / 1.602176634e-19
VASP_STRESS = [[10.0, 6.0, 5.0], [6.0, 20.0, 4.0], [5.0, 4.0, 30.0]]
VOIGT_STRESS = [10.0, 20.0, 30.0, 4.0, 5.0, 6.0]
STRESS = -KBAR * np.array(VASP_STRESS)
FORCES = [[0.1, 0.2, 0.3], [-0.1, -0.2, -0.3]]
MOMENTS = [0.5, -0.25]


def crystal(a=4.1, anion="Cl", **site_properties):
    sites = [[0, 0, 0], [0.5, 0.5, 0.5]]
    return Structure(Lattice.cubic(a), ["Cs", anion], sites, site_properties=site_properties)


def mptrj_record(energy, magmom=None):
    return {
        "structure": crystal().as_dict(),
        "uncorrected_total_energy": energy,
        "corrected_total_energy": energy - 1,
        "energy_per_atom": (energy - 1) / 2,
        "force": FORCES,
        "stress": VASP_STRESS,
        "magmom": magmom,
        "bandgap": None,
    }


def save(path, value, **options):
    path.write_text(json.dumps(value, **options))
    return path


def assert_labels(structures, energies, stress=STRESS):
    assert structures.properties["energy"].tolist() == energies
    assert structures.atom_properties["forces"].tolist() == FORCES * len(energies)
    assert structures.numbers.tolist() == [55, 17] * len(energies)
    np.testing.assert_allclose(structures.positions, [[0, 0, 0], [2.05] * 3] * len(energies), atol=1e-12)
    if stress is None:
        assert "stress" not in structures.properties
    else:
        np.testing.assert_allclose(structures.properties["stress"], [stress] * len(energies), rtol=1e-7)
