import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lazygraph import BudgetSampler, Loader, StructureError
from tests.adapters.inputs import (
    GPA,
    in_a_box,
    made_up_crystals,
    real_crystals,
    rows_of,
    slab_and_molecule,
    to_pymatgen,
)
from tests.samples import single

pytest.importorskip("chgnet")

from chgnet.data.dataset import StructureData, collate_graphs
from chgnet.graph import CrystalGraph, CrystalGraphConverter
from chgnet.model import CHGNet
from chgnet.trainer import Trainer

from lazygraph.adapters.chgnet import Collate, Converter


@pytest.fixture(scope="module")
def pretrained():
    return CHGNet.load(use_device="cpu", verbose=False).requires_grad_(False)


def edges_and_angles(graph):
    """With edges named by their atoms and image, in place of their ids."""
    edges, bonds = rows_of(graph.atom_graph, graph.neighbor_image), graph.directed2undirected.tolist()
    angles = graph.bond_graph.tolist()
    assert all((bonds[a], bonds[b]) == (first, second) for _, first, a, second, b in angles)
    assert [bonds[edge] for edge in graph.undirected2directed.tolist()] == list(range(len(edges) // 2))
    members = [set() for _ in graph.undirected2directed]
    for edge, bond in zip(edges, bonds, strict=True):
        members[bond].add(edge)
    return sorted(map(sorted, members)), sorted((atom, edges[a], edges[b]) for atom, _, a, _, b in angles)


def assert_same_predictions(model, ours, theirs, task, atol=1e-4, **units):
    actual, expected = model(ours, task=task), model(theirs, task=task)
    for kind in task:
        torch.testing.assert_close(actual[kind], expected[kind], rtol=0, atol=atol * units.get(kind, 1))


def in_float64(graphs):
    fields = ("atom_frac_coord", "lattice", "neighbor_image")
    return [
        CrystalGraph(**graph.to_dict() | {name: getattr(graph, name).double() for name in fields})
        for graph in graphs
    ]


@pytest.mark.slow
def test_pretrained_weights_predict_the_same_on_100_real_crystals(pretrained):
    crystals = real_crystals()
    ours, _ = Collate(device="cpu")(crystals)
    theirs = [pretrained.graph_converter(crystal) for crystal in to_pymatgen(crystals)]
    assert len(ours) == 100
    assert list(map(edges_and_angles, ours)) == list(map(edges_and_angles, theirs))
    precise = copy.deepcopy(pretrained).double()
    precise.composition_model.float()  # It casts its input to float32.
    for start in range(0, 100, 10):
        batches = ours[start : start + 10], theirs[start : start + 10]
        # Stress in eV/Å³: in float32, merely reordering CHGNet's own angles moves it by 2e-4 GPa.
        assert_same_predictions(pretrained, *batches, "efsm", atol=1e-4, s=GPA)
        assert_same_predictions(precise, *map(in_float64, batches), "efsm", atol=1e-9)


@pytest.mark.parametrize("cutoffs", [(6, 3), (4.0, None), (3.5, 4.5)])
def test_the_batch_is_that_of_chgnets_dataset_and_collate_function(cutoffs):
    crystals, options = made_up_crystals(), {"atom_graph_cutoff": cutoffs[0], "bond_graph_cutoff": cutoffs[1]}
    dataset = StructureData(
        to_pymatgen(crystals),
        (crystals.properties["energy"] / crystals.num_atoms).tolist(),
        [one.atom_properties["forces"].tolist() for one in crystals],
        stresses=(-10 * GPA * crystals.properties["stress"]).tolist(),  # as VASP: kbar, compression positive
        magmoms=[one.atom_properties["magmoms"].tolist() for one in crystals],
        structure_ids=list(crystals.ids),
        graph_converter=CrystalGraphConverter(**options),
        shuffle=False,
    )
    expected_graphs, expected_targets = collate_graphs([dataset[index] for index in range(len(crystals))])
    graphs, targets = Collate(**options, device="cpu")(crystals)
    torch.testing.assert_close(targets, expected_targets)
    for ours, theirs in zip(graphs, expected_graphs, strict=True):
        assert edges_and_angles(ours) == edges_and_angles(theirs)
        for name in ("atomic_number", "atom_frac_coord", "lattice"):
            torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))
        for name, value in theirs.to_dict().items():
            field = getattr(ours, name)
            if isinstance(value, torch.Tensor):
                assert (field.dtype, field.requires_grad, field.is_leaf) == (
                    value.dtype,
                    value.requires_grad,
                    True,
                )
            else:
                assert field == (theirs.mp_id if name == "graph_id" else value)


