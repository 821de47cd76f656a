"""`lazygraph train` learns labels as they are: of any size, totals, classes, and with gaps."""

import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, molecule

from lazygraph import LazygraphError, Structures, load
from lazygraph.alignn import Predictor
from lazygraph.alignn.config import read_config
from lazygraph.alignn.scaling import Scaling, fit_scaling, fits_better_as_total
from lazygraph.alignn.train import figures
from lazygraph.alignn.train.loop import _make_schedule
from lazygraph.benchmark.prototypes import load_prototypes
from tests.alignn import commands
from tests.alignn.commands import (
    FORCE_FIELD,
    OUR_MODEL,
    PROPERTY_MODEL,
    metal_frames,
    read_json,
    run,
    weights_in,
    write_json,
)
from tests.shared import shared_path

pytestmark = commands.MARKS
ALIGNNS_MODEL = PROPERTY_MODEL | {"name": "alignn_atomwise_pure", "use_penalty": False}
ELEMENT_ENERGIES = {"H": -13.6, "C": -1029.8, "N": -1485.3, "O": -2042.6}


@pytest.fixture(autouse=True)
def without_figures(monkeypatch):
    """They take longer than these runs."""
    for name in ("draw_learning_curve", "draw_parity"):
        monkeypatch.setattr(figures, name, lambda *arguments: None)


def crystals(count=20, **labels):
    """Each label is a function of a crystal."""
    found = load_prototypes()
    found = [atoms for atoms in found[found.num_atoms <= 6].to_ase() if len(set(atoms.numbers)) > 1][:count]
    for atoms in found:
        atoms.info |= {name: label(atoms) for name, label in labels.items()}
    return found


def volume_per_atom(atoms):
    return atoms.get_volume() / len(atoms)


def organic_molecules():
    """Their energies are those of their atoms, and a few eV for the bonds."""
    from ase.collections import g2

    found = [atoms for atoms in g2 if len(atoms) > 2 and set(atoms.symbols) <= ELEMENT_ENERGIES.keys()]
    found = [Atoms(atoms.numbers, atoms.positions) for atoms in found if len(atoms) < 9]
    for atoms in found:
        bonds = (atoms.get_all_distances() < 1.3).sum() - len(atoms)
        atoms.info["energy"] = sum(map(ELEMENT_ENERGIES.get, atoms.symbols)) - 0.2 * bonds
    return found


def fit(frames, *flags, model=OUR_MODEL, output="run", fails=False, **settings):
    if frames:
        ase.io.write("frames.extxyz", frames)
    write_json("settings.json", {"epochs": 2, "batch_size": 4, "model": model} | settings)
    flags = "--root_dir", "frames.extxyz", "--config_name", "settings.json", "--output_dir", output, *flags
    return run("train", *flags, fails=fails)


def predicted(frames, folder="run"):
    return Predictor(folder)(Structures.from_objects(frames)).double().numpy()


@pytest.mark.parametrize("model", [OUR_MODEL, ALIGNNS_MODEL])
def test_shifting_or_stretching_the_labels_does_the_same_to_the_predictions(model):
    def predictions(change):
        frames = crystals(gap=lambda atoms: change(volume_per_atom(atoms)))
        fit(frames, model=model, dtype="float64")
        return predicted(frames)

    plain = predictions(lambda value: value)
    assert plain.std() > 0.01
    np.testing.assert_allclose(predictions(lambda value: value + 1000), plain + 1000, rtol=0, atol=1e-6)
    np.testing.assert_allclose(predictions(lambda value: value * 1000), plain * 1000, rtol=1e-7)


def test_a_prediction_is_the_same_for_any_cell_and_steady_under_rattling():
    frames = crystals(40, gap=volume_per_atom)
    fit(frames, epochs=8)
    labels, plain = np.array([atoms.info["gap"] for atoms in frames]), predicted(frames)
    assert abs(plain - labels).mean() < 0.6 * abs(labels - labels.mean()).mean()
    np.testing.assert_allclose(predicted([atoms.repeat((2, 1, 1)) for atoms in frames]), plain, atol=1e-4)
    for atoms in frames:
        atoms.rattle(0.002)
    assert abs(predicted(frames) - plain).max() < 0.02 * labels.std()


