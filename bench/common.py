"""What the scripts share: the real data sets, memory in megabytes, and tables in Markdown."""

import os
from pathlib import Path
from typing import Literal

from lazygraph import Structures, load
from lazygraph.benchmark.measure import resident_bytes

DATA = Path(os.environ.get("LAZYGRAPH_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "data"
MB = 1e6


def read_data(name: str) -> Structures:
    """Return "crystals", "mofs", "slabs", "molecules" or "forces", with their cells as they are written."""
    return load(DATA / f"{name}.extxyz.gz", primitive=False)


def resident_megabytes(field: Literal["VmRSS", "VmHWM"]) -> float:
    return resident_bytes(field) / MB


def print_table(title: str, rows: list[dict[str, str]]) -> None:
    """Print a Markdown table, whose columns are the keys of the rows."""
    header = list(rows[0])
    print(f"{title}\n")
    for cells in (header, ["---"] * len(header), *(row.values() for row in rows)):
        print(f"| {' | '.join(cells)} |")
    print(flush=True)
