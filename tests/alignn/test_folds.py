"""Cross-validation, and the ensemble of its models."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lazygraph import LazygraphError
from lazygraph.alignn import Predictor
from tests.alignn.commands import (
    compounds,
    finish,
    predict,
    read_json,
    read_rows,
    run,
    start,
    train_quickly,
    training,
    values_of,
    write_salts,
)

pytestmark = [
    pytest.mark.usefixtures("in_an_empty_folder"),
    pytest.mark.filterwarnings("ignore:The run never saw"),
]


def test_the_folds_are_summed_up_and_predict_together():
    folder = write_salts(12)
    last_line = train_quickly(folder, "--folds", 3).stdout.splitlines()[-1]
    rows, metrics = read_rows("ours/predictions.csv"), read_json("ours/metrics.json")
    assert [row["id"] for row in rows] == [f"salt-{place}.vasp" for place in range(12)]
    of_folds = np.array([values_of(predict(f"ours/fold_{fold}", folder))[:, 0] for fold in range(3)])
    folds, targets, predictions = values_of(rows).T
    np.testing.assert_allclose(predictions, of_folds[folds.astype(int), range(12)], atol=1e-6)
    errors = [abs(predictions - targets)[folds == fold].mean() for fold in range(3)]
    assert [fold["test"]["mae"] for fold in metrics["folds"]] == pytest.approx(errors)
    found = metrics["test"]["count"], metrics["test"]["mae"], metrics["test"]["std"]["mae"]
    assert found == pytest.approx((12, np.mean(errors), np.std(errors)))
    assert f"MAE {np.mean(errors):#.4g} against" in last_line

    together = predict("ours", folder, "--batch_size", 5)
    assert list(together[0]) == ["id", "prediction", "spread"]
    expected = np.stack([of_folds.mean(0), of_folds.std(0)], 1)
    np.testing.assert_allclose(values_of(together), expected, atol=1e-6)
    predictor = Predictor("ours")
    np.testing.assert_allclose(
        torch.stack([predictor(folder), predictor.spread(folder)], 1), expected, atol=1e-6
    )
    assert predictor.embeddings(folder).shape == (12, 3 * 8)
    with pytest.raises(LazygraphError, match="has no spread"):
        Predictor("ours/fold_0").spread(folder)
    assert "Name one, such as" in train_quickly(folder, "--restart_model_path", "ours", fails=True).stderr


def test_stopped_folds_resume_even_without_their_config(monkeypatch):
    folder, replace = write_salts(12), Path.replace
    train_quickly(folder, "--folds", 3, epochs=2, output="whole")
    train_quickly(folder, "--folds", 3, epochs=1)

    def stopping(path, target):
        if target == Path("ours/fold_1/current_state.pt") and target.exists():
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping)
        assert "with --resume" in train_quickly(folder, "--folds", 3, epochs=2, fails=130).stderr
    assert Path("ours/old_run_1/fold_2/metrics.json").exists()
    assert "fold_1 has not finished" in run("predict", "ours", folder, fails=True).stderr
    command = "train", "--root_dir", folder, "--output_dir", "ours", "--resume"
    assert "as it had --folds 3" in run(*command, fails=True).stderr
    said = run(*command, "--folds", 3).stderr
    assert said.index("fold_0 has finished") < said.index("Resuming after epoch 1")
    assert read_json("ours/metrics.json") == read_json("whole/metrics.json")


def test_classifiers_average_their_probabilities():
    folder = write_salts(12, kind=["soft", "hard", "=odd"] * 4)
    train_quickly(folder, "--folds", 2, "--target_key", "kind")
    of_folds = torch.stack([Predictor(f"ours/fold_{fold}")(folder) for fold in range(2)])
    torch.testing.assert_close(Predictor("ours")(folder), of_folds.mean(0))
    rows, best = predict("ours", folder), of_folds.mean(0).argmax(1)
    assert [row["prediction"] for row in rows] == [["'=odd", "hard", "soft"][number] for number in best]
    spreads = of_folds.std(0, correction=0)[range(12), best]
    np.testing.assert_allclose([float(row["spread"]) for row in rows], spreads, atol=1e-6)
    assert [row["target"] for row in read_rows("ours/predictions.csv")] == ["soft", "hard", "'=odd"] * 4


def test_force_fields_average_their_forces():
    from ase.calculators.lj import LennardJones
    from ase.io import read, write

    frames = compounds(12)
    for atoms in frames:
        atoms.calc = LennardJones(sigma=0.7)
        atoms.get_stress()
    write("frames.extxyz", frames)
    train_quickly("frames.extxyz", "--folds", 2, "--target_key", "energy", cutoff=3.5)
    forces = [Predictor(f"ours/fold_{fold}").calculator().get_forces(frames[0]) for fold in range(2)]
    np.testing.assert_allclose(
        Predictor("ours").calculator().get_forces(frames[0]), np.mean(forces, 0), atol=1e-5
    )
    said = run("predict", "ours", "frames.extxyz", "--forces", "out.extxyz").stderr
    written = read("out.extxyz", ":")
    np.testing.assert_allclose(written[0].get_forces(), np.mean(forces, 0), atol=1e-5)
    errors = np.concatenate([a.get_forces() - b.get_forces() for a, b in zip(written, frames, strict=True)])
    assert float(said.split(" force_mae ")[1].split()[0]) == pytest.approx(abs(errors).mean(), rel=1e-3)


@pytest.mark.slow
def test_two_ranks_cross_validate_as_one_does():
    folder = write_salts(12)
    train_quickly(folder, "--folds", 2, "--batch_size", 4, optimizer="sgd", output="one")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"
    output = finish(start(*training(folder), "--folds", 2, "--batch_size", 2, launcher=torchrun))
    assert output.count("The test sets of the 2 folds") == 1
    found, expected = (values_of(read_rows(name, "predictions.csv")) for name in ("ours", "one"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("earlier", "restart"), [("ours", "ours/best_model.pt"), ("ours/fold_0", "ours/fold_0")]
)
def test_folds_do_not_replace_the_run_that_they_start_from(earlier, restart):
    folder = write_salts(12)
    train_quickly(folder, output=earlier)
    refusal = train_quickly(folder, "--folds", 2, "--restart_model_path", restart, fails=True)
    assert "Choose another --output_dir" in refusal.stderr
    assert Path(earlier, "best_model.pt").exists()


def test_folds_that_were_trained_apart_without_a_config_are_summed_up():
    flags = "train", "--root_dir", write_salts(26), "--folds", 3, "--epochs", 1
    for fold in range(3):
        run(*flags, "--fold", fold, "--output_dir", f"ours/fold_{fold}")
    assert len({read_json(f"ours/fold_{fold}/config.json")["batch_size"] for fold in range(3)}) > 1
    run(*flags, "--output_dir", "ours", "--resume")
    assert read_json("ours/metrics.json")["test"]["count"] == 26
