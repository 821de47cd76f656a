"""Each message that docs/questions.md quotes is the one that a user gets."""

import json
import re
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import lazygraph
from lazygraph import BudgetSampler, GraphBuilder, LineGraph, Loader, Nearest, Radius
from lazygraph.cli import app
from lazygraph.features import BesselBasis
from lazygraph.transforms import Rotate
from tests.docs.manual import anchor_of, parts_of
from tests.native import ROOT

bulk = pytest.importorskip("ase.build").bulk

QUOTED = {
    anchor_of(heading): " ".join(block.content.split())
    for block, heading, _ in parts_of(ROOT / "docs" / "questions.md", "fence")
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


def train(**model):
    pytest.importorskip("alignn")
    config = json.loads(Path("config.json").read_text())
    Path("config.json").write_text(json.dumps(config | {"model": model}))
    arguments = ["train", "--root_dir", "data", "--config_name", "config.json", "--output_dir", "run"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


@under("a-site-is-partly-occupied")
def load_an_alloy(_):
    core = pytest.importorskip("pymatgen.core")
    core.Structure(core.Lattice.cubic(2.9), [{"Fe": 0.7, "Ni": 0.3}], [[0, 0, 0]]).to("cifs/FeNi.cif")
    add_row("FeNi.cif,1.0")
    lazygraph.load("cifs")


@under("the-table-lists-a-file-that-is-missing")
def list_a_missing_file(_):
    add_row("Fe.cif,1.0")
    lazygraph.load("cifs")


@under("a-label-is-missing")
def leave_a_label_empty(_):
    bulk("Fe").write("cifs/Fe.cif")
    add_row("Fe.cif,")
    lazygraph.load("cifs")


@under("no-structure-files-are-found")
def load_files_without_a_known_extension(_):
    Path("relaxed").mkdir()
    bulk("Fe").write("relaxed/Fe.txt", format="vasp")
    lazygraph.load("relaxed")


@under("cells-were-not-reduced")
def load_a_conventional_cell(_):
    lazygraph.load({"atoms": bulk("Cu", cubic=True), "magnetization": 8.0})


@under("a-store-cannot-be-written")
def write_a_store_over_a_folder(_):
    lazygraph.load("cifs", store="data")


@under("a-store-is-damaged")
def open_a_truncated_store(_):
    positions = Path("cifs.store/positions.npy")
    positions.write_bytes(positions.read_bytes()[:500])
    lazygraph.load("cifs.store")


@under("an-atom-has-too-many-neighbors")
def give_lengths_in_nanometres(_):
    GraphBuilder(Radius(8.0))(bulk("Cu", a=0.361))


@under("the-cell-vectors-are-zero")
def make_a_molecule_periodic(_):
    water = pytest.importorskip("ase.build").molecule("H2O", pbc=True)
    GraphBuilder(Radius(5.0))(water)


@under("a-batch-is-too-large")
def exceed_max_bytes(_):
    GraphBuilder(Radius(8.0), LineGraph(), max_bytes=10_000_000, device="cpu")(lazygraph.load("cifs"))


@under("a-feature-has-trainable-parameters")
def train_a_feature(_):
    GraphBuilder(Radius(5.0), edge_features={"basis": BesselBasis(5.0, 8, learnable=True)})(bulk("Cu"))


@under("rotate-does-not-know-a-property")
def rotate_an_unknown_vector(_):
    copper = bulk("Cu")
    copper.info["field"] = torch.ones(3).numpy()
    GraphBuilder(Radius(5.0), transforms=[Rotate()])(copper)


@under("torch-sees-no-gpu")
def ask_for_a_missing_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    GraphBuilder(Radius(3.0), device="cuda")(bulk("Cu"))


@under("the-dataloader-cannot-collate-structures")
def forget_the_builder(_):
    next(iter(DataLoader(lazygraph.load("cifs"), batch_size=2)))


@under("graphs-from-workers-are-on-the-cpu")
def build_in_a_worker(_):
    run = subprocess.run([sys.executable, "-c", WITH_A_WORKER], capture_output=True, text=True, check=True)
    return "\n".join(re.findall(r"UserWarning: .*lazygraph.*", run.stderr))


@under("one-structure-exceeds-the-budget")
def set_a_small_budget(_):
    structures = lazygraph.Structures.from_objects([bulk("Cu"), bulk("Cu").repeat(10)])
    BudgetSampler(structures, GraphBuilder(*RULES), max_triplets=100_000)


@under("a-checkpoint-does-not-resume")
def resume_with_another_seed(_):
    structures, build = lazygraph.load("cifs"), GraphBuilder(*RULES)
    first, second = (
        Loader(structures, build, batch_sampler=BudgetSampler(structures, build, max_atoms=4, seed=seed))
        for seed in (0, 1)
    )
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    next(iter(second))


@under("dgl-is-missing")
def convert_without_dgl(monkeypatch):
    monkeypatch.setitem(sys.modules, "dgl", None)
    GraphBuilder(Radius(3.0))(bulk("Cu")).to_dgl()


@under("the-targets-are-nan")
def name_no_target(_):
    pytest.importorskip("alignn")
    collate = pytest.importorskip("lazygraph.alignn").Collate(backend="torch", device="cpu")
    collate(lazygraph.load("cifs", targets="gaps.csv"))


@under("the-atom-features-do-not-fit-the-model")
def leave_out_the_width(_):
    return train(name="alignn_atomwise_pure", calculate_gradient=False)


def message_of(mistake, monkeypatch):
    """Return the error or the warning as Python prints it, or what a command printed."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", category=UserWarning, module=r"lazygraph|tests")
        try:
            return mistake(monkeypatch)
        except (lazygraph.LazygraphError, TypeError, ValueError, UserWarning) as error:
            return f"{type(error).__name__}: {error}"


def test_every_message_is_provoked():
    assert list(QUOTED) == list(MISTAKES)


@pytest.mark.parametrize("anchor", MISTAKES)
def test_message_is_the_real_one(anchor, workspace, monkeypatch):
    message = " ".join(message_of(MISTAKES[anchor], monkeypatch).split())
    message = message.replace(str(Path.cwd()), "/path/to").replace(torch.__version__, "2.13.0+cpu")
    assert message == QUOTED[anchor]


def test_nearest_gives_iron_the_edges_that_the_answer_says():
    rules = Nearest(12), Nearest(12, ties="cut", symmetric=False)
    assert [GraphBuilder(rule)(bulk("Fe")).num_edges.item() for rule in rules] == [14, 12]
