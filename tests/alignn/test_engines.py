"""`Collate` on every engine."""

import numpy as np
import pytest
import torch

from lazygraph import Loader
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
