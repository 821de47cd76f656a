"""What holds for every reader: names, compression, line ends and damage."""

import bz2
import gzip
import json
import lzma
import random
import warnings

import ase.db
import ase.io
import pytest
from pymatgen.io.ase import AseAtomsAdaptor

from lazygraph import StructureError, load
from tests.io.formats.samples import QUARTZ, read, sdf
from tests.io.inputs import assert_same, assert_same_crystal, frame, load_checking_warnings, poscar, write


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("a.cif", "cif"),
        ("POSCAR", "vasp"),
        ("a.extxyz", "extxyz"),
        ("a.pdb", "proteindatabank"),
        ("a.traj", "traj"),
        ("a.db", "db"),
        ("a.json", "json"),
        ("a.xsf", "xsf"),
        ("a.cell", "castep-cell"),
        ("a.gen", "gen"),
        ("XDATCAR", "vasp-xdatcar"),
    ],
)
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.filterwarnings("ignore::UserWarning:ase.*castep.*")
def test_what_ase_writes(name, format, suffix, tmp_path):
    ase.io.write(tmp_path / name, QUARTZ, format=format)
    content = (tmp_path / name).read_bytes()
    structures = read(tmp_path, name + suffix, gzip.compress(content) if suffix else content)
    assert structures.ids == [name + suffix]
    assert structures.numbers.tolist() == QUARTZ.numbers.tolist()
    assert_same_crystal(QUARTZ.cell.array, QUARTZ.numbers, QUARTZ.positions, structures, tolerance=1e-3)


@pytest.mark.parametrize(("suffix", "module"), [(".GZ", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compression(suffix, module, tmp_path):
    packed = module.compress(poscar(29).encode())
    assert read(tmp_path, "a.vasp" + suffix, packed).numbers.tolist() == [29]
    with pytest.raises(StructureError, match=r"a\.vasp.*cannot be read"):
        read(tmp_path, "a.vasp" + suffix, packed[:-12])


@pytest.mark.parametrize("name", ["a.vasp", "a.cif"])
def test_no_file_is_left_to_the_garbage_collector(name, tmp_path):
    ase.io.write(tmp_path / name, QUARTZ)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResourceWarning)
        load(tmp_path / name)
    assert not [warning for warning in caught if str(tmp_path) in str(warning.message)]


def test_format_overrides_the_name(tmp_path):
    with pytest.raises(StructureError, match="no known format"):
        read(tmp_path, "structure.txt", poscar(29))
    assert load(tmp_path / "structure.txt", format="vasp").numbers.tolist() == [29]
    assert load(tmp_path, format="poscar").numbers.tolist() == [29]


@pytest.mark.parametrize("name", ["a.cif", "a.vasp", "a.xyz", "a.sdf", "a.json"])
def test_line_ends_and_marks_change_nothing(name, tmp_path):
    pymatgen = AseAtomsAdaptor.get_structure(QUARTZ)
    texts = {"cif": pymatgen.to(fmt="cif"), "vasp": poscar(29), "xyz": frame("a") * 2, "sdf": sdf() * 2}
    text = texts.get(name[2:]) or json.dumps(pymatgen.as_dict(), indent=1)
    clean = read(tmp_path, name, text)
    for variant in (
        "\ufeff" + text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        text.rstrip(),
        text + " \n\n",
    ):
        assert_same(read(tmp_path, name, variant), clean)


@pytest.mark.parametrize("name", ["a.cif", "a.vasp", "a.extxyz", "a.pdb", "a.json", "a.sdf", "a.traj"])
def test_damage_anywhere_is_an_error_or_a_structure(name, tmp_path):
    """Nothing but a `StructureError` may come of it."""
    if name == "a.sdf":
        (tmp_path / name).write_text(sdf() * 2)
    else:
        ase.io.write(tmp_path / name, QUARTZ)
    whole, rng, refusals = (tmp_path / name).read_bytes(), random.Random(0), 0
    for _ in range(60):
        at = rng.randrange(len(whole))
        damaged = whole[:at] + rng.choice([b"", rng.randbytes(3) + whole[at + 3 :], whole[at + 40 :]])
        write(tmp_path, {name: damaged, "whole.vasp": poscar(29)})
        structures = load_checking_warnings([tmp_path / name, tmp_path / "whole.vasp"], errors="skip")
        assert len(structures) > 1 or structures.report.skipped
        assert structures.positions.isfinite().all()
        refusals += bool(structures.report.skipped)
    assert refusals > 10
