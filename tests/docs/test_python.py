"""Every Python example runs. A block that starts with an import is a new program, and any other goes on."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import create_autospec

import pytest
import torch

import lazygraph
from tests.adapters.packages import RECIPES
from tests.alignn.commands import FORCE_FIELD, untrained_folder
from tests.docs.conftest import ALIGNN_MODEL
from tests.docs.manual import PAGES, anchor_of, parts_of, typed_lines

OPTIONAL = ("alignn", "chgnet", "dask", "dgl", "distributed", "jarvis", "matgl", "torch_geometric")
IMPORTS = ("import ", "from ")
# Where an example leaves names to the reader, the fixture that gives them.
GIVEN = {
    "alignn.md#moving-from-alignn": "alignn_model",
    "batches.md#batches-and-memory": "mean_distance_model",
    "batches.md#choosing-a-budget": "step_on_a_mock_gpu",
    "loading.md#loading-in-parallel": "dask_cluster",
    "predict.md#force-fields": "trained_folders",
    "predict.md#predictor": "trained_folders",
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
        if example.place.startswith("fixed-shapes.md") and not hasattr(torch.library, "custom_op"):
            pytest.skip("compiles `padded`, which needs torch 2.4")
        if example.place == "potentials.md#compiling" and not hasattr(torch.export, "AdditionalInputs"):
            pytest.skip("exports a model, which needs torch 2.8")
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
def trained_folders():
    pytest.importorskip("alignn")
    Path(untrained_folder()).rename("run")
    Path(untrained_folder(FORCE_FIELD)).rename("force_field")
    return {}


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


@dataclass
class MockGpu:
    """Counts bytes as torch does. The optimizer's state appears in the first step, and stays."""

    total: float = 16e9
    per_triplet: float = 10e3
    optimizer_state: float = 0
    allocated: float = 0
    peak: float = 15e9  # Left by earlier work.

    def reset_peak(self):
        self.peak = self.allocated

    def train_step(self, graph):
        self.peak = max(self.peak, self.allocated + self.per_triplet * len(graph.cosines))
        self.allocated, self.optimizer_state = self.allocated + self.optimizer_state, 0
        self.peak = max(self.peak, self.allocated)


@pytest.fixture
def gpu(monkeypatch):
    gpu = MockGpu()
    calls = {
        "reset_peak_memory_stats": gpu.reset_peak,
        "memory_allocated": lambda: gpu.allocated,
        "max_memory_allocated": lambda: gpu.peak,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=gpu.total),
    }
    for name, call in calls.items():
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name), side_effect=call))
    return gpu


@pytest.fixture
def step_on_a_mock_gpu(gpu):
    build = lazygraph.GraphBuilder(lazygraph.Nearest(12), lazygraph.LineGraph(), device="cpu")
    return {"structures": lazygraph.load("cifs.store"), "build": build, "train_step": gpu.train_step}


@pytest.mark.parametrize(
    "example",
    [example for example in EXAMPLES if example.place not in RECIPES],
    ids=lambda example: example.place,
)
def test_example_runs(example, run):
    run(example)


def test_readme_reduces_a_cell_and_finds_its_label(run):
    pytest.importorskip("ase.build").bulk("Cu", cubic=True).write("cifs/copper.cif")
    Path("cifs/id_prop.csv").write_text("copper,1.5\n")
    graph = run(example_with("graph", "README.md")).graph
    assert (graph.num_triplets.tolist(), graph.properties["target"].tolist()) == ([132], [1.5])


def test_guide_trains_a_model_that_beats_the_mean(run):
    guide = run(example_with("predictions", "guide.md"))
    held_out = guide.structures[guide.held_out.indices]
    labels = held_out.properties["target"]
    errors = torch.tensor([guide.predictions[name] for name in held_out.ids]) - labels
    assert errors.abs().mean() < (labels - guide.mean).abs().mean() / 2


def test_guides_model_compiles_once_for_all_batches(run):
    """As potentials.md says, under `torch.compile`. The back end generates no code, which would take long."""
    if torch.__version__ < "2.13":
        pytest.skip("the manual says this only of torch 2.13")
    guide, traced = run(example_with("predictions", "guide.md")), []

    def backend(module, inputs):
        traced.append(module)
        return module

    compiled = torch.compile(guide.model, dynamic=True, fullgraph=True, backend=backend)
    for size in (5, 7, 11):
        graph = guide.build(guide.structures[:size])
        torch.testing.assert_close(compiled(graph), guide.model(graph))
    assert len(traced) == 1


def test_budget_leaves_room_for_the_weights_and_the_optimizer(gpu, run):
    gpu.allocated, gpu.optimizer_state = 2e9, 4e9
    found = run(example_with("per_triplet", "batches.md")).max_triplets
    assert found * gpu.per_triplet == pytest.approx(0.7 * (16e9 - 2e9 - 4e9))
