"""A fused model gives the outputs and derivatives of ALIGNN's plain one."""

from functools import partial

import pytest
import torch

from lazygraph.alignn.conv import backend_name
from lazygraph.structures import concatenate
from tests.alignn import reference
from tests.alignn.conv.models import (
    KINDS,
    assert_same,
    both_models,
    compare,
    compounds,
    loss_of,
    make_batch,
    molecule,
    results,
)

pytestmark = [
    reference.QUIET,
    pytest.mark.filterwarnings("error:.*fuse", "ignore:The structures have no"),
    pytest.mark.usefixtures("small_chunks"),
]
both_kinds = pytest.mark.parametrize("kind", KINDS)
with_and_without_forces = pytest.mark.parametrize("forces", [False, True])


@both_kinds
@with_and_without_forces
def test_outputs_and_gradients(kind, forces):
    models = both_models(kind, calculate_gradient=forces, stresswise_weight=1.0)
    expected = compare(*models, partial(make_batch, kind, compounds()))
    assert sum(value is None for value in expected.values()) == 4  # the last two layers' norms of edges
    assert not forces or min(expected["grad"].abs().max(), expected["stresses"].abs().max()) > 1e-3


@pytest.mark.slow
@both_kinds
@with_and_without_forces
def test_real_crystals_in_float32(kind, forces, monkeypatch):
    monkeypatch.undo()  # for chunks of the real size
    models = both_models(kind, torch.float32, calculate_gradient=forces, hidden_features=90)
    options = {"neighbor_strategy": "k-nearest", "max_neighbors": 12}
    compare(*models, partial(make_batch, kind, compounds(4, shared=True), torch.float32, **options))


@pytest.mark.slow
@both_kinds
@pytest.mark.parametrize(
    "options",
    [
        {"alignn_layers": 0},
        {"gcn_layers": 0},
        {"alignn_layers": 1, "gcn_layers": 0},
        {"lg_on_fly": False},
        {"use_cutoff_function": True, "multiply_cutoff": True},
        {"classification": True, "calculate_gradient": False, "energy_mult_natoms": False},
        {"atomwise_output_features": 2, "atomwise_weight": 1.0, "additional_output_features": 3},
        {"extra_features": 6, "calculate_gradient": False, "energy_mult_natoms": False},
    ],
    ids=str,
)
def test_options(kind, options):
    def new_batch():
        g, lg, lattices = make_batch(kind, compounds(), use_lattice_prop="extra_features" in options)
        return (g, lattices) if kind == "dgl" and options.get("alignn_layers") == 0 else (g, lg, lattices)

    compare(*both_models(kind, **options), new_batch)


@both_kinds
@with_and_without_forces
@pytest.mark.parametrize("case", ["a lone atom", "no triplets", "no edges"])
def test_sparse_graphs(kind, forces, case):
    trio = molecule([0, 0, 0], [9, 0, 0], [0, 1.5, 0], [1.2, 0, 0.3])
    structures = molecule([0, 0, 0], [9, 0, 0]) if case == "no edges" else concatenate([trio, compounds(1)])
    new_batch = partial(
        make_batch, kind, structures, three_body_cutoff=0.5 if case == "no triplets" else None
    )
    g, lg, _ = new_batch()
    assert (len(g.edata["r"]) > 0, len(lg.edata["h"]) > 0) == (case != "no edges", case == "a lone atom")
    compare(*both_models(kind, calculate_gradient=forces), new_batch)


@both_kinds
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_prediction_leaves_the_batch_alone(kind, mode):
    plain, fused = both_models(kind, calculate_gradient=False, lg_on_fly=False)
    g, lg, _ = batch = make_batch(kind, compounds())
    inputs = {"atoms": g.ndata["atom_features"], "r": g.edata["r"], "h": lg.edata["h"]}
    before = {name: tensor.clone() for name, tensor in inputs.items()}
    with mode():
        assert_same({"out": fused(batch)["out"]}, {"out": plain(batch)["out"]})
    assert all(torch.equal(inputs[name], before[name]) for name in inputs)


@pytest.mark.parametrize("frozen", ["embedding", "alignn_layers.0", "edge_gate", "bias", "layers"])
@with_and_without_forces
def test_frozen_parameters(frozen, forces):
    models = both_models("torch", calculate_gradient=forces)
    for model in models:
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(frozen not in name)
    compare(*models, partial(make_batch, "torch", compounds(1)))


@pytest.mark.parametrize(("kind", "vectorize"), [("dgl", False), ("torch", False), ("torch", True)])
def test_hessian_in_eval_mode(kind, vectorize):
    def hessian(model):
        batch = make_batch(kind, compounds(1))
        forces, r = model.eval()(batch)["grad"].ravel()[:3], batch[0].edata["r"]
        if vectorize:
            return torch.autograd.grad(forces, r, torch.eye(3, dtype=r.dtype), is_grads_batched=True)[0]
        return torch.stack([torch.autograd.grad(force, r, retain_graph=True)[0] for force in forces])

    expected, found = map(hessian, both_models(kind))
    assert expected.abs().max() > 1e-3
    assert_same({"hessian": found}, {"hessian": expected})


@pytest.mark.slow
@with_and_without_forces
def test_bfloat16_autocast_is_as_near_as_alignns_own(forces):
    plain, fused = both_models("torch", torch.float32, calculate_gradient=forces, hidden_features=48)

    def run(model, enabled):
        model.zero_grad()
        batch = make_batch("torch", compounds(), torch.float32)
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            outputs = model(batch)
        loss_of(outputs).backward()
        gradients = [parameter.grad.ravel() for parameter in model.parameters() if parameter.grad is not None]
        return outputs["out"].dtype, torch.cat(gradients)

    (_, exact), (dtype, theirs), (our_dtype, ours) = run(plain, False), run(plain, True), run(fused, True)
    assert our_dtype == dtype
    assert (ours - exact).norm() < 1.5 * (theirs - exact).norm()


@pytest.mark.slow
@both_kinds
@with_and_without_forces
def test_same_losses_over_three_epochs(kind, forces):
    def losses(model):
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.1)
        for _ in range(3):
            for start in (0, 2, 4):
                optimizer.zero_grad()
                loss = loss_of(model(make_batch(kind, compounds(6)[start : start + 2], torch.float32)))
                loss.backward()
                optimizer.step()
                yield loss.item()

    expected, found = (list(losses(it)) for it in both_models(kind, torch.float32, calculate_gradient=forces))
    assert sum(expected[-3:]) < 0.9 * sum(expected[:3])
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_whole_model_in_the_interpreter(interpreter, monkeypatch):
    sorts, sort = [], torch.Tensor.sort
    plain, fused = both_models("torch", torch.float32, gcn_layers=1)
    new_batch = partial(make_batch, "torch", molecule([0, 0, 0], [1, 1, 0], [0, 1, 1.3]), torch.float32)
    assert backend_name(torch.device("cpu"), 12) == "Triton"
    expected, batch = results(plain, new_batch()), new_batch()
    monkeypatch.setattr(
        torch.Tensor, "sort", lambda it, **options: sorts.append(len(it)) or sort(it, **options)
    )
    assert_same(results(fused, batch), expected)
    assert sorted(sorts) == [6, 6, 12, 12]  # each graph once by source and once by target


@with_and_without_forces
@pytest.mark.hardware
def test_whole_model_on_the_gpu(forces, gpu):
    models = both_models("torch", torch.float32, calculate_gradient=forces, hidden_features=90)
    compare(
        *(model.to(gpu) for model in models), partial(make_batch, "torch", compounds(), torch.float32, gpu)
    )