def test_slabs_and_molecules_need_no_box(pretrained):
    structures = slab_and_molecule()
    theirs = [pretrained.graph_converter(boxed) for boxed in to_pymatgen(in_a_box(structures))]
    assert_same_predictions(pretrained, Collate(device="cpu")(structures)[0], theirs, "efm")


def test_chgnets_trainer_trains_from_our_loaders(tmp_path):
    crystals, collate = (
        made_up_crystals(),
        pickle.loads(pickle.dumps(Collate(atom_graph_cutoff=4.0, device="cpu"))),
    )
    crystals.positions.requires_grad_()
    model = CHGNet(atom_graph_cutoff=4.0, n_conv=2, atom_fea_dim=8, bond_fea_dim=8, angle_fea_dim=8)
    before = model.atom_embedding.embedding.weight.clone()
    trainer = Trainer(model, targets="efsm", epochs=1, use_device="cpu", torch_seed=0)
    sampler = BudgetSampler(crystals, collate.builder, max_edges=100)
    trainer.train(
        DataLoader(crystals[list(range(4)) * 3], collate_fn=collate, num_workers=0),
        Loader(crystals, collate, batch_sampler=sampler),
        save_dir=str(tmp_path),
    )
    errors = [
        error
        for kind in "efsm"
        for part in ("train", "val")
        for error in trainer.training_history[kind][part]
    ]
    assert len(errors) == 8
    assert np.isfinite(errors).all()
    assert not torch.equal(before, model.atom_embedding.embedding.weight)


def test_a_batch_arrives_whole_from_a_worker():
    crystals, collate = made_up_crystals(), Collate(device="cpu")
    ((graphs, targets),) = DataLoader(crystals, batch_size=4, collate_fn=collate, num_workers=1)
    expected_graphs, expected_targets = collate(crystals)
    torch.testing.assert_close(targets, expected_targets)
    assert list(map(edges_and_angles, graphs)) == list(map(edges_and_angles, expected_graphs))
    assert all(graph.atom_frac_coord.requires_grad and graph.atom_frac_coord.is_leaf for graph in graphs)


def test_the_target_is_the_named_property_or_the_energy_an_atom_or_the_only_one():
    def target_of(properties, **options):
        return Collate(**options)(made_up_crystals((2,)).replace(properties=properties))[1]["e"].item()

    assert target_of({"energy": [6.0], "gap": [5.0]}) == 3
    assert target_of({"energy": [6.0], "gap": [5.0]}, target="gap") == 5
    assert target_of({"total": [[8]], "gap": [5.0]}, energy="total") == 4
    assert target_of({"target": [7.0], "gap": [5.0]}) == 7
    assert target_of({"gap": [5.0]}) == 5
    assert np.isnan(target_of({}))
    with pytest.warns(UserWarning, match="Pass target="):
        assert np.isnan(target_of({"homo": [1.0], "gap": [5.0]}))
    with pytest.raises(StructureError, match="made-up-0 has 2 numbers"):
        target_of({"target": [[1.0, 2.0]]})


def test_labels_can_be_left_out_but_not_misspelt_or_misshapen():
    crystals = made_up_crystals()
    assert list(Collate(stress=None, magmoms=None)(crystals)[1]) == ["e", "f"]
    with pytest.raises(StructureError, match=r"forces is 'force', but .*made-up-0.*\['forces', 'magmoms'\]"):
        Collate(forces="force")(crystals)
    with pytest.raises(StructureError, match=r"magmoms is 'forces', whose rows have the shape \(3,\)"):
        Collate(magmoms="forces")(crystals)


def test_isolated_atoms_are_refused_by_default(pretrained):
    structures = made_up_crystals((2,)) + single([0, 0, 0], 7 * np.eye(3), ids=["lonely"])
    with pytest.raises(StructureError, match="lonely has an isolated atom") as caught:
        Collate()(structures)
    assert caught.value.index == 1
    with pytest.warns(UserWarning, match="lonely has an isolated atom"):
        Collate(on_isolated_atoms="warn")(structures)
    theirs = list(map(CrystalGraphConverter(on_isolated_atoms="ignore"), to_pymatgen(structures)))
    ours, _ = Collate(on_isolated_atoms="ignore", device="cpu")(structures)
    assert_same_predictions(pretrained, ours, theirs, "e")


