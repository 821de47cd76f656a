"""Each public set gives its own ids, and labels in lazygraph's units."""

import bz2
import gzip
import json
import sys
from datetime import datetime

import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.singlepoint import SinglePointCalculator
from pymatgen.entries.computed_entries import ComputedStructureEntry

from lazygraph import StructureError, load
from lazygraph.io.formats import ase as ase_reader
from lazygraph.io.formats import parsing
from lazygraph.io.jobs import Entry, make_jobs
from lazygraph.io.options import Options
from tests.io.formats.public_sets import (
    FORCES,
    MOMENTS,
    STRESS,
    VASP_STRESS,
    VOIGT_STRESS,
    assert_labels,
    crystal,
    mptrj_record,
    save,
)
from tests.io.inputs import archive, assert_same, poscar, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CELL = (4.1 * np.eye(3)).tolist()
POSITIONS = [[0.0] * 3, [2.05] * 3]


def write_parquet(path, rows, **options):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(rows), path, **options)
    return path


def test_mptrj(tmp_path):
    materials = {
        "mp-1": {"mp-1-0-0": mptrj_record(-6.5), "mp-1-0-1": mptrj_record(-6.6, MOMENTS)},
        "mp-2": {"mp-2-0-0": mptrj_record(-6.4)},
    }
    structures = load(save(tmp_path / "MPtrj.json", materials), store=tmp_path / "store")
    assert structures.ids == ["mp-1-0-0", "mp-1-0-1", "mp-2-0-0"]
    assert_labels(structures, [-6.5, -6.6, -6.4])
    assert structures.properties["corrected_total_energy"].tolist() == [-7.5, -7.6, -7.4]
    assert structures.properties["uncorrected_total_energy"].tolist() == [-6.5, -6.6, -6.4]
    nothing = [np.nan] * 2
    np.testing.assert_array_equal(structures.atom_properties["magmoms"], nothing + MOMENTS + nothing)
    assert structures.tags["mp_id"] == ["mp-1", "mp-1", "mp-2"]
    converted = dict(structures.report.converted)
    assert "uncorrected_total_energy" in converted["energy"]
    assert "kbar" in converted["stress"]
    assert len(structures.report.converted) == 4
    assert_same(load(tmp_path / "MPtrj.json", workers=2), structures)


def test_a_material_whose_frames_are_all_broken_is_named(tmp_path):
    lost = mptrj_record(-1) | {"structure": None}
    path = save(tmp_path / "a.json", {"mp-1": {"mp-1-0-0": lost}, "mp-2": {"mp-2-0-0": mptrj_record(-2)}})
    with pytest.raises(StructureError, match=r"mp-1-0-0 \(.*holds no structure"):
        load(path)
    with pytest.warns(UserWarning, match="Skipped mp-1-0-0"):
        assert_labels(load(path, errors="skip"), [-2])


def test_own_data_in_mptrj_s_layout_has_no_known_unit(tmp_path):
    record = {name: value for name, value in mptrj_record(-1).items() if "total" not in name}
    with pytest.warns(UserWarning, match="could not be confirmed.*raw_stress"):
        structures = load(save(tmp_path / "a.json", {"a": {"a-0": record}}))
    assert structures.properties["raw_stress"].tolist() == [VASP_STRESS]
    assert "stress" not in structures.properties


def test_a_converted_copy_of_mptrj_is_not_converted_again(tmp_path):
    record = mptrj_record(-1) | {"energy": -1, "stress": STRESS.tolist()}
    record["forces"] = record.pop("force")
    structures = load(save(tmp_path / "a.json", [record]))
    assert_labels(structures, [-1])
    assert not structures.report.converted


def matpes_labels(index):
    return {
        "matpes_id": f"matpes-{index}",
        "functional": "r2SCAN",
        "energy": -6.0 - index,
        "forces": FORCES,
        "stress": VOIGT_STRESS,
        "provenance": {"original_mp_id": "mp-1", "md_step": 4 + index},
    }


