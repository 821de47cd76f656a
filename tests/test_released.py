"""What programs import from a release, and what they pickled with it, keeps working."""

import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

import lazygraph
from tests.engine.checks import assert_identical

PICKLES = Path(__file__).parent / "fixtures/pickles_f979418"
# The modules whose `__all__` had names that `lazygraph` exports too.
PATHS = {
    "builder": ["GraphBuilder"],
    "errors": ["GraphTooLargeError", "LazygraphError", "StoreError", "StructureError"],
    "graph": ["Graph"],
    "io.loading": ["load"],
    "rules": ["LineGraph", "Nearest", "Radius"],
    "structures": ["Structures"],
    "training": ["BudgetSampler", "Loader"],
    "training.loader": ["Loader"],
    "training.sampler": ["BudgetSampler"],
}
FEATURES = ("atom_features", "edge_features", "triplet_features")


def read(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("module", PATHS)
def test_import_paths(module):
    for name in PATHS[module]:
        assert getattr(import_module(f"lazygraph.{module}"), name) is getattr(lazygraph, name)


def test_pickled_structures_open_whole(tmp_path):
    structures, _, _ = read("core")
    structures.save(tmp_path / "store")
    for each in (structures, lazygraph.load(tmp_path / "store"), (structures + structures)[2:]):
        assert each.ids == ["salt", "cuivre é"]
        assert each.positions[1].tolist() == [1.7, 1.9, 2.1]
        assert each.properties["target"].tolist() == [1.5, -2.0]
        assert each.atom_properties["charges"].tolist() == [1, -1, 0]
        assert (each.tags, each.report.converted) == ({}, [])
    assert (structures.report.reduced, structures.report.skipped[0].id) == ([("salt", 8, 2)], "bad.cif")


def test_a_pickled_builder_builds_the_pickled_graph():
    structures, build, graph = read("core")
    assert_identical(build(structures), graph)
    for each in (build(structures), graph.with_geometry()):
        torch.testing.assert_close(*([getattr(one, kind) for kind in FEATURES] for one in (each, graph)))
    build.padded(structures, max_edges=99, max_triplets=999).check()
    assert (graph.check(), graph.tags) == (None, {})


@pytest.mark.parametrize("name", ["alignn", "chgnet", "matgl"])
def test_a_pickled_collate_function_keeps_its_options(name):
    pytest.importorskip(name)
    structures, (collate, counts, described) = read("core")[0], read(name)
    assert repr(collate) == described
    torch.testing.assert_close(collate.count(structures), counts)
    targets = collate(structures)[-1]
    assert (targets["e"] if name == "chgnet" else targets).tolist() == [1.5, -2.0]


def test_a_moved_class_loads_before_lazygraph_is_imported():
    script = "import pickle; print(pickle.loads(b'clazygraph._ids\\nIds\\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "Ids\n"
