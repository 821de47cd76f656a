"""Rate and peak memory of packing the public sets' layouts: python -m bench.public_sets

The files are invented: rattled cells of 8 to 54 atoms, which average MPtrj's 31. Each is packed in a fresh
process. Memory is the peak above that of a process that has already packed a small file of the same layout.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch

import lazygraph
from bench.footprint import MB, in_fresh_process, resident_megabytes
from bench.markdown_table import print_table
from lazygraph.benchmark.machine import describe_machine, forget_peak

SPACING = 2.4
GRID = SPACING * np.array(list(product(range(4), repeat=3)))
FRAMES_A_MATERIAL = 10
DISTINCT_MATERIALS = 47
ROWS_A_GROUP = 10_000


def invent(count: int) -> Iterator[dict[str, Any]]:
    """Yield rows with MatPES's columns."""
    random = np.random.default_rng(0)
    for index in range(count):
        size = 8 + index // FRAMES_A_MATERIAL % DISTINCT_MATERIALS
        yield {
            "matpes_id": f"matpes-{index}",
            "functional": "PBE",
            "lattice": (4 * SPACING * np.eye(3)).ravel().tolist(),
            "pbc": [True] * 3,
            "species": random.choice(["Fe", "Ti", "Ba"], size).tolist(),
            "positions": (GRID[:size] + random.normal(0, 0.05, (size, 3))).tolist(),
            "forces": random.normal(size=(size, 3)).round(8).tolist(),
            "magmoms": random.random(size).round(3).tolist(),
            "energy": -5.0 * size + random.random(),
            "stress": random.normal(size=6).tolist(),
        }


def mptrj_record(row: dict[str, Any]) -> dict[str, Any]:
    from pymatgen.core import Structure

    structure = Structure(row["lattice"], row["species"], row["positions"], coords_are_cartesian=True)
    return {
        "structure": structure.as_dict(),
        "uncorrected_total_energy": row["energy"],
        "corrected_total_energy": row["energy"] - 1,
        "energy_per_atom": (row["energy"] - 1) / len(structure),
        "force": row["forces"],
        "stress": np.diag(row["stress"][:3]).tolist(),
        "magmom": row["magmoms"],
    }


def write_mptrj(path: Path, count: int) -> None:
    """Records repeat under new ids, or writing them would take longer than packing."""
    rows = invent(min(count, FRAMES_A_MATERIAL * DISTINCT_MATERIALS))
    records = [json.dumps(mptrj_record(row)) for row in rows]
    with path.open("w") as file:
        for start in range(0, count, FRAMES_A_MATERIAL):
            steps = range(start, min(count, start + FRAMES_A_MATERIAL))
            frames = ", ".join(f'"mp-{start}-0-{step}": {records[step % len(records)]}' for step in steps)
            file.write(f'{", " if start else "{"}"mp-{start}": {{{frames}}}')
        file.write("}")


def write_parquet(path: Path, count: int) -> None:
    import pyarrow
    import pyarrow.parquet

    rows = invent(count)
    schema = pyarrow.Table.from_pylist(list(invent(1))).schema
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(rows, ROWS_A_GROUP)):
            writer.write_table(pyarrow.Table.from_pylist(group, schema))


def pack(small: Path, path: Path) -> tuple[int, float, float]:
    """Return the number of structures, the seconds, and the peak in MB above the imports."""
    lazygraph.load(small, store=path.with_suffix(".first"))
    forget_peak()
    imports, start = resident_megabytes("VmRSS"), time.perf_counter()
    count = len(lazygraph.load(path, store=path.with_suffix(".store")))
    return count, time.perf_counter() - start, resident_megabytes("VmHWM") - imports


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--structures", type=int, default=4000, help="the smaller of the two sizes")
    smaller = parser.parse_args().structures
    rows = []
    layouts = (("MPtrj's JSON", "json", write_mptrj), ("MatPES's Parquet", "parquet", write_parquet))
    for (layout, extension, write), size in product(layouts, (smaller, 10 * smaller)):
        with tempfile.TemporaryDirectory() as folder:
            small, path = (Path(folder, f"{name}.{extension}") for name in ("small", "set"))
            write(small, FRAMES_A_MATERIAL)
            write(path, size)
            count, seconds, peak = in_fresh_process(pack, small, path)
            megabytes = path.stat().st_size / MB
        rows.append(
            {
                "Layout": layout,
                "Structures": f"{count:,}",
                "File, MB": f"{megabytes:,.0f}",
                "Structures a second": f"{count / seconds:,.0f}",
                "MB a second": f"{megabytes / seconds:.1f}",
                "Peak above the imports, MB": f"{peak:.0f}",
            }
        )
    print_table(f"Packing in one process. {describe_machine(torch.device('cpu'), 1)}", rows)


if __name__ == "__main__":
    main()
