"""Where the real data sets are: under $LAZYGRAPH_SHARED, by default in shared/ beside the checkout."""

import os
from pathlib import Path

from lazygraph import Structures, load

DATA = Path(os.environ.get("LAZYGRAPH_SHARED", Path(__file__).resolve().parents[2] / "shared")) / "data"


def read_data(name: str) -> Structures:
    """Return "crystals", "mofs", "slabs", "molecules" or "forces", with their cells as they are written."""
    return load(DATA / f"{name}.extxyz.gz", primitive=False)
