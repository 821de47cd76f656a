"""Measures how each reader grows with its input, and how soon it refuses one that is past a limit.

Each file is loaded in a fresh process that may allocate 2 GB. Times are CPU seconds. Memory is the peak above
that of the process after it has loaded a small file of the same kind.
"""

import argparse
import gzip
import json
import multiprocessing
import resource
import tempfile
import time
import warnings
import zipfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openpyxl
import pandas
import torch

import lazygraph
from bench.common import print_table, resident_megabytes
from lazygraph.benchmark.machine import describe_machine
from lazygraph.benchmark.measure import reset_peak_memory

MEMORY_CAP = 2 * 10**9
LIBRARIES = ("ase.io", "bs4", "gemmi", "openpyxl", "pandas", "pyarrow.compute", "pyarrow.parquet")
ATOMS = {
    "lattice_mat": np.diag([3, 3, 3]).tolist(),
    "coords": [[0, 0, 0]],
    "elements": ["Cu"],
    "cartesian": True,
}
POSCAR = "Cu\n1\n3 0 0\n0 3 0\n0 0 3\nCu\n1\nDirect\n0 0 0\n"

Write = Callable[[Path, int], object]


class Case(NamedTuple):
    title: str
    name: str  # A file named labels.* is a table, for one structure with the id s0.
    write: Write
    size: int  # In what `write` counts.


class Measurement(NamedTuple):
    seconds: float
    megabytes: float
    refusal: str | None


def text(make: Callable[[int], str]) -> Write:
    return lambda path, count: path.write_text(make(count))


