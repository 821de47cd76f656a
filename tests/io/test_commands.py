"""`lazygraph pack` and `lazygraph inspect`."""

import json

import pytest
from typer.testing import CliRunner

from lazygraph import GraphBuilder, LineGraph, Nearest, Radius, load
from lazygraph.cli import app
from tests.io.inputs import cif, poscar, write

ODD_NAME = "[red]\x1b[2J.vasp"


@pytest.fixture
def folder(tmp_path):
    files = {
        "a.vasp": poscar(29),
        "b.cif": cif(["A Fe 0 0 0 1", "B Fe .5 .5 .5 1"], 2.9),
        ODD_NAME: poscar(8),
    }
    files |= {"broken.cif": "", "unlisted.vasp": poscar(1)}
    return write(
        tmp_path / "files", files | {"id_prop.csv": f"id,energy\na,1\nb,4\n{ODD_NAME},6\nbroken,0\n"}
    )


def run(*arguments, exit_code=0):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments])
    assert result.exit_code == exit_code, result.output
    assert result.exception is None or isinstance(result.exception, SystemExit)
    return result


@pytest.fixture
def store(folder, tmp_path):
    assert "3 structures, 3 atoms" in run("pack", folder, tmp_path / "store", "--errors", "skip").stdout
    return tmp_path / "store"


def test_pack_gives_its_options_to_load(folder, tmp_path):
    options = ("pack", folder, tmp_path / "store", "--errors", "skip")
    run(*options, "--extensive", "", "--workers", 2)
    assert load(tmp_path / "store").properties["energy"].tolist() == [1, 4, 6]
    run(*options, "--no-primitive")
    assert load(tmp_path / "store").num_atoms.tolist() == [1, 2, 1]


def test_errors_speak_of_options(folder, tmp_path):
    output = run("pack", folder, tmp_path / "store", exit_code=1).output
    assert "broken.cif" in output
    assert "--errors skip" in output
    assert "tolerance" in run("pack", folder, tmp_path / "store", "--tolerance", 0, exit_code=2).output
    assert "is not a store" in run("pack", folder, folder, exit_code=1).output


LAMMPS_DUMP = """ITEM: TIMESTEP
0
ITEM: NUMBER OF ATOMS
1
ITEM: BOX BOUNDS pp pp pp
0 3
0 3
0 3
ITEM: ATOMS id type x y z
1 1 0 0 0
"""


@pytest.mark.parametrize("command", ["inspect", "bench --device cpu --seconds 0 --radius 3.1"])
@pytest.mark.parametrize(
    ("files", "remedy"),
    [
        ({"a.vasp": poscar(29), "broken.cif": ""}, "--errors skip"),
        ({"a.cif": cif(["A Fe 0 0 0 0.6", "B Mg 0 0 0 0.4"], 2.9)}, "--disorder majority"),
        ({"a.lammpstrj": LAMMPS_DUMP}, "--elements Si,O"),
    ],
)
def test_the_remedy_in_an_error_is_an_option_of_that_command(command, files, remedy, tmp_path):
    arguments = *command.split(), write(tmp_path, files) / "*"
    assert remedy in run(*arguments, exit_code=1).output
    assert json.loads(run(*arguments, "--json", *remedy.split()).stdout)["structures"] == 1


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ((), Nearest(12)),
        (("--radius", 4), Radius(4)),
        (("--nearest", 7, "--radius", 3.5), Nearest(7, cutoff=3.5)),
    ],
)
def test_inspect_describes_the_graphs_that_would_be_built(options, rule, store):
    facts = json.loads(run("inspect", store, "--json", *options).stdout)
    graph = GraphBuilder(rule, LineGraph(), device="cpu")(load(store))
    fields = (
        graph.edge_index,
        graph.shifts,
        graph.vectors,
        graph.distances,
        graph.triplet_index,
        graph.cosines,
    )
    assert facts["graphs"]["cache_bytes"] == sum(tensor.nbytes for tensor in fields)
    assert facts["graphs"]["sizes"]["edges"]["total"] == len(graph.distances)
    assert facts["graphs"]["largest"][0]["id"] == graph.ids[int(graph.num_triplets.argmax())]


def test_inspect_describes_the_data(store):
    facts = json.loads(run("inspect", store, "--json").stdout)
    assert facts["elements"] == {"Cu": 1, "Fe": 1, "O": 1}
    assert [facts["properties"]["energy"][key] for key in ("min", "mean", "max", "missing")] == [1, 3, 6, 0]
    assert facts["store_bytes"] == sum(path.stat().st_size for path in store.glob("*.npy"))
    assert facts["report"]["reduced"] == [{"id": "b", "atoms_read": 2, "atoms_kept": 1}]
    assert (facts["report"]["skipped"][0]["id"], facts["report"]["unlisted"]) == ("broken", ["unlisted.vasp"])