def test_what_chgnet_cannot_take_is_refused():
    crystals = made_up_crystals((1, 2))
    with pytest.raises(StructureError, match="made-up-1 has Am, which is not among the 94 elements"):
        Collate()(crystals.replace(numbers=[94, 1, 95]))
    with pytest.raises(StructureError, match="made-up-0 has an atom of number 0"):
        Collate()(crystals.replace(numbers=[0, 1, 1]))
    with pytest.raises(StructureError, match="flat"):
        Collate()(single([0, 0, 0], np.ones((3, 3)), ids=["flat"]))
    with pytest.raises(ValueError, match="bond_graph_cutoff is 0"):
        Collate(bond_graph_cutoff=0)
    with pytest.raises(ValueError, match="on_isolated_atoms is 'skip'"):
        Collate(on_isolated_atoms="skip")


def test_shells_exactly_on_both_cutoffs_change_no_prediction(pretrained):
    cubic = single([0, 0, 0], 3 * np.eye(3)).replace(numbers=[84])
    (ours,), _ = Collate(device="cpu")(cubic)
    assert len(ours.bond_graph) == 30  # CHGNet leaves these angles out, and its envelope is zero there.
    assert_same_predictions(pretrained, [ours], [pretrained.graph_converter(*to_pymatgen(cubic))], "efsm")


def test_a_budget_counts_chgnets_own_angles():
    crystals, collate = made_up_crystals(), Collate(device="cpu")
    angles = [len(graph.bond_graph) for graph in collate(crystals)[0]]
    assert collate.count(crystals).num_triplets.tolist() == angles
    batches = list(BudgetSampler(crystals, collate, max_triplets=max(angles)))
    assert max(sum(angles[index] for index in batch) for batch in batches) == max(angles)


def test_a_left_handed_cell_gets_the_stress_of_its_right_handed_twin(pretrained):
    crystal = made_up_crystals((2,))
    twins = [crystal, crystal.replace(cell=crystal.cell[:, [1, 0, 2]])]
    assert [torch.linalg.det(twin.cell).sign().item() for twin in twins] == [1, -1]
    graphs, targets = Collate(device="cpu")(twins)
    ours = pretrained(graphs, task="efs")
    theirs = pretrained([pretrained.graph_converter(*to_pymatgen(crystal))], task="efs")
    assert theirs["s"][0].abs().max() > 1
    for name, unit in (("e", 1), ("f", 1), ("s", GPA)):
        torch.testing.assert_close(ours[name][1] / unit, theirs[name][0] / unit, rtol=0, atol=1e-4)
    assert torch.equal(*targets["s"])


def converting(model):
    model = copy.deepcopy(model)
    model.graph_converter = Converter(model)
    return model


def test_the_converter_gives_chgnets_graph():
    model = CHGNet(atom_graph_cutoff=4.0, bond_graph_cutoff=2.5, n_conv=1)
    converter = pickle.loads(pickle.dumps(Converter(model)))
    for crystal in to_pymatgen(made_up_crystals()):
        ours, theirs = (each(crystal, "graph", mp_id="mp-1") for each in (converter, model.graph_converter))
        assert edges_and_angles(ours) == edges_and_angles(theirs)
        for name in ("graph_id", "mp_id", "composition", "atom_graph_cutoff", "bond_graph_cutoff"):
            assert getattr(ours, name) == getattr(theirs, name)

    [alone] = to_pymatgen(single([0, 0, 0], 20 * np.eye(3)))
    with pytest.raises(StructureError, match="lonely has an isolated atom"):
        converter(alone, "lonely")
    converter.set_isolated_atom_response("ignore")
    assert converter(alone).atom_graph.shape == (0, 2)
    with pytest.raises(TypeError, match="must be a CHGNet"):
        Converter(converter)


@pytest.mark.slow
def test_the_converter_serves_chgnets_calculator_relaxer_and_dynamics(pretrained, monkeypatch):
    from ase.build import bulk, fcc111, molecule
    from chgnet.model import CHGNetCalculator, MolecularDynamics, StructOptimizer

    crystal = bulk("NaCl", "rocksalt", 5.8)
    crystal.rattle(0.05, seed=0)

    def outcomes(model):
        results = []
        for atoms in (crystal, fcc111("Cu", (1, 1, 3), vacuum=5.0), molecule("H2O", vacuum=1.0)):
            atoms.calc = CHGNetCalculator(model, use_device="cpu")
            results += [atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()]
        relaxed = StructOptimizer(model, use_device="cpu").relax(crystal.copy(), steps=3, verbose=False)
        dynamics = MolecularDynamics(crystal.copy(), model=model, ensemble="nve", use_device="cpu")
        dynamics.run(3)
        return [*results, relaxed["final_structure"].lattice.matrix, dynamics.atoms.positions]

    theirs, model = outcomes(pretrained), converting(pretrained)
    monkeypatch.delattr(CrystalGraphConverter, "forward")
    for ours, expected in zip(outcomes(model), theirs, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4)
    assert model.state_dict().keys() == pretrained.state_dict().keys()
