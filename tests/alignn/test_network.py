"""Our network and the wrapper on a batch, beside ALIGNN's own classes on one structure at a time."""

import numpy as np
import pytest
import torch

from lazygraph import LazygraphError, Structures
from lazygraph.alignn import Collate
from lazygraph.alignn.atom_features import feature_table
from lazygraph.alignn.config import read_config
from lazygraph.alignn.model import Alignn
from lazygraph.alignn.model_inputs import NetworkGraphs
from lazygraph.alignn.wrapper import Wrapper
from tests.alignn import reference
from tests.alignn.commands import MARKS, alignns_model, compounds

pytestmark = MARKS

CPU = torch.device("cpu")
CLASSIC = {"name": "alignn", **reference.TINY_MODEL}
ATOMWISE = CLASSIC | {"name": "alignn_atomwise", "stresswise_weight": 0.1}
PURE = ATOMWISE | {"name": "alignn_atomwise_pure"}
SMOOTH = ATOMWISE | {"name": "alignn_atomwise_pure_smooth"}
EALIGNN = ATOMWISE | {"name": "ealignn_atomwise", "remove_torque": False, "penalty_threshold": 0.9}
PROPERTY = {"calculate_gradient": False, "stresswise_weight": 0}
PER_CELL = {"energy_mult_natoms": False}
HEADS = {"atomwise_output_features": 2, "atomwise_weight": 1, "additional_output_features": 3}
GRAPHS = {"neighbor_strategy": "pure_torch", "cutoff": 4.0, "max_neighbors": None}
THEIR_NAMES = {"forces": "grad", "stress": "stresses", "atomwise": "atomwise_pred"}


def crystals():
    """The last has a bond of 0.8 Å, which the penalty and the nuclei's repulsion act on."""
    structures = Structures.from_objects(compounds())
    structures.properties["extra_features"] = torch.arange(8.0).view(4, 2).sin()
    return structures


def alignns_outputs(model, config, structures, names):
    collate = Collate(**config.graph_options(), dtype=config.dtype, backend="dgl", device="cpu")
    g, lg, lattices, _ = collate(structures)
    is_one_graph = not config.model.alignn_layers and not config.model.is_pure
    result = model([g, lattices] if is_one_graph else [g, lg, lattices])
    result = result if isinstance(result, dict) else {"out": result}
    return {name: result[THEIR_NAMES.get(name, name)].flatten() for name in names}


def gradients_of(outputs, model):
    sum(values.sin().sum() for values in outputs.values()).backward()
    return {
        name.removeprefix("model."): torch.zeros_like(values) if values.grad is None else values.grad
        for name, values in model.named_parameters()
    }


def assert_same_as_alone(network, config, tolerance):
    """Compare all outputs, and the gradients of a loss on them."""
    theirs, structures, model = (
        alignns_model(config).to(getattr(torch, config.dtype)),
        crystals(),
        config.model,
    )
    theirs.load_state_dict(network.state_dict())
    theirs.train(network.training)
    with_stress = model.fits_forces and model.stresswise_weight != 0
    found = network(NetworkGraphs(config, CPU)(structures), model.fits_forces, with_stress)
    assert found.pop("embeddings").shape == (4, model.hidden_features)
    assert ("forces" in found, "stress" in found) == (model.fits_forces, with_stress)
    found = {name: values.flatten() for name, values in found.items()}
    alone = [alignns_outputs(theirs, config, structure, found) for structure in structures]
    expected = {name: torch.cat([each[name] for each in alone]) for name in found}
    assert all(values.std() > 1e-5 for values in expected.values()), expected
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    found, expected = gradients_of(found, network), gradients_of(expected, theirs)
    torch.testing.assert_close(found, expected, atol=100 * tolerance, rtol=100 * tolerance)
    assert list(found) == list(expected) or model.name == "alignn", "a resumed optimizer goes by the order"


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (ATOMWISE, {}),
        (ATOMWISE | HEADS, {"neighbor_strategy": "k-nearest", "max_neighbors": 8}),
        (ATOMWISE | PER_CELL | {"force_mult_natoms": True, "stress_multiplier": 2, "link": "log"}, {}),
        (ATOMWISE | PER_CELL | {"use_cutoff_function": True, "exponent": 3, "penalty_factor": 2}, {}),
        (ATOMWISE | {"use_cutoff_function": True, "multiply_cutoff": True, "grad_multiplier": 1}, {}),
        (ATOMWISE | {"add_reverse_forces": False, "lg_on_fly": False, "use_penalty": False}, {}),
        (ATOMWISE | {"alignn_layers": 0}, {}),
        (ATOMWISE | {"alignn_layers": 2, "gcn_layers": 0}, {}),
        (ATOMWISE | PER_CELL | {"extra_features": 2}, {}),
        (ATOMWISE | PROPERTY | PER_CELL | {"link": "logit", "output_features": 3}, {}),
        (ATOMWISE | PROPERTY | PER_CELL | {"classification": True}, {}),
        (ATOMWISE | {"stresswise_weight": 0}, {"neighbor_strategy": "radius_graph_jarvis"}),
        (PURE | HEADS, {}),
        (PURE, {"neighbor_strategy": "radius_graph"}),
        (PURE | PER_CELL | {"use_cutoff_function": True, "zbl_cutoff": 2.5, "extra_features": 2}, {}),
        (PURE | {"use_zbl": False, "force_mult_natoms": True}, {"three_body_cutoff": 2.5}),
        (PURE | PROPERTY | PER_CELL, {}),
    ],
)
@pytest.mark.filterwarnings("ignore:As in ALIGNN")
def test_each_structure_of_a_batch_gets_what_alignn_gives_it_alone(model, options):
    torch.manual_seed(0)
    config = read_config({"model": model, "dtype": "float64"} | GRAPHS | options)
    assert_same_as_alone(Alignn(config), config, 1e-9)


