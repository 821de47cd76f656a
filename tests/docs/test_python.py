"""Every Python example runs. A block that starts with an import is a new program, and any other goes on."""

from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import create_autospec

import pytest
import torch

import lazygraph
from tests.docs.conftest import ALIGNN_MODEL
from tests.docs.manual import PAGES, anchor_of, parts_of, typed_lines

OPTIONAL = ("alignn", "chgnet", "dask", "dgl", "distributed", "jarvis", "matgl", "torch_geometric")
IMPORTS = ("import ", "from ")
# Where an example leaves names to the reader, the fixture that gives them.
GIVEN = {
    "alignn.md#before-and-after": "alignn_model",
    "loading.md#in-parallel": "dask_cluster",
    "memory.md#choosing-a-budget": "step_on_a_mock_gpu",
    "training.md#training": "mean_distance_model",
}


class Example(NamedTuple):
    place: str
    blocks: list


def examples_of(page):
    examples = []
    for block, heading, _ in parts_of(page, "fence"):
        typed = "\n".join(line for line in typed_lines(block) if line.startswith(IMPORTS))
        code = block.content if block.info in ("python", "py") else typed
        if code.startswith(IMPORTS) or (code and not examples):
            examples.append(Example(f"{page.name}#{anchor_of(heading)}", []))
        if code:  # The empty lines make a traceback show the page's own.
            examples[-1].blocks.append(compile("\n" * (block.map[0] + 1) + code, page, "exec"))
    return examples


EXAMPLES = [example for page in PAGES for example in examples_of(page)]


@contextmanager
def skipping_without_extras():
    try:
        yield
    except ModuleNotFoundError as error:
        if str(error.name).partition(".")[0] not in OPTIONAL:
            raise
        pytest.skip(f"needs {error.name}")


@pytest.fixture
def run(request, workspace):
    def run(example):
        torch.manual_seed(0)
        names = dict(request.getfixturevalue(GIVEN[example.place])) if example.place in GIVEN else {}
        with skipping_without_extras():
            for block in example.blocks:
                exec(block, names)
        return SimpleNamespace(**names)

    return run


def example_with(name, page):
    """Return the first example of a page that uses a name."""
    on_page = (example for example in EXAMPLES if example.place.startswith(f"{page}#"))
    return next(example for example in on_page if any(name in block.co_names for block in example.blocks))


@pytest.fixture
def alignn_model():
    pytest.importorskip("dgl")
    models = pytest.importorskip("alignn.models.alignn_atomwise")
    model = models.ALIGNNAtomWise(models.ALIGNNAtomWiseConfig(**ALIGNN_MODEL))
    return {"model": model, "criterion": torch.nn.L1Loss()}


@pytest.fixture
def mean_distance_model():
    def model(graph):
        return torch.stack([part.mean() for part in graph.distances.split(graph.num_edges.tolist())])

    return {"model": model, "criterion": torch.nn.L1Loss(), "epochs": 2}


@pytest.fixture
def dask_cluster():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "processes": False, "host": "127.0.0.1", "protocol": "tcp://"}
    with distributed.LocalCluster(**options, dashboard_address=None) as cluster:
        yield {"address": cluster.scheduler_address}


@pytest.fixture
def step_on_a_mock_gpu(monkeypatch):
    """A step that takes 10 kB a triplet, on a GPU of 16 GB."""
    readings = {
        "reset_peak_memory_stats": None,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "get_device_properties": SimpleNamespace(total_memory=16e9),
    }
    for name, value in readings.items():
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), return_value=value))

    def train_step(graph):
        torch.cuda.max_memory_allocated.return_value = 10_000 * len(graph.cosines)

    build = lazygraph.GraphBuilder(lazygraph.Nearest(12), lazygraph.LineGraph())
    return {"structures": lazygraph.load("cifs.store"), "build": build, "train_step": train_step}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.place)
def test_example_runs(example, run):
    run(example)


def test_readme_reduces_a_cell_and_finds_its_label(run):
    pytest.importorskip("ase.build").bulk("Cu", cubic=True).write("cifs/copper.cif")
    Path("cifs/id_prop.csv").write_text("copper,1.5\n")
    with pytest.warns(UserWarning, match="extensive"):
        graph = run(example_with("graph", "README.md")).graph
    assert (graph.num_triplets.tolist(), graph.properties["target"].tolist()) == ([132], [1.5])


def test_guide_trains_a_model_that_beats_the_mean(run):
    guide = run(example_with("predictions", "guide.md"))
    held_out = guide.structures[guide.held_out.indices]
    labels = held_out.properties["target"]
    errors = torch.tensor([guide.predictions[name] for name in held_out.ids]) - labels
    assert errors.abs().mean() < (labels - guide.mean).abs().mean() / 2


def test_budget_is_that_of_the_table(run):
    assert round(run(example_with("max_triplets", "memory.md")).max_triplets, -5) == 1_100_000
