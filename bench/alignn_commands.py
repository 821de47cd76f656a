"""`lazygraph train` beside ALIGNN's trainer on lazygraph's loaders, and `predict` beside an older lazygraph.

Both use ALIGNN's published model on real crystals, on one thread. Times are CPU times.
"""

import argparse
import contextlib
import csv
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from alignn.config import TrainingConfig
from alignn.models.alignn_atomwise import ALIGNNAtomWise
from alignn.train import train_dgl

from bench.markdown_table import print_table
from bench.real_data import read_data
from lazygraph import Structures
from lazygraph.alignn import get_train_val_loaders
from lazygraph.cli import app

TARGET = "formation_energy_per_atom"
SIZES = {"n_train": 96, "n_val": 16, "n_test": 1, "batch_size": 8, "keep_data_order": True}
PUBLISHED = json.loads((Path(__file__).parents[1] / "examples" / "config.json").read_text()) | SIZES
PUBLISHED["model"] |= {"name": "alignn_atomwise", "use_penalty": True}


class EpochClock(io.StringIO):
    """Notes the time whenever a trainer prints the line that ends an epoch."""

    def __init__(self, mark: str) -> None:
        super().__init__()
        self.mark, self.times = mark, list[float]()

    def write(self, text: str) -> int:
        self.times += [time.process_time()] * text.startswith(self.mark)
        return len(text)


def seconds_an_epoch(mark: str, train: Callable[[], object]) -> float:
    with contextlib.redirect_stdout(clock := EpochClock(mark)):
        train()
    return float(np.diff(clock.times).mean())


def compare_epochs(crystals: Structures, rounds: int) -> None:
    config = PUBLISHED | {"epochs": 2, "write_predictions": False, "output_dir": "theirs"}
    Path("config.json").write_text(json.dumps(config))
    crystals = crystals[: SIZES["n_train"] + SIZES["n_val"] + SIZES["n_test"]]
    crystals.save("training")

    def theirs() -> None:
        loaders = get_train_val_loaders(dataset_array=crystals, target=TARGET, output_dir="theirs", **SIZES)  # type: ignore[arg-type]
        train_dgl(TrainingConfig(**config), train_val_test_loaders=list(loaders))

    def ours() -> None:
        flags = f"--root_dir training --config_name config.json --target_key {TARGET} --tie_tolerance 0"
        app(["train", *flags.split(), "--output_dir", "ours"], standalone_mode=False)

    times = [(seconds_an_epoch("Val Loss", theirs), seconds_an_epoch("Epoch", ours)) for _ in range(rounds)]
    slow, fast = map(median, zip(*times, strict=True))
    row = {
        "ALIGNN's trainer": f"{slow:.1f} s",
        "lazygraph train": f"{fast:.1f} s",
        "Ratio": f"{slow / fast:.2f}",
    }
    print_table("An epoch", [row | {"Target": "1"}])


def predict_with(checkout: Path) -> tuple[float, list[float]]:
    """Return the time of the whole command, with its imports and its reading, and its predictions."""
    command = [sys.executable, "-m", "lazygraph", "predict", "run", "crystals.extxyz", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    rows = csv.DictReader(io.StringIO(subprocess.check_output(command, env=environment, text=True)))
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, [
        float(row["prediction"]) for row in rows
    ]


def compare_predictions(crystals: Structures, older: Path, displacement: float) -> None:
    import ase.io

    config = TrainingConfig(**PUBLISHED)
    Path("run").mkdir()
    Path("run/config.json").write_text(config.model_dump_json())
    torch.save(ALIGNNAtomWise(config.model).state_dict(), "run/best_model.pt")
    frames = crystals.to_ase()
    for seed, atoms in enumerate(frames):
        atoms.rattle(displacement, seed)
    ase.io.write("crystals.extxyz", frames)
    (slow, expected), (fast, found) = map(predict_with, (older, Path(__file__).resolve().parents[1]))
    row = {"Older": f"{slow:.0f} s", "Now": f"{fast:.0f} s", "Ratio": f"{slow / fast:.2f}", "Target": "2"}
    difference = np.abs(np.subtract(found, expected)).max()
    print_table(f"Predicting {len(crystals):,} crystals", [row | {"Largest difference": f"{difference:.1e}"}])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="of the epochs; 0 leaves them out")
    parser.add_argument("--older", type=Path, help="a built checkout of another commit, to predict with")
    parser.add_argument("--crystals", type=int, default=2000, help="to predict")
    parser.add_argument("--displace", type=float, default=0, help="Å for each atom, to break the symmetry")
    options = parser.parse_args()
    torch.set_num_threads(1)
    crystals, older, home = read_data("crystals"), options.older and options.older.resolve(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if options.rounds:
            compare_epochs(crystals, options.rounds)
        if older:
            compare_predictions(crystals[: options.crystals], older, options.displace)
        os.chdir(home)


if __name__ == "__main__":
    main()
