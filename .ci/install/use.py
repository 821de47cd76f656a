"""Uses the lazygraph that is installed beside this Python, as a newcomer would, from an empty folder."""

import argparse
import csv
import json
import math
import os
import re
import statistics
import subprocess
import sys
import sysconfig
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import ase.build
import torch

import lazygraph

README = Path(__file__).resolve().parents[2] / "README.md"
COMMAND = Path(sysconfig.get_path("scripts"), "lazygraph")
# Face-centred cubic metals, whose atoms have 12 neighbors at a / sqrt(2), with `a` in Å.
LATTICE_CONSTANTS = {"Al": 4.05, "Cu": 3.61, "Ni": 3.52, "Pt": 3.92}


def output_of(*command: str | Path, folder: Path) -> str:
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout


def check_origin() -> None:
    installed = Path(sysconfig.get_path("platlib"), "lazygraph").resolve()
    assert {Path(folder).resolve() for folder in lazygraph.__path__} == {installed}, lazygraph.__path__


def check_info(folder: Path) -> None:
    info = " ".join(output_of(COMMAND, "info", folder=folder).split())
    expected = ["NVRTC"]
    if torch.cuda.is_available():
        expected += ["Search CUDA", "Self-check passed"]
    elif torch.backends.cuda.is_built():
        expected += ["Search C++", "torch sees no GPU"]
    else:
        expected += ["Search C++", f"torch {torch.__version__} was built without CUDA"]
    for words in expected:
        assert words in info, f"`lazygraph info` does not say {words!r}: {info}"


def check_compile(folder: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    facts = json.loads(
        output_of(COMMAND, "info", "--device", "cpu", "--compile", "sm_90", "--json", folder=folder)
    )
    (cubin,) = (folder / "cache/lazygraph").glob("*sm_90*.cubin")
    assert facts["compiled"] == [str(cubin)]
    assert cubin.read_bytes().startswith(b"\x7fELF")


def check_bench(folder: Path) -> None:
    report = output_of(COMMAND, "bench", folder=folder)
    print(report, flush=True)
    assert "Nearest(12)" in report
    assert "Radius(5)" in report


def write_cifs(cifs: Path, metals: Iterable[tuple[str, float]]) -> None:
    """Write a face-centred cubic crystal for each element and lattice constant, which is also its label."""
    cifs.mkdir()
    rows = []
    for symbol, a in metals:
        name = f"{symbol}-{a:.2f}.cif"
        ase.build.bulk(symbol, "fcc", a=a, cubic=True).write(cifs / name)
        rows.append(f"{name},{a}\n")
    (cifs / "id_prop.csv").write_text("".join(rows))


def check_readme(folder: Path) -> None:
    examples = re.findall(r"^```python\n(.*?)^```", README.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    assert "lazygraph" in examples[0]
    (folder / "example.py").write_text(examples[0], "utf-8")
    output_of(sys.executable, "example.py", folder=folder)


def check_graph(cifs: Path) -> None:
    build = lazygraph.GraphBuilder(lazygraph.Nearest(12), lazygraph.LineGraph())
    graph = build(lazygraph.load(cifs, extensive=[]))
    nearest = torch.tensor(list(LATTICE_CONSTANTS.values())) / math.sqrt(2)
    torch.testing.assert_close(graph.distances.cpu(), nearest.repeat_interleave(12))


def check_training(folder: Path) -> None:
    """Train on lattice constants, and predict others. Only the geometry can tell them, not the elements."""
    seen, unseen = [3.4 + 0.05 * step for step in range(15)], [3.47, 3.63, 3.87, 4.03]
    write_cifs(folder / "seen", product(LATTICE_CONSTANTS, seen))
    write_cifs(folder / "unseen", product(LATTICE_CONSTANTS, unseen))
    (folder / "unseen/id_prop.csv").unlink()
    flags = "--root_dir", "seen", "--output_dir", "run", "--primitive", "--epochs", "15"
    output_of(COMMAND, "train", *flags, folder=folder)
    rows = list(csv.DictReader(output_of(COMMAND, "predict", "run", "unseen", folder=folder).splitlines()))
    assert len(rows) == len(LATTICE_CONSTANTS) * len(unseen), rows

    errors = []
    for row in rows:
        a = float(row["id"].removesuffix(".cif").partition("-")[2])
        errors.append(abs(float(row["prediction"]) - a))
    error = statistics.mean(errors)
    baseline = statistics.mean(abs(a - statistics.median(unseen)) for a in unseen)
    print(f"Predictions are off by {error:.3f} Å, and the best constant by {baseline:.3f} Å.", flush=True)
    assert error < baseline / 4, "The trained model has not learnt the lattice constant."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also compile the kernels, which needs NVRTC")
    options = parser.parse_args()
    check_origin()
    with TemporaryDirectory() as name:
        folder = Path(name)
        check_info(folder)
        if options.compile:
            check_compile(folder)
        check_bench(folder)
        write_cifs(folder / "cifs", LATTICE_CONSTANTS.items())
        check_readme(folder)
        check_graph(folder / "cifs")
        check_training(folder)


if __name__ == "__main__":
    main()
