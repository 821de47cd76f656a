"""`evaluate` and `Calculator` against finite differences."""

import pickle

import numpy as np
import pytest
import torch

from lazygraph import (
    GraphBuilder,
    LineGraph,
    Radius,
    StructureError,
    potential,
)
from lazygraph.features import PolynomialEnvelope
from lazygraph.potential import evaluate
from lazygraph.structures import concatenate
from lazygraph.transforms import Rotate
from tests.samples import copper, mixed_batch, single

PAIR = [[0, 0, 0], [1.1, 0.9, 0.7]]


def builder(**options):
    features = {"envelope": PolynomialEnvelope(3.5)}
    return GraphBuilder(
        Radius(3.5), LineGraph(), edge_features=features, dtype=torch.float64, device="cpu", **options
    )


def model(graph, stiffness=0.3):
    envelope, (first, second) = graph.edge_features["envelope"], graph.triplet_index
    bending = stiffness * envelope[first] * envelope[second] * (graph.cosines + 0.3) ** 2
    edges = (envelope * torch.exp(-graph.distances)).index_add(0, first, bending)
    return edges.new_zeros(graph.num_structures).index_add(0, graph.batch[graph.edge_index[0]], edges)


def every_kind():
    """A left-handed crystal, a crystal, a slab and a wire with volumes, and then four without a stress."""
    mirrored = single(PAIR, [[0, 3, 0], [3, 0, 0], [0.4, 0, 3]])
    flat = [single(PAIR, [[3, 0, 0], [0, 3, 0], c], [True, True, False]) for c in ([0, 0, 0], [0.7, 0.1, 0])]
    boxed = single(PAIR, 9 * np.eye(3), [False] * 3)
    return concatenate([mirrored, mixed_batch(1, (2, 3, 0, 3))[[0, 1, 3]], *flat, boxed, single(PAIR)])


@pytest.mark.parametrize("is_deferred", [False, True])
def test_forces_and_stress_are_the_derivatives_of_rebuilt_graphs(is_deferred):
    batch, step, rng = every_kind(), 1e-6, np.random.default_rng(0)
    graph = builder(defer_features=is_deferred)(batch)
    energy, forces, stress = evaluate(model, graph, stress=True)
    torch.testing.assert_close(energy, model(builder()(batch)))
    assert not any(each.requires_grad for each in (energy, forces, stress, graph.positions))

    def slope(move, strain):
        ends = [
            batch.replace(
                positions=batch.positions + by * (move + batch.positions @ strain),
                cell=batch.cell + by * batch.cell @ strain,
            )
            for by in (step, -step)
        ]
        return (model(builder()(ends[0])) - model(builder()(ends[1]))) / (2 * step)

    move, strain = torch.tensor(rng.normal(size=forces.shape)), torch.tensor(rng.normal(size=(3, 3)))
    work = torch.zeros_like(energy).index_add(0, graph.batch, (forces * move).sum(1))
    torch.testing.assert_close(-work, slope(move, 0 * strain), rtol=1e-6, atol=1e-8)
    work = (stress * strain).sum((1, 2)) * batch.cell.det().abs()
    torch.testing.assert_close(work[:4], slope(0 * move, strain)[:4], rtol=1e-6, atol=1e-8)
    assert work[:4].all()
    assert not stress[4:].any()


def test_a_loss_on_forces_and_stress_reaches_the_parameters():
    graph = builder()(every_kind())

    def results(stiffness):
        return evaluate(lambda graph: model(graph, stiffness), graph, stress=True, create_graph=True)

    stiffness = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(results, stiffness, fast_mode=True)