def gzipped(start: str, filling: str) -> Write:
    """Return a writer of `start` and then `count` MiB of `filling`, as one gzip member repeated."""

    def write(path: Path, count: int) -> None:
        member = gzip.compress(filling.encode() * (2**20 // len(filling) + 1))
        path.write_bytes(gzip.compress(start.encode()) + member * count)

    return write


def grid(count: int) -> tuple[float, list[str]]:
    """Return the side of a cube, and the fractional positions of `count` rattled atoms in it."""
    side = int(np.ceil(count ** (1 / 3)))
    points = np.array(list(product(range(side), repeat=3)))[:count]
    points = (points + np.random.default_rng(0).uniform(0.1, 0.2, points.shape)) / side
    return 2.5 * side, [f"{x:.6f} {y:.6f} {z:.6f}" for x, y, z in points]


def cif(count: int) -> str:
    side, points = grid(count)
    cell = [f"_cell_length_{axis} {side}" for axis in "abc"]
    cell += [f"_cell_angle_{angle} 90" for angle in ("alpha", "beta", "gamma")]
    columns = [f"_atom_site_{name}" for name in ("type_symbol", "fract_x", "fract_y", "fract_z")]
    return "\n".join(["data_x", *cell, "loop_", *columns, *(f"Cu {point}" for point in points), ""])


def poscar(count: int) -> str:
    side, points = grid(count)
    return f"Cu\n{side}\n1 0 0\n0 1 0\n0 0 1\nCu\n{count}\nDirect\n" + "\n".join(points) + "\n"


def xyz(count: int) -> str:
    return "".join(f'1\nLattice="3 0 0 0 3 0 0 0 3" energy={index}.5\nCu 0 0 0\n' for index in range(count))


def pdb(count: int) -> str:
    atom = "HETATM    1 CU    CU A   1       0.000   0.000   0.000  1.00  0.00          CU"
    return "".join(f"MODEL     {index % 9999 + 1:4d}\n{atom}\nENDMDL\n" for index in range(count))


def sdf(count: int) -> str:
    atom = "    0.0000    0.0000    1.0000 Cu  0  0"
    return f"\n\n\n  1  0  0  0  0  0  0  0  0  0999 V2000\n{atom}\nM  END\n$$$$\n" * count


def records(count: int) -> list[dict[str, object]]:
    return [{"id": f"s{index}", "atoms": ATOMS, "gap": index / 2} for index in range(count)]


def labels(count: int) -> pandas.DataFrame:
    values = np.random.default_rng(0).random((count, 3))
    return pandas.DataFrame(values, pandas.Index([f"s{row}" for row in range(count)], name="id"), list("abc"))


def workbook(path: Path, count: int, stray: str | None = None) -> None:
    book = openpyxl.Workbook()
    book.active.append(["id", "gap"])
    for row in range(count):
        book.active.append([f"s{row}", row / 2])
    if stray:
        book.active[stray].number_format = "0.0"
    book.save(path)


def edited_workbook(path: Path, count: int, old: str, new: Callable[[int], str]) -> None:
    workbook(path, 2)
    with zipfile.ZipFile(path) as original:
        members = {name: original.read(name).decode() for name in original.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as edited:
        for name, content in members.items():
            edited.writestr(name, content.replace(old, new(count)) if old in content else content)


GROWING = [
    Case("XYZ frames", "a.xyz", text(xyz), 2000),
    Case("Atoms in a CIF", "a.cif", text(cif), 30_000),
    Case("Blocks in a CIF", "a.cif", text(lambda count: cif(1) * count), 300),
    Case("Atoms in a POSCAR", "a.vasp", text(poscar), 20_000),
    Case("PDB models", "a.pdb", text(pdb), 1000),
    Case("SDF molecules", "a.sdf", text(sdf), 2000),
    Case("JSON records", "a.json", text(lambda count: json.dumps(records(count))), 2000),
    Case("JSON lines", "a.jsonl", text(lambda count: "\n".join(map(json.dumps, records(count)))), 2000),
    Case(
        "JSON by columns", "a.json", lambda path, count: pandas.DataFrame(records(count)).to_json(path), 2000
    ),
    Case(
        "JSON under 50 keys", "a.json", text(lambda n: '{"a":' * 50 + json.dumps(records(n)) + "}" * 50), 2500
    ),
    Case("Parquet records", "a.parquet", lambda path, n: pandas.DataFrame(records(n)).to_parquet(path), 2000),
    Case("CSV of CIFs", "a.csv", lambda path, count: labels(count).assign(cif=cif(1)).to_csv(path), 300),
    Case("CSV of labels", "labels.csv", lambda path, count: labels(count).to_csv(path), 10_000),
    Case(
        "CSV with 16,000 commas in a row",
        "labels.csv",
        text(lambda count: labels(count).to_csv().replace("\n", "," * 16_000 + "\n", 1)),
        10_000,
    ),
    Case("Workbook with a cell in column XFD", "labels.xlsx", partial(workbook, stray="XFD2"), 3000),
    Case("Parquet of labels", "labels.parquet", lambda path, count: labels(count).to_parquet(path), 20_000),
]
TOO_LARGE = [
    Case("XYZ, one line of 300 MiB", "a.xyz.gz", gzipped("1\n", "x"), 300),
    Case("CIF of 300 MiB", "a.cif.gz", gzipped("data_x\n#", "x"), 300),
    Case("POSCAR of 300 MiB", "a.vasp.gz", gzipped(POSCAR, "0 0 0\n"), 300),
    Case("PDB, one model of 300 MiB", "a.pdb.gz", gzipped("", f"REMARK{' ' * 70}\n"), 300),
    Case("SDF, one molecule of 300 MiB", "a.sdf.gz", gzipped("\n\n\n", f"{' ' * 70}\n"), 300),
    Case("JSON, one text of 300 MiB", "a.json.gz", gzipped('[{"a": "', "x"), 300),
    Case("JSON, 33,000,000 lists", "a.json.gz", gzipped('[{"a": [', "[],"), 100),
    Case("JSON lines, one of 300 MiB", "a.jsonl.gz", gzipped('{"a": "', "x"), 300),
    Case("JSON, 100,000 deep", "a.json", text(lambda count: "[" * count), 100_000),
    Case(
        "JSON, another key in each of 10,000 records",
        "a.json",
        text(lambda count: json.dumps([{"atoms": ATOMS, f"gap{index}": 1} for index in range(count)])),
        10_000,
    ),
    Case("CSV of 300 MiB", "labels.csv.gz", gzipped("s0,", "x"), 300),
    Case("CSV of 100 MiB of commas", "labels.csv.gz", gzipped("", ","), 100),
    Case("CSV of 50,000,000 cells", "labels.csv.gz", gzipped("s0", ",1"), 100),
    Case("CSV of 20,000,000 rows", "labels.csv.gz", gzipped("", "s0,1\n"), 100),
    Case(
        "Workbook with 300 MB of text",
        "labels.xlsx",
        partial(edited_workbook, old="s1", new=lambda count: "x" * count),
        300_000_000,
    ),
    Case(
        "Workbook whose last row is 10⁹",
        "labels.xlsx",
        partial(edited_workbook, old='<row r="3"', new=lambda count: f'<row r="{count}"'),
        10**9,
    ),
    Case(
        "Parquet of 20,000,000 rows",
        "labels.parquet",
        lambda path, count: pandas.DataFrame({"id": np.zeros(count, np.int8)}).to_parquet(path),
        20_000_000,
    ),
    Case(
        "Parquet with a text of 1 MB in 3,000 rows",
        "labels.parquet",
        lambda path, count: (
            labels(count).assign(note=pandas.Categorical(["x" * 10**6] * count)).to_parquet(path)
        ),
        3000,
    ),
]


def load(path: Path) -> str | None:
    """Load a file, and return the reason if it is refused."""
    try:
        if path.name.startswith("labels."):
            lazygraph.load(records(1), targets=path, errors="skip", primitive=False)
        else:
            lazygraph.load(path, primitive=False)
    except lazygraph.StructureError as error:
        return str(error)
    return None


def load_under_cap(path: Path, warm_up: Path | None) -> Measurement:
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    if warm_up is not None:
        load(warm_up)
    reset_peak_memory()
    before, start = resident_megabytes("VmRSS"), time.process_time()
    refusal = load(path)
    return Measurement(time.process_time() - start, resident_megabytes("VmHWM") - before, refusal)


def measure(case: Case, count: int, is_refused: bool) -> Measurement:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["lazygraph.io.load", "lazygraph.benchmark", *LIBRARIES])
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        path, warm_up = Path(folder, case.name), None
        case.write(path, count)
        if not is_refused:
            warm_up = Path(other, case.name)
            case.write(warm_up, 2)
        with ProcessPoolExecutor(1, context) as process:
            result = process.submit(load_under_cap, path, warm_up).result()
    if is_refused != (result.refusal is not None):
        raise SystemExit(f"{case.title}: {result.refusal or 'it was not refused.'}")
    return result


def growth_row(case: Case) -> dict[str, str]:
    small = measure(case, case.size, is_refused=False)
    large = measure(case, 10 * case.size, is_refused=False)
    return {
        "Input": case.title,
        "Count": f"{case.size:,}",
        "Seconds": f"{small.seconds:.2f}",
        "MB": f"{small.megabytes:.1f}",
        "Time for ten times as many": f"{large.seconds / small.seconds:.1f}×",
        # Resident memory does not show less than a megabyte.
        "Memory for ten times as many": f"{large.megabytes / max(small.megabytes, 1):.1f}×",
    }


def refusal_row(case: Case) -> dict[str, str]:
    seconds, megabytes, _ = measure(case, case.size, is_refused=True)
    return {"Input": case.title, "Seconds": f"{seconds:.2f}", "MB": f"{megabytes:.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose title has this text")
    only = parser.parse_args().only
    machine = describe_machine(torch.device("cpu"), 1)
    for title, cases, make_row in (("Growth", GROWING, growth_row), ("Refusals", TOO_LARGE, refusal_row)):
        rows = [make_row(case) for case in cases if only in case.title]
        if rows:
            print_table(f"{title}. {machine}", rows)


if __name__ == "__main__":
    main()