def test_total_energies_of_molecules_get_an_energy_for_each_element():
    frames = organic_molecules()
    fit(frames)
    assert abs(predicted(frames) - [atoms.info["energy"] for atoms in frames]).mean() < 1
    said = fit(frames, model=ALIGNNS_MODEL, fails=True).stderr
    assert "needs an energy for each element" in said
    assert '"lazygraph"' in said


@pytest.mark.parametrize("model", [OUR_MODEL, ALIGNNS_MODEL])
def test_a_total_doubles_with_the_cell_also_beside_a_second_target(model):
    frames = crystals(energy=lambda atoms: -0.2 * atoms.get_volume(), gap=volume_per_atom)
    fit(
        frames, "--target_key", "energy", "--target_key", "gap", model=model, neighbor_strategy="radius_graph"
    )
    ase.io.write("cells.extxyz", [frames[0], frames[0].repeat((2, 1, 1))])
    one, two = Predictor("run")("cells.extxyz")
    assert (two / one).tolist() == pytest.approx([2, 1], rel=1e-4)
    assert read_json("run/lazygraph.json")["scaling"]["names"] == ["energy", "gap"]


@pytest.mark.parametrize(
    ("label", "flags", "said", "ratio"),
    [
        (lambda atoms: atoms.get_masses().sum(), (), "as a total", 2),
        (lambda atoms: 300 + atoms.get_masses().mean(), (), "as a mean", 1),
        (lambda atoms: atoms.get_masses().sum(), ("--primitive",), "", 1),
        (lambda atoms: 300 + atoms.get_masses().mean(), ("--extensive", "mine"), "", 2),
    ],
)
def test_the_compositions_decide_the_kind_of_a_label_unless_a_flag_does(label, flags, said, ratio):
    frames = [
        Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)
        for atoms in metal_frames(12, ("Cu", "Au"))
    ]
    for atoms in frames:
        atoms.info["mine"] = label(atoms)
    output = fit(frames, *flags, epochs=1).stderr
    assert f"takes 'mine' {said}" in output if said else "takes 'mine'" not in output
    one, two = predicted([frames[0], frames[0].repeat((2, 1, 1))])
    assert two / one == pytest.approx(ratio, rel=1e-5)


def test_the_kinds_of_real_labels_are_recognized():
    molecules = load(shared_path("data/molecules.extxyz.gz"), primitive=False)[:1000]
    mofs = load(shared_path("data/mofs.extxyz.gz"), primitive=False)
    for structures, totals, means in (
        (molecules, ["heat_capacity", "polarizability"], ["gap", "homo"]),
        (mofs, [], ["void_fraction", "density", "surface_area"]),
    ):
        found = [
            name for name in totals + means if fits_better_as_total(structures, structures.properties[name])
        ]
        assert found == totals


def test_offsets_are_exact_where_they_can_be_and_do_not_fit_noise():
    frames = organic_molecules()
    sums = torch.tensor(
        [[sum(map(ELEMENT_ENERGIES.get, atoms.symbols))] for atoms in frames], dtype=torch.float64
    )
    scaling = fit_scaling(Scaling(is_total=(True,)), Structures.from_objects(frames), sums, with_offsets=True)
    found = {symbol: scaling.mean[0] + offset for symbol, (offset,) in scaling.offsets.items()}
    assert found == pytest.approx(ELEMENT_ENERGIES, abs=1e-4)
    many_elements = Structures.from_objects(crystals(30))
    noise = torch.tensor(np.random.default_rng(0).normal(size=(30, 1)))
    scaling = fit_scaling(Scaling(is_total=(False,)), many_elements, noise, with_offsets=True)
    assert (scaling.offsets, scaling.scale[0]) == ({}, pytest.approx(noise.std(correction=0).item()))


