"""Our network and a fused one of ALIGNN's give the same on the classes as on the whole graph."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from lazygraph.alignn import Collate, Predictor, fuse
from lazygraph.alignn.config import read_config
from lazygraph.alignn.conv import EdgeGatedConv
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.structures import concatenate
from tests.alignn import commands
from tests.alignn.reference import TINY_MODEL
from tests.samples import copper, mixed_sites
from tests.symmetry.helpers import rattled, repeated, rutile, symmetric_batch

pytestmark = commands.MARKS

CPU = torch.device("cpu")
CLASSIC = {"name": "alignn", **TINY_MODEL}
FORCES = CLASSIC | {"name": "alignn_atomwise", "stresswise_weight": 0.1, "alignn_layers": 2}
PURE = FORCES | {"name": "alignn_atomwise_pure"}
PROPERTY = {"calculate_gradient": False, "stresswise_weight": 0, "energy_mult_natoms": False}
HEADS = {"atomwise_output_features": 2, "atomwise_weight": 1, "additional_output_features": 3}
ENVELOPE = {"use_cutoff_function": True, "multiply_cutoff": True}


def crystals():
    structures = concatenate([symmetric_batch(0)[[0, 3, 5, 6]], repeated(rutile(), (2, 1, 1))])
    return structures.replace(properties={"extra_features": torch.arange(10.0).view(5, 2).sin()})


@pytest.fixture
def rows(monkeypatch):
    """The number of edges or triplets that each convolution is given."""
    sizes, forward = [], EdgeGatedConv.forward
    monkeypatch.setattr(
        EdgeGatedConv,
        "forward",
        lambda self, edges, *a, **k: sizes.append(len(edges)) or forward(self, edges, *a, **k),
    )
    return sizes


def with_gradients(outputs, model):
    """The loss treats each atom in its own way, as real labels would."""
    outputs = {name: values for name, values in outputs.items() if values.requires_grad}
    sum(
        (values.flatten() + torch.arange(values.numel())).sin().sum() for values in outputs.values()
    ).backward()
    return (
        outputs,
        {name: values.grad for name, values in model.named_parameters()},
        dict(model.named_buffers()),
    )


def assert_same_with_symmetry(rows, config, structures, fused=True):
    torch.manual_seed(0)
    config, results, most_rows = read_config(config | {"dtype": "float64"}), [], []
    network = Alignn(config, fused)
    for symmetry in (True, False):
        own, graph = copy.deepcopy(network), NetworkGraphs(config, CPU, symmetry)(structures)
        results.append(with_gradients(own(graph, config.model.fits_forces, config.model.fits_stress), own))
        most_rows.append(max(rows))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-8)
    assert most_rows[0] < most_rows[1]


@pytest.mark.parametrize(
    ("model", "graphs"),
    [
        (FORCES | HEADS, {}),
        (FORCES | ENVELOPE | {"lg_on_fly": False, "add_reverse_forces": False}, {}),
        (FORCES | {"alignn_layers": 0, "use_cutoff_function": True}, {"neighbor_strategy": "radius_graph"}),
        (FORCES | {"stresswise_weight": 0}, {"neighbor_strategy": "radius_graph_jarvis"}),
        (PURE, {"neighbor_strategy": "pure_torch", "max_neighbors": 7, "three_body_cutoff": 2.7}),
        (CLASSIC, {}),
        (CLASSIC | {"extra_features": 2, "alignn_layers": 2}, {"use_canonize": False}),
    ],
)
def test_outputs_gradients_and_running_statistics(rows, model, graphs):
    assert_same_with_symmetry(rows, {"model": model, "cutoff": 3.2} | graphs, crystals())


def test_without_fusing_and_with_mixed_sites(rows):
    alloy = mixed_sites()
    alloy = alloy.replace(numbers=[12] * 3, atom_properties={"occupant_0": [[12, 0.7], [12, 0.7], [12, 0.4]]})
    assert_same_with_symmetry(rows, {"model": PURE | PROPERTY}, concatenate([alloy, rutile()]), fused=False)


def test_the_reduced_graph_moves_with_the_whole():
    graph = NetworkGraphs(read_config({"model": CLASSIC}), CPU)(rutile())
    assert graph.to(torch.float64).reduced.cosines.dtype is torch.float64
    assert graph.to("meta").reduced.atom_class.is_meta


def test_batch_norm_gets_the_whole_graph_where_little_is_gained():
    graphs = NetworkGraphs(read_config({"model": CLASSIC}), CPU)
    assert not hasattr(graphs(rattled(rutile(), 0.01)), "reduced")


def test_batch_norm_under_autocast_and_without_triplets():
    config = read_config({"model": CLASSIC, "neighbor_strategy": "pure_torch", "three_body_cutoff": 0.01})
    torch.manual_seed(0)
    network = Alignn(config)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (
            network(NetworkGraphs(config, CPU, each)(crystals()))["out"] for each in (True, False)
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=0.05)
    assert (network.angle_embedding[1].layer[1].running_var == 1).all()


def test_the_commands_and_the_predictor_reduce_unless_told_not_to(rows):
    # They differ, or the gradients of a batch could cancel, and Adam would follow their rounding.
    structures = concatenate(
        [rutile().replace(numbers=[20 + row] * 2 + [8] * 4, ids=[str(row)]) for row in range(12)]
    )
    structures.replace(properties={"target": torch.arange(12.0)}).save("data")
    commands.write_config(epochs=1, dtype="float64")
    results = []
    for flags, expected in (([], 200), (["--no-symmetry"], 1000)):
        for action in (
            lambda flags=flags: commands.train("data", *flags),
            lambda flags=flags: results.append(
                commands.values_of(commands.predict("ours", "data", "--batch_size", 2, *flags))
            ),
            lambda flags=flags: Predictor("ours", symmetry=not flags)(structures[:2]),
        ):
            rows.clear()
            action()
            assert max(rows) > expected if flags else max(rows) < 5 * expected
        results.append(np.array(json.loads(Path("ours/history_train.json").read_text())))
    for reduced, whole in zip(results[:2], results[2:], strict=True):
        np.testing.assert_allclose(reduced, whole, rtol=1e-7)


def test_the_calculator_reduces_and_feels_the_smallest_displacement(rows):
    pytest.importorskip("alignn")
    folder = commands.untrained_folder(
        commands.FORCE_FIELD, dtype="float64", neighbor_strategy="radius_graph"
    )
    calculators = [Predictor(folder, symmetry=each).calculator() for each in (True, False)]
    (atoms,) = repeated(rutile(), (1, 1, 2)).to_ase()
    calculators[0].get_forces(atoms)
    reduced = max(rows)
    exact = calculators[1].get_forces(atoms)
    assert reduced < max(rows) / 5
    atoms.positions[3] += [1e-6, 2e-6, 3e-6]
    found, expected = (calculator.get_forces(atoms) - exact for calculator in calculators)
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


def plain_and_batch(model, structures):
    pytest.importorskip("alignn")
    torch.manual_seed(0)
    config = read_config({"model": model})
    if not config.model.is_pure:
        pytest.importorskip("dgl")
    collate = Collate(backend="torch" if config.model.is_pure else "dgl", dtype="float64", device="cpu")
    return commands.alignns_model(config).double(), lambda: collate(structures)[:-1]


@pytest.mark.parametrize("model", [FORCES, PURE])
@pytest.mark.parametrize("options", [HEADS, ENVELOPE, {"use_cutoff_function": True, "lg_on_fly": False}])
def test_a_fused_model_reduces_alignns_batches(rows, model, options):
    plain, batch = plain_and_batch(model | PROPERTY | options, crystals())
    fused = fuse(copy.deepcopy(plain))
    torch.testing.assert_close(with_gradients(fused(batch()), fused), with_gradients(plain(batch()), plain))
    assert max(rows) < len(batch()[1].edata["h"]) / 2


@pytest.mark.parametrize("cause", ["forces", "symmetry=False", "features"])
def test_a_fused_model_keeps_the_whole_graph_for_gradients_or_if_told_to(rows, cause):
    plain, batch = plain_and_batch(PURE if cause == "forces" else PURE | PROPERTY, rutile())
    g, lg, lattices = batch()
    g.ndata["atom_features"].requires_grad_(cause == "features")
    fuse(plain, symmetry=cause != "symmetry=False")([g, lg, lattices])
    assert max(rows) == len(lg.edata["h"])


def test_a_fused_model_keeps_atoms_with_other_features_apart():
    plain, batch = plain_and_batch(PURE | PROPERTY | HEADS, concatenate([copper(), rattled(copper(), 0.01)]))
    g, lg, lattices = batch()
    g.ndata["atom_features"][1] += 0.01
    found, expected = (
        each([g, lg, lattices])["atomwise_pred"] for each in (fuse(copy.deepcopy(plain)), plain)
    )
    torch.testing.assert_close(found, expected)


def test_a_fused_model_takes_triplets_in_any_order():
    plain, batch = plain_and_batch(PURE | PROPERTY, crystals())
    g, lg, lattices = batch()
    lg.src, lg.dst, lg.edata["h"] = lg.src.flip(0), lg.dst.flip(0), lg.edata["h"].flip(0)
    found, expected = (each([g, lg, lattices])["out"] for each in (fuse(copy.deepcopy(plain)), plain))
    torch.testing.assert_close(found, expected)
