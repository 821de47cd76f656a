import json
import shutil

import pytest

import lazygraph
from tests.alignn.commands import OUR_MODEL
from tests.alignn.reference import TINY_MODEL

METALS = ("Al", "Cu", "Ag", "Au")
LATTICE_CONSTANTS = [3.5 + step / 10 for step in range(10)]
ALIGNN_MODEL = {"name": "alignn_atomwise", "calculate_gradient": False, "gradwise_weight": 0.0, **TINY_MODEL}
DFT_FRAME = """1
Lattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:pos:R:3:REF_forces:R:3 \
REF_energy=-2 REF_stress="1 1 1 0 0 0"
K 0 0 0 0 0 0
"""


@pytest.fixture(scope="session")
def files_of_the_manual(tmp_path_factory):
    """Every file that an example reads. The label of a crystal is its lattice constant."""
    bulk, write = pytest.importorskip("ase.build").bulk, pytest.importorskip("ase.io").write
    folder = tmp_path_factory.mktemp("manual")
    crystals = {f"{metal}{a:.1f}.cif": (bulk(metal, a=a), a) for metal in METALS for a in LATTICE_CONSTANTS}
    (folder / "cifs").mkdir()
    for name, (atoms, _) in crystals.items():
        write(folder / "cifs" / name, atoms)
    shutil.make_archive(folder / "runs", "gztar", folder / "cifs")
    write(folder / "frames.extxyz.gz", [atoms for atoms, _ in crystals.values()])

    rows = "".join(f"{name},{label}\n" for name, (_, label) in crystals.items())
    (folder / "gaps.csv").write_text(f"id,gap\n{rows}")
    (folder / "cifs" / "id_prop.csv").write_text(rows)
    (folder / "results.csv").write_text("id,gap,mass,split\nAl4.0.cif,0.61,1.2,train\nCu3.6.cif,1.42,,test\n")
    (folder / "dft.extxyz").write_text(DFT_FRAME)
    shutil.copytree(folder / "cifs", folder / "data")
    lazygraph.load(folder / "cifs").save(folder / "cifs.store")
    config = {"epochs": 1, "batch_size": 2, "n_train": 4, "n_val": 2, "n_test": 2, "num_workers": 0}
    (folder / "config.json").write_text(json.dumps(config | {"model": OUR_MODEL}))
    return folder


@pytest.fixture
def workspace(files_of_the_manual, tmp_path, monkeypatch):
    """The test runs in a copy of those files."""
    shutil.copytree(files_of_the_manual, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