def test_text_shows_names_as_they_are(store):
    output = run("inspect", store).stdout
    assert all(text in output for text in ("Checksums: verified", "b: 2 to 1 atoms", r"[red]\x1b[2J.vasp"))
    assert "\x1b" not in output


def test_inspect_verifies_checksums(store):
    (store / "cell.npy").write_bytes((store / "cell.npy").read_bytes()[:-1] + b"\1")
    assert "cell.npy does not match its checksum" in run("inspect", store, exit_code=1).output


def test_inspect_verifies_a_store_named_with_a_tilde(store, monkeypatch):
    monkeypatch.setenv("HOME", str(store.parent))
    assert json.loads(run("inspect", "~/store", "--json").stdout)["checksums_verified"]


def test_a_structure_without_a_graph_does_not_hide_the_others(tmp_path):
    write(tmp_path, {"a.vasp": poscar(29), "nm.vasp": poscar(29, a=0.03), "z.vasp": poscar(29)})
    options = "--json", "--radius", 3, "--no-line-graph", "--units", "positions=Ang"
    graphs = json.loads(run("inspect", tmp_path, *options).stdout)["graphs"]
    assert ([entry["id"] for entry in graphs["refused"]], graphs["sizes"]["edges"]["total"]) == (
        ["nm.vasp"],
        12,
    )


def test_an_empty_store(tmp_path):
    load([], store=tmp_path / "store")
    assert "0 structures" in run("inspect", tmp_path / "store").stdout


def test_plot(store, tmp_path):
    pytest.importorskip("matplotlib")
    run("inspect", store, "--plot", tmp_path / "sizes.svg")
    assert all(
        f"{name} in a structure" in (tmp_path / "sizes.svg").read_text()
        for name in ("atoms", "edges", "triplets")
    )
    assert "cannot be drawn" in run("inspect", store, "--plot", tmp_path / "lost/a.png", exit_code=1).output


@pytest.fixture
def in_other_units(tmp_path):
    table = 'id,E,"gap, meV",junk,split\na,2,,1,train\nb,4,500,oops,test\n'
    return write(
        tmp_path / "nm", {"a.vasp": poscar(29, 0.3), "b.vasp": poscar(47, 0.3), "id_prop.csv": table}
    )


CHOICE = (
    *("--labels", 'energy=E,"gap=gap, meV"'),
    *("--units", "positions=nm", "--units", "energy=-meV,gap=meV"),
    *("--missing", "nan"),
)


def test_pack_chooses_labels(in_other_units, tmp_path):
    assert "converted: 3" in run("pack", in_other_units, tmp_path / "store", *CHOICE).stdout
    structures = load(tmp_path / "store")
    assert (structures.properties["energy"].tolist(), structures.cell[0, 0, 0]) == ([-0.002, -0.004], 3)
    assert structures.properties["gap"].nan_to_num(-1).tolist() == [-1, 0.5]
    run("pack", in_other_units, tmp_path / "store", "--labels", "", "--units", "positions=nm")
    assert not load(tmp_path / "store").properties


def test_inspect_shows_tags_and_conversions(in_other_units):
    output = run("inspect", in_other_units, *CHOICE).stdout
    assert all(text in output for text in ("Tags: split", "Converted (3)", "positions: multiplied by 10"))


def test_bench_converts_lengths(in_other_units):
    options = ("--device", "cpu", "--seconds", 0, "--radius", 3.1, "--json")
    [result] = json.loads(run("bench", in_other_units, *options, *CHOICE).stdout)["results"]
    speed = result["throughput"]
    assert speed["edges_per_second"] / speed["structures_per_second"] == pytest.approx(6)


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        ((), 1, "--missing nan"),
        (("--labels", "energy", "--units", "positions=nm"), 1, "--labels names ['energy']"),
        (("--labels", "a=E", "--labels", "a=junk"), 2, "twice"),
        (("--units", "bohr"), 2, "NAME=VALUE"),
        (("--units", "E=parsec"), 2, "parsec"),
    ],
)
def test_bad_choices_of_labels(options, exit_code, message, in_other_units):
    assert message in run("inspect", in_other_units, *options, exit_code=exit_code).output


def test_inspect_counts_mixed_sites_and_takes_them_for_no_labels(tmp_path):
    from pymatgen.core import Lattice, Structure

    alloy = Structure(Lattice.cubic(3.0), [{"Cu": 0.75, "Au": 0.25}, "Zn"], [[0, 0, 0], [0.5, 0.5, 0.5]])
    load(alloy, disorder="mix", store=tmp_path / "a.store")
    output = run("inspect", tmp_path / "a.store").output
    assert "Mixed sites: 1" in output
    assert "occupant" not in output
