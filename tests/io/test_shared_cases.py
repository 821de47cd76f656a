"""The hard inputs with known answers that live outside the repository."""

import json
from collections import Counter

import numpy as np
import pytest
from ase.data import chemical_symbols

import lazygraph
from tests.io.inputs import load_checking_warnings
from tests.shared import shared_cases, shared_path


@pytest.mark.parametrize("case", shared_cases("cases/loading/expected.json", json.loads, "name"))
def test_case(case):
    folder = shared_path("cases/loading")
    options = {key: folder / value if key == "targets" else value for key, value in case["options"].items()}
    if "error" in case:
        with pytest.raises(getattr(lazygraph, case["error"]["type"])) as caught:
            lazygraph.load(folder / case["source"], **options)
        assert all(text in str(caught.value) for text in case["error"]["mentions"])
        return

    structures = load_checking_warnings(folder / case["source"], **options)
    doubts = [reason for _, reason in structures.report.warnings]
    if options.get("disorder") == "majority":  # which turns this alloy of 30% gold into copper
        assert "from Au1.2Cu2.8 to Cu4" in doubts.pop()
    assert not doubts
    expect = case["expect"]
    assert structures.ids == expect["ids"]
    assert structures.num_atoms.tolist() == expect["num_atoms"]
    assert structures.pbc.tolist() == expect["pbc"]
    assert [Counter(chemical_symbols[z] for z in one.numbers) for one in structures] == expect["compositions"]
    if "volumes" in expect:
        np.testing.assert_allclose(structures.cell.det().abs(), expect["volumes"], rtol=1e-5)
    for kind in ("properties", "atom_properties"):
        for name, values in expect.get(kind, {}).items():
            np.testing.assert_allclose(getattr(structures, kind)[name], values, rtol=1e-12)