def test_a_mean_gets_offsets_only_if_its_elements_explain_nearly_all_of_it():
    def offsets(name, label):
        structures = load(shared_path(f"data/{name}.extxyz.gz"), primitive=False)[:2000]
        labels = label(structures).unsqueeze(1)
        return fit_scaling(Scaling(is_total=(False,)), structures, labels, with_offsets=True).offsets

    assert {"H", "C", "O"} <= offsets("molecules", lambda it: it.properties["energy"] / it.num_atoms).keys()
    assert not offsets("crystals", lambda it: it.properties["formation_energy_per_atom"])


def test_the_weights_of_alignns_models_give_the_users_units_in_alignn():
    from jarvis.core.atoms import ase_to_atoms

    frames = crystals(Tc=lambda atoms: 40 * volume_per_atom(atoms))
    settings = {"neighbor_strategy": "radius_graph", "target_multiplication_factor": 0.01}
    fit(frames, model=ALIGNNS_MODEL | {"name": "alignn_atomwise"}, **settings)
    ours, labels = predicted(frames), [atoms.info["Tc"] for atoms in frames]
    assert ours.mean() == pytest.approx(np.mean(labels), rel=0.3)
    theirs = commands.alignns_predictions("run", map(ase_to_atoms, frames[:4]))
    np.testing.assert_allclose(theirs[:, 0], ours[:4], rtol=1e-4)


def test_a_factor_with_which_weights_were_trained_is_undone_also_in_fine_tuning():
    frames = crystals(gap=lambda atoms: volume_per_atom(atoms) / 100)
    folder = commands.untrained_folder(ALIGNNS_MODEL)
    multiplied = predicted(frames, folder)
    write_json("model/config.json", read_json("model/config.json") | {"target_multiplication_factor": 10})
    np.testing.assert_allclose(predicted(frames, folder), multiplied / 10, rtol=1e-6)
    fit(frames, "--restart_model_path", folder, model=ALIGNNS_MODEL, learning_rate=0, cutoff=4.0)
    np.testing.assert_allclose(predicted(frames), multiplied / 10, atol=1e-6)


@pytest.mark.parametrize("model", [OUR_MODEL, ALIGNNS_MODEL])
@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_fine_tuning_reaches_labels_of_another_size(model, factor):
    fit(crystals(gap=volume_per_atom), model=model, output="first")
    frames = crystals(Tc=lambda atoms: factor * volume_per_atom(atoms))
    fit(frames, "--restart_model_path", "first", model=model, epochs=10, learning_rate=0.02)
    assert predicted(frames).mean() == pytest.approx(np.mean([atoms.info["Tc"] for atoms in frames]), rel=0.3)


def test_fine_tuning_a_force_field_takes_new_element_energies_and_keeps_its_forces():
    frames = metal_frames(10, ("Cu", "Au"))
    fit(frames, output="first", cutoff=3.5, epochs=1)
    for atoms in frames:
        atoms.info["energy"] -= 50.0 * atoms.numbers.sum()
    fit(frames, "--restart_model_path", "first", learning_rate=0, epochs=1)
    forces = [Predictor(folder).calculator().get_forces(frames[0]) for folder in ("first", "run")]
    np.testing.assert_allclose(*forces, atol=1e-6)
    np.testing.assert_allclose(predicted(frames), [atoms.info["energy"] for atoms in frames], rtol=0.01)


def test_frames_without_forces_or_stress_are_left_out_of_that_loss():
    frames = metal_frames(10)
    del frames[1].arrays["forces"], frames[4].arrays["forces"], frames[6].info["stress"]
    settings = {"n_train": 8, "n_val": 1, "n_test": 1, "keep_data_order": True, "cutoff": 3.5}
    said = fit(frames, batch_size=1, learning_rate=0, epochs=1, **settings).stderr
    assert "2 of 10 structures lack their forces" in said
    assert "1 of 10 structures lack their stress" in said
    calculator, trained = Predictor("run").calculator(), read_json("run/ids_train_val_test.json")["id_train"]
    known = [atoms for atoms in frames if "forces" in atoms.arrays and atoms.info["id"] in trained]
    errors = [abs(calculator.get_forces(atoms) - atoms.arrays["forces"]).mean() for atoms in known]
    assert read_json("run/history_train.json")[0][3] == pytest.approx(np.mean(errors), rel=1e-4)


