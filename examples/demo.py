"""Learn a measured property from its raw values, and see what reducing by symmetry saves.

The labels are the experimental enthalpies of formation of the G2/97 molecules, which ship with ASE
(Staroverov and others, J. Chem. Phys. 119, 12129, 2003). The crystals are the AFLOW prototypes, which ship
with pymatgen.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from itertools import accumulate
from pathlib import Path
from typing import Any

import ase.io
from ase.build import molecule
from ase.data import g2
from torch.profiler import ProfilerActivity, profile

from lazygraph import Structures
from lazygraph.alignn import Predictor
from lazygraph.benchmark.prototypes import load_prototypes

CONFIG = {
    "batch_size": 4,
    "train_ratio": 0.7,
    "val_ratio": 0.1,
    "test_ratio": 0.2,
    "progress": False,
    "model": {"name": "lazygraph", "alignn_layers": 1, "hidden_features": 32, "embedding_features": 32},
}


def train(folder: Path, epochs: int) -> Path:
    """Run `lazygraph train` on the molecules, and return the run's folder."""
    molecules = [molecule(name) for name in g2.molecule_names]
    measured: dict[str, Any] = g2.data
    for name, atoms in zip(g2.molecule_names, molecules, strict=True):
        atoms.info = {"id": name, "enthalpy": measured[name]["enthalpy"]}
        atoms.set_initial_magnetic_moments(None)
    ase.io.write(folder / "g2.extxyz", molecules)
    (folder / "settings.json").write_text(json.dumps(CONFIG | {"epochs": epochs}))
    flags = ["--root_dir", "g2.extxyz", "--config_name", "settings.json", "--output_dir", "run"]
    print("$ lazygraph train", *flags, flush=True)
    subprocess.run([sys.executable, "-m", "lazygraph", "train", *flags], cwd=folder, check=True)
    return folder / "run"


def measure(predictor: Predictor, crystals: Structures) -> tuple[float, float]:
    """Return the seconds of CPU time that a prediction takes, and the most MB that torch holds meanwhile."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        predictor(crystals)
    events = sorted(profiler.events(), key=lambda event: event.time_range.start)
    peak = max(accumulate(event.self_cpu_memory_usage for event in events))
    start = time.process_time()
    predictor(crystals)
    return time.process_time() - start, peak / 1e6


def main(epochs: int = 20) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = train(Path(scratch), epochs)
        test = json.loads((run / "metrics.json").read_text())["test"]
        print(
            f"\nEnthalpy of formation of {test['count']} held-out molecules: the error is {test['mae']:.1f} "
            f"kcal/mol, and that of the baseline {test['baseline_mae']:.1f}."
        )
        crystals = load_prototypes()
        warnings.filterwarnings("ignore", "The run never saw")  # Only the cost counts here.
        print(f"\nRunning the same network on {len(crystals)} crystals takes, on the CPU:")
        for title, symmetry in (("whole graphs", False), ("reduced by symmetry", True)):
            seconds, megabytes = measure(Predictor(run, device="cpu", symmetry=symmetry), crystals)
            print(f"  {title:<20} {seconds:5.2f} s  {megabytes:5.1f} MB")


if __name__ == "__main__":
    main()
