"""`get_train_val_loaders` beside ALIGNN's, alone and under ALIGNN's unmodified trainer."""

import copy
import inspect
import json

import pytest
import torch

from lazygraph import Loader, StructureError, Structures
from lazygraph.alignn import get_train_val_loaders
from tests.alignn import reference
from tests.alignn.reference import TINY_MODEL, assert_same_batch, prototype_records
from tests.samples import copper

pytestmark = [reference.QUIET, pytest.mark.usefixtures("in_a_folder_of_its_own")]


def our_loaders(records, **options):
    options = {"target": "target", "output_dir": "ours", "pin_memory": False, "device": "cpu"} | options
    return get_train_val_loaders(dataset_array=records, **options)


def both_loaders(records, **options):
    import alignn.data

    options = {"target": "target", "pin_memory": False, "cutoff": 4.0} | options
    theirs = alignn.data.get_train_val_loaders(
        dataset_array=copy.deepcopy(records), output_dir="theirs", **options
    )
    return our_loaders(records, **options), theirs


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_signature_is_alignns():
    import alignn.data

    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]
        for function in (get_train_val_loaders, alignn.data.get_train_val_loaders)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_seed": 7, "train_ratio": 0.5, "val_ratio": 0.2, "filename": "A", "use_pure_torch": True},
        {"keep_data_order": True, "n_train": 9, "n_val": 4, "n_test": 3, "line_graph": False},
        {"target_multiplication_factor": -3.0, "atom_features": "basic", "standardize": True},
        {"target_multiplication_factor": 2.0, "classification_threshold": 4.0},
    ],
)
@pytest.mark.slow
def test_splits_batches_and_side_files_are_alignns(tmp_path, options):
    records = [record | {"jid": place} for place, record in enumerate(prototype_records())]
    for place, missing in [(2, "na"), (5, None), (11, float("nan")), (12, None)]:
        records[place]["target"] = missing
    before = repr(records)
    with pytest.warns(UserWarning, match="4 of 24 structures have no 'target'"):
        ours, theirs = both_loaders(records, batch_size=2, **options)
    assert repr(records) == before
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")
    for our_loader, their_loader in zip(ours[:3], theirs[:3], strict=True):
        if their_loader is None:
            assert our_loader is None
            continue
        assert isinstance(our_loader, Loader)
        assert our_loader.dataset.ids == their_loader.dataset.ids
        assert len(our_loader) == len(their_loader)
        for our_batch, their_batch in zip(*map(seeded_epochs, (our_loader, their_loader)), strict=True):
            assert_same_batch(our_batch, their_batch)