def test_without_a_config_the_labels_choose_the_model():
    def model_for(*flags):
        ase.io.write("frames.extxyz", frames)
        run("train", "--root_dir", "frames.extxyz", "--output_dir", "run", "--epochs", 1, *flags)
        model = read_json("run/config.json")["model"]
        return model["name"], model["calculate_gradient"], model["stresswise_weight"] > 0

    frames = [atoms for atoms in metal_frames(8) if len(atoms) == 4]
    for atoms in frames:
        atoms.info |= {"REF_energy": atoms.info.pop("energy"), "REF_stress": atoms.info.pop("stress")}
        atoms.arrays["REF_forces"] = atoms.arrays.pop("forces")
    assert model_for() == ("lazygraph", True, True)
    for atoms in frames:
        atoms.info["gap"] = atoms.info.pop("REF_stress")[0]
    assert model_for("--target_key", "REF_energy") == ("lazygraph", True, False)
    assert model_for("--target_key", "gap") == ("lazygraph", False, False)


def test_a_column_of_text_gives_classes():
    lattices = ["sc", "fcc", "bcc"] * 8
    frames = [
        bulk("Fe", name, {"sc": 2.4, "fcc": 3.5, "bcc": 2.8}[name] + place / 200)
        for place, name in enumerate(lattices)
    ]
    for place, atoms in enumerate(frames):
        atoms.info["id"] = f"iron{place}"
    rows = [f"iron{place},{name if place else ''}\n" for place, name in enumerate(lattices)]
    Path("table.csv").write_text("".join(["id,lattice\n", *rows]))
    for flags in ((), ("--target_key", "lattice")):
        said = fit(
            frames, "--targets", "table.csv", *flags, epochs=15 if flags else 1, learning_rate=0.02
        ).stderr
        assert "1 of 24 structures have no 'lattice'" in said
    classes = read_json("run/lazygraph.json")["scaling"]["classes"]
    assert [classes[place] for place in predicted(frames).argmax(1)] == lattices
    assert "only two" in fit(frames, "--targets", "table.csv", model=ALIGNNS_MODEL, fails=True).stderr
    Path("table.csv").write_text("".join(["id,lattice\n", *rows[:-1], "iron23,1.5\n"]))
    assert "lattice" in fit(frames, "--targets", "table.csv", "--target_key", "lattice", fails=True).stderr


def test_alignns_models_refuse_structures_of_one_element():
    said = fit(metal_frames(10, ("Cu",)), model=FORCE_FIELD, fails=True).stderr
    assert "cannot tell such structures apart" in said
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "changes",
    [
        {"name": "alignn_atomwise"},
        {"conv_type": "n_alignn"},
        {"conv_type": "t_alignn", "energy_mult_natoms": False},
        {"name": "alignn_atomwise_pure_smooth"},
        {"name": "alignn_atomwise_pure_smooth", "mlp_first": False, "energy_mult_natoms": True},
    ],
)
def test_the_penalty_on_short_bonds_is_in_the_energy_as_in_the_forces(changes):
    frames = [molecule("H2O") for _ in range(10)]
    for place, atoms in enumerate(frames):
        atoms.rattle(0.01, seed=place)
        atoms.info["energy"], atoms.arrays["forces"] = -14 + place / 10, np.ones((3, 3))
    model = FORCE_FIELD | {"stresswise_weight": 0} | changes
    fit(frames, model=model, dtype="float64", neighbor_strategy="radius_graph", epochs=1)
    calculator, (water, moved) = Predictor("run").calculator(), (frames[0], frames[0].copy())
    moved.positions[1, 1] += 1e-6
    slope = (calculator.get_potential_energy(moved) - calculator.get_potential_energy(water)) / 1e-6
    assert -slope == pytest.approx(calculator.get_forces(water)[1, 1], abs=1e-4)


