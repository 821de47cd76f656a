"""What the tests of `Collate` share."""

import numpy as np
import pytest

from lazygraph.alignn import Collate
from tests.alignn import reference
from tests.alignn.reference import prototype_records

MARKS = [reference.QUIET, pytest.mark.usefixtures("needs_alignn")]
STRATEGIES = [
    {"neighbor_strategy": "k-nearest"},
    {"neighbor_strategy": "k-nearest", "use_canonize": False},
    {"neighbor_strategy": "radius_graph", "cutoff": 2.0, "cutoff_extra": 0.7},
    {"neighbor_strategy": "radius_graph_jarvis", "cutoff": 3.0},
    {"neighbor_strategy": "fast_graph", "cutoff": 3.0, "max_neighbors": None},
    {"neighbor_strategy": "pure_torch", "cutoff": 4.0, "three_body_cutoff": 3.0},
]


def collate(**options):
    return Collate(**{"backend": "torch", "device": "cpu", "tie_tolerance": 0} | options)


def labelled_records():
    rng = np.random.default_rng(0)
    return [
        record
        | {
            "target": rng.normal(size=3).tolist(),
            "charges": rng.integers(-2, 3, len(record["atoms"]["elements"])).tolist(),
            "forces": rng.normal(size=(len(record["atoms"]["elements"]), 3)).tolist(),
            "stress": rng.normal(size=(3, 3)).tolist(),
            "dos": rng.normal(size=5).tolist(),
            "extra_features": rng.normal(size=2).tolist(),
            "formula": "ignored",
        }
        for record in prototype_records(8)
    ]
