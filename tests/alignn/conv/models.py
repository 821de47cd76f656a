"""Small models and batches of both kinds, and the comparison of a fused model with the plain one."""

import copy
import importlib
from functools import cache

import numpy as np
import pytest
import torch

from lazygraph import Structures, load
from lazygraph.alignn import Collate, fuse
from lazygraph.benchmark.prototypes import load_prototypes
from tests.alignn.reference import TINY_MODEL
from tests.shared import shared_path

KINDS = {
    "dgl": ("alignn_atomwise", "ALIGNNAtomWise"),
    "torch": ("alignn_atomwise_pure", "ALIGNNAtomWisePure"),
}
# Of the largest value in a tensor.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-4}


def plain_model(kind, dtype=torch.float64, **options):
    pytest.importorskip("alignn")
    if kind == "dgl":
        pytest.importorskip("dgl")
    name, class_name = KINDS[kind]
    module = importlib.import_module(f"alignn.models.{name}")
    options = TINY_MODEL | {"alignn_layers": 2, "gcn_layers": 2, "hidden_features": 12} | options
    torch.manual_seed(0)
    model = getattr(module, class_name)(getattr(module, f"{class_name}Config")(name=name, **options))
    with torch.no_grad():  # or every norm would have a gain of one and no shift
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter) / parameter[0].numel() ** 0.5
    return model.to(dtype)


def both_models(kind, dtype=torch.float64, **options):
    plain = plain_model(kind, dtype, **options)
    return plain, fuse(copy.deepcopy(plain))


@cache
def compounds(count=3, shared=False):
    """Real crystals of three elements, displaced. ALIGNN's forces vanish where all neighbors are alike."""
    crystals = load(shared_path("data/crystals.extxyz.gz"), primitive=False) if shared else load_prototypes()
    chosen = (
        atoms for atoms in crystals[crystals.num_atoms <= 6][:200].to_ase() if len(set(atoms.numbers)) > 2
    )
    chosen = list(chosen)[:count]
    for seed, atoms in enumerate(chosen):
        atoms.rattle(0.1, seed=seed)
    return Structures.from_objects(chosen)


def molecule(*positions):
    numbers = np.arange(len(positions)) + 6
    return Structures(numbers, np.array(positions, float), [30 * np.eye(3)], [[True] * 3], [0, len(numbers)])


def make_batch(kind, structures, dtype=torch.float64, device="cpu", **options):
    options = {"neighbor_strategy": "pure_torch", "cutoff": 4.0, "max_neighbors": 6} | options
    return Collate(backend=kind, device=device, dtype=dtype, **options)(structures)[:-1]


def loss_of(outputs):
    """The targets differ from row to row, because a structure's forces add up to zero."""
    computed = [output.ravel() for output in outputs.values() if output.requires_grad]
    return sum((it - torch.arange(len(it), device=it.device) % 3 - 1).square().mean() for it in computed)


def results(model, batch):
    """Return the outputs that the model computes, and each parameter's gradient for a loss on them all."""
    model.zero_grad()
    outputs = {name: output for name, output in model(batch).items() if output.requires_grad}
    loss_of(outputs).backward()
    return outputs | {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_same(found, expected, tolerance=None):
    assert {name: value is None for name, value in found.items()} == {
        name: value is None for name, value in expected.items()
    }
    for name, value in expected.items():
        if value is not None:
            scale = float(value.detach().abs().max()) if value.numel() else 0
            bound = (tolerance or TOLERANCES[value.dtype]) * scale + 1e-14
            torch.testing.assert_close(found[name], value, rtol=0, atol=bound, msg=f"{name}: {{}}".format)


def compare(plain, fused, new_batch):
    """Models write into their batch, so each gets its own."""
    expected = results(plain, new_batch())
    assert_same(results(fused, new_batch()), expected)
    return expected
