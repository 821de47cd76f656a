"""The ways that tensors take into a graph on the device."""

import pytest
import torch

from lazygraph import LineGraph, Nearest, Radius
from tests.emulation.driver import Resident
from tests.engine.checks import assert_identical, assert_matches_oracle
from tests.samples import copper, mixed_batch


@pytest.fixture
def to_device(backend):
    if backend.name not in ("emulated", "cuda"):
        pytest.skip("only the CUDA engine uploads")
    return (
        (lambda tensor: tensor.cuda())
        if backend.name == "cuda"
        else (lambda tensor: tensor.as_subclass(Resident))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_tensors_on_the_device_are_copied_from_any_address(backend, to_device, dtype):
    batch, types = copper((3, 3, 2)), (torch.uint8, torch.int32, torch.float32, torch.float64)
    wanted = {str(kind): torch.arange(3 * 72 + 1).to(kind) for kind in types}
    resident = batch._map_tensors(to_device)
    resident.atom_properties = {name: to_device(values)[1:].view(72, 3) for name, values in wanted.items()}
    resident.atom_properties["strided"] = resident.atom_properties["torch.int32"][:, 0]
    graph = backend.build(resident, Radius(1.0), dtype=dtype)
    assert_identical(graph, backend.build(batch, Radius(1.0), dtype=dtype))
    for name, values in wanted.items():
        expected = (
            values.to(torch.promote_types(dtype, torch.float32)) if values.is_floating_point() else values
        )
        torch.testing.assert_close(graph.atom_properties[name].flatten(), expected[1:], rtol=0, atol=0)
    assert graph.atom_properties["strided"].tolist() == list(range(1, 217, 3))


@pytest.mark.usefixtures("to_device")
def test_pinned_memory_grows_and_is_used_again(backend):
    for width in (1, 50_000, 3):
        values = torch.arange(4 * width).view(4, width)
        graph = backend.build(copper(atom_properties={"wide": values}), Radius(3.0))
        assert torch.equal(graph.atom_properties["wide"], values)
        assert graph.num_edges.tolist() == [48]


@pytest.mark.usefixtures("to_device")
def test_counts_pass_over_empty_structures(backend):
    batch, rules = mixed_batch(0, sizes=(0, 0, 3, 0, 0, 2, 1, 0)), (Nearest(2), LineGraph())
    assert_matches_oracle(backend.build(batch, *rules), batch, *rules)