def test_the_criterion_and_early_stopping_are_obeyed():
    frames = crystals(gap=volume_per_atom)
    said = fit(frames, criterion="mse", learning_rate=0, epochs=9, n_early_stopping=2).stdout
    history, found = read_json("run/history_val.json"), read_json("run/metrics.json")["val"]
    assert [row[0] for row in history] == pytest.approx([found["rmse"] ** 2] * 3, rel=1e-4)
    assert f"val MAE {found['mae']:#.4g}" in said
    assert "criterion is 'poisson'" in fit(frames, criterion="poisson", fails=True).stderr


@pytest.mark.parametrize("scheduler", ["onecycle", "none"])
@pytest.mark.parametrize("warmup_steps", [1, 5])
def test_the_learning_rate_peaks_after_the_warmup_steps(scheduler, warmup_steps):
    config = read_config({"epochs": 4, "scheduler": scheduler, "warmup_steps": warmup_steps})
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], config.learning_rate)
    schedule, rates = _make_schedule(optimizer, config, steps=10, done=0), []
    for _ in range(40):
        rates.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
    assert (np.argmax(rates) + 1, max(rates)) == (warmup_steps, pytest.approx(config.learning_rate))


@pytest.mark.parametrize("model", [OUR_MODEL, ALIGNNS_MODEL])
def test_a_scaled_run_resumes_exactly(model):
    frames = crystals(enthalpy=lambda atoms: 30 * atoms.get_volume())
    fit(frames, model=model, output="whole", lr_total_epochs=2)
    fit(frames, model=model, epochs=1, lr_total_epochs=2)
    fit(frames, "--resume", model=model, lr_total_epochs=2)
    torch.testing.assert_close(
        *(weights_in(name, "last_model.pt") for name in ("run", "whole")), rtol=0, atol=0
    )


def test_a_record_that_is_newer_damaged_or_missing_is_refused():
    fit(crystals(gap=volume_per_atom), epochs=1)
    record = read_json("run/lazygraph.json")
    assert record["version"] == 2
    for changes, cause in (
        ({"version": 3}, "newer release"),
        ({"scaling": record["scaling"] | {"scale": [1, 2]}}, "damaged"),
    ):
        write_json("run/lazygraph.json", record | changes)
        with pytest.raises(LazygraphError, match=cause):
            Predictor("run")
    Path("run/lazygraph.json").unlink()
    # Saved anew, the weights lose their copy of it.
    torch.save(torch.load("run/best_model.pt", weights_only=True), "run/best_model.pt")
    with pytest.raises(LazygraphError, match="is missing"):
        Predictor("run")


@pytest.mark.parametrize("case", ["train-partial-labels", "train-energy-column", "train-one-element"])
def test_reported_cases(case):
    folder = shared_path(f"cases/reported_2/{case}")
    (source,) = (path for path in folder.iterdir() if path.name != "config.json")
    flags = "--root_dir", shutil.copy(source, "."), "--output_dir", "run", "--target_key", "energy"
    is_refused = case == "train-one-element"
    said = run("train", *flags, "--config_name", folder / "config.json", fails=is_refused).stderr
    assert ("the default model can" in said) == is_refused
    assert "atomwise_grad" not in said
    assert "stresses" not in said


@pytest.mark.parametrize(("is_total", "difference"), [(False, 0), (False, 1e-3), (True, 0)])
def test_copies_among_few_structures_of_many_elements_do_not_shrink_the_scale(is_total, difference):
    alone = Structures.from_objects([Atoms([number, number + 1]) for number in range(1, 60, 2)])
    labels = torch.randn(30, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    with_copies = torch.cat([labels, labels[:4] + difference])
    known = Scaling(is_total=(is_total,))
    expected = fit_scaling(known, alone, labels, with_offsets=True).scale
    found = fit_scaling(known, alone + alone[:4], with_copies, with_offsets=True).scale
    assert found == pytest.approx(expected, rel=0.2)


def test_a_new_store_does_not_make_an_ambiguous_energy_one_per_atom():
    frames = metal_frames(10)
    for atoms in frames:
        atoms.info["total_energy"] = atoms.info.pop("energy")
    ase.io.write("frames.extxyz", frames)
    run("pack", "frames.extxyz", "store")
    assert "--extensive total_energy" in commands.train_quickly("store", fails=True).stderr
