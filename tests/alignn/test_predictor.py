"""`Predictor` and its network, beside ALIGNN's own models and calculator, and finite differences."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lazygraph
from lazygraph import LazygraphError
from lazygraph.alignn import Predictor
from tests.alignn.commands import (
    DGL_FORCE_FIELD,
    E_FORCE_FIELD,
    FORCE_FIELD,
    MARKS,
    PROPERTY_MODEL,
    SMALL_MODEL,
    compounds,
    predict,
    read_rows,
    run,
    untrained_folder,
    values_of,
    write_folder,
)

pytestmark = MARKS

PER_CELL = {"energy_mult_natoms": False}
SMOOTH = SMALL_MODEL | {"name": "alignn_atomwise_pure_smooth"}


@pytest.mark.parametrize("model", [E_FORCE_FIELD, DGL_FORCE_FIELD | {"include_pos_deriv": True}])
def test_a_model_that_needs_dgl_says_so(monkeypatch, model):
    folder = untrained_folder(model)
    monkeypatch.setitem(sys.modules, "dgl", None)
    with pytest.raises(ImportError, match="pip install dgl"):
        Predictor(folder)


FORCE_FIELDS = [
    FORCE_FIELD,
    FORCE_FIELD | {"stresswise_weight": 0},
    DGL_FORCE_FIELD | {"batch_stress": False},
    DGL_FORCE_FIELD | PER_CELL | {"force_mult_natoms": True},
    FORCE_FIELD | PER_CELL | {"force_mult_natoms": True},
    E_FORCE_FIELD | PER_CELL | {"remove_torque": False},
]


@pytest.mark.parametrize("model", [*FORCE_FIELDS, DGL_FORCE_FIELD | PER_CELL])
@pytest.mark.filterwarnings("ignore:.*not the gradient")
def test_the_calculator_and_the_command_agree_with_alignns_calculator(model):
    from alignn.ff.calculators import AlignnAtomwiseCalculator
    from ase.io import read, write

    folder, frames = untrained_folder(model, neighbor_strategy="radius_graph"), compounds()
    write("frames.extxyz", frames)
    run("predict", folder, "frames.extxyz", "--forces", "out.extxyz")
    ours, theirs = (Predictor(folder).calculator(), AlignnAtomwiseCalculator(path=folder))
    for atoms, written in zip(frames, read("out.extxyz", ":"), strict=True):
        theirs.calculate(atoms)
        atoms.calc = ours
        assert np.abs(theirs.results["forces"]).max() > 1e-4
        for found in (atoms, written):
            assert found.get_potential_energy() == pytest.approx(theirs.results["energy"], abs=1e-4)
            np.testing.assert_allclose(found.get_forces(), theirs.results["forces"], atol=1e-5, rtol=1e-3)
        np.testing.assert_allclose(atoms.get_stress(), theirs.results["stress"], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("model", [*FORCE_FIELDS[1:-1], SMOOTH])
@pytest.mark.filterwarnings("error:.*not the gradient")
def test_forces_and_stress_are_the_derivatives_of_the_energy(model):
    atoms = compounds()[1]
    atoms.calc = Predictor(
        untrained_folder(model, neighbor_strategy="radius_graph", dtype="float64")
    ).calculator()
    forces, stress, step = atoms.get_forces(), atoms.get_stress(voigt=False), 1e-5
    move, strain = (
        np.random.default_rng(0).normal(size=(len(atoms), 3)),
        np.array([[1, 2, 0], [2, -1, 1], [0, 1, 3]]),
    )

    def energy(moved, strained):
        other = atoms.copy()
        other.calc = atoms.calc
        other.positions += moved * move
        other.set_cell(other.cell @ (np.eye(3) + strained * strain), scale_atoms=True)
        return other.get_potential_energy()

    assert (energy(step, 0) - energy(-step, 0)) / (2 * step) == pytest.approx(
        -(forces * move).sum(), rel=1e-4
    )
    slope = (energy(0, step) - energy(0, -step)) / (2 * step)
    assert slope == pytest.approx(atoms.get_volume() * (stress * strain).sum(), rel=1e-4)


def test_atoms_without_neighbors_feel_no_force():
    from ase import Atoms

    calculator = Predictor(untrained_folder(FORCE_FIELD, neighbor_strategy="pure_torch")).calculator()
    one, two = Atoms("Si"), Atoms("Si2", [[0, 0, 0], [9, 0, 0]])
    assert calculator.get_potential_energy(two) == pytest.approx(2 * calculator.get_potential_energy(one))
    assert calculator.get_forces(two).tolist() == [[0, 0, 0]] * 2


def test_the_calculator_says_what_it_cannot_give():
    from ase.build import molecule
    from ase.calculators.calculator import PropertyNotImplementedError

    water = molecule("H2O")
    folder = untrained_folder(FORCE_FIELD | {"force_mult_natoms": True}, neighbor_strategy="radius_graph")
    with pytest.warns(UserWarning, match="number of atoms twice"):
        water.calc = Predictor(folder).calculator()
    with torch.inference_mode():
        assert water.get_forces().shape == (3, 3)
    with pytest.raises(PropertyNotImplementedError):
        water.get_stress()
    Path(folder).rename("other")
    with pytest.raises(LazygraphError, match="not trained on an energy and forces"):
        Predictor(untrained_folder()).calculator()


@pytest.mark.parametrize(
    "model",
    [
        PROPERTY_MODEL | {"use_penalty": False},
        FORCE_FIELD | {"output_features": 3},
        SMALL_MODEL | {"name": "alignn"},
    ],
)
def test_predictions_are_the_head_on_the_embeddings_and_what_the_command_writes(model):
    folder, state = write_folder("data", "poscar"), torch.get_rng_state()
    saved = untrained_folder(model)
    torch.set_rng_state(state)
    predictor = Predictor(saved, device="cpu")
    structures = predictor.load(folder)
    predictions, embeddings = predictor(structures), predictor.embeddings(structures)
    assert torch.equal(torch.get_rng_state(), state)
    assert predictions.shape == ((12, 3) if "output_features" in model else (12,))
    weights = torch.load("model/best_model.pt", weights_only=True)
    torch.testing.assert_close(
        (embeddings @ weights["fc.weight"].T + weights["fc.bias"]).squeeze(1), predictions
    )
    rows = predict(saved, folder, "--embeddings", "pooled.csv", "--batch_size", 5, "--no-fuse")
    np.testing.assert_allclose(values_of(rows).squeeze(), predictions, atol=1e-5)
    np.testing.assert_allclose(values_of(read_rows("pooled.csv")), embeddings, atol=1e-5)
    assert torch.equal(predictor(folder), predictions)
    assert predictor(structures[:1]).shape == predictions[:1].shape
    assert predictor(structures[:0]).shape == predictions[:0].shape


def test_a_model_of_site_energies_has_pooled_embeddings_too():
    predictor = Predictor(untrained_folder(SMOOTH | {"use_penalty": False}))
    structures = predictor.load(compounds())
    weights = torch.load("model/best_model.pt", weights_only=True)
    per_atom = predictor.embeddings(structures) @ weights["fc.weight"][0] + weights["fc.bias"]
    torch.testing.assert_close(per_atom * structures.num_atoms, predictor(structures))


def test_a_short_bond_does_not_split_its_batch():
    predictor, sizes = Predictor(untrained_folder()), []
    predictor._network.register_forward_pre_hook(lambda _, call: sizes.append(call[0].num_structures))
    predictor(compounds())
    assert sizes == [4]


def test_a_classifier_gives_probabilities_and_labels_are_read_on_request():
    predictor = Predictor(
        untrained_folder(classification_threshold=1.0, model=PROPERTY_MODEL | {"classification": True})
    )
    folder = write_folder("data", "poscar")
    torch.testing.assert_close(predictor(folder).sum(1), torch.ones(12))
    assert not predictor.load(folder).properties
    expected = lazygraph.load(folder, primitive=False).properties["target"]
    assert torch.equal(predictor.load(folder, labels=["target"]).properties["target"], expected)
