"""No structure is lost between the sets, and none that a model has learnt is used to judge it."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, make_supercell, molecule

from lazygraph import StructureError, Structures
from lazygraph.alignn.config import Config
from lazygraph.alignn.train import groups
from lazygraph.alignn.train.sets import SplitOptions
from lazygraph.benchmark.prototypes import load_prototypes
from tests.alignn.commands import read_json, read_rows, run, salts, train_quickly, write_salts

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def identical(frames):
    structures = Structures.from_objects(frames)
    return groups.group_identical(groups.fingerprints_of(structures, np.arange(len(structures)))).tolist()


def disguised(atoms, seed):
    """The same crystal in a skewed supercell, turned, moved, reordered and rounded as by a file."""
    random = np.random.default_rng(seed)
    atoms = make_supercell(atoms, [[1, 1, 0], [0, 2, 1], [0, 0, 1]]) if atoms.pbc.all() else atoms.copy()
    atoms.rotate(random.uniform(0, 360), random.normal(size=3), rotate_cell=True)
    atoms.positions = (atoms.positions + random.normal(size=3)).round(4)
    return atoms[random.permutation(len(atoms))]


def divide(structures, restart=None, config=None, **flags):
    """Return the set of each structure."""
    divided = SplitOptions(**flags).divide(
        structures, np.arange(len(structures)), config or Config(), restart
    )
    names = {int(row): name for name, rows in divided.record.sets.items() for row in rows}
    assert len(names) == len(divided.record.rows)
    return [names.get(row) for row in range(len(structures))]


def sets_of(folder):
    return {row["id"]: row["split"] for row in read_rows(folder, "predictions.csv")}


def test_a_structure_is_recognized_in_any_disguise_and_in_no_other():
    crystals = load_prototypes()
    frames = [
        *crystals[crystals.num_atoms <= 12][:80].to_ase(),
        molecule("H2O"),
        molecule("C2H6"),
        Atoms("H"),
    ]
    originals = identical(frames)
    assert len(set(originals)) >= len(frames) - 2  # The library has a few crystals under two names.
    copies = [disguised(atoms, seed) for seed, atoms in enumerate(frames)]
    assert identical(frames + copies) == 2 * originals


def test_similar_structures_are_told_apart():
    fcc, hcp = bulk("Cu", "fcc", 2.5 * 2**0.5), bulk("Cu", "hcp", 2.5, covera=(8 / 3) ** 0.5)
    frames = [fcc, hcp, bulk("Ni", "fcc", 2.5 * 2**0.5), bulk("Cu", "fcc", 2.51 * 2**0.5)]
    for second in (1, 2, 13):  # Two gold atoms, at three distances.
        frames.append(fcc.repeat(4))
        frames[-1].symbols[[0, second + 8 * (second > 2)]] = "Au"
    for seed in range(50):
        frames.append(fcc.repeat(4))
        frames[-1].rattle(0.01, seed=seed)
    assert identical(frames) == list(range(len(frames)))


def test_a_dense_trajectory_does_not_become_one_group(monkeypatch):
    line = np.linspace(0, 1, 20_000, dtype=np.float32)[:, None] * np.ones(groups.WIDTH, np.float32)
    sorted_rows, ptp = [], np.ptp
    monkeypatch.setattr(np, "ptp", lambda rows, axis: sorted_rows.append(len(rows)) or ptp(rows, axis))
    found = groups.group_identical(np.concatenate([line, line[::7]]))
    assert np.array_equal(found[len(line) :], found[: len(line) : 7])
    assert np.bincount(found).max() < 50
    assert sum(sorted_rows) < 20 * len(found), "each is looked at only a few times"


def test_joined_groups_are_the_connected_components():
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    names = np.random.default_rng(0).integers(0, 400, (2, 500)).astype(str)
    first, second = map(groups.group_by_name, names)
    links = coo_array(
        (np.ones(1000), (np.tile(np.arange(500), 2), np.concatenate([first, second]))), (500, 500)
    )
    expected = groups.group_by_name(connected_components(links, directed=False)[1].astype(str))
    assert np.array_equal(groups.join(first, second), expected)


@pytest.mark.parametrize(
    ("count", "config", "sizes"),
    [
        (19, {}, (17, 1, 1)),
        (19, {"train_ratio": 0.8}, (17, 1, 1)),
        (20, {"val_ratio": 0.05, "test_ratio": 0.25}, (14, 1, 5)),
        (20, {"train_ratio": 0.5}, (10, 2, 2)),
        (20, {"n_val": 0, "n_test": 0}, (20, 0, 0)),
        (5, {}, (3, 1, 1)),
        (2, {}, (2, 0, 0)),
    ],
)
def test_the_sizes_of_the_sets(count, config, sizes):
    counts = Counter(divide(Structures.from_objects(salts(count)), config=Config(**config)))
    assert (counts["train"], counts["val"], counts["test"]) == sizes


def test_a_sorted_table_is_shuffled_unless_the_config_says_otherwise():
    structures = Structures.from_objects(salts(40))
    for config, is_last in (({}, False), ({"keep_data_order": True}, True)):
        config = Config.from_dict(config | {"model": {"name": "alignn_atomwise"}})
        assert (divide(structures, config=config)[-4:] == ["test"] * 4) == is_last


@pytest.mark.parametrize("flags", [{}, {"folds": 4, "fold": 1}, {"group": ""}])
def test_copies_stay_on_one_side(flags):
    frames = salts(20)
    found = divide(
        Structures.from_objects(frames + [disguised(atoms, 0) for atoms in frames]).replace(ids=None), **flags
    )
    assert found[:20] == found[20:]
    assert Counter(found)["val"] == 4


@pytest.mark.parametrize(
    ("field", "flags"),
    [("mp_id", {}), ("source_file", {}), ("id", {}), ("id@", {}), ("family", {"group": "family"})],
)
def test_the_frames_of_a_material_or_a_file_stay_on_one_side(field, flags):
    names = [f"m{place % 12}" for place in range(60)]
    structures = Structures.from_objects(salts(60))
    if field.startswith("id"):
        ids = names if field == "id" else [f"{name}.xyz@{place}" for place, name in enumerate(names)]
        structures = structures.replace(ids=ids)
    else:
        structures = structures.replace(tags={field: names})
    found = divide(structures, **flags)
    assert found == found[:12] * 5
    assert Counter(found) == {"train": 50, "val": 5, "test": 5}
    assert len(set(zip(names, divide(structures, group=""), strict=True))) > 12


def test_a_few_groups_are_held_out_only_on_request():
    structures = Structures.from_objects(salts(40)).replace(tags={"group": list("abcd") * 10})
    assert Counter(divide(structures)) == {"train": 32, "val": 4, "test": 4}
    assert sorted(divide(structures, group="group")[:4]) == ["test", "train", "train", "val"]
    with pytest.raises(StructureError, match="leaves 2 groups"):
        divide(structures.replace(tags={"group": list("ab") * 20}), group="group")
    with pytest.raises(StructureError, match="no such column"):
        divide(structures, group="family")


def test_a_note_counts_the_structures_that_follow_their_group():
    structures = Structures.from_objects(salts(40)).replace(tags={"family": list("abcd") * 10})
    notes = SplitOptions(group="family").divide(structures, np.arange(40), Config(), None).notes
    assert notes == ["36 structures share their family with another, or repeat one, and stay in its set."]


def test_a_saved_record_of_the_sets_is_read_by_its_keys():
    structures = Structures.from_objects(salts(4))
    rows = np.array([2, 0, 3, 1])
    ids, fingerprints = structures.ids.take(rows), groups.fingerprints_of(structures, rows)
    np.savez(
        "sets.npz", rows=rows, places=[0, 0, 1, 2], ids=ids.data, ids_ptr=ids.ptr, fingerprints=fingerprints
    )
    assert divide(structures, Path("best_model.pt")) == ["train", "test", "train", "val"]


def test_uneven_groups_are_each_tested_in_one_fold():
    names = ["big"] * 20 + list("abcdefghij")
    structures = Structures.from_objects(salts(30)).replace(tags={"kind": names})
    folds = np.array([divide(structures, folds=5, fold=fold, group="kind") for fold in range(5)])
    assert ((folds == "test").sum(0) == 1).all()
    assert all(set(fold) == {"train", "val", "test"} and len(set(fold[:20])) == 1 for fold in folds)


def test_a_column_called_split_is_used():
    parts = ["Test", "train", "train", "validation"] * 3
    folder = write_salts(12, Split=parts, other=range(12))
    assert "The sets are those of the column 'Split'" in train_quickly(folder, "--target_key", "gap").stderr
    assert list(sets_of("ours").values()) == ["test", "train", "train", "val"] * 3
    train_quickly(folder, "--target_key", "gap", "--split", "")
    assert Counter(sets_of("ours").values()) == {"train": 10, "val": 1, "test": 1}


def test_a_column_of_numbers_can_name_the_groups():
    train_quickly(write_salts(12, family=[1, 2, 3, 4] * 3), "--group", "family")
    found = list(sets_of("ours").values())
    assert found == found[:4] * 3
    assert read_json("ours/lazygraph.json")["scaling"]["names"] == ["gap"]


def test_the_users_own_sets_may_not_overlap_and_their_copies_are_named():
    structures = Structures.from_objects([*salts(3), salts(1)[0].repeat(2)]).replace(ids=list("abcd"))
    Path("sets.json").write_text(json.dumps({"id_train": ["a", "b"], "id_val": ["c"], "id_test": ["c"]}))
    with pytest.raises(StructureError, match="'c' in both id_val and id_test"):
        divide(structures, split="sets.json")
    Path("sets.json").write_text(json.dumps({"id_train": ["a", "b"], "id_val": ["c"], "id_test": ["d"]}))
    with pytest.warns(UserWarning, match="1 held-out structures, such as d, repeat one from which"):
        assert divide(structures, split="sets.json") == ["train", "train", "val", "test"]


def test_copies_in_a_column_of_sets_stay_on_one_side_unless_the_user_names_it():
    first, second, third, fourth = salts(4)
    frames = [first, second, third, fourth, disguised(first, 0), disguised(third, 1)]
    given = ["train", "train", "val", "test", "test", "test"]
    structures = Structures.from_objects(frames).replace(tags={"split": given})
    assert divide(structures) == [*given[:4], "train", "val"]
    with pytest.warns(UserWarning, match="2 held-out structures"):
        assert divide(structures, split="split") == given


def test_a_column_of_sets_does_not_test_on_what_the_earlier_run_learnt():
    train_quickly(write_salts(12, split=["train"] * 10 + ["val", "test"]), output="first")
    given = ["test"] * 2 + ["train"] * 9 + ["test"]
    structures = Structures.from_objects(salts(12)).replace(tags={"split": given})
    assert divide(structures, Path("first/best_model.pt")) == ["train"] * 11 + ["test"]


def test_fine_tuning_keeps_the_sets_of_every_earlier_run_whatever_the_ids():
    train_quickly(write_salts(20), output="first")
    first = list(sets_of("first").values())
    # The second run sees other structures, under the same ids.
    others = Structures.from_objects(salts(40)[20:]).replace(properties={"gap": torch.arange(20.0)})
    others.replace(ids=list(sets_of("first"))).save("others")
    train_quickly("others", "--restart_model_path", "first", output="second")
    second = list(sets_of("second").values())
    grown = Structures.from_objects([disguised(atoms, 0) for atoms in salts(60)[::-1]]).replace(ids=None)
    found = divide(grown, Path("second/best_model.pt"))[::-1]
    assert found[:40] == first + second
    assert Counter(found) == {"train": 48, "val": 6, "test": 6}
    for fold in range(2):
        found = divide(grown, Path("second/best_model.pt"), folds=2, fold=fold)[::-1]
        assert all(now == then for now, then in zip(found, first + second, strict=False) if then != "test")


@pytest.mark.parametrize("weights", ["model/best_model.pt", "model.zip"])
def test_so_it_does_after_alignn_which_lists_only_ids(weights):
    Path("model").mkdir()
    listed = {"id_train": list(range(14)), "id_val": [14.0], "id_test": [15]}
    Path("model/ids_train_val_test.json").write_text(json.dumps(listed))
    shutil.make_archive("model", "zip", ".", "model")
    found = divide(Structures.from_objects(salts(20)).replace(ids=None), Path(weights))
    assert found[:16] == ["train"] * 14 + ["val", "test"]
    assert Counter(found) == {"train": 16, "val": 2, "test": 2}


@pytest.mark.parametrize(("val", "expected"), [("de", [3, 4]), ("abcdef", [3, 4, 5])])
def test_a_run_of_an_earlier_release_resumes_with_its_own_sets(val, expected):
    structures = Structures.from_objects(salts(6)).replace(ids=list("abcdef"), tags={"split": ["test"] * 6})
    listed = {"id_train": list("cab"), "id_val": list(val), "id_test": []}
    Path("ids_train_val_test.json").write_text(json.dumps(listed))
    Path("config.json").write_text("{}")
    sets = SplitOptions().resume(structures, np.arange(6), Config(), Path()).record.sets
    assert [rows.tolist() for rows in sets.values()] == [[2, 0, 1], expected, []]


def test_repeated_ids_do_not_confuse_a_resumed_run():
    structures = Structures.from_objects(salts(12)).replace(ids=["same"] * 12)
    structures.replace(properties={"gap": torch.arange(12.0)}).save("store")
    train_quickly("store", lr_total_epochs=2)
    before = [row["split"] for row in read_rows("ours/predictions.csv")]
    Path("ours/sets.npz").rename("sets.npz")  # as an earlier release left it
    sets = SplitOptions().resume(structures, np.arange(12), Config(), Path("ours")).record.sets
    assert {before[row] for row in sets["test"]} == {"test"}
    Path("sets.npz").rename("ours/sets.npz")
    run("train", "--root_dir", "store", "--output_dir", "ours", "--epochs", 2, "--resume")
    assert [row["split"] for row in read_rows("ours/predictions.csv")] == before
