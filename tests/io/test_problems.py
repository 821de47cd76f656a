"""Broken files, doubtful units and uneven properties."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule

from lazygraph import StructureError, load
from tests.io.inputs import assert_same, frame, poscar, write


def test_one_broken_file_among_many_is_named_and_shifts_no_label(tmp_path):
    numbers = [1 + index % 90 for index in range(600)]
    files = {f"{index}.vasp": poscar(number) for index, number in enumerate(numbers)}
    table = "".join(f"{index},{number}\n" for index, number in enumerate(numbers))
    write(tmp_path, files | {"300.vasp": poscar(1).replace("\n1\n", "\n2\n"), "id_prop.csv": table})
    with pytest.raises(StructureError, match=r"300\.vasp\): 2 atoms are declared, but 1 are listed"):
        load(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 300"):
        structures = load(tmp_path, errors="skip")
    assert (
        structures.numbers.tolist()
        == structures.properties["target"].tolist()
        == numbers[:300] + numbers[301:]
    )


@pytest.mark.parametrize("padding", [0, 2**19], ids=["read whole", "streamed"])
def test_a_truncated_file_is_skipped_whole_and_a_bad_frame_alone(padding, tmp_path):
    good = frame("good", info="note=" + "x" * padding)
    write(
        tmp_path,
        {
            "cut.xyz": good * 3 + "2\n\nH 0 0 0\n",
            "flawed.xyz": good * 2 + frame("bad").replace("Cu", "?") + good,
        },
    )
    with pytest.warns(UserWarning, match=r"Skipped .*cut\.xyz"):
        structures = load(tmp_path, errors="skip")
    assert structures.ids == ["good"] * 3
    assert [remark.id for remark in structures.report.skipped] == ["cut.xyz", "bad"]


def test_a_row_that_names_no_frame_cannot_steer_the_terminal(tmp_path):
    write(tmp_path, {"md.xyz": frame("a") + frame("b"), "t.csv": "a,1\n\x1b[2Jb,2\n"})
    with pytest.raises(StructureError, match=r"^\\x1b\[2Jb \(.*no file or structure"):
        load(tmp_path / "md.xyz", targets=tmp_path / "t.csv")


def test_a_name_cannot_steer_the_terminal(tmp_path):
    with pytest.raises(StructureError, match=r"\\x1b\[2J"):
        load(write(tmp_path, {"\x1b[2J.vasp": ""}))


@pytest.mark.parametrize("symbol", ["Cu", "Si", "Cs", "NaCl"])
@pytest.mark.parametrize(("scale", "unit"), [(0.1, "nm"), (1 / 0.529177, "bohr"), (100, "pm")])
def test_a_wrong_unit_is_suspected(symbol, scale, unit):
    atoms = bulk(symbol, "rocksalt", 5.64) if symbol == "NaCl" else bulk(symbol)
    assert not load(atoms).report.warnings
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)
    expect, kind = (pytest.raises, StructureError) if unit == "nm" else (pytest.warns, UserWarning)
    with expect(kind, match=f"density.*{unit}"):
        load(atoms)
    assert not load(atoms, units={"positions": unit}).report.warnings


def test_vacuum_is_no_wrong_unit():
    sparse = [molecule("H2O", vacuum=20, pbc=True), Atoms("O", cell=[15, 16, 17], pbc=True), bulk("Xe")]
    assert not load(sparse).report.warnings


@pytest.mark.parametrize("run", [1, 300], ids=["within a job", "across jobs"])
def test_properties_that_differ_between_structures(run, tmp_path):
    infos = ['a=1 uneven="1 2"'] * run + ['a=1.5 late="1 2" uneven="1 2 3"'] * run + ["flag=T"] * run
    write(tmp_path, {"a.xyz": "".join(frame(index, info=info) for index, info in enumerate(infos))})
    with pytest.warns(UserWarning, match="'uneven' has shape"):
        structures = load(tmp_path / "a.xyz")
    assert list(structures.properties) == ["a", "late", "flag"]
    np.testing.assert_array_equal(structures.properties["a"], np.repeat([1, 1.5, np.nan], run))
    np.testing.assert_array_equal(structures.properties["late"][:, 1], np.repeat([np.nan, 2, np.nan], run))
    assert structures.report.incomplete == {"a": run, "late": 2 * run, "flag": 2 * run}
    with pytest.warns(UserWarning, match="'uneven' has shape"):
        assert_same(load(tmp_path / "a.xyz", store=tmp_path / "store"), structures)


@pytest.mark.parametrize("run", [1, 256])
def test_an_uneven_target_is_an_error(run):
    with pytest.raises(StructureError, match="'target' has shape"):
        load([(bulk("Cu"), [1, 2])] * run + [(bulk("Cu"), 1)])