def test_so_it_does_without_fusing():
    config = read_config({"model": PURE, "dtype": "float64"} | GRAPHS)
    assert_same_as_alone(Alignn(config, fused=False), config, 1e-9)


@pytest.mark.parametrize("changes", [{}, {"extra_features": 2}, {"classification": True, "num_classes": 3}])
def test_the_classic_model_trains_on_a_batch_and_predicts_each_structure_alone(changes):
    config = read_config({"model": CLASSIC | changes, "dtype": "float64"} | GRAPHS)
    ours, theirs = Alignn(config), alignns_model(config).double()
    ours.load_state_dict(theirs.state_dict())
    found = {"out": ours(NetworkGraphs(config, CPU)(crystals()))["out"].flatten()}
    expected = alignns_outputs(theirs, config, crystals(), found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(gradients_of(found, ours), gradients_of(expected, theirs))
    ours.zero_grad()
    torch.testing.assert_close(ours.atom_embedding.state_dict(), theirs.atom_embedding.state_dict())
    assert_same_as_alone(ours.eval(), config, 1e-9)


@pytest.mark.parametrize(
    "model",
    [
        SMOOTH | HEADS,
        SMOOTH | {"mlp_first": False, "force_mult_natoms": True},
        SMOOTH | PROPERTY | {"output_features": 4},
        PURE | {"conv_type": "n_alignn"},
        PURE | PROPERTY | {"conv_type": "t_alignn", "num_heads": 2},
        PURE | PROPERTY | {"conv_type": "t_alignn", "classification": True, "alignn_layers": 0},
        EALIGNN | PER_CELL,
        EALIGNN | PER_CELL | PROPERTY,
        ATOMWISE | PER_CELL | {"include_pos_deriv": True, "stresswise_weight": 0, "penalty_threshold": 0.9},
    ],
)
def test_the_wrapper_keeps_the_structures_of_a_batch_apart(model):
    torch.manual_seed(0)
    config = read_config({"model": model} | GRAPHS)
    assert config.model.is_wrapped
    assert_same_as_alone(Wrapper(config), config, 1e-4)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model": EALIGNN, "dtype": "float64"}, "Set dtype to float32"),
        ({"model": EALIGNN, "classification_threshold": 1}, "no probabilities"),
        ({"model": SMOOTH, "classification_threshold": 1}, "With mlp_first"),
    ],
)
def test_the_wrapper_refuses_what_the_class_cannot_do(config, message):
    with pytest.raises(LazygraphError, match=message):
        Wrapper(read_config(config))


@pytest.mark.parametrize("features", ["cgcnn", "atomic_number"])
def test_our_tables_of_elements_are_those_of_jarvis(features):
    from ase.data import chemical_symbols

    attributes_of = pytest.importorskip("jarvis.core.specie").get_node_attributes
    expected = [attributes_of(symbol, features) for symbol in chemical_symbols[1:104]]
    np.testing.assert_array_equal(feature_table(features, CPU, torch.float64)[1:], expected)
