"""A fused model is still the same torch module, and leaves alone what it does not know."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from lazygraph.alignn import fuse
from lazygraph.alignn.conv import layers
from lazygraph.alignn.conv.fuse import FusedConv, FusedDense
from tests.alignn import reference
from tests.alignn.conv.models import (
    KINDS,
    assert_same,
    both_models,
    compare,
    compounds,
    make_batch,
    plain_model,
    results,
)
from tests.native import ROOT

pytestmark = [reference.QUIET, pytest.mark.filterwarnings("error:.*fuse", "ignore:The structures have no")]
both_kinds = pytest.mark.parametrize("kind", KINDS)


def batches(kind="torch"):
    return partial(make_batch, kind, compounds(2))


def fused_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, FusedConv | FusedDense)]


@pytest.fixture
def calls(monkeypatch):
    """Whether each fused convolution updates its edges, and whether it may overwrite them."""
    seen, make_operator = [], layers.ConvOperator

    def noting(**settings):
        seen.append((settings["update_edges"], settings["overwrite"]))
        return make_operator(**settings)

    monkeypatch.setattr(layers, "ConvOperator", noting)
    return seen


@both_kinds
def test_same_object_state_and_classes_even_if_fused_twice(kind):
    model = plain_model(kind)
    state, kinds = model.state_dict(keep_vars=True), {module: type(module) for module in model.modules()}
    classes = {type(module): dict(vars(type(module))) for module in model.modules()}
    assert fuse(fuse(model)) is model
    assert len(fused_names(model)) == 10
    assert [(name, id(it)) for name, it in model.state_dict(keep_vars=True).items()] == [
        (name, id(it)) for name, it in state.items()
    ]
    assert all(type(module) is plain for module, plain in kinds.items())
    assert not any(getattr(module, hooks) for module in model.modules() for hooks in layers.HOOKS)
    assert all(dict(vars(plain)) == members for plain, members in classes.items())


@both_kinds
def test_the_last_edges_are_skipped_and_features_may_be_overwritten(kind, calls):
    fuse(plain_model(kind))(batches(kind)())
    assert [update_edges for update_edges, _ in calls] == [True, True, True, False, True, False]
    assert [overwrite for _, overwrite in calls] == [True] * 6


@pytest.mark.parametrize(
    ("kind", "duplicate"),
    [("dgl", copy.deepcopy), ("torch", lambda model: pickle.loads(pickle.dumps(model)))],
)
def test_a_copy_is_fused_and_has_its_own_weights(kind, duplicate):
    plain, fused = both_models(kind)
    twin = duplicate(fused)
    for parameter in fused.parameters():
        nn.init.zeros_(parameter)
    assert fused_names(twin) == fused_names(fused)
    compare(plain, twin, batches(kind))


def test_layers_that_are_called_alone_give_all_outputs_and_keep_their_inputs():
    (g, lg, _), outputs = batches()(), []
    x, y, z = (torch.randn(size, 12).double() for size in (g.num_nodes, g.num_edges, lg.num_edges))
    for model in reversed(both_models("torch")):
        with torch.no_grad():
            found = *model.alignn_layers[-1](g, lg, x, y, z), *model.gcn_layers[-1](g, x, y)
            outputs.append(dict(enumerate([*found, model.angle_embedding(lg.edata["h"])])))
    assert_same(*outputs)


@both_kinds
@pytest.mark.parametrize(
    "name", ["angle_embedding", "alignn_layers.0", "alignn_layers.1", "gcn_layers.1", None]
)
def test_hooks_see_what_they_would_have(kind, name):
    def seen_by_hooks(model):
        seen = []

        def keep(module, inputs, outputs):
            if module in model.alignn_layers or name is not None:
                seen.extend(outputs if isinstance(outputs, tuple) else [outputs])

        register = nn.modules.module.register_module_forward_hook
        with (
            (register if name is None else model.get_submodule(name).register_forward_hook)(keep),
            torch.no_grad(),
        ):
            model(batches(kind)())
        assert seen
        return dict(enumerate(seen))

    assert_same(*map(seen_by_hooks, both_models(kind, calculate_gradient=False)))


def test_a_hook_added_inside_a_fused_layer_runs_and_is_reported():
    models = both_models("torch")
    for model in models:
        model.alignn_layers[0].edge_update.edge_gate.register_forward_hook(
            lambda _, inputs, output: 2 * output
        )
    with pytest.warns(UserWarning, match="runs in plain torch, as its edge_gate has a hook"):
        compare(*models, batches())


class Doubled(nn.Linear):
    def forward(self, rows):
        return 2 * super().forward(rows)


@both_kinds
@pytest.mark.parametrize(
    ("layer", "part", "replacement", "reason"),
    [
        ("alignn_layers.0.edge_update", "bn_edges", nn.BatchNorm1d(12), "its bn_edges is a BatchNorm1d"),
        ("gcn_layers.1", "edge_gate", Doubled(12, 12), "its edge_gate is a Doubled"),
        ("gcn_layers.0", "src_gate", nn.Linear(12, 12, bias=False), "its src_gate lacks a weight or a bias"),
        ("alignn_layers.1.node_update", "residual", False, "it has no residual connection"),
        ("angle_embedding.1", "layer.2", nn.Tanh(), "its layer.2 is a Tanh"),
    ],
)
def test_an_unknown_layer_stays_and_is_named(kind, layer, part, replacement, reason):
    plain = plain_model(kind, calculate_gradient=False)
    owner, _, name = f"{layer}.{part}".rpartition(".")
    setattr(plain.get_submodule(owner), name, replacement)
    with pytest.warns(UserWarning, match=rf"{layer} \({reason}\)"):
        fused = fuse(copy.deepcopy(plain.double()))
    assert len(fused_names(fused)) == 9
    compare(plain, fused, batches(kind))


@both_kinds
def test_a_basis_may_learn_its_width(kind):
    plain = plain_model(kind, calculate_gradient=False)
    plain.angle_embedding[0].gamma = nn.Parameter(torch.ones((), dtype=torch.float64))
    compare(plain, fuse(copy.deepcopy(plain)), batches(kind))


def test_a_hook_from_before_fusing_runs_until_it_is_removed():
    model, seen = plain_model("dgl"), []
    handle = model.gcn_layers[1].register_forward_hook(
        lambda _, inputs, outputs: seen.append(outputs[1].shape)
    )
    g, _, _ = batch = batches("dgl")()
    fuse(model)(batch)
    handle.remove()
    model(batches("dgl")())
    assert seen == [(g.num_edges(), 12)]


@pytest.mark.parametrize("conv_type", ["n_alignn", "t_alignn"])
def test_attention_layers_stay(conv_type):
    with pytest.warns(UserWarning, match="gcn_layers.1.*it is a .*AttentionGraphConvPure"):
        models = both_models("torch", conv_type=conv_type)
    compare(*models, batches())


def test_a_subclass_may_read_the_last_edges(calls):
    plain = plain_model("torch")

    class Bonds(type(plain)):
        def forward(self, batch):
            g = batch[0]
            x, y = (
                self.atom_embedding(g.ndata["atom_features"]),
                self.edge_embedding(g.edata["r"].norm(dim=1)),
            )
            return {"out": self.gcn_layers[-1](g, x, y)[1]}

    plain.__class__ = Bonds
    compare(plain, fuse(copy.deepcopy(plain)), batches())
    assert len(calls) == 1


def test_a_layer_may_be_used_twice():
    models = both_models("torch")
    for model in models:
        model.gcn_layers[0], model.alignn_layers[0] = model.gcn_layers[1], model.alignn_layers[1]
    compare(*models, batches())


def test_other_models_of_alignn_stay_and_anything_else_is_refused():
    reference.require_alignn()
    from alignn.models.alignn import ALIGNN, ALIGNNConfig

    with pytest.warns(UserWarning, match="leaves this ALIGNN as it is"):
        assert fused_names(fuse(ALIGNN(ALIGNNConfig(name="alignn", **reference.TINY_MODEL)))) == []
    for other in nn.Linear(2, 2), "best_model.pt":
        with pytest.raises(TypeError, match="Pass an ALIGNNAtomWise"):
            fuse(other)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "export", [lambda model: model, pytest.param(torch.jit.script, marks=pytest.mark.slow)]
)
def test_the_entry_point_for_lammps(export):
    plain, fused = both_models("torch")
    g = make_batch("torch", crystal := compounds(1))[0]

    def run(model):
        geometry = torch.tensor(crystal.to_ase()[0].positions).requires_grad_(), crystal.cell[0].double()
        return model.forward_tensors(
            *geometry, g.ndata["atom_features"], g.src, g.dst, g.edata["images"], True
        )

    assert_same(run(export(fused)), run(plain))
    assert len(fused_names(fused)) == 10


@pytest.mark.slow
def test_under_torch_compile():
    plain, fused = both_models("torch", calculate_gradient=False)
    fused.compile(backend="eager")
    compare(plain, fused, batches())


@pytest.mark.slow
@pytest.mark.parametrize("forces", [False, True])
def test_under_ddp(forces, tmp_path, monkeypatch):
    plain = plain_model("torch", calculate_gradient=forces)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped = fuse(nn.parallel.DistributedDataParallel(copy.deepcopy(plain), find_unused_parameters=True))
        for _ in range(2):  # The second step fails if the first left a gradient unreduced.
            found = results(wrapped, batches()())
    finally:
        torch.distributed.destroy_process_group()
    assert len(fused_names(wrapped)) == 10
    assert_same({name.removeprefix("module."): it for name, it in found.items()}, results(plain, batches()()))


@pytest.mark.slow
def test_imports_stay_lazy_and_a_pickle_runs_without_dgl(tmp_path):
    torch.save((both_models("torch"), batches()()), tmp_path / "saved.pt")
    program = f"""
import sys, torch, lazygraph.alignn
assert not {{"alignn", "dgl", "triton"}} & set(sys.modules)
sys.modules["dgl"] = None
(plain, fused), batch = torch.load({str(tmp_path / "saved.pt")!r}, weights_only=False)
expected = plain(batch)["grad"]
for model in fused, lazygraph.alignn.fuse(plain):
    torch.testing.assert_close(model(batch)["grad"], expected)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
