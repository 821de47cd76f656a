"""Equal angles share their embedding and its first product, and the results are the plain model's."""

from functools import partial

import pytest
import torch

from lazygraph.alignn.fused import layers
from lazygraph.alignn.fused.repeats import find_repeats
from lazygraph.benchmark.prototypes import load_prototypes
from tests.alignn import reference
from tests.alignn.fused.models import KINDS, assert_same, both_models, compare, compounds, make_batch

pytestmark = [
    reference.QUIET,
    pytest.mark.filterwarnings("error:.*fuse", "ignore:The structures have no"),
    pytest.mark.usefixtures("small_chunks"),
]
SHAPE = {"calculate_gradient": False, "hidden_features": 16}


def symmetric():
    return load_prototypes()[2:6]


@pytest.fixture
def is_shared(monkeypatch):
    """Whether each call of a model has found repeats."""
    seen = []

    def noting(cosines):
        repeats = find_repeats(cosines)
        seen.append(repeats is not None)
        return repeats

    monkeypatch.setattr(layers, "find_repeats", noting)
    return seen


def test_only_equal_numbers_are_repeats():
    half = torch.tensor(0.5)
    cosines = torch.tensor([0.5, -1, half.nextafter(half + 1)] * 9 + [torch.nan])
    kinds, examples = find_repeats(cosines)
    assert len(examples) == 4
    torch.testing.assert_close(cosines[examples[kinds]], cosines, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_training_and_prediction(kind, dtype, is_shared):
    plain, fused = both_models(kind, dtype, **SHAPE)
    new_batch = partial(make_batch, kind, symmetric(), dtype)
    expected = compare(plain, fused, new_batch)
    with torch.inference_mode():
        assert_same({"out": fused(new_batch())["out"]}, {"out": expected["out"]})
    assert is_shared == [True, True]


def test_a_hook_sees_a_row_for_every_angle_and_may_change_each(is_shared):
    models = both_models("torch", **SHAPE)
    for model in models:
        model.angle_embedding.register_forward_hook(lambda _, __, z: z + torch.arange(len(z))[:, None].sin())
    compare(*models, partial(make_batch, "torch", symmetric()))
    assert is_shared == [True]


def test_a_loss_on_the_gradients_of_the_weights(is_shared):
    def second_gradients(model):
        weights = dict(model.angle_embedding.named_parameters())
        out = model(make_batch("torch", symmetric()))["out"]
        first = torch.autograd.grad(out.sum(), list(weights.values()), create_graph=True)
        second = torch.autograd.grad(sum(it.square().sum() for it in first), list(weights.values()))
        return dict(zip(weights, second, strict=True))

    expected, found = map(second_gradients, both_models("torch", **SHAPE))
    assert_same(found, expected)
    assert is_shared == [True]


@pytest.mark.parametrize("case", ["forces", "autocast", "bfloat16", "displaced"])
def test_where_nothing_is_shared(case, is_shared):
    dtype = torch.bfloat16 if case == "bfloat16" else torch.float32
    fused = both_models("torch", dtype, **SHAPE | {"calculate_gradient": case == "forces"})[1]
    batch = make_batch("torch", compounds() if case == "displaced" else symmetric(), dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=case == "autocast"):
        fused(batch)
    assert is_shared == [False]
