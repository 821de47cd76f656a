"""A plain `DataLoader(pin_memory=True)` leaves a batch on the device alone. "meta" stands in for the GPU."""

import copy
import io

import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.data._utils.pin_memory import pin_memory

from lazygraph.adapters import base
from lazygraph.data.prefetch import _build_and_pin
from tests.samples import copper


@pytest.fixture(params=["this torch", "an older torch"])
def release(request, monkeypatch):
    if request.param == "an older torch":
        monkeypatch.setattr(base, "lets_containers_pin_themselves", lambda: False)


@pytest.fixture(autouse=True)
def pinning_fails(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda *arguments: pytest.fail("it was pinned"))


def make_collate(name):
    if name == "alignn":
        pytest.importorskip("alignn")
        return pytest.importorskip("lazygraph.alignn").Collate(backend="torch", device="cpu")
    pytest.importorskip(name)
    return pytest.importorskip(f"lazygraph.adapters.{name}").Collate(device="cpu")


@pytest.mark.parametrize("name", ["alignn", "chgnet", "matgl"])
def test_no_collate_function_is_pinned_on_the_device(release, monkeypatch, name):
    collate = make_collate(name)
    structures = copper(properties={"target": [1.0]}, atom_properties={"forces": torch.ones(4, 3)})
    on_cpu = collate(structures)
    assert type(on_cpu) is tuple
    # Their tensors must have values, so only the decision is told of another device.
    decide = lambda batch, device: base.pinnable(batch, torch.device("meta"))  # noqa: E731
    monkeypatch.setattr(f"{type(collate).__module__}.pinnable", decide)
    batch = collate(structures)
    assert isinstance(batch, tuple)
    assert len(pin_memory(batch)) == len(on_cpu)


def test_a_batch_on_the_device_still_acts_as_a_tuple_of_tensors(release):
    batch = base.pinnable((torch.ones(2), {"f": [torch.ones(1)]}), torch.device("meta"))
    assert type(2 * batch[0]) is torch.Tensor
    assert tree_map(torch.neg, batch)[1]["f"][0].tolist() == [-1]
    assert copy.deepcopy(batch)[0].tolist() == [1, 1]
    torch.save(batch[0], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True).tolist() == [1, 1]


def test_a_loader_does_not_pin_a_pyg_batch_on_the_device():
    data = pytest.importorskip("torch_geometric.data").Data(pos=torch.ones(2, 3, device="meta"))
    assert _build_and_pin(lambda _: (data, data.pos), -1, copper())[0] is data
