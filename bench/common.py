"""What the scripts share: the real data sets, times, memory in megabytes, and tables in Markdown."""

import os
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Literal

from lazygraph import Structures, load
from lazygraph.benchmark.measure import Work, resident_bytes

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


def best_seconds(
    works: Collection[Work], rounds: int, clock: Callable[[], float] = time.process_time
) -> list[float]:
    """Return the shortest time of each work. They take turns, so that a busy machine slows them alike."""
    best = [float("inf")] * len(works)
    for _ in range(rounds):
        for place, work in enumerate(works):
            start = clock()
            work()
            best[place] = min(best[place], clock() - start)
    return best
