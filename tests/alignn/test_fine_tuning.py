"""What a run keeps of the weights that it starts from, and what it fits anew."""

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk

from lazygraph.alignn import Predictor
from tests.alignn.commands import (
    DGL_FORCE_FIELD,
    MARKS,
    OUR_MODEL,
    PROPERTY_MODEL,
    metal_frames,
    read_json,
    read_rows,
    run,
    untrained_folder,
    weights_in,
    write_json,
    write_salts,
)

pytestmark = [*MARKS, pytest.mark.filterwarnings("ignore:.*not the gradient", "ignore:The run never saw")]
ELEMENT_ENERGIES = {"H": -13.6, "C": -1029.8, "N": -1485.3, "O": -2042.6, "F": -2713.5}


def train(source, *flags, output="tuned", **settings):
    write_json("settings.json", {"epochs": 1} | settings)
    return run("train", "--root_dir", source, "--config", "settings.json", "--output_dir", output, *flags)


def tune(source, *flags, start="first"):
    """The weights stay as they were at the first step."""
    return train(source, *flags, "--restart_model_path", start, learning_rate=0)


def write_frames(frames):
    ase.io.write("frames.extxyz", frames)
    return "frames.extxyz"


@pytest.mark.parametrize(("rattle", "shift"), [(0.1, 0), (0.001, 0), (0.1, -20)])
def test_a_force_field_of_alignn_keeps_a_head_that_predicts_the_labels(rattle, shift):
    start = untrained_folder(DGL_FORCE_FIELD | {"stresswise_weight": 0}, neighbor_strategy="radius_graph")
    weights = weights_in(start, "best_model.pt")
    weights["fc.weight"] *= 100  # As in published weights, the energy does not come from the bias.
    torch.save(weights, f"{start}/best_model.pt")
    calculator, frames = Predictor(start).calculator(), []
    for seed in range(10):
        atoms = bulk("TiC", "rocksalt", 4.3, cubic=True)
        atoms.rattle(rattle, seed=seed)
        atoms.info["energy"] = calculator.get_potential_energy(atoms) + shift * len(atoms)
        atoms.arrays["forces"] = calculator.get_forces(atoms)
        frames.append(atoms)
    assert abs(frames[0].info["energy"]) > 5 * 8
    assert "is replaced" not in tune(write_frames(frames), start=start).stderr
    found = read_json("tuned/metrics.json")["train"]
    assert (found["mae"], found["force_mae"]) == pytest.approx((0, 0), abs=1e-3)


def test_our_model_keeps_its_scaling_for_a_narrow_set_that_it_predicts():
    train(write_salts(12), output="first", model=OUR_MODEL)
    frames = [bulk("NaCl", "rocksalt", 5 + 0.004 * step) for step in range(10)]
    for atoms, gap in zip(frames, Predictor("first")(frames).tolist(), strict=True):
        atoms.info["gap"] = gap
    tune(write_frames(frames))
    assert read_json("tuned/metrics.json")["train"]["mae"] < 1e-6


def chains(symbols):
    """Molecules whose energies are those of their atoms, and a little noise."""
    random, frames = np.random.default_rng(0), []
    for size in random.integers(2, 7, 20):
        atoms = Atoms(random.choice(list(symbols), size), [[1.3 * place, 0, 0] for place in range(size)])
        atoms.rattle(0.05, rng=random)
        atoms.info["energy"] = sum(map(ELEMENT_ENERGIES.get, atoms.symbols)) + 0.1 * random.normal()
        frames.append(atoms)
    return frames


@pytest.mark.parametrize("symbols", ["CHF", "F"])
def test_a_new_element_gets_its_energy_and_the_old_ones_keep_theirs(symbols):
    old, new = chains("CHNO"), chains(symbols)
    train(write_frames(old), output="first", model=OUR_MODEL)
    tune(write_frames(new))
    tuned = Predictor("tuned")
    np.testing.assert_allclose(tuned(old), Predictor("first")(old), atol=1e-4)
    np.testing.assert_allclose(tuned(new), [atoms.info["energy"] for atoms in new], atol=1)
    assert not any(tuned.unseen_elements(old + new))


