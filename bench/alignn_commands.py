"""`lazygraph train` beside ALIGNN's trainer on our loaders, and both commands beside an older lazygraph.

Both use ALIGNN's published model on real crystals, on one thread. Times are CPU times.
"""

import argparse
import contextlib
import io
import json
import os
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


def measure(checkout: Path, command: str) -> tuple[float, float]:
    """Return the seconds and the peak MB of the whole command, with its imports and its reading."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    arguments = [sys.executable, "-m", "lazygraph", *command.split(), "--device", "cpu"]
    process = subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"`lazygraph {command}` failed in {checkout}.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def write_inputs(crystals: Structures, displacement: float) -> None:
    import ase.io

    config = TrainingConfig(**PUBLISHED)
    Path("run").mkdir()
    Path("run/config.json").write_text(config.model_dump_json())
    torch.save(ALIGNNAtomWise(config.model).state_dict(), "run/best_model.pt")
    frames = crystals.to_ase()
    for seed, atoms in enumerate(frames):
        atoms.rattle(displacement, seed)
    ase.io.write("crystals.extxyz", frames)
    Path("property.json").write_text(json.dumps(PUBLISHED | {"epochs": 1}))
    read_data("forces")[:12].save("forces")
    forces = {"calculate_gradient": True, "gradwise_weight": 1.0, "stresswise_weight": 0.1}
    sizes = {"n_train": 8, "n_val": 2, "n_test": 2, "batch_size": 2, "epochs": 1}
    Path("forces.json").write_text(json.dumps(PUBLISHED | sizes | {"model": PUBLISHED["model"] | forces}))


def compare_with_older(crystals: Structures, older: Path, displacement: float) -> None:
    write_inputs(crystals, displacement)
    train = "train --no-primitive --output_dir {} --root_dir"
    commands = {
        f"Predict {len(crystals):,} crystals": "predict run crystals.extxyz --output {}.csv",
        "Train on a property": f"{train} crystals.extxyz --config_name property.json --target_key {TARGET}",
        "Train on forces and stress": f"{train} forces --config_name forces.json --target_key energy",
    }
    rows = []
    for work, command in commands.items():
        old_time, old_peak = measure(older, command.format("older"))
        time_now, peak = measure(Path(__file__).resolve().parents[1], command.format("now"))
        rows.append(
            {"Work": work, "Older": f"{old_time:.0f} s, {old_peak:,.0f} MB"}
            | {"Now": f"{time_now:.0f} s, {peak:,.0f} MB", "Times as fast": f"{old_time / time_now:.2f}"}
        )
    print_table("Whole commands", rows)
    expected, found = (
        np.loadtxt(f"{name}.csv", delimiter=",", skiprows=1, usecols=1) for name in ("older", "now")
    )
    print(f"The predictions differ by at most {np.abs(found - expected).max():.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="of the epochs; 0 leaves them out")
    parser.add_argument("--older", type=Path, help="a built checkout of another commit")
    parser.add_argument("--crystals", type=int, default=2000, help="to predict; at least 113")
    parser.add_argument("--displace", type=float, default=0, help="Å for each atom, to break the symmetry")
    options = parser.parse_args()
    torch.set_num_threads(1)
    crystals, older, home = read_data("crystals"), options.older and options.older.resolve(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if options.rounds:
            compare_epochs(crystals, options.rounds)
        if older:
            compare_with_older(crystals[: options.crystals], older, options.displace)
        os.chdir(home)


if __name__ == "__main__":
    main()