def matpes_row(index):
    geometry = {"lattice": np.ravel(CELL).tolist(), "pbc": [True] * 3, "positions": POSITIONS}
    return matpes_labels(index) | geometry | {"species": ["Cs", "Cl"], "magmoms": MOMENTS}


def matpes_record(index):
    return matpes_labels(index) | {
        "structure": crystal(magmom=MOMENTS).as_dict(),
        "composition": {"Cs": 1.0, "Cl": 1.0},
        "symmetry": {"point_group": "1"},
        "ddec6": {"bond_order_sums": [1.0, 2.0], "dipoles": FORCES} if index else None,
    }


@pytest.mark.parametrize("form", ["lines", "list", "parquet", "records", "DataFrame"])
def test_matpes(form, tmp_path):
    records = [matpes_record(index) for index in range(2)]
    if form == "lines":
        source = write(tmp_path, {"a.jsonl": "\n".join(map(json.dumps, records))}) / "a.jsonl"
    elif form == "list":
        source = write(tmp_path, {"a.json.gz": gzip.compress(json.dumps(records).encode())}) / "a.json.gz"
    elif form == "records":
        source = records
    else:
        source = write_parquet(tmp_path / "a.parquet", [matpes_row(0), matpes_row(1)], row_group_size=1)
        source = pytest.importorskip("pandas").read_parquet(source) if form == "DataFrame" else source
    structures = load(source)
    assert structures.ids == ["matpes-0", "matpes-1"]
    assert_labels(structures, [-6, -7])
    assert structures.atom_properties["magmoms"].tolist() == MOMENTS * 2
    assert structures.properties["md_step"].tolist() == [4, 5]
    assert (structures.tags["functional"], structures.tags["original_mp_id"]) == (
        ["r2SCAN"] * 2,
        ["mp-1"] * 2,
    )
    assert "-kbar" in dict(structures.report.converted)["stress"]
    assert records == [matpes_record(index) for index in range(2)]


def test_matpes_s_nested_fields(tmp_path):
    structures = load(save(tmp_path / "a.json", [matpes_record(1)]))
    assert set(structures.properties) == {"energy", "stress", "md_step"}
    assert structures.atom_properties["bond_order_sums"].tolist() == [1, 2]
    assert structures.atom_properties["dipoles"].tolist() == FORCES
    assert structures.tags["point_group"] == ["1"]


def test_matpes_s_columns_without_its_ids_have_no_known_unit(tmp_path):
    row = {name: value for name, value in matpes_row(0).items() if name != "matpes_id"}
    with pytest.warns(UserWarning, match="raw_stress"):
        structures = load(write_parquet(tmp_path / "a.parquet", [row | {"pbc": [True, True, False]}]))
    assert_labels(structures, [-6], stress=None)
    assert structures.pbc.tolist() == [[True, True, False]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": None}, "'positions' is empty"),
        ({"positions": POSITIONS[:1]}, r"shape \(1, 3\), for 2 atoms"),
        ({"species": ["Cs", "Qq"]}, "not an element"),
        ({"stress": [1.0, 2.0]}, "6 or 9 numbers"),
    ],
)
def test_a_broken_row_is_named(change, message, tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [matpes_row(0) | change, matpes_row(1)])
    with pytest.raises(StructureError, match=rf"matpes-0 \(.*{message}"):
        load(path)
    with pytest.warns(UserWarning, match="Skipped matpes-0"):
        assert_labels(load(path, errors="skip"), [-7])


def lemat_row(index):
    return {
        "immutable_id": f"agm{index}",
        "elements": ["Cl", "Cs"],
        "elements_ratios": [1.0] if index else [0.5, 0.5],
        "lattice_vectors": CELL,
        "dimension_types": [1, 1, 1],
        "cartesian_site_positions": POSITIONS,
        "species_at_sites": ["Cs", "Cl"],
        "species": '[{"name": "Cs"}, {"name": "Cl"}]',
        "energy": -1.0 * index,
        "forces": FORCES,
        "stress_tensor": VASP_STRESS,
        "magnetic_moments": MOMENTS if index else [],
        "functional": "pbe",
        "last_modified": datetime(2024, 5, 6),
    }


