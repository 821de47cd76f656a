"""A refusal carries the index of its structure, through chunks, workers and pickles."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from lazygraph import (
    BudgetSampler,
    GraphBuilder,
    GraphTooLargeError,
    LineGraph,
    Loader,
    Radius,
    StructureError,
)
from lazygraph.alignn import Collate
from lazygraph.engine.cpu import CpuEngine
from lazygraph.features import ElementTable
from lazygraph.structures import concatenate
from tests.samples import copper, single

BROKEN = {
    "not finite": single([np.nan, 0, 0]),
    "dependent": single([0, 0, 0], np.ones((3, 3))),
    "neighbors": single([0, 0, 0], 0.05 * np.eye(3)),
}


def builder(**options):
    return GraphBuilder(Radius(3.5), LineGraph(), dtype=torch.float64, device="cpu", **options)


def with_broken(cause, index=5):
    return concatenate([*[copper()] * index, BROKEN[cause], copper()])


@pytest.mark.parametrize("cause", BROKEN)
def test_a_refusal_has_the_index_of_its_structure(backend, cause):
    build = backend.builder(Radius(3.0))
    for call in (build, build.count, lambda batch: build.padded(batch, max_edges=400).check()):
        with pytest.raises((StructureError, GraphTooLargeError), match=cause) as caught:
            call(with_broken(cause, 2))
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (caught.value.index, copy.index, str(copy)) == (2, 2, str(caught.value))


@pytest.mark.parametrize("kind", [StructureError, GraphTooLargeError])
def test_the_index_survives_the_pickling_that_dask_installs(kind):
    rebuild, arguments, state = pytest.importorskip("tblib.pickling_support").pickle_exception(
        kind("text", index=2)
    )
    copy = rebuild(*arguments)
    assert (type(copy), str(copy), state) == (kind, "text", {"index": 2})


def test_the_index_counts_through_all_chunks(monkeypatch):
    monkeypatch.setattr(CpuEngine, "atoms_counted_at_once", 8)
    monkeypatch.setattr("lazygraph.structures.datasets._GATHERED_AT_ONCE", 4)
    build, batch = builder(), with_broken("dependent", 7)
    for dataset in (batch, ConcatDataset([batch[:3], batch[3:]])):
        for call in (build.count, lambda dataset: BudgetSampler(dataset, build, max_edges=999)):
            with pytest.raises(StructureError) as caught:
                call(dataset)
            assert caught.value.index == 7


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["pure_torch", "radius_graph"])
def test_the_index_counts_through_alignns_chunks(monkeypatch, strategy):
    pytest.importorskip("alignn")
    monkeypatch.setattr("lazygraph.alignn.graphs._ATOMS_SEARCHED_AT_ONCE", 8)
    monkeypatch.setattr("lazygraph.structures.datasets._GATHERED_AT_ONCE", 4)
    collate = Collate(neighbor_strategy=strategy, cutoff=3.0, backend="torch", device="cpu")
    with pytest.raises(StructureError, match="dependent") as caught:
        collate.count(with_broken("dependent", 7))
    assert caught.value.index == 7


def test_other_refusals_have_an_index_too():
    batch = copper() + copper((2, 1, 1)).replace(numbers=[29] * 8) + copper()
    for call in (
        builder(max_bytes=1000),
        builder(atom_features={"z": ElementTable.one_hot(["C"])}),
        lambda batch: builder().padded(batch, max_edges=9, max_triplets=9).check(),
        lambda batch: BudgetSampler(batch, builder(), max_atoms=5),
        lambda batch: builder()([(batch[0], 1.0), (batch[1], "high")]),
    ):
        with pytest.raises((StructureError, GraphTooLargeError)) as caught:
            call(batch)
        assert caught.value.index == 1
    assert StructureError("A file is broken.").index is None


@pytest.mark.parametrize("cause", ["dependent", "neighbors"])
@pytest.mark.parametrize("kind", [DataLoader, Loader])
def test_the_index_arrives_from_a_worker(kind, cause):
    options = {"collate_fn" if kind is DataLoader else "build": builder(), "multiprocessing_context": "fork"}
    with pytest.raises((StructureError, GraphTooLargeError), match=cause) as caught:
        list(kind(with_broken(cause), batch_size=3, num_workers=1, **options))
    assert caught.value.index == 2
