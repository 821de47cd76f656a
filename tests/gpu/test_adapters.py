"""Each adapter's batch on either GPU, through a `Loader`, against its batch on the CPU."""

import importlib

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from lazygraph import GraphBuilder, LineGraph, Loader, Radius
from lazygraph.adapters import cgcnn, mace, nequip, sevennet
from lazygraph.data.prefetch import tensors_in
from tests.adapters.inputs import made_up_crystals
from tests.adapters.packages import need
from tests.alignn.reference import assert_same_batch
from tests.data.helpers import assert_same

CRYSTALS = made_up_crystals()
ELEMENTS, CUTOFF = [3, 8, 14, 26], 4.0


def batch_on(device, collate):
    [batch] = Loader(CRYSTALS, collate, batch_size=len(CRYSTALS))
    # PyG keeps the tables by which it splits a batch on the host.
    fields = batch.to_dict() if hasattr(batch, "_slice_dict") else batch
    assert {tensor.device for tensor in tensors_in(fields)} == {torch.device(device)}
    return fields


def in_any_order_of_edges(batch):
    """Return a table with a sorted row for each edge, and the tensors that are not about edges."""
    num_edges = GraphBuilder(Radius(CUTOFF), device="cpu").count(CRYSTALS).num_edges.sum().item()
    columns, others = [torch.zeros(num_edges, 1)], []
    # One tensor may stand under several keys, and `tensors_in` would then give it once.
    for tensor in (tensor for field in tree_leaves(batch) for tensor in tensors_in(field)):
        if num_edges in tensor.shape:
            columns.append(tensor.cpu().movedim(tensor.shape.index(num_edges), 0).reshape(num_edges, -1))
        else:
            others.append(tensor.cpu())
    table = torch.cat([column.double() for column in columns], dim=1)
    return table[np.lexsort(table.numpy().round(3).T)], others


def make_collate(name, device, request):
    if name in ("mace", "sevenn"):
        request.getfixturevalue("model_packages")
        need(name)
    if name == "matgl":
        pytest.importorskip("matgl")
        return importlib.import_module("lazygraph.adapters.matgl").Collate(cutoff=CUTOFF, device=device)
    if name == "pyg":
        pytest.importorskip("torch_geometric")
        return lambda structures: GraphBuilder(Radius(CUTOFF), device=device)(structures).to_pyg()
    makers = {
        "cgcnn": lambda: cgcnn.Collate(target="energy", device=device),
        "mace": lambda: mace.Collate(ELEMENTS, CUTOFF, device=device),
        "nequip": lambda: nequip.Collate(["Li", "O", "Si", "Fe"], CUTOFF, device=device),
        "sevenn": lambda: sevennet.Collate(CUTOFF, atomic_numbers=ELEMENTS, device=device),
    }
    return makers[name]()


@pytest.mark.parametrize("name", ["cgcnn", "mace", "matgl", "nequip", "pyg", "sevenn"])
def test_an_adapter_gives_the_batch_of_the_cpu(each_gpu, name, request):
    found, expected = (batch_on(device, make_collate(name, device, request)) for device in (each_gpu, "cpu"))
    torch.testing.assert_close(
        in_any_order_of_edges(found), in_any_order_of_edges(expected), rtol=0, atol=1e-5, equal_nan=True
    )


def test_chgnet_gets_the_batch_of_the_cpu(each_gpu):
    pytest.importorskip("chgnet")
    from lazygraph.adapters.chgnet import Collate
    from tests.adapters.test_chgnet import edges_and_angles

    def describe(device):
        graphs, targets = batch_on(device, Collate(atom_graph_cutoff=CUTOFF, device=device))
        floats = [[(graph.atom_frac_coord, graph.lattice, graph.atomic_number) for graph in graphs], targets]
        return [edges_and_angles(graph) for graph in graphs], [tensor.cpu() for tensor in tensors_in(floats)]

    (topology, values), (expected_topology, expected_values) = describe(each_gpu), describe("cpu")
    assert topology == expected_topology
    torch.testing.assert_close(values, expected_values)


def test_alignn_gets_the_batch_of_the_cpu(each_gpu):
    pytest.importorskip("alignn")
    from lazygraph.alignn import Collate

    options = {"target": "energy", "target_grad": "forces", "backend": "torch", "max_neighbors": 4}
    found, expected = (batch_on(device, Collate(**options, device=device)) for device in (each_gpu, "cpu"))
    assert_same_batch([part.to("cpu") for part in found], expected, tolerance=1e-5)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_loader_builds_on_its_builders_gpu(each_gpu, num_workers):
    build = GraphBuilder(Radius(CUTOFF), LineGraph(3.0), device=each_gpu)
    on_cpu = GraphBuilder(Radius(CUTOFF), LineGraph(3.0), device="cpu")
    for start, graph in zip(
        (0, 2), Loader(CRYSTALS, build, batch_size=2, num_workers=num_workers), strict=True
    ):
        assert graph.device == each_gpu
        assert_same(graph, build(CRYSTALS[start : start + 2]))
        expected = on_cpu(CRYSTALS[start : start + 2])
        for name in ("distances", "cosines"):
            torch.testing.assert_close(
                getattr(graph, name).cpu().sort()[0], getattr(expected, name).sort()[0]
            )
    assert torch.cuda.current_device() == 0
