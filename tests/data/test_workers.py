"""The plain `DataLoader`, and what crosses between processes."""

import io
import pickle
from multiprocessing.reduction import ForkingPickler

import psutil
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split

import lazygraph
from lazygraph import BudgetSampler, Loader, Structures
from lazygraph.structures.datasets import gather
from tests.data.helpers import assert_same, builder, labelled, tensors_of
from tests.samples import copper

STRUCTURES = labelled(24)
WRAPPED = {
    "plain": STRUCTURES,
    "subset": Subset(STRUCTURES, torch.arange(23, 0, -2)),
    "split": random_split(STRUCTURES, [0.7, 0.3], torch.Generator().manual_seed(0))[0],
    "concat": ConcatDataset([Subset(STRUCTURES, range(9)), labelled(8, seed=1)]),
}


def sent(batch):
    return pickle.loads(ForkingPickler.dumps(batch))


def large_graph():
    return builder()(copper((7, 7, 7), properties={"target": [1.0]}))


def assert_builds(loader, dataset):
    for graph, indices in zip(loader, loader.batch_sampler, strict=True):
        assert_same(graph, builder()(gather(dataset, indices)))


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("num_workers", [0, 2])
def test_both_loaders_take_the_wrappers(name, num_workers):
    dataset = WRAPPED[name]
    options = {"batch_sampler": BudgetSampler(dataset, builder(), max_edges=1500), "num_workers": num_workers}
    assert_builds(DataLoader(dataset, collate_fn=builder(), **options), dataset)
    assert_builds(Loader(dataset, builder(), **options), dataset)


@pytest.mark.parametrize("name", ["plain", "subset", "split"])
def test_a_batch_is_fetched_in_one_gather(name, monkeypatch):
    calls, original = [], Structures.__getitem__
    monkeypatch.setattr(
        Structures, "__getitem__", lambda self, index: calls.append(index) or original(self, index)
    )
    assert next(iter(DataLoader(WRAPPED[name], 8, collate_fn=builder()))).num_structures == 8
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("method", "kind"),
    [("fork", DataLoader), ("spawn", DataLoader), ("forkserver", DataLoader), ("spawn", Loader)],
)
@pytest.mark.slow
def test_persistent_workers_of_every_start_method(method, kind, tmp_path):
    STRUCTURES.save(tmp_path / "store")
    in_memory = labelled(5, seed=1)
    dataset = ConcatDataset([lazygraph.load(tmp_path / "store"), in_memory])
    options = {"build" if kind is Loader else "collate_fn": builder(), "multiprocessing_context": method}
    loader = kind(dataset, batch_size=6, num_workers=1, persistent_workers=True, **options)
    for _ in range(2):
        assert_builds(loader, dataset)
    assert in_memory.positions.is_shared() == (method != "fork"), "a worker was sent its own copy"


def test_a_store_crosses_as_its_path(tmp_path):
    copper((9, 9, 9)).save(tmp_path / "store")
    store = lazygraph.load(tmp_path / "store")
    assert len(ForkingPickler.dumps(store)) < 1000
    assert_same(sent(store), store)


@pytest.mark.parametrize("cells", [2, 12])
@pytest.mark.parametrize("collate", [Structures.from_objects, builder()])
def test_a_batch_holds_one_descriptor_at_most_and_its_labels_none(cells, collate):
    structures = copper((cells,) * 3, properties={f"label{index}": [1.0] for index in range(20)})
    loader = DataLoader(
        Subset(structures, [0] * 8), collate_fn=collate, num_workers=1, persistent_workers=True
    )
    assert sum(1 for _ in loader) == 8
    before = psutil.Process().num_fds()
    batches = list(loader)
    assert psutil.Process().num_fds() - before <= (8 if cells == 12 else 0)
    assert_same(batches[-1], collate(structures))
    labels = [batch.properties for batch in batches]
    del batches
    assert psutil.Process().num_fds() <= before
    assert [each["label7"].item() for each in labels] == [1.0] * 8


@pytest.mark.parametrize("rows", [0, 3, 2**17])
def test_every_kind_of_tensor_crosses(rows):
    values = torch.arange(2.0 * rows).reshape(1, 2, rows)
    properties = {
        str(dtype): values.to(dtype) for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.float64)
    }
    properties |= {
        "strided": values.mT,
        "conjugate": (values * 1j).conj(),
        "leaf": values.clone().requires_grad_(),
    }
    structures = copper(properties=properties)
    received = sent(structures)
    assert_same(received, structures)
    assert received.properties["leaf"].requires_grad


def test_the_tensors_of_a_received_batch_are_independent():
    graph = large_graph()
    received = sent(graph)
    scale = torch.ones((), requires_grad=True)
    loss = (scale * received.cosines).sum()
    received.vectors.zero_()
    loss.backward()
    assert graph.vectors.any()
    graph.vectors.zero_()
    assert_same(received, graph)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors_of(received).values())


def test_a_received_batch_can_be_saved_and_sent_on():
    graph = large_graph()
    received, file = sent(graph), io.BytesIO()
    torch.save(received, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=False), graph)
    assert_same(pickle.loads(pickle.dumps(received)), graph)
    assert_same(sent(received), graph)
    assert torch.equal(sent(received.cosines), graph.cosines)
