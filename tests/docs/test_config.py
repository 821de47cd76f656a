"""examples/config.json is one that a new user can train with."""

import csv
import json
import math
from pathlib import Path

import pytest
from typer.testing import CliRunner

import lazygraph
from lazygraph.cli import app
from tests.native import ROOT

bulk = pytest.importorskip("ase.build").bulk
TrainingConfig = pytest.importorskip("alignn.config").TrainingConfig
Collate = pytest.importorskip("lazygraph.alignn").Collate

CONFIG = ROOT / "examples" / "config.json"


def test_alignn_accepts_every_key():
    written = json.loads(CONFIG.read_bytes())
    config = TrainingConfig(**written)
    assert written.pop("model").items() <= dict(config.model).items()
    assert written.items() <= dict(config).items()


def test_collate_gives_what_the_model_takes(workspace):
    structures = lazygraph.load("data")[:3]
    g, _, _, targets = Collate.from_config(CONFIG)(structures)
    width = json.loads(CONFIG.read_bytes())["model"]["atom_input_features"]
    assert g.ndata["atom_features"].shape == (3, width)
    assert targets.tolist() == pytest.approx(structures.properties["target"].tolist())


def test_it_trains_and_predicts(workspace):
    # ALIGNN's models cannot learn the pure metals of the other examples.
    Path("salts").mkdir()
    constants = {f"{step}.cif": 5.5 + step / 20 for step in range(20)}
    for name, a in constants.items():
        bulk("NaCl", "rocksalt", a=a).write(f"salts/{name}")
    Path("salts/id_prop.csv").write_text("".join(f"{name},{a}\n" for name, a in constants.items()))
    train = ["train", "--root_dir", "salts", "--config_name", str(CONFIG), "--output_dir", "run"]
    predict = ["predict", "run", "salts", "--output", "predictions.csv"]
    for arguments in ([*train, "--epochs", "1", "--batch_size", "2"], predict):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
    rows = list(csv.DictReader(Path("predictions.csv").read_text().splitlines()))
    assert len(rows) == 20
    assert all(math.isfinite(float(row["prediction"])) for row in rows)
