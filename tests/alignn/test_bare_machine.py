"""The commands need few packages, and the network that they train learns real data."""

import json
from pathlib import Path

import numpy as np
import pytest

import lazygraph
from tests.alignn import reference
from tests.alignn.commands import (
    DGL_FORCE_FIELD,
    MARKS,
    PROPERTY_MODEL,
    compounds,
    finish,
    predict,
    read_json,
    read_rows,
    start,
    train,
    untrained_folder,
    values_of,
    write_config,
    write_folder,
)

pytestmark = [*MARKS, pytest.mark.slow]

ALIGNNS = "alignn dgl jarvis"
# Later releases of typer bring pydantic.
ALL = f"{ALIGNNS} ase bs4 gemmi matplotlib pandas psutil pymatgen scipy sklearn spglib tqdm"


def run_without(packages, *commands):
    """Run the commands in one process, in which the packages cannot be imported."""
    code = f"""
import sys
sys.modules.update(dict.fromkeys({packages.split()}))
from lazygraph.cli import app
for command in {commands[:-1]}:
    assert not app(command.split(), standalone_mode=False)
"""
    return finish(start(*commands[-1].split(), before=code))


def test_a_store_needs_only_torch_numpy_and_typer():
    structures, random = lazygraph.Structures.from_objects(compounds(12)), np.random.default_rng(0)
    labels = {"energy": random.normal(size=12), "stress": random.normal(size=(12, 3, 3)), "gap": [0, 2] * 6}
    forces = {"forces": random.normal(size=(len(structures.numbers), 3))}
    lazygraph.load([structures.replace(properties=labels, atom_properties=forces)]).save("store")
    write_config(DGL_FORCE_FIELD, epochs=1)
    Path("config.json").rename("forces.json")
    write_config(PROPERTY_MODEL, epochs=1, classification_threshold=1)
    output = run_without(
        ALL,
        "train --root_dir store --config_name forces.json --output_dir forces --target_key energy",
        "train --root_dir store --config_name config.json --output_dir classes --target_key gap",
        "predict forces store -o out.csv",
    )
    assert output.count("The figures are left out, as matplotlib is not installed.") == 2
    assert 0 <= read_json("classes/metrics.json")["train"]["roc_auc"] <= 1
    np.testing.assert_allclose(values_of(read_rows("out.csv")), values_of(predict("forces", "store")))


def test_files_and_alignns_weights_need_no_alignn_dgl_or_jarvis():
    write_folder("data", "poscar")
    write_config(epochs=1)
    untrained_folder(neighbor_strategy="radius_graph")
    output = run_without(
        ALIGNNS,
        "train --root_dir data --config_name config.json --output_dir ours",
        "train --root_dir data --output_dir tuned --restart_model_path model --epochs 1",
        "predict ours data -o ours.csv",
        "predict model data -o model.csv",
    )
    assert output.count("JARVIS is not installed") == 2
    assert Path("ours/parity.png").exists()
    for name in ("ours", "model"):
        found = values_of(read_rows(f"{name}.csv"))
        np.testing.assert_allclose(found, values_of(predict(name, "data")), atol=1e-4)


def test_it_learns_formation_energies():
    crystals = lazygraph.Structures.from_objects(reference.real_atoms("crystals", 1400, 8))
    lazygraph.load([crystals]).save("store")
    sizes = {"hidden_features": 32, "embedding_features": 16, "edge_input_features": 32}
    config = {
        "epochs": 14,
        "batch_size": 16,
        "learning_rate": 5e-3,
        "max_neighbors": 8,
        "keep_data_order": True,
    }
    Path("config.json").write_text(json.dumps(config | {"model": PROPERTY_MODEL | sizes}))
    train("store")
    targets = crystals.properties["formation_energy_per_atom"][-140:]
    constant = (targets - targets.median()).abs().mean()
    assert read_json("ours/metrics.json")["test"]["mae"] < 0.4 * constant
