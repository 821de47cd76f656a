"""What the tests of the store share."""

import multiprocessing
from pathlib import Path

import numpy as np

from lazygraph import Structures
from lazygraph.report import Reduction, Remark, Report

VERSION_1 = Path(__file__).parents[2] / "fixtures/store_v1"
FORK = multiprocessing.get_context("fork")


def sample():
    """What the fixture of version 1 holds. Neither may ever change."""
    return Structures(
        numbers=[11, 17, 8, 1, 1],
        positions=[[0, 0, 0], [2.82, 0, 0], [0, 0, 0.1], [0, 0.76, -0.48], [0, -0.76, -0.48]],
        cell=[2.82 * (1 - np.eye(3)), np.zeros((3, 3))],
        pbc=[[True] * 3, [False] * 3],
        ptr=[0, 2, 5],
        ids=["007", "H₂O"],
        properties={"energy": [-6.5, np.nan], "../class": [1, 2], "dos": np.float32([[1, 2], [3, 4]])},
        atom_properties={"forces": np.arange(15.0).reshape(5, 3), "fixed": [True, False, False, True, False]},
        report=Report(
            reduced=[Reduction("007", 8, 2)],
            skipped=[Remark("b.cif", "it is empty")],
            unlisted=["c.cif"],
            ignored=["notes.txt"],
            ordered=["007"],
            warnings=[Remark("H₂O", "a doubt")],
            incomplete={"energy": 1},
        ),
    )


def in_child(function):
    child = FORK.Process(target=function)
    child.start()
    child.join(60)
    return child.exitcode
