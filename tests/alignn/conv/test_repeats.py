"""Rows that repeat are computed once, and the results are the plain model's."""

import sys
from functools import partial

import pytest
import torch

from lazygraph.alignn.conv import products
from lazygraph.alignn.conv.products import map_distinct
from lazygraph.benchmark.prototypes import load_prototypes
from tests.alignn import reference
from tests.alignn.conv.models import KINDS, assert_same, both_models, compare, make_batch

pytestmark = [reference.QUIET, pytest.mark.filterwarnings("error:.*fuse", "ignore:The structures have no")]


def symmetric():
    return load_prototypes()[2:6]


def models(kind, dtype=torch.float64, forces=False):
    return both_models(kind, dtype, calculate_gradient=forces, hidden_features=16)


@pytest.fixture
def sharers(monkeypatch, small_chunks):
    """The parts of a fused model that were spared some rows."""
    names, find = set(), products.find_repeats

    def noting(rows):
        distinct, kinds = find(rows)
        if len(distinct) < len(rows):
            is_for_nodes = sys._getframe(1).f_code is map_distinct.__code__
            names.add("embeddings" if rows.ndim == 1 else "nodes" if is_for_nodes else "edges")
        return distinct, kinds

    monkeypatch.setattr(products, "find_repeats", noting)
    return names


def count_computed(rows):
    """Return how many of the rows are computed, having checked that each gets its own result."""
    counts = []
    found = map_distinct(lambda it: counts.append(len(it)) or -it, rows)
    torch.testing.assert_close(found, -rows, rtol=0, atol=0, equal_nan=True)
    return sum(counts)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("width", [1, 13, 256])
def test_nearly_all_repeats_are_found(width, dtype):
    torch.manual_seed(0)
    rows = torch.randn(100, width, dtype=dtype)[torch.randperm(1000) % 100]
    assert 100 <= count_computed(rows) < 130


@pytest.mark.parametrize("column", [0, 255])
def test_one_bit_tells_rows_apart(column):
    rows = torch.ones(40, 256)
    rows[10:20, column], rows[30:, column] = 1 + torch.finfo().eps, torch.nan
    assert count_computed(rows) <= 4


@pytest.mark.parametrize(
    "rows",
    [
        torch.ones(0, 8),
        torch.arange(80.0).view(10, 8),
        torch.arange(10.0).repeat(8, 1).T,
        torch.ones(10, 8, requires_grad=True),
        torch.ones(10, 8, dtype=torch.bfloat16),
    ],
    ids=["empty", "distinct", "strided", "each with its own gradient", "bfloat16"],
)
def test_where_all_rows_are_computed(rows):
    assert count_computed(rows) == len(rows)


def test_all_rows_are_computed_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert count_computed(torch.ones(10, 8)) == 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_training_and_prediction(kind, dtype, sharers):
    plain, fused = models(kind, dtype)
    new_batch = partial(make_batch, kind, symmetric(), dtype)
    expected = compare(plain, fused, new_batch)
    with torch.inference_mode():
        assert_same({"out": fused(new_batch())["out"]}, {"out": expected["out"]})
    assert sharers == {"embeddings", "nodes", "edges"}


def test_forces_share_products_but_no_angle(sharers):
    compare(*models("torch", forces=True), partial(make_batch, "torch", symmetric()))
    assert sharers == {"nodes", "edges"}


def test_a_hook_sees_a_row_for_every_angle_and_may_change_each(sharers):
    both = models("torch")
    for model in both:
        model.angle_embedding.register_forward_hook(lambda _, __, z: z + torch.arange(len(z))[:, None].sin())
    compare(*both, partial(make_batch, "torch", symmetric()))
    assert sharers == {"nodes", "edges"}


def test_the_embedding_alone_takes_a_column_of_cosines():
    expected, found = (model.angle_embedding(torch.ones(9, 1).double()) for model in models("torch"))
    torch.testing.assert_close(found, expected)


def test_a_loss_on_the_gradients_of_the_weights(sharers):
    def second_gradients(model):
        weights = dict(model.angle_embedding.named_parameters())
        out = model(make_batch("torch", symmetric()))["out"]
        first = torch.autograd.grad(out.sum(), list(weights.values()), create_graph=True)
        second = torch.autograd.grad(sum(it.square().sum() for it in first), list(weights.values()))
        return dict(zip(weights, second, strict=True))

    expected, found = map(second_gradients, models("torch"))
    assert_same(found, expected)
    assert "embeddings" in sharers
