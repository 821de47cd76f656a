"""The hard cases with known answers."""

import json

import numpy as np
import pytest
import torch

import lazygraph
from lazygraph import LineGraph
from tests.engine.checks import assert_matches_oracle
from tests.samples import single, supercell
from tests.shared import shared_cases


def cases_with(key):
    cases = shared_cases("cases/geometry.json", json.loads, "name", lambda case: key in case)
    return pytest.mark.parametrize("case", cases)


def make(case):
    structure = single(
        np.array(case["positions"], dtype=float), np.array(case["cell"], dtype=float), case["pbc"]
    )
    if "repeat" in case:
        structure = supercell(structure, case["repeat"])
    arguments = dict(case["rule"])
    rule = getattr(lazygraph, arguments.pop("type"))(**arguments)
    return structure.replace(ids=[case["name"]]), rule, case["line_graph"] and LineGraph(**case["line_graph"])


@cases_with("expect")
def test_case(backend, case):
    structure, rule, line_graph = make(case)
    expect = case["expect"]
    for dtype, tolerance in [(torch.float64, 1e-9), (torch.float32, 1e-6)]:
        graph = backend.build(structure, rule, line_graph, dtype=dtype)
        assert len(graph.distances) == expect["edges"]
        assert graph.distances.double().sum().item() == pytest.approx(expect["distance_sum"], rel=tolerance)
        if line_graph:
            assert len(graph.cosines) == expect["triplets"]
        if "cosine_sum" in expect:
            assert graph.cosines.double().sum().item() == pytest.approx(expect["cosine_sum"], abs=1e-4)
        assert_matches_oracle(graph, structure, rule, line_graph)


@cases_with("error")
def test_refused_case(backend, case):
    if case["error"] == "ValueError":
        with pytest.raises(ValueError, match="must be"):
            make(case)
    else:
        with pytest.raises(getattr(lazygraph, case["error"]), match=case["name"]):
            backend.build(*make(case))