def test_forces_are_differentiable_in_the_structure():
    batch = mixed_batch(1, (2, 2))

    def results(positions, cell):
        graph = builder()(batch.replace(positions=positions, cell=cell))
        return evaluate(model, graph, stress=True, create_graph=True)

    inputs = batch.positions.clone().requires_grad_(), batch.cell.clone().requires_grad_()
    assert torch.autograd.gradcheck(results, inputs, fast_mode=True)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_needs_no_gradient_mode(mode):
    expected = evaluate(model, builder()(every_kind()), stress=True)
    with mode():
        torch.testing.assert_close(evaluate(model, builder()(every_kind()), stress=True), expected)
        assert not torch.is_grad_enabled()


@pytest.mark.parametrize("learns", [False, True])
def test_a_constant_energy_has_no_forces(learns):
    weight = torch.tensor(2.0, requires_grad=learns)
    result = evaluate(lambda graph: weight * graph.num_atoms, builder()(copper()), stress=True)
    assert [each.tolist() for each in result] == [[8], [[0] * 3] * 4, [[[0] * 3] * 3]]


@pytest.mark.parametrize(
    "cut_off",
    [torch.no_grad()(model), lambda graph: model(graph).detach() * torch.ones((), requires_grad=True)],
)
def test_an_energy_without_its_gradient_is_refused(cut_off):
    atoms = copper().to_ase()[0]
    atoms.calc = potential.Calculator(cut_off, builder())
    with pytest.raises(ValueError, match="has no gradient, so it gives no forces"):
        atoms.get_forces()


def test_padded_and_empty_graphs():
    expected = evaluate(model, builder()(every_kind()), stress=True)
    padded = evaluate(model, builder().padded(every_kind(), max_edges=500, max_triplets=9000), stress=True)
    torch.testing.assert_close([each[:-1] for each in padded], list(expected))
    misfit = evaluate(model, builder().padded(copper(), max_edges=9, max_triplets=9), stress=True)
    assert all(each.isnan().any() for each in misfit)
    assert evaluate(model, builder()(copper()[:0]), stress=True).stress.shape == (0, 3, 3)
    alone = evaluate(model, builder()(single([0, 0, 0])))
    assert (alone.forces.tolist(), alone.stress) == ([[0, 0, 0]], None)


@pytest.mark.parametrize("result", [torch.zeros(4), torch.zeros(1, 1), torch.zeros(()), {"energy": 1}])
def test_a_model_must_give_one_energy_for_each_structure(result):
    with pytest.raises(ValueError, match=r"shape \(1,\): one energy for each structure"):
        evaluate(lambda graph: result, builder()(copper()))


def test_the_calculator_agrees_with_finite_differences():
    differences = pytest.importorskip("ase.calculators.fd")
    calculator = potential.Calculator(model, builder(transforms=[Rotate()]))
    for atoms in every_kind()[[0, 2]].to_ase():
        atoms.calc = calculator
        forces, stress = atoms.get_forces(), atoms.get_stress()
        np.testing.assert_allclose(forces, differences.calculate_numerical_forces(atoms, 1e-5), atol=1e-6)
        np.testing.assert_allclose(stress, differences.calculate_numerical_stress(atoms), atol=1e-7)


def test_the_calculator_on_a_molecule_a_flat_slab_and_after_a_refusal():
    missing = pytest.importorskip("ase.calculators.calculator").PropertyNotImplementedError
    slab, molecule = every_kind()[[4, 7]].to_ase()
    slab.calc = molecule.calc = potential.Calculator(model, builder())
    assert molecule.get_stress().tolist() == [0] * 6
    energy = slab.get_potential_energy()
    with pytest.raises(missing):
        slab.get_stress()
    slab.cell[0] = 0
    with pytest.raises(StructureError, match="dependent"):
        slab.get_potential_energy()
    slab.cell[0] = [3, 0, 0]
    assert slab.get_potential_energy() == energy


def test_the_calculator_pickles():
    atoms = copper().to_ase()[0]
    calculator = potential.Calculator(model, builder())
    copy = pickle.loads(pickle.dumps(calculator))
    assert type(copy) is potential.Calculator
    assert copy.get_potential_energy(atoms) == calculator.get_potential_energy(atoms)