def test_lemat(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", [lemat_row(index) for index in range(300)])
    write_parquet(tmp_path / "train-1.parquet", [lemat_row(index) for index in range(300, 302)])
    structures = load(tmp_path, workers=2)
    assert structures.ids == [f"agm{index}" for index in range(302)]
    assert_labels(structures, [-index for index in range(302)])
    assert structures.properties["stress_tensor"].tolist() == [VASP_STRESS] * 302
    assert structures.atom_properties["magmoms"][2:4].tolist() == MOMENTS
    assert {name: texts[0] for name, texts in structures.tags.items()} == {
        "functional": "pbe",
        "last_modified": "2024-05-06 00:00:00",
        "source_file": "train-0.parquet",
    }


def test_optimade_s_partly_occupied_species_are_refused():
    species = [{"name": "Cs", "chemical_symbols": ["Cs", "K"], "concentration": [0.5, 0.5]}]
    with pytest.raises(StructureError, match="'Cs' is partly occupied"):
        load([lemat_row(0) | {"species": species}])


def test_parquet_without_structures_is_ignored_only_in_a_folder(tmp_path):
    path = write_parquet(tmp_path / "gaps.parquet", [{"id": "a", "gap": 1.0}])
    assert load(write(tmp_path, {"a.vasp": poscar(29)})).report.ignored == ["gaps.parquet"]
    with pytest.raises(StructureError, match=r"hold no structure.*targets="):
        load(path)


def test_parquet_of_pymatgen_s_dicts_with_pandas_index(tmp_path):
    pandas = pytest.importorskip("pandas")
    pytest.importorskip("pyarrow")
    dicts = [crystal(magmom=MOMENTS).as_dict() | {"properties": None}] * 2
    pandas.DataFrame({"structure": dicts, "gap": [1.5, 2.5]}, ["a", "b"]).to_parquet(tmp_path / "a.parquet")
    structures = load(tmp_path / "a.parquet")
    assert (structures.ids, structures.properties["gap"].tolist()) == (["a", "b"], [1.5, 2.5])
    assert not structures.tags


@pytest.mark.parametrize("form", ["file", "DataFrame"])
def test_parquet_s_nulls_are_no_site_properties(form, tmp_path):
    supercell = crystal() * (2, 1, 1)
    dicts = [supercell.copy({"magmom": [1, 2, 3, 4]}).as_dict(), supercell.as_dict()]
    rows = [{"structure": one | {"properties": None}, "spins": []} for one in dicts]
    rows[0]["spins"] = [1.0] * 4
    path = write_parquet(tmp_path / "a.parquet", rows)
    structures = load(path if form == "file" else pytest.importorskip("pandas").read_parquet(path))
    assert structures.num_atoms.tolist() == [4, 2]
    np.testing.assert_array_equal(structures.atom_properties["magmom"], [1, 2, 3, 4, np.nan, np.nan])
    np.testing.assert_array_equal(structures.atom_properties["spins"], [1, 1, 1, 1, np.nan, np.nan])


def test_alexandria(tmp_path):
    def entry(index):
        data = {"mat_id": f"agm{index}", "formula": "CsCl", "e_form": -index / 2, "stress": VASP_STRESS}
        structure = crystal(forces=FORCES, magmom=MOMENTS)
        return ComputedStructureEntry(structure, -6.0 - index, data=data, entry_id=index).as_dict()

    text = json.dumps({"entries": [entry(1), entry(2)]})
    structures = load(write(tmp_path, {"a.json.bz2": bz2.compress(text.encode())}))
    assert structures.ids == ["agm1", "agm2"]
    assert_labels(structures, [-7, -8])
    assert structures.properties["e_form"].tolist() == [-0.5, -1]
    assert structures.properties["raw_stress"].tolist() == [VASP_STRESS] * 2
    assert structures.atom_properties["magmoms"].tolist() == MOMENTS * 2
    assert structures.tags["formula"] == ["CsCl"] * 2


def test_alexandria_s_relaxations(tmp_path):
    steps = [
        {"structure": crystal().as_dict(), "energy": energy, "forces": FORCES, "stress": VASP_STRESS}
        for energy in (-1, -2)
    ]
    path = save(tmp_path / "a.json", {"agm1": [{"PREC": "high", "kpoints": [2, 2, 2], "steps": steps}]})
    structures = load(path)
    assert structures.ids == ["agm1/0/steps/0", "agm1/0/steps/1"]
    assert_labels(structures, [-1, -2])
    assert (structures.tags["mat_id"], structures.tags["PREC"]) == (["agm1"] * 2, ["high"] * 2)


def write_aselmdb(path, rows):
    backend = pytest.importorskip("ase_db_backends.aselmdb")
    with backend.LMDBDatabase(path) as database:
        for atoms, data in rows:
            database.write(atoms, data=data)
    return path


def omat_row(index):
    atoms = crystal().to_ase_atoms(msonable=False)
    atoms.calc = SinglePointCalculator(atoms, energy=-1.0 * index, forces=FORCES, stress=VOIGT_STRESS)
    return atoms, {"sid": f"agm1_AB_{index}", "task_type": "Static", "elements": "CsCl"}


@pytest.mark.parametrize("form", ["folder", "archive"])
def test_omat24(form, tmp_path, monkeypatch):
    monkeypatch.setattr(ase_reader, "_MIN_ROWS_PER_OPENING", 2)
    folder = write(tmp_path / "rattled", {"metadata.npz": ""})
    paths = [
        write_aselmdb(folder / f"db_{start}.aselmdb", map(omat_row, range(start, stop)))
        for start, stop in ((0, 5), (5, 7))
    ]
    before = sorted(folder.iterdir())
    if form == "archive":
        monkeypatch.setattr(parsing, "MAX_STRUCTURE_BYTES", 1000)
        source = archive(tmp_path / "rattled.tar.gz", {path.name: path.read_bytes() for path in paths})
    structures = load(folder if form == "folder" else source)
    assert structures.ids == [f"agm1_AB_{index}" for index in range(7)]
    assert_labels(structures, [-index for index in range(7)], stress=VASP_STRESS)
    assert structures.tags["task_type"] == ["Static"] * 7
    assert not structures.report.converted
    assert sorted(folder.iterdir()) == before


def test_omol25(tmp_path):
    def row(name, charge, spin):
        atoms = molecule(name)
        atoms.calc = SinglePointCalculator(atoms, energy=-2e3, forces=np.ones((len(atoms), 3)))
        data = {"source": name, "charge": charge, "spin": spin, "data_id": "ani2x"}
        data["homo_lumo_gap"] = np.array([7.5, 6.5][: len(atoms) - 1])
        return atoms, data | {"lowdin_spins": np.arange(len(atoms)) / 2, "extra": {"gap": 3.0}}

    structures = load(write_aselmdb(tmp_path / "a.aselmdb", [row("H2O", 1, 2), row("O2", 0, 3)]))
    assert (structures.ids, structures.tags["data_id"]) == (["H2O", "O2"], ["ani2x"] * 2)
    np.testing.assert_array_equal(structures.properties.pop("homo_lumo_gap"), [[7.5, 6.5], [7.5, np.nan]])
    assert {name: values.tolist() for name, values in structures.properties.items()} == {
        "energy": [-2e3] * 2,
        "charge": [1, 0],
        "spin": [2, 3],
        "gap": [3, 3],
    }
    assert structures.atom_properties["lowdin_spins"].tolist() == [0, 0.5, 1, 0, 0.5]
    assert not structures.pbc.any()


@pytest.mark.parametrize("name", ["a.aselmdb", "a.parquet"])
@pytest.mark.parametrize("share", [0, 0.01, 0.6])
def test_a_file_that_is_cut_short_is_refused(name, share, tmp_path):
    path = tmp_path / name
    if name == "a.parquet":
        write_parquet(path, [matpes_row(0)])
    else:
        write_aselmdb(path, map(omat_row, range(40)))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(StructureError, match=rf"{name}.*(cut short|empty|whole)"):
        load(path)


@pytest.mark.parametrize(
    ("extra", "module"), [("parquet", "pyarrow.parquet"), ("aselmdb", "ase_db_backends.aselmdb")]
)
def test_a_missing_library_names_its_extra_and_is_never_skipped(extra, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"lazygraph\[{extra}\]"):
        load(write(tmp_path, {f"a.{extra}": "x", "b.vasp": poscar(29)}), errors="skip")


def test_lemat_s_stress_is_converted_once_under_either_name():
    assert_labels(load([lemat_row(1)], units={"stress": "kbar"}), [-1], stress=-STRESS)
    labels = {"energy": "energy", "forces": "forces", "stress": "stress_tensor"}
    assert_labels(load([lemat_row(1)], labels=labels, units={"stress": "-kbar"}), [-1])
    assert_labels(load([lemat_row(1)], labels=labels), [-1])
    assert_labels(load([lemat_row(1) | {"stress": STRESS.tolist()}]), [-1])
    assert_labels(load([lemat_row(1)], labels=["energy", "forces"]), [-1], stress=None)


def test_the_corrected_energy_of_mptrj_can_be_chosen():
    labels = {"energy": "corrected_total_energy", "forces": "forces", "stress": "stress"}
    assert_labels(load([mptrj_record(-1)], labels=labels), [-2])


def test_a_small_packed_file_of_many_records_is_streamed(tmp_path):
    structure, path = crystal().as_dict(), tmp_path / "a.json.gz"
    records = [
        {"structure": structure, "dos": row} for row in np.random.default_rng(0).random((600, 20)).tolist()
    ]
    path.write_bytes(gzip.compress(json.dumps(records).encode()))
    file = parsing.File.on_disk(path.name, path.name, str(path))
    jobs = make_jobs([Entry.of_file(file, path.name)], Options())
    assert file.size < 2**20
    assert max(len(job.entries) for job in jobs) == 256


def test_labels_takes_the_names_under_which_a_set_is_published():
    labels = {"energy": "uncorrected_total_energy", "forces": "force", "stress": "stress", "m": "magmom"}
    structures = load([mptrj_record(-1, MOMENTS)], labels=labels)
    assert_labels(structures, [-1])
    assert structures.atom_properties["m"].tolist() == MOMENTS


def test_a_stress_that_is_not_chosen_is_not_checked():
    structures = load([matpes_row(0) | {"stress": [1.0, 2.0]}], labels=["energy", "forces"])
    assert_labels(structures, [-6], stress=None)


def test_parquet_may_hold_atomic_numbers_and_flat_forces(tmp_path):
    flat = {"species": [55, 17], "positions": np.ravel(POSITIONS), "forces": np.ravel(FORCES)}
    assert_labels(load(write_parquet(tmp_path / "a.parquet", [matpes_row(0) | flat])), [-6])
    with pytest.raises(StructureError, match="matpes-0"):
        load([matpes_row(0) | {"species": [55, 170]}])


def test_both_energies_of_mptrj_shrink_with_the_cell():
    record = mptrj_record(-6.0) | {"structure": (crystal() * (2, 1, 1)).as_dict()}
    structures = load([record], labels=["energy", "uncorrected_total_energy", "corrected_total_energy"])
    assert [values.item() for values in structures.properties.values()] == [-3, -3, -3.5]
