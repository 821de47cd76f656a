"""Tags stay with their structures, wherever those go."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

import lazygraph
from lazygraph import GraphBuilder, Radius, StoreError, StructureError, Structures
from lazygraph.report import Remark
from lazygraph.structures.core import to_block
from lazygraph.structures.datasets import gather
from lazygraph.structures.frames import Block
from lazygraph.transforms import Rattle, Rotate

TAGS = {"split": ["train", "", "test"], "doi": ["10.1/é", "10.2/b", ""]}


def tagged(tags=TAGS):
    cells = 3 * np.eye(3)[None].repeat(3, 0)
    return Structures([29, 47, 79], np.zeros((3, 3)), cells, np.ones((3, 3)), [0, 1, 2, 3], tags=tags)


def test_tags_follow_indexing():
    assert tagged()[[2, 0]].tags == {"split": ["test", "train"], "doi": ["", "10.1/é"]}
    assert tagged()[:0].tags == {"split": [], "doi": []}
    assert "tags=['split', 'doi']" in repr(tagged())


def test_a_structure_without_a_tag_has_the_empty_text():
    other = tagged({"head": ["a", "b", "c"]})
    expected = {"split": ["test", ""], "doi": ["", ""], "head": ["", "a"]}
    assert (tagged() + other)[2:4].tags == expected
    assert Structures.from_objects([tagged()[2], other[0]]).tags == expected
    assert gather(ConcatDataset([tagged(), other]), [2]).tags == {
        "split": ["test"],
        "doi": [""],
        "head": [""],
    }


@pytest.mark.parametrize(
    "change",
    [
        lambda each: each.replace(positions=each.positions + 1),
        lambda each: each.replace(ids=["a", "b", "c"]),
        lambda each: each.to("cpu"),
        lambda each: pickle.loads(pickle.dumps(each)),
        copy.deepcopy,
        Rotate(),
        lazygraph.load,
        GraphBuilder(Radius(3.5), transforms=[Rattle(0.1)], dtype=torch.float16),
        lambda each: GraphBuilder(Radius(3.5))(each).with_geometry().to("cpu"),
    ],
)
def test_tags_survive(change):
    assert change(tagged()).tags == TAGS


def test_tags_can_be_replaced():
    assert tagged().replace(tags={"fold": np.arange(3)}).tags == {"fold": ["0", "1", "2"]}


def test_an_empty_cell_is_the_empty_text():
    pandas = pytest.importorskip("pandas")
    for column in (["a", None, float("nan")], pandas.Series(["a", None, None], dtype="string")):
        assert tagged({"split": column}).tags == {"split": ["a", "", ""]}


@pytest.mark.parametrize(
    ("texts", "message"),
    [("abc", "Tag 'split' is 'abc'. Give a list"), (3, "is 3"), (["a"], "'split' has 1 texts for 3")],
)
def test_a_tag_needs_a_text_for_each_structure(texts, message):
    with pytest.raises(StructureError, match=message):
        tagged({"split": texts})


def test_the_padding_has_empty_tags():
    graph = GraphBuilder(Radius(3.5)).padded(tagged(), max_edges=99)
    assert graph.tags == {name: [*texts, ""] for name, texts in TAGS.items()}


def test_tags_come_back_from_a_worker():
    loader = DataLoader(tagged(), batch_size=3, collate_fn=GraphBuilder(Radius(3.5)), num_workers=1)
    assert [graph.tags for graph in loader] == [TAGS]


def test_ase_gets_the_tags_that_a_structure_has():
    assert [atoms.info for atoms in tagged()[1:].to_ase()] == [
        {"doi": "10.2/b", "id": "1"},
        {"split": "test", "id": "2"},
    ]


def test_tags_follow_the_store(tmp_path):
    tagged().save(tmp_path / "first")
    stored = lazygraph.load(tmp_path / "first", store=tmp_path / "second")
    assert stored.tags == pickle.loads(pickle.dumps(stored)).tags == TAGS
    stored.tags["split"] = stored.tags["doi"]
    assert pickle.loads(pickle.dumps(stored)).tags["split"] == TAGS["doi"]


def frames_with_conversions():
    kbar, hartree = Remark("stress", "from -kbar"), Remark("energy", "from hartree")
    frames = list(to_block(tagged({})[[0] * 600]).frames())
    for index, frame in enumerate(frames):
        frame.converted = (kbar, hartree) if index == 400 else (kbar,)
        frame.tags = {"head": "late"} if index == 400 else {}
    return frames, [kbar, hartree]


def test_what_readers_say_is_gathered_once_and_stored(tmp_path, monkeypatch):
    """The frames fill several jobs, of which only the second has the tag."""
    frames, remarks = frames_with_conversions()
    with monkeypatch.context() as patch:
        patch.setattr(Block, "frames", lambda _: iter(frames))
        lazygraph.load(tagged(), store=tmp_path / "first")
    for structures in (
        lazygraph.load(tmp_path / "first", store=tmp_path / name) for name in ("first", "copy")
    ):
        assert structures.tags == {"head": [""] * 400 + ["late"] + [""] * 199}
        assert structures.report.converted == remarks
        assert structures.report.converted[0].reason == "from -kbar"


def test_a_store_counts_a_tag_as_two_properties(tmp_path):
    with pytest.raises(StoreError, match="a tag counts as two, and 't128' is extra"):
        tagged({f"t{index}": list("abc") for index in range(129)}).save(tmp_path)


def test_text_that_does_not_fit_in_a_store_yields_to_the_labels(tmp_path):
    first, last = tagged({f"t{index}": list("abc") for index in range(130)}).to_ase()[:2]
    last.info["gap"] = 1.5
    with pytest.warns(UserWarning, match="'t128' is extra. It is left out"):
        structures = lazygraph.load([first] * 300 + [last], store=tmp_path / "a.store")
    assert structures.properties["gap"][-1] == 1.5
    assert list(structures.tags) == [f"t{index}" for index in range(127)]
    assert sorted(remark.id for remark in structures.report.warnings) == ["t127", "t128", "t129"]
