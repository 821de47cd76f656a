"""How well `lazygraph train` learns real data from raw labels, through the command, on one thread.

Times are the CPU time of the whole command. Name some runs to do only those.
"""

import argparse
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from bench.common import DATA, print_table


class Task(NamedTuple):
    """`marker` picks the frames of `data` whose comment line has it. `figure` is a key of metrics.json."""

    data: str
    marker: str
    target: str
    figure: str
    unit: str
    config: dict[str, Any]


def formation(model: dict[str, Any]) -> Task:
    sizes = {"alignn_layers": 1, "gcn_layers": 4, "hidden_features": 64, "embedding_features": 32}
    config: dict[str, Any] = {"epochs": 18, "batch_size": 32, "learning_rate": 5e-3, "weight_decay": 1e-5}
    config |= {"keep_data_order": False, "model": model | sizes}
    return Task("crystals", "", "formation_energy_per_atom", "mae", "eV/atom", config)


def forces(element: str, config: dict[str, Any]) -> Task:
    return Task("forces", f"mlearn-{element}-", "energy", "force_mae", "eV/Å", config)


OURS = {"name": "lazygraph"}
SMALL = OURS | {"alignn_layers": 1, "gcn_layers": 3, "hidden_features": 32, "embedding_features": 32}
BRIEF = {"epochs": 10, "batch_size": 2, "model": OURS | {"alignn_layers": 1}}
ALIGNNS = {"name": "alignn_atomwise_pure", "atom_input_features": 92, "calculate_gradient": False}
TASKS = {
    "formation": formation(OURS),
    "formation-alignn": formation(ALIGNNS),
    "qm9": Task("molecules", "source=qm9", "energy", "mae", "eV", {"epochs": 12, "model": SMALL}),
    "Si": forces("Si", {"epochs": 90, "batch_size": 1, "learning_rate": 3e-3, "model": OURS}),
    **{element: forces(element, BRIEF) for element in ("Ge", "Mo", "Li", "Cu", "Ni")},
}


def write_frames(task: Task, path: Path) -> None:
    """Copy the task's frames as they are."""
    with gzip.open(DATA / f"{task.data}.extxyz.gz", "rt") as source, path.open("w") as copy:
        for size in source:
            lines = [next(source) for _ in range(int(size) + 1)]
            if task.marker in lines[0]:
                copy.writelines([size, *lines])


def train(name: str, folder: Path, changes: dict[str, Any]) -> dict[str, str]:
    task = TASKS[name]
    config = task.config | changes | {"model": task.config["model"] | changes.get("model", {})}
    folder.mkdir(parents=True, exist_ok=True)
    write_frames(task, folder / "frames.extxyz")
    (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", "lazygraph", "train", "--root_dir", "frames.extxyz", "--device", "cpu"]
    command += ["--target_key", task.target, "--config_name", "config.json", "--output_dir", "run"]
    before = _cpu_seconds()
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(command, cwd=folder, env=environment, stdout=sys.stderr, check=True)
    metrics = json.loads((folder / "run" / "metrics.json").read_bytes())
    baseline = metrics["test"][f"baseline_{task.figure}"]
    return {
        "Run": name,
        "Train, validate, test": ", ".join(
            f"{metrics[part]['count']:,}" for part in ("train", "val", "test")
        ),
        "Epochs": str(config["epochs"]),
        "Validation MAE": f"{metrics['val'][task.figure]:.3f}",
        "Test MAE": f"{metrics['test'][task.figure]:.3f} {task.unit}",
        "Baseline": f"{baseline:.3f}",
        "Minutes": f"{(_cpu_seconds() - before) / 60:.1f}",
    }


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", help=f"of {', '.join(TASKS)}; by default all")
    parser.add_argument("--changes", type=json.loads, default={}, help="JSON that overrides each config")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.runs) - TASKS.keys():
        parser.error(f"there is no run {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        rows = [train(name, folder / name, arguments.changes) for name in arguments.runs or TASKS]
    print_table("Errors of the best epoch", rows)


if __name__ == "__main__":
    main()
