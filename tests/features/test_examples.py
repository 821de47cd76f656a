import importlib
from pathlib import Path

import pytest
import torch

pytest.importorskip("ase.build")

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def test_custom_featurizer(example):
    graph = example("custom_featurizer").main()
    assert graph.atom_features["coordination"].tolist() == [6, 6, 2, 2, 2]
    assert float(graph.structure_features["site_energy"][0]) == pytest.approx(-3 * 14.3996 / 2.82)


def test_force_field_learns_forces(example):
    errors = example("force_field").main(["--epochs", "12"])
    forces = example("alloys").rattled_alloys(20).atom_properties["forces"]
    assert errors[-1] < forces.abs().mean() / 4


def test_cutoff_sweep_finds_that_neighbors_matter(example, tmp_path):
    example("alloys").rattled_alloys(100).save(tmp_path / "store")
    errors = example("cutoff_sweep").main([str(tmp_path / "store"), "--cutoffs", "1.5", "5"])
    assert errors[5] < errors[1.5] / 3


def test_dynamics_conserve_energy_only_with_radius(example):
    ranges = example("ase_calculator").main(["--steps", "100"])
    assert ranges["Radius"] < 0.1 < 1 < ranges["Nearest"]


@pytest.mark.gpu
@pytest.mark.hardware
def test_captured_dynamics_grow_their_capacity_and_lose_no_step(example, monkeypatch):
    module, options = example("captured_dynamics"), ["--checks", "4", "--repeats", "3"]
    grown, drift = module.main(options)
    monkeypatch.setattr(module, "HEADROOM", 2)
    roomy, _ = module.main(options)
    assert grown.captures > roomy.captures == 1
    assert drift < 1
    torch.testing.assert_close(grown.state, roomy.state)
