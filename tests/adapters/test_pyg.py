import pickle
import runpy
import sys
from pathlib import Path

import pytest
import torch

from lazygraph import GraphBuilder, LazygraphError, LineGraph, Nearest, Radius, Structures
from tests.samples import mixed_batch

pyg = pytest.importorskip("torch_geometric")

FEATURES = {
    "atom_features": {"x": lambda graph: graph.positions.square()},
    "edge_features": {"edge_attr": lambda graph: 2 * graph.vectors},
    "triplet_features": {"angle": lambda graph: 1 - graph.cosines},
    "structure_features": {"size": lambda graph: graph.num_atoms},
}


def labelled():
    """With names that PyG would take for atom ids."""
    structures = mixed_batch(0, sizes=(3, 1, 0, 5, 2))
    return structures.replace(
        properties={"refractive_index": torch.rand(5, 3), "batch_of_synthesis": torch.arange(5)},
        atom_properties={"forces": torch.rand(11, 3)},
    )


def assert_same(actual, expected):
    assert sorted(actual.keys()) == sorted(expected.keys())
    assert actual.ids == expected.ids
    for name in set(actual.keys()) - {"ids"}:
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0, msg=name)


def test_the_batch_shares_every_field_property_and_feature():
    graph = GraphBuilder(Radius(3.5), LineGraph(3.0), **FEATURES)(labelled())
    batch = graph.to_pyg()
    assert isinstance(batch, pyg.data.Batch)
    assert batch.validate()
    assert (batch.num_graphs, batch.num_nodes, batch.num_edges) == (5, 11, len(graph.distances))
    names = "edge_index shifts vectors distances triplet_index cosines cell pbc batch ptr".split()
    expected = {name: getattr(graph, name) for name in names} | {"z": graph.numbers, "pos": graph.positions}
    for table in ("properties", "atom_properties", *FEATURES):
        expected |= getattr(graph, table)
    assert set(batch.keys()) == {*expected, "ids"}
    assert all(batch[name] is tensor for name, tensor in expected.items())


@pytest.mark.parametrize("index_dtype", [torch.int64, torch.int32])
def test_it_unbatches_to_each_structures_graph_and_batches_again(backend, index_dtype):
    structures = labelled()
    build = backend.builder(Radius(3.5), LineGraph(3.0), index_dtype=index_dtype, **FEATURES)
    batch = pickle.loads(pickle.dumps(build(structures).to_pyg()))
    parts = batch.to_data_list()
    assert [part.num_nodes for part in parts] == structures.num_atoms.tolist()
    assert_same(pyg.data.Batch.from_data_list(parts), batch)
    order = [3, 0, 2]
    assert_same(pyg.data.Batch.from_data_list(batch[order]), build(structures[order]).to_pyg())


def test_without_a_line_graph_there_are_no_triplets():
    batch = GraphBuilder(Radius(3.0))(labelled()).to_pyg()
    assert not {"triplet_index", "cosines"} & {*batch.keys(), *batch[0].keys()}


def test_target_to_source_gathers_at_the_centre():
    graph = GraphBuilder(Nearest(2, ties="cut", symmetric=False))(labelled()[3])
    gather = pyg.nn.SimpleConv("sum", flow="target_to_source")
    assert gather(torch.ones(5, 1, device=graph.device), graph.to_pyg().edge_index).tolist() == [[2]] * 5


@pytest.mark.parametrize("name", ["pos", "ptr", "cosines", "forces", "angle", "edge_label_index"])
def test_a_name_that_is_taken_is_refused(name):
    structures = labelled().replace(properties={name: torch.zeros(5)})
    graph = GraphBuilder(Radius(3.0), LineGraph(), **FEATURES)(structures)
    with pytest.raises(LazygraphError, match=f"'{name}' has a name that is already taken.*Rename"):
        graph.to_pyg()


def run_example(monkeypatch, *arguments):
    pytest.importorskip("ase")
    monkeypatch.setattr(sys, "argv", ["pyg_molecules.py", *arguments])
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pyg_molecules.py"))["main"]()


def test_the_example_learns(monkeypatch):
    error, error_of_the_mean = run_example(monkeypatch, "--epochs", "8")
    assert error < error_of_the_mean / 2


