"""`Collate` and ALIGNN's loaders under budgets, torch's wrappers and ranks."""

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from lazygraph import BudgetSampler, GraphTooLargeError, Loader
from lazygraph.alignn import get_train_val_loaders
from lazygraph.structures import concatenate
from tests.alignn.collating import MARKS, STRATEGIES, collate
from tests.alignn.reference import prototype_records
from tests.samples import copper, mixed_batch, single

pytestmark = MARKS


def sizes_of(batch):
    g, lg, *_ = batch
    return [len(g.ndata["atom_features"]), len(g.edata["r"]), len(lg.edata["h"])]


@pytest.mark.parametrize("options", STRATEGIES)
@pytest.mark.filterwarnings("ignore:As in ALIGNN")
def test_counts_are_the_sizes_of_the_graphs(options, monkeypatch):
    monkeypatch.setattr("lazygraph.alignn.graphs._ATOMS_SEARCHED_AT_ONCE", 16)
    structures = mixed_batch(3) + copper() + single([[0, 0, 0], [0, 0, 1], [0, 0, 9]]) + single([0, 0, 0])
    build = collate(**options)
    expected = [sizes_of(build(structure)) for structure in structures]
    assert torch.stack(collate(**options, max_bytes=1).count(structures), 1).tolist() == expected
    assert torch.stack(build.count(Subset(structures, [9, 0])), 1).tolist() == [expected[9], expected[0]]
    assert [len(counts) for counts in build.count(structures[:0])] == [0] * 3


@pytest.mark.parametrize("workers", [0, 1])
def test_records_are_loaded_under_a_triplet_budget(workers):
    records = [record | {"target": place} for place, record in enumerate(prototype_records())]
    build, dataset = collate(), ConcatDataset([records[:3], records[3:]])
    largest = int(build.count(records).num_triplets.max())
    sampler = BudgetSampler(dataset, build, max_triplets=2 * largest)
    batches = list(Loader(dataset, build, batch_sampler=sampler, num_workers=workers))
    assert [batch[-1].tolist() for batch in batches] == list(sampler)
    assert largest < max(sizes_of(batch)[2] for batch in batches) <= 2 * largest
    with pytest.raises(GraphTooLargeError, match=f"has {largest:,}"):
        BudgetSampler(records, build, max_triplets=largest - 1)
    with pytest.raises(ValueError, match="no LineGraph"):
        BudgetSampler(records, collate(line_graph=False), max_triplets=largest)


def test_alignns_loaders_take_torchs_wrappers(tmp_path):
    def training_ids(dataset):
        options = {"target": "target", "use_pure_torch": True, "output_dir": tmp_path}
        return list(get_train_val_loaders(dataset_array=dataset, **options)[0].dataset.ids)

    records = [record | {"target": 1.0, "jid": place} for place, record in enumerate(prototype_records())]
    assert training_ids(Subset(records, [4, 0, 2])) == training_ids([records[4], records[0], records[2]])
    crystals = concatenate([copper(ids=[name], properties={"target": [1.0]}) for name in "abc"])
    wrapped = ConcatDataset([Subset(crystals, [2]), crystals[:2]])
    assert training_ids(wrapped) == training_ids(crystals[[2, 0, 1]])


def test_ranks_shuffle_anew_for_a_trainer_that_sets_no_epoch(tmp_path):
    crystals = concatenate([copper(properties={"target": [float(place)]}) for place in range(9)])
    options = {"target": "target", "use_pure_torch": True, "output_dir": tmp_path, "world_size": 2}
    first, second = (
        get_train_val_loaders(
            dataset_array=crystals, rank=rank, train_ratio=1.0, val_ratio=0, test_ratio=0, **options
        )[0]
        for rank in (0, 1)
    )

    def epoch():
        return [target for loader in (first, second) for batch in loader for target in batch[-1].tolist()]

    epochs = [epoch() for _ in range(3)]
    assert [len(set(targets)) for targets in epochs] == [8] * 3
    assert set().union(*epochs) == set(range(9))
    for loader in (first, second):
        loader.sampler.set_epoch(1)
    assert epoch() == epoch() == epochs[1]
