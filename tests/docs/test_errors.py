"""Each message that docs/errors.md quotes is the one that a user gets."""

import re
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

import lazygraph
from lazygraph import BudgetSampler, GraphBuilder, LineGraph, Loader, Nearest, Radius
from tests.docs.manual import anchor_of, parts_of
from tests.native import ROOT

bulk = pytest.importorskip("ase.build").bulk

QUOTED = {
    anchor_of(heading): " ".join(block.content.split())
    for block, heading, _ in parts_of(ROOT / "docs" / "errors.md", "fence")
    if block.info == "text"
}
# The anchor of a section -> what a user does to get its message.
MISTAKES = {}
RULES = Nearest(12), LineGraph()
# The warning comes once in a family of processes, so it needs a new one.
WITH_A_WORKER = """
import lazygraph, torch
build = lazygraph.GraphBuilder(lazygraph.Radius(3.0), device="cuda")
list(torch.utils.data.DataLoader(lazygraph.load("cifs.store"), 64, num_workers=1, collate_fn=build))
"""


def under(anchor):
    return lambda mistake: MISTAKES.setdefault(anchor, mistake)


def add_row(row):
    with Path("cifs/id_prop.csv").open("a") as table:
        table.write(f"{row}\n")


@under("a-site-is-partly-occupied")
def load_an_alloy():
    core = pytest.importorskip("pymatgen.core")
    core.Structure(core.Lattice.cubic(2.9), [{"Fe": 0.7, "Ni": 0.3}], [[0, 0, 0]]).to("cifs/FeNi.cif")
    add_row("FeNi.cif,1.0")
    lazygraph.load("cifs")


@under("the-table-lists-a-file-that-is-missing")
def list_a_missing_file():
    add_row("Fe.cif,1.0")
    lazygraph.load("cifs")


@under("cells-were-not-reduced")
def load_a_conventional_cell():
    lazygraph.load({"atoms": bulk("Cu", cubic=True), "magnetization": 8.0})


@under("an-atom-has-too-many-neighbors")
def give_lengths_in_nanometres():
    GraphBuilder(Radius(8.0))(bulk("Cu", a=0.361))


@under("a-batch-is-too-large")
def exceed_max_bytes():
    GraphBuilder(Radius(8.0), LineGraph(), max_bytes=10_000_000, device="cpu")(lazygraph.load("cifs"))


@under("the-dataloader-cannot-collate-structures")
def forget_the_builder():
    next(iter(DataLoader(lazygraph.load("cifs"), batch_size=2)))


@under("graphs-from-workers-are-on-the-cpu")
def build_in_a_worker():
    run = subprocess.run([sys.executable, "-c", WITH_A_WORKER], capture_output=True, text=True, check=True)
    return "\n".join(re.findall(r"UserWarning: .*lazygraph.*", run.stderr))


@under("a-checkpoint-does-not-resume")
def resume_with_another_seed():
    structures, build = lazygraph.load("cifs"), GraphBuilder(*RULES)
    first, second = (
        Loader(structures, build, batch_sampler=BudgetSampler(structures, build, max_atoms=4, seed=seed))
        for seed in (0, 1)
    )
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    next(iter(second))


@under("the-targets-are-nan")
def name_no_target():
    pytest.importorskip("alignn")
    collate = pytest.importorskip("lazygraph.alignn").Collate(backend="torch", device="cpu")
    collate(lazygraph.load("cifs", targets="gaps.csv"))


def message_of(mistake):
    """Return the error or the warning as Python prints it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=r"lazygraph|tests")
        try:
            return mistake()
        except (lazygraph.LazygraphError, TypeError, ValueError, UserWarning) as error:
            return f"{type(error).__name__}: {error}"


def test_every_message_is_provoked():
    assert list(QUOTED) == list(MISTAKES)


@pytest.mark.parametrize("anchor", MISTAKES)
def test_message_is_the_real_one(anchor, workspace):
    message = " ".join(message_of(MISTAKES[anchor]).split())
    assert message == QUOTED[anchor]


def test_nearest_gives_iron_the_edges_that_the_manual_says():
    rules = Nearest(12), Nearest(12, ties="cut", symmetric=False)
    assert [GraphBuilder(rule)(bulk("Fe")).num_edges.item() for rule in rules] == [14, 12]
