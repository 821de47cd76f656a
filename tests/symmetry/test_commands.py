"""`lazygraph inspect` and `lazygraph bench` report the reduction."""

import json

import pytest
from typer.testing import CliRunner

from lazygraph import GraphBuilder, LineGraph, Nearest
from lazygraph.benchmark import measure, survey, workload
from lazygraph.cli import app
from lazygraph.structures import concatenate
from tests.samples import copper

# Cubic copper has 4 atoms, 48 edges and 528 triplets, in 1, 1 and 4 classes.
GAIN = {"structures": 3, "fewer_atoms": 4, "fewer_edges": 48, "fewer_triplets": 132}


@pytest.fixture
def store(tmp_path):
    concatenate([copper(ids=[name]) for name in "abc"]).save(tmp_path / "copper")
    return str(tmp_path / "copper")


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_inspect(store):
    assert json.loads(run("inspect", store, "--json"))["graphs"]["symmetry"] == GAIN
    assert "by symmetry: 4.0× fewer atoms, 48.0× fewer edges, 132.0× fewer triplets\n" in run(
        "inspect", store
    )
    assert "48.0× fewer edges\n" in run("inspect", store, "--no-line-graph")
    assert "symmetry" not in run("inspect", store, "--radius", "1")


def test_bench(store, monkeypatch):
    monkeypatch.setattr(measure, "_SHORTEST_TURN", 1e-9)
    monkeypatch.setattr(survey, "peak_bytes", lambda *arguments: None)
    command = "bench", store, "--device", "cpu", "--seconds", "0", "--nearest", "12"
    (result,) = json.loads(run(*command, "--json"))["results"]
    assert result["symmetry"] == GAIN
    assert result["throughput"]["milliseconds_per_reduced_batch"] > 0


def test_the_sample_leaves_out_giants_and_stops_when_it_is_large(monkeypatch):
    monkeypatch.setattr(workload, "_SYMMETRY_ROWS", 1200)
    structures = concatenate([copper((3, 1, 1)), copper(), copper(), copper()])
    gain = workload.measure_symmetry(GraphBuilder(Nearest(12), LineGraph(), device="cpu"), structures)
    assert vars(gain) == GAIN | {"structures": 2}