def seeded_epochs(*loaders, epochs=1):
    torch.manual_seed(0)
    return [batch for _ in range(epochs) for loader in loaders for batch in loader]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_later_epochs_have_alignns_shuffles(workers):
    both = both_loaders(prototype_records(20), batch_size=2, workers=workers, use_pure_torch=True)
    ours, theirs = (
        [batch[-1].tolist() for batch in seeded_epochs(*loaders[:3], epochs=3)] for loaders in both
    )
    assert ours == theirs
    assert ours[: len(ours) // 3] != ours[-len(ours) // 3 :]


def test_several_targets_are_alignns(tmp_path):
    records = [
        record | {"target": [record["target"], place]} for place, record in enumerate(prototype_records(20))
    ]
    ours, theirs = both_loaders(records, batch_size=2)
    assert_same_batch(next(iter(ours[1])), next(iter(theirs[1])))
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")


def test_no_structure_is_lost_and_the_held_out_ones_are_alignns():
    ours, theirs = both_loaders(prototype_records(19), batch_size=2)
    our_ids, their_ids = ([loader.dataset.ids for loader in each[:3]] for each in (ours, theirs))
    assert (list(map(len, our_ids)), list(map(len, their_ids))) == ([17, 1, 1], [15, 1, 1])
    assert [our_ids[0][:15], *our_ids[1:]] == their_ids
    assert [len(batch[-1]) for batch in ours[1]] == [1]


def test_the_validation_set_is_never_the_training_set():
    assert [len(loader.dataset) for loader in our_loaders(prototype_records(6))[:3]] == [4, 1, 1]
    with pytest.warns(UserWarning, match="validation set is empty"):
        train, val, test, _ = our_loaders(prototype_records(6), n_val=0, n_test=0)
    assert (len(train.dataset), list(val), test) == (6, [], None)


def test_the_split_of_a_trained_run_is_not_overwritten(tmp_path):
    our_loaders(prototype_records())
    (tmp_path / "ours" / "best_model.pt").touch()
    before = files_in(tmp_path / "ours")
    our_loaders(prototype_records())
    with pytest.raises(ValueError, match="ours holds a run that was trained on other sets"):
        our_loaders(prototype_records(), split_seed=1)
    assert files_in(tmp_path / "ours") == before


@pytest.mark.parametrize("name", ["alignn_atomwise", "alignn_atomwise_pure"])
@pytest.mark.parametrize("is_force_field", [False, True])
@pytest.mark.slow
def test_the_trainer_gives_the_same_losses_for_three_epochs(tmp_path, name, is_force_field):
    from alignn.config import TrainingConfig
    from alignn.train import train_dgl

    records, model, options = prototype_records(), {"calculate_gradient": False, "gradwise_weight": 0}, {}
    if is_force_field:
        records = [record | {"atomwise_grad": record["forces"]} for record in reference.force_records()[:14]]
        model = {"stresswise_weight": 0.05}
        options = {
            "neighbor_strategy": "radius_graph",
            "target_grad": "atomwise_grad",
            "target_stress": "stresses",
        }
    sizes = {"batch_size": 2, "n_train": 9, "n_val": 2, "n_test": 2}
    both = both_loaders(records, use_pure_torch="pure" in name, **sizes, **options)
    for folder, loaders in zip(("ours", "theirs"), both, strict=True):
        config = TrainingConfig(epochs=3, output_dir=folder, model={"name": name, **TINY_MODEL, **model})
        train_dgl(config, train_val_test_loaders=list(loaders))
    reference.assert_same_training(tmp_path / "ours", tmp_path / "theirs")
    force_loss, stress_loss = json.loads((tmp_path / "ours/history_train.json").read_text())[0][3:5]
    assert (force_loss > 0 and stress_loss > 0) == is_force_field


def test_structures_are_shared_and_reduced_only_if_asked(tmp_path):
    structures = Structures.from_objects([(copper(), place) for place in range(10)]).replace(
        ids=list("abcdefghij")
    )
    for primitive, atoms in [(False, 4), (True, 1)]:
        train, _, test, prepare_batch = our_loaders(
            structures, batch_size=4, keep_data_order=True, primitive=primitive
        )
        assert (train.dataset.dataset is structures) != primitive
        assert list(test.dataset.ids) == ["j"]
        (g, lg), targets = prepare_batch(next(iter(test)), device="cpu")
        assert (g.num_nodes(), lg.num_nodes(), targets.tolist()) == (atoms, g.num_edges(), [9.0])
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]


def test_a_broken_structure_is_refused_before_training():
    broken = copper(ids=["odd"]).replace(cell=torch.ones(1, 3, 3))
    with pytest.raises(StructureError, match="odd"):
        our_loaders([(copper(), 0.0)] * 10 + [(broken, 0.0)])


def test_ranks_share_out_the_training_set():
    pairs = [(copper(), place) for place in range(20)]
    ranks = [
        our_loaders(pairs, batch_size=3, n_test=2, keep_data_order=True, world_size=2, rank=rank)
        for rank in (0, 1)
    ]
    seen = [
        [torch.cat([batch[-1] for batch in loader]).tolist() for loader in loaders[:3]] for loaders in ranks
    ]
    (train_0, val_0, test_0), (train_1, val_1, test_1) = seen
    assert len(train_0) == len(train_1)
    assert sorted(train_0 + train_1) == list(range(16))
    assert val_0 == val_1 == [16, 17]
    assert test_0 == test_1 == [18, 19]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save_dataloader": True}, "no graph to save"),
        ({"n_train": 30}, "30, 2 and 2 structures, but only 24"),
        ({"val_ratio": 0.7, "test_ratio": 0.7}, "would have 0, 16 and 16"),
        ({"n_train": 0}, "training set is empty"),
        ({"val_ratio": None}, "n_val and val_ratio are both None"),
        ({"standard_scalar_and_pca": True}, "scales its predictions but not its targets"),
        ({"id_tag": "id"}, "Record 0 has no 'id'"),
        ({"target": "gap"}, "no label 'gap'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        our_loaders(prototype_records(), **options)


@pytest.mark.parametrize(("option", "key"), [("target_grad", "forces"), ("target_stress", "stresses")])
def test_a_label_that_one_record_lacks_is_refused_before_training(option, key):
    records = [
        record | {"forces": record["atoms"]["coords"], "stresses": record["atoms"]["lattice_mat"]}
        for record in prototype_records()
    ]
    del records[7][key]
    with pytest.raises(StructureError, match=f"{records[7]['jid']} lacks '{key}'"):
        our_loaders(records, **{option: key})