def test_elements_that_lose_their_offsets_to_another_target_count_as_unseen():
    train(write_frames(chains("CHNO")), output="first", model=OUR_MODEL)
    frames = chains("CH")
    for atoms in frames:
        atoms.info = {"electrons": atoms.numbers.sum()}
    tune(write_frames(frames), "--extensive", "electrons")
    assert Predictor("tuned").unseen_elements([Atoms("N")]) == [("N",)]


def test_a_config_without_a_model_changes_only_what_it_names():
    model = DGL_FORCE_FIELD | {"stresswise_weight": 0, "gradwise_weight": 10}
    start = untrained_folder(model, neighbor_strategy="radius_graph", use_canonize=False)
    frames = metal_frames(10, ("Cu", "Au"))
    for atoms in frames:
        del atoms.info["stress"]
    assert "Warning" not in tune(write_frames(frames), start=start).stderr
    before, after = read_json(start, "config.json"), read_json("tuned/config.json")
    kept = "neighbor_strategy", "cutoff", "use_canonize", "model"
    assert {key: after[key] for key in kept} == {key: before[key] for key in kept}
    assert after["learning_rate"] == 0


def test_a_force_field_learns_a_stress_that_the_first_data_lacked():
    train(write_frames(metal_frames(10)), "--labels", "energy,forces", output="first", model=OUR_MODEL)
    run("train", "--root_dir", "frames.extxyz", "--output_dir", "tuned", "--restart", "first", "--epochs", 1)
    assert ["stress_mae" in read_json(name, "metrics.json")["test"] for name in ("first", "tuned")] == [0, 1]


def test_a_classifier_is_tuned_to_numbers_or_to_two_classes():
    folder = write_salts(12, kind=["a", "b", "c"] * 4)
    train(folder, "--target_key", "kind", output="first", model=OUR_MODEL)
    assert "head (fc) is replaced" in tune(folder, "--target_key", "gap").stderr
    assert list(read_rows("tuned/predictions.csv")[0]) == ["id", "split", "target", "prediction"]
    tune(folder, "--target_key", "gap", "--classification_threshold", 2.4)
    assert list(read_rows("tuned/predictions.csv")[0])[-2:] == ["probability_0", "probability_1"]


def test_a_head_of_labels_a_thousand_times_as_large_is_replaced():
    folder = write_salts(12, Tc=np.linspace(0, 9000, 12))
    train(folder, "--target_key", "Tc", output="first", model=PROPERTY_MODEL, batch_size=2)
    assert "head (fc) is replaced" in tune(folder, "--target_key", "gap").stderr
    assert read_json("tuned/metrics.json")["train"]["mae"] < 5, "the old head gives thousands"


def test_structures_that_share_an_id_keep_their_sets():
    frames = metal_frames(20)
    for atoms in frames:
        atoms.info["id"] = "copper"
    train(write_frames(frames), output="first", model=OUR_MODEL)
    tune("frames.extxyz")
    train("frames.extxyz", "--split", "first/ids_train_val_test.json", output="again", model=OUR_MODEL)
    first, tuned, again = (
        [row["split"] for row in read_rows(name, "predictions.csv")] for name in ("first", "tuned", "again")
    )
    assert first == tuned == again
    assert first.count("test") == 2


@pytest.mark.parametrize("model", [OUR_MODEL, DGL_FORCE_FIELD])
def test_a_small_shift_of_the_energies_moves_the_zero(model):
    frames = metal_frames(10, ("Cu", "Au"))
    train(write_frames(frames), output="first", model=model, batch_size=2)
    calculator = Predictor("first").calculator()
    for atoms in frames:
        atoms.info["energy"] = calculator.get_potential_energy(atoms) + 0.3 * len(atoms)
    tune(write_frames(frames))
    assert read_json("tuned/metrics.json")["test"]["mae"] < 1e-4


def test_another_quantity_gets_the_scaling_of_a_new_run():
    train(write_frames(chains("CHNO")), output="first", model=OUR_MODEL)
    folder = write_salts(20)
    tune(folder)
    train(folder, output="new", model=OUR_MODEL)
    assert read_json("tuned/lazygraph.json")["scaling"] == read_json("new/lazygraph.json")["scaling"]


def test_a_model_of_properties_says_that_it_learns_no_forces():
    train(write_salts(12), output="first", model=OUR_MODEL)
    assert "'forces' is not learnt" in tune(write_frames(metal_frames(10))).stderr
