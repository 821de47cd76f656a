"""`load(reader="alignn")`, against JARVIS."""

import numpy as np
import pytest
from ase.build import bulk, molecule

from lazygraph import StructureError, load
from lazygraph.io.formats import parsing
from tests.alignn.commands import MARKS
from tests.io.inputs import assert_same, cif, write

pytestmark = MARKS


def test_it_gives_the_cells_of_jarvis_and_a_store_remembers_that(tmp_path):
    atoms = pytest.importorskip("jarvis.core.atoms").Atoms
    (folder := tmp_path / "files").mkdir()
    bulk("Cu", cubic=True).write(folder / "a.vasp")
    molecule("H2O").write(folder / "b.xyz", format="xyz")
    structures = load(folder, reader="alignn", store=tmp_path / "store")
    expected = atoms.from_poscar(str(folder / "a.vasp")), atoms.from_xyz(str(folder / "b.xyz"), box_size=500)
    np.testing.assert_array_equal(structures.cell, [each.lattice_mat for each in expected])
    np.testing.assert_allclose(structures.positions, np.concatenate([each.cart_coords for each in expected]))
    assert structures.pbc.all()
    assert_same(load(tmp_path / "store", reader="alignn"), structures)
    with pytest.raises(ValueError, match="reduces CIFs and nothing else"):
        load(folder, reader="alignn", primitive=True)


def test_the_limits_hold(tmp_path, monkeypatch):
    operations = "loop_\n_symmetry_equiv_pos_as_xyz\n" + "".join(f"x+{n}/2300,y,z\n" for n in range(2300))
    write(tmp_path, {"a.cif": cif([f"A{n} Cu 0 {n / 2300} 0 1" for n in range(2300)], extra=operations)})
    with pytest.raises(StructureError, match="limit of 5,000,000"):
        load(tmp_path, reader="alignn")
    monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", 1000)
    with pytest.raises(StructureError, match="which is the limit"):
        load(tmp_path, reader="alignn")
