"""`Collate` on every engine."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lazygraph import Loader
from lazygraph.alignn import batches
from lazygraph.structures import concatenate
from tests.alignn.collating import MARKS, STRATEGIES, collate
from tests.alignn.reference import assert_same_batch
from tests.samples import copper, mixed_batch, single

pytestmark = MARKS


def engine_sample():
    structures = mixed_batch(4, sizes=(3, 2, 5)) + copper() + single([0, 0, 0], 2.5 * np.eye(3))
    return structures.replace(
        properties={"target": torch.arange(5.0), "stress": torch.arange(45.0).view(5, 3, 3)},
        atom_properties={"forces": torch.arange(45.0).view(15, 3)},
    )


@pytest.fixture(scope="module")
def batches_of_the_cpu():
    """Module-scoped, so that it is made before `backend` changes the engine."""
    pytest.importorskip("jarvis")
    pytest.importorskip("alignn")
    return [build(engine_sample()) for build in builders_on("cpu")]


def builders_on(device):
    labels = {"target_grad": "forces", "target_stress": "stress"}
    return [collate(device=device, **{"max_neighbors": 4} | options, **labels) for options in STRATEGIES]


@pytest.mark.filterwarnings("ignore:As in ALIGNN")
def test_every_engine_gives_the_batches_of_the_cpu(batches_of_the_cpu, backend):
    for build, expected in zip(builders_on(backend.device), batches_of_the_cpu, strict=True):
        assert_same_batch([part.to("cpu") for part in build(engine_sample())], expected, tolerance=1e-5)


@pytest.mark.filterwarnings("ignore:As in ALIGNN")
@pytest.mark.parametrize("options", STRATEGIES)
@pytest.mark.parametrize("is_resident", [False, True])
def test_a_loader_with_workers_builds_on_the_gpu_what_the_cpu_does(gpu, options, is_resident):
    structures = concatenate([mixed_batch(seed) for seed in range(8)] + [copper((2, 2, 2))])
    structures = structures.replace(properties={"target": torch.arange(len(structures))})
    source, workers = (structures.to(gpu), 0) if is_resident else (structures, 2)
    on_gpu = Loader(source, collate(device=None, **options), batch_size=16, num_workers=workers)
    for batch, expected in zip(on_gpu, Loader(structures, collate(**options), batch_size=16), strict=True):
        assert {part.device for part in batch} == {gpu}
        assert_same_batch([part.to("cpu") for part in batch], expected, tolerance=1e-5)


@pytest.mark.parametrize("use_canonize", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_torch_gives_the_images_that_the_native_code_does(monkeypatch, use_canonize, dtype):
    build = collate(use_canonize=use_canonize, dtype=dtype, target="target")
    native = build(engine_sample())[0].edata["images"]
    monkeypatch.setattr(batches, "_orient_natively", batches._orient)
    torch.testing.assert_close(native, build(engine_sample())[0].edata["images"], rtol=0, atol=0)


def test_torch_gives_the_fractions_and_volumes_that_the_native_code_does():
    structures = mixed_batch(1) + single(np.empty((0, 3)), np.eye(3)) + copper()
    cell = torch.from_numpy(np.random.default_rng(0).normal(size=(len(structures), 3, 3)))
    cell[0] = 3 * torch.eye(3).roll(1, 0)  # needs pivoting
    native = batches.fractions_and_volumes(structures.replace(cell=cell))
    by_torch = batches.fractions_and_volumes(structures.replace(cell=cell.clone().requires_grad_()))
    assert all(values.requires_grad for values in by_torch)
    torch.testing.assert_close(native, by_torch, rtol=1e-12, atol=1e-12)


def test_a_batch_takes_few_calls_of_torch(monkeypatch):
    """Each would be a launch on a GPU."""
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if not function.is_view and function.overloadpacket is not torch.ops.aten.detach:
                calls.append(function.overloadpacket.__name__)
            return result

    build, structures = collate(target="target"), copper().replace(properties={"target": np.zeros(1)})
    build(structures)
    with Recording():
        build(structures)
    assert 0 < len(calls) <= 5, calls
    calls.clear()
    monkeypatch.setattr(batches, "_orient_natively", batches._orient)
    with Recording():
        build(structures)
    assert 0 < len(calls) <= 10, calls