def test_the_example_reads_a_users_molecules(monkeypatch, tmp_path):
    molecule = pytest.importorskip("ase.build").molecule
    molecules = Structures.from_objects([molecule(name) for name in ("H2O", "CH4", "NH3", "CO2") * 5])
    molecules.replace(properties={"gap": torch.arange(20.0)}).save(tmp_path / "store")
    error, _ = run_example(monkeypatch, str(tmp_path / "store"), "--target", "gap", "--epochs", "1")
    assert 0 < error < 20


def test_the_charge_of_a_molecule_yields_to_those_of_its_atoms():
    from pymatgen.core import Molecule

    ion = Molecule(["O", "H"], [[0, 0, 0], [0, 0, 1]], charge=-1, site_properties={"charge": [-1.25, 0.25]})
    batch = GraphBuilder(Radius(2.0))([ion]).to_pyg()
    assert batch.charge.tolist() == [-1.25, 0.25]
    assert (batch.total_charge.tolist(), batch.spin.tolist()) == ([-1], [1])


def described(data):
    """Each row of the edges and triplets, with what it points to in place of ids."""
    edges = torch.column_stack([*data.pos[data.edge_index], data.shifts, data.edge_attr, data.distances])
    return edges, torch.column_stack([*edges[data.triplet_index], data.cosines, data.angle])


@pytest.mark.parametrize("form", ["batch", "single", "joined", "pickled"])
@pytest.mark.parametrize("choice", ["atom mask", "atom ids", "edge mask", "edge ids"])
def test_a_subgraph_keeps_the_triplets_among_its_edges(form, choice):
    batch = GraphBuilder(Radius(3.5), LineGraph(), **FEATURES)(labelled()).to_pyg()
    data = {
        "batch": batch,
        "single": batch[3],
        "joined": pyg.data.Batch.from_data_list(batch.to_data_list()[::-1]),
        "pickled": pickle.loads(pickle.dumps(batch[3])),
    }[form]
    data.added = 2 * data.cosines
    edges, triplets = described(data)
    count = data.num_nodes if "atom" in choice else data.num_edges
    ids = torch.randperm(count, generator=torch.Generator().manual_seed(0))[: 3 * count // 4]
    mask = torch.isin(torch.arange(count), ids)
    part = (data.subgraph if "atom" in choice else data.edge_subgraph)(mask if "mask" in choice else ids)

    is_kept = mask[data.edge_index].all(0) if "atom" in choice else mask
    expected = triplets[is_kept[data.triplet_index].all(0)]
    assert 0 < len(expected) < len(triplets)
    assert torch.equal(described(part)[0], edges[ids if choice == "edge ids" else is_kept])
    assert torch.equal(described(part)[1], expected)
    assert torch.equal(part.added, 2 * part.cosines)
    assert torch.equal(described(data)[1], triplets)


def test_a_subgraph_is_right_where_atoms_edges_and_triplets_are_as_many():
    pair = pytest.importorskip("ase.build").molecule("CO")
    data = GraphBuilder(Radius(2.0), LineGraph(exclude=None), **FEATURES)(pair).to_pyg()[0]
    assert data.num_nodes == data.num_edges == len(data.cosines) == 2
    atom, edge = data.subgraph(torch.tensor([1])), data.edge_subgraph(torch.tensor([1]))
    assert [len(atom[name]) for name in ("z", "x", "vectors", "cosines", "cell")] == [1, 1, 0, 0, 1]
    assert [len(edge[name]) for name in ("z", "x", "vectors", "cosines", "cell")] == [2, 2, 1, 0, 1]
    assert atom.triplet_index.shape == edge.triplet_index.shape == (2, 0)


@pytest.mark.slow
def test_the_periodic_schnet_learns_forces_and_is_extensive(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pyg_schnet.py", "--epochs", "12"])
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pyg_schnet.py"))
    error, error_of_zero = example["main"]()
    assert error < error_of_zero / 2

    [cell] = example["shaken_crystals"](1).to_ase()
    build = GraphBuilder(Radius(example["CUTOFF"]), dtype=torch.float64)
    one, six = example["PeriodicSchNet"]().double()(build([cell, cell.repeat((1, 2, 3))]))
    assert six.item() == pytest.approx(6 * one.item(), rel=1e-10)
